// Rank: falling score, and rising index among equal scores.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// A score and an index that sort by rank. No two are equal, so any sort gives the same order.
template <typename T>
struct alignas(2 * sizeof(T)) RankKey {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr Bits kDropped = ~Bits{0};  // after every score, -inf included
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);

  uint32_t index;
  Bits order;  // smaller is better

  // `score` must not be NaN.
  JO_HOST_DEVICE static RankKey Of(T score, uint32_t index) {
    const Bits bits = BitCast<Bits>(score);
    return {index, bits > kSign ? bits : ~bits & ~kSign};  // -0 falls in with +0
  }

  JO_HOST_DEVICE static RankKey Dropped(uint32_t index) { return {index, kDropped}; }
  JO_HOST_DEVICE bool dropped() const { return order == kDropped; }

  // Keys also serve as limits between pairs. These two are the ends.
  JO_HOST_DEVICE static RankKey BeforeAll() { return Of(INFINITY, 0); }
  JO_HOST_DEVICE static RankKey AfterAll() { return Dropped(0); }

  // The least score whose order is at most `order`. NaN if there is none.
  JO_HOST_DEVICE static T ScoreOf(Bits order) {
    return BitCast<T>(order >= kSign ? Min(order, Of(-INFINITY, 0).order) : ~order & ~kSign);
  }

  JO_HOST_DEVICE bool operator<(const RankKey& other) const {
    if constexpr (sizeof(T) == 4) {
      return (uint64_t{order} << 32 | index) < (uint64_t{other.order} << 32 | other.index);
    } else {
      return order < other.order || (order == other.order && index < other.index);
    }
  }
};

template <typename T>
JO_HOST_DEVICE RankKey<T> Earlier(RankKey<T> a, RankKey<T> b) {
  return b < a ? b : a;
}

#ifdef __CUDACC__
// The key of the lane whose number differs from this one's in the bits `mask`.
template <typename T>
__device__ RankKey<T> ShuffleXor(RankKey<T> key, int mask) {
  return {__shfl_xor_sync(~0u, key.index, mask), __shfl_xor_sync(~0u, key.order, mask)};
}
#endif

}  // namespace jo
