// What the CPU's region kernels share: a region's taps as tables, and loops that vectorise at any length.
#pragma once

#include <vector>

#include "csrc/common/simd.h"
#include "csrc/common/widen_cpu.h"
#include "csrc/sampling/roi_align/axis.h"

namespace jo {

inline constexpr int kLargestBlock = 64;

// Covers the whole multiples of 16 in [0, count) with calls `body(first, size)`, whose sizes are compile-time
// constants, so that each body becomes a few vector instructions with its sums in registers.
template <typename F>
void ForEachLongBlock(int64_t count, F body) {
  int64_t first = 0;
  for (; count - first >= kLargestBlock; first += kLargestBlock)
    body(first, std::integral_constant<int, kLargestBlock>());
  for (; count - first >= 16; first += 16) body(first, std::integral_constant<int, 16>());
}

// Covers the rest of [0, count) in the same way.
template <typename F>
void ForEachShortBlock(int64_t count, F body) {
  int64_t first = count & -16;
  for (; count - first >= 4; first += 4) body(first, std::integral_constant<int, 4>());
  if (count - first == 3) body(first, std::integral_constant<int, 3>());
  if (count - first == 2) body(first, std::integral_constant<int, 2>());
  if (count - first == 1) body(first, std::integral_constant<int, 1>());
}

template <typename F>
void ForEachBlock(int64_t count, F body) {
  ForEachLongBlock(count, body);
  ForEachShortBlock(count, body);
}

// Does the same for each of some rows, with calls `body(row, first, size)`. Each row's blocks come in order. Short
// blocks choose their size once for all rows.
template <typename F>
void ForEachRowBlock(int rows, int64_t count, F body) {
  for (int row = 0; row < rows && count >= 16; ++row)
    ForEachLongBlock(count, [&](int64_t first, auto size) { body(row, first, size); });
  ForEachShortBlock(count, [&](int64_t first, auto size) {
    for (int row = 0; row < rows; ++row) body(row, first, size);
  });
}

// Calls `body(i)` for each i in [0, count). A vector loop over very few values keeps them in memory, where plain steps
// keep them in registers.
template <typename F>
void ForEachLane(int64_t count, F body) {
  if (count < 4) {
    for (int64_t i = 0; i < count; ++i) body(i);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

template <typename T>
void WidenRun(const T* from, int64_t stride, int count, Wide<T>* to) {
  if (stride == 1) {
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = Widen(from[i]);
  } else {
    for (int i = 0; i < count; ++i) to[i] = Widen(from[i * stride]);
  }
}

template <typename T>
void NarrowRun(const Wide<T>* from, int64_t count, T* to) {
  ForEachLane(count, [=](int64_t i) { to[i] = Narrow<T>(from[i]); });
}

// A weight of 0 hides any value, even an infinity or a NaN.
template <typename T>
Wide<T> Weigh(Wide<T> weight, T value) {
  return weight != 0 ? weight * Widen(value) : Wide<T>(0);
}

template <typename T>
void AddScaled(const T* from, Wide<T> weight, int64_t count, Wide<T>* to) {
  ForEachLane(count, [=](int64_t i) { to[i] += weight * Widen(from[i]); });
}

template <typename Isa, typename T, typename A, int kCount>
void AddWidened(Isa isa, const T* from, A weight, A (&sums)[kCount]) {
  if constexpr (std::is_same_v<T, Float16>) {
    float widened[kCount];
    WidenBlock(isa, from, widened);
    AddScaled(widened, weight, kCount, sums);
  } else {
    AddScaled(from, weight, kCount, sums);
  }
}

// A fixed order that vectorises. It overwrites the values.
template <int kCount, typename A>
A SumByHalves(A* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    for (int i = 0; i < kCount / 2; ++i) values[i] += values[i + (kCount + 1) / 2];
    return SumByHalves<(kCount + 1) / 2>(values);
  }
}

// The taps of some bins of one axis.
template <typename A>
class TapTable {
 public:
  struct Tap {
    int pixel;
    A weight;
  };
  struct Taps {
    const Tap *first, *last;
    const Tap* begin() const { return first; }
    const Tap* end() const { return last; }
  };

  JO_OUT_OF_LINE void Build(const RoiAxis<A>& axis, Range bins) {
    first_bin_ = bins.begin;
    taps_.clear();
    starts_.assign(1, 0);
    for (int bin = bins.begin; bin < bins.end; ++bin) {
      axis.ForEachTap(bin, [&](int pixel, A weight) { taps_.push_back({pixel, weight}); });
      starts_.push_back(taps_.size());
    }
  }

  Taps operator[](int bin) const {
    return {taps_.data() + starts_[bin - first_bin_], taps_.data() + starts_[bin - first_bin_ + 1]};
  }

  // Fills `runs` with the stretches of pixels that have a tap, joined across gaps of up to `gap`, and returns the
  // range that holds them all.
  JO_OUT_OF_LINE Range FindRuns(std::vector<Range>& runs, int gap) {
    runs.clear();
    if (taps_.empty()) return {0, 0};
    Range span = {INT32_MAX, 0};
    for (const Tap& tap : taps_) span = {Min(span.begin, tap.pixel), Max(span.end, tap.pixel + 1)};
    tapped_.assign(span.size(), false);
    for (const Tap& tap : taps_) tapped_[tap.pixel - span.begin] = true;
    for (int pixel = span.begin; pixel < span.end; ++pixel) {
      if (!tapped_[pixel - span.begin]) continue;
      if (runs.empty() || pixel - runs.back().end > gap) runs.push_back({pixel, pixel});
      runs.back().end = pixel + 1;
    }
    return span;
  }

 private:
  std::vector<Tap> taps_;
  std::vector<size_t> starts_;
  std::vector<char> tapped_;
  int first_bin_ = 0;
};

// Calls `use(first, sums)` with the sums over taps of `weight * data[(pixel - origin) * stride + first + i]`, for i
// below kSize.
template <typename A, int kSize, typename Isa, typename T, typename F>
void BlendBlock(Isa isa, typename TapTable<A>::Taps taps, const T* data, int origin, int64_t stride, int64_t first,
                F use) {
  A sums[kSize] = {};
  for (const auto tap : taps) AddWidened(isa, data + (tap.pixel - origin) * stride + first, tap.weight, sums);
  use(first, sums);
}

// Does that for blocks that cover [0, count).
template <typename A, typename Isa, typename T, typename F>
void Blend(Isa isa, typename TapTable<A>::Taps taps, const T* data, int origin, int64_t stride, int64_t count, F use) {
  ForEachBlock(count,
               [&](int64_t first, auto size) { BlendBlock<A, size>(isa, taps, data, origin, stride, first, use); });
}

}  // namespace jo
