// How the CPU's kernels go through the channels and taps of a run.
#pragma once

#include <memory>

#include "csrc/common/widen_cpu.h"
#include "csrc/sampling/points/run_cpu.h"

namespace jo::points {

// Uninitialised room for some sums, which starts on a cache line so that no vector straddles two.
template <typename A>
class Sums {
 public:
  explicit Sums(int64_t count) : lines_(new Line[CeilDiv<int64_t>(count * sizeof(A), sizeof(Line))]) {}
  A* data() { return reinterpret_cast<A*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    A values[64 / sizeof(A)];
  };
  std::unique_ptr<Line[]> lines_;
};

// `kCount` channels, widened to A, in vector registers. Fewer than four are filled up with zeros. Every instruction set
// sums in the same order.
template <typename A, int kCount, typename Isa>
class Block {
 public:
  template <typename T>
  static Block Load(const T* from) {
    Block block = {};
    if constexpr (kCount == 3 && std::is_same_v<T, float>) {  // in two loads
      typedef double Pairs __attribute__((vector_size(16)));
      double pair;
      memcpy(&pair, from, sizeof(pair));
      block.parts_[0] = Vector(Pairs{pair, 0});
      block.parts_[0][2] = from[2];
    } else if constexpr (kCount < 4) {
      return Load(from, 1);
    } else if constexpr (std::is_same_v<T, A>) {
      Unrolled([&](int i) { memcpy(&block.parts_[i], from + i * kWidth, sizeof(Vector)); });
    } else {
      A values[kCount];
      if constexpr (std::is_same_v<T, Float16>) {
        WidenBlock(Isa(), from, values);
      } else {
#pragma omp simd
        for (int i = 0; i < kCount; ++i) values[i] = Widen(from[i]);
      }
      return Load(values);
    }
    return block;
  }

  // Up to four channels that lie `stride` apart.
  template <typename T>
  static Block Load(const T* from, int64_t stride) {
    const auto at = [&](int i) { return i < kCount ? Widen(from[i * stride]) : A(0); };
    Block block;
    block.parts_[0] = Vector{at(0), at(1), at(2), at(3)};
    return block;
  }

  template <typename T>
  void Store(T* to) const {
    if constexpr (kCount == 3 && std::is_same_v<T, float>) {
      memcpy(to, &parts_[0], 2 * sizeof(A));
      to[2] = parts_[0][2];
    } else if constexpr (kCount < 4) {
      Store(to, 1);
    } else if constexpr (std::is_same_v<T, A>) {
      Unrolled([&](int i) { memcpy(to + i * kWidth, &parts_[i], sizeof(Vector)); });
    } else {
      A values[kCount];
      Store(values);
#pragma omp simd
      for (int i = 0; i < kCount; ++i) to[i] = Narrow<T>(values[i]);
    }
  }

  template <typename T>
  void Store(T* to, int64_t stride) const {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) to[i * stride] = Narrow<T>(parts_[0][i]);
  }

  void AddScaled(const Block& other, A weight) {
    Unrolled([&](int i) { parts_[i] += other.parts_[i] * weight; });
  }

  // Adds the dot product with another block to `sums`, in four parts.
  void AddDot(const Block& other, A (&sums)[4]) const {
    Vector products[kParts];
    Unrolled([&](int i) { products[i] = parts_[i] * other.parts_[i]; });
#pragma GCC unroll 4
    for (int half = kParts / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
      for (int i = 0; i < half; ++i) products[i] += products[i + half];
    }
    AddHalves<kWidth>(products[0], sums);
  }

 private:
  template <int kLength>
  struct VectorOf {
    typedef A Type __attribute__((vector_size(kLength * sizeof(A))));
  };
  static constexpr int kSize = kCount < 4 ? 4 : kCount, kInRegister = simd::kBytes<Isa> / sizeof(A);
  static constexpr int kWidth = kInRegister < 4 ? 4 : kInRegister < kSize ? kInRegister : kSize;
  static constexpr int kParts = kSize / kWidth;
  using Vector = typename VectorOf<kWidth>::Type;

  template <typename F>
  static void Unrolled(const F& body) {
#pragma GCC unroll 8
    for (int i = 0; i < kParts; ++i) body(i);
  }

