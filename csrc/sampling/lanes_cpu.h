// The CPU's loops over a pixel's channels, which vectorise at any length.
#pragma once

#include "csrc/common/planes.h"
#include "csrc/common/simd.h"
#include "csrc/common/widen_cpu.h"

namespace jo {

inline constexpr int kLargestBlock = 64;
inline constexpr int kDotLanes = 16;  // over which a dot product of channels is spread

// Whether both arrays have at least that many channels side by side.
inline bool HaveChannelVectors(const Planes& a, const Planes& b) {
  return !a.channels_first && !b.channels_first && a.channels >= kDotLanes;
}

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

// Adds the dot product of `kCount` values to `sums`, spread over their lanes.
template <int kCount, typename Isa, typename T, typename A, int kLanes>
void AddProducts(Isa isa, const T* a, const T* b, A (&sums)[kLanes]) {
  if constexpr (std::is_same_v<T, Float16>) {
    float left[kCount], right[kCount];
    WidenBlock(isa, a, left), WidenBlock(isa, b, right);
    AddProducts<kCount>(isa, &left[0], &right[0], sums);
  } else {
    ForEachLane(Min(kCount, kLanes), [&](int64_t i) {
      A dot = Widen(a[i]) * Widen(b[i]);
#pragma GCC unroll 4
      for (int k = kLanes; k < kCount; k += kLanes) dot += Widen(a[k + i]) * Widen(b[k + i]);
      sums[i] += dot;
    });
  }
}

// A fixed order that vectorises. It overwrites the values.
template <int kCount, typename A>
A SumByHalves(A* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    ForEachLane(kCount / 2, [=](int64_t i) { values[i] += values[i + (kCount + 1) / 2]; });
    return SumByHalves<(kCount + 1) / 2>(values);
  }
}

}  // namespace jo
