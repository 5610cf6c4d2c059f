// How the CPU's kernels go through the channels and taps of a run.
#pragma once

#include "csrc/common/widen_cpu.h"
#include "csrc/sampling/points/run_cpu.h"

namespace jo::points {

// `kCount` neighbouring channels, widened to A, in vector registers. Every instruction set sums in the same order.
template <typename A, int kCount, typename Isa>
class Block {
 public:
  static Block Zeros() { return {}; }

  template <typename T>
  static Block Load(const T* from) {
    Block block;
    if constexpr (kCount == 3) {
      block.parts_[0] = Vector{Widen(from[0]), Widen(from[1]), Widen(from[2]), 0};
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

  template <typename T>
  void Store(T* to) const {
    if constexpr (kCount == 3) {
      for (int i = 0; i < kCount; ++i) to[i] = Narrow<T>(parts_[0][i]);
    } else if constexpr (std::is_same_v<T, A>) {
      Unrolled([&](int i) { memcpy(to + i * kWidth, &parts_[i], sizeof(Vector)); });
    } else {
      A values[kCount];
      Store(values);
#pragma omp simd
      for (int i = 0; i < kCount; ++i) to[i] = Narrow<T>(values[i]);
    }
  }

  void AddScaled(const Block& other, A weight) {
    Unrolled([&](int i) { parts_[i] += other.parts_[i] * weight; });
  }

  A Dot(const Block& other) const {
    Block products;
    Unrolled([&](int i) { products.parts_[i] = parts_[i] * other.parts_[i]; });
    return products.Sum();
  }

  // Adds the second half to the first, until one value is left.
  A Sum() const {
    if constexpr (kCount == 1) {
      return parts_[0][0];
    } else {
      constexpr int kHalf = kSize / 2;
      const A* values = reinterpret_cast<const A*>(parts_);
      auto half = Block<A, kHalf, Isa>::Load(values);
      half.AddScaled(Block<A, kHalf, Isa>::Load(values + kHalf), 1);
      return half.Sum();
    }
  }

 private:
  static constexpr int kSize = kCount == 3 ? 4 : kCount, kMost = simd::kBytes<Isa> / sizeof(A);
  static constexpr int kWidth = kSize < kMost || kCount == 3 ? kSize : kMost, kParts = kSize / kWidth;
  typedef A Vector __attribute__((vector_size(kWidth * sizeof(A))));

  template <typename F>
  static void Unrolled(const F& body) {
#pragma GCC unroll 16
    for (int i = 0; i < kParts; ++i) body(i);
  }

  Vector parts_[kParts];
};

// Covers the channels of some rows with calls `body(row, first channel, an empty Block)`. Short blocks choose their
// size once for all rows, and with channels first every block is one channel.
template <typename Isa, typename A, typename F>
void ForEachChannelBlock(Isa, const Points<A>& points, int rows, const F& body) {
  constexpr int kLong = 32;
  const int count = points.channels;
  int first = points.channels_first ? 0 : count / kLong * kLong;
  for (int row = 0; row < rows && first > 0; ++row) {
    for (int channel = 0; channel < first; channel += kLong) body(row, channel, Block<A, kLong, Isa>());
  }
  const auto cover = [&](auto size) {
    for (; count - first >= size && (size == 1 || !points.channels_first); first += size) {
      for (int row = 0; row < rows; ++row) body(row, first, Block<A, size, Isa>());
    }
  };
  cover(std::integral_constant<int, 8>());
  cover(std::integral_constant<int, 4>());
  cover(std::integral_constant<int, 3>());
  cover(std::integral_constant<int, 1>());
}

// The distances from a square's first tap to the others, in an array with `stride` elements to a pixel.
class TapOffsets {
 public:
  template <typename A>
  TapOffsets(const Run<A>& run, int64_t stride) : right_(stride), down_(run.width * stride) {}

  // Calls `body(tap, offset, weight)` for the taps of entry i that are not skipped.
  template <typename A, typename F>
  void ForEachKept(const Run<A>& run, int i, const F& body) const {
#pragma GCC unroll 4
    for (int tap = 0; tap < 4; ++tap) {
      const A weight = run.weight[tap][i];
      if (__builtin_expect(IsKept(weight), true)) body(tap, tap % 2 * right_ + tap / 2 * down_, weight);
    }
  }

 private:
  int64_t right_, down_;
};

}  // namespace jo::points