  template <int kLength>
  static void AddHalves(const typename VectorOf<kLength>::Type& values, A (&sums)[4]) {
    if constexpr (kLength == 4) {
      typename VectorOf<4>::Type total;
      memcpy(&total, sums, sizeof(total));
      total += values;
      memcpy(sums, &total, sizeof(total));
    } else {
      typename VectorOf<kLength / 2>::Type low, high;
      memcpy(&low, &values, sizeof(low));
      memcpy(&high, reinterpret_cast<const char*>(&values) + sizeof(low), sizeof(high));
      AddHalves<kLength / 2>(low + high, sums);
    }
  }

  Vector parts_[kParts];
};

// Some of a head's channels, from `first` on. With `kApart`, the array has its channels first.
template <typename A, int kCount, typename Isa, bool kApart>
struct Slice {
  using Values = Block<A, kCount, Isa>;

  // `pixel` points at the head's first channel.
  template <typename T>
  Values Load(const T* pixel, int64_t channel_stride = 1) const {
    if constexpr (kApart) return Values::Load(pixel + first * channel_stride, channel_stride);
    return Values::Load(pixel + first);
  }

  template <typename T>
  void Store(const Values& values, T* pixel, int64_t channel_stride = 1) const {
    if constexpr (kApart) return values.Store(pixel + first * channel_stride, channel_stride);
    values.Store(pixel + first);
  }

  // Starts to fetch the slice of the pixel at `offset`, which need not exist. For a short one that does not pay.
  template <typename T>
  void Prefetch(const T* array, int64_t offset) const {
    if constexpr (!kApart && kCount > 4) jo::Prefetch(array, (offset + first) * sizeof(T), kCount * sizeof(T));
  }

  int64_t first;
};

// Covers the channels of some rows with calls `body(row, slice)`. Short slices choose their size once for all rows.
// Each size is compiled for each type and instruction set, so only float32 and bytes have them all.
template <bool kApart, typename T, typename Isa, typename F>
void ForEachSlice(Isa, int channels, int rows, const F& body) {
  using A = Wide<T>;
  constexpr bool kEverySize = std::is_same_v<Sampled<T>, float>;
  constexpr int kLong = 32;
  int first = 0;
  const auto cover = [&](auto size) {
    for (; channels - first >= size; first += size) {
      for (int row = 0; row < rows; ++row) body(row, Slice<A, size, Isa, kApart>{first});
    }
  };
  if constexpr (!kApart) {
    first = channels / kLong * kLong;
    for (int row = 0; row < rows && first > 0; ++row) {
      for (int channel = 0; channel < first; channel += kLong) body(row, Slice<A, kLong, Isa, false>{channel});
    }
    if constexpr (kEverySize) cover(std::integral_constant<int, 8>());
  }
  if constexpr (kEverySize || !kApart) cover(std::integral_constant<int, 4>());
  if constexpr (kEverySize) cover(std::integral_constant<int, 3>());
  cover(std::integral_constant<int, 1>());
}

// Runs such a loop in the CPU's widest vectors. The body should capture by value: its copies stay in registers, where
// any store might change a value that is only referred to.
template <typename T, typename F>
void ForEachSlice(const Points<Wide<T>>& points, int rows, const F& body) {
  if (points.channels_first)
    return Vectorized([&](auto isa) { ForEachSlice<true, T>(isa, points.channels, rows, F(body)); });
  Vectorized([&](auto isa) { ForEachSlice<false, T>(isa, points.channels, rows, F(body)); });
}

// Where the taps of a run are, in an array with `stride` elements to a pixel, whose first pixel is number `origin`.
template <typename A>
class TapsOfRun {
 public:
  TapsOfRun(const Run<A>& run, int64_t stride, int origin = 0) : run_(run), origin_(origin), stride_(stride) {}

  // Calls `body(tap, offset, weight)` for the taps of entry i that are not skipped.
  template <typename F>
  void ForEach(int i, const F& body) const {
    const int64_t top = (run_.top[i] - origin_) * stride_, bottom = (run_.bottom[i] - origin_) * stride_;
    const auto visit = [&](int tap) { body(tap, (tap < 2 ? top : bottom) + tap % 2 * stride_, run_.weight[tap][i]); };
    if (__builtin_expect(run_.kept[i] == 0b1111, true)) return visit(0), visit(1), visit(2), visit(3);
    for (int left = run_.kept[i]; left; left &= left - 1) visit(__builtin_ctz(left));
  }

  // The offset of the pixel under entry i's square. Neighbouring points have mostly read the square's own rows already,
  // and those of the next row of a grid will read this.
  int64_t Under(int i) const { return (int64_t{2} * run_.bottom[i] - run_.top[i] - origin_) * stride_; }

 private:
  const Run<A>& run_;
  int origin_;
  int64_t stride_;
};

}  // namespace jo::points
