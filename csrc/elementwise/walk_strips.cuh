// The contiguous and the general path: a block takes a strip of the result, whatever its rows.
//
// So stores always coalesce, as do the loads of an operand laid out like the result. Another operand's offsets come
// from dividing the index: once a pack if its rows are whole, aligned packs, and otherwise once an element.
#pragma once

#include "csrc/common/divisor.h"
#include "csrc/elementwise/access.cuh"

namespace jo {

// `kFlat` is for a loop of one axis and any length. The other has fewer than 2^31 elements.
template <typename T, bool kFlat, int kPacks_>
class StripWalk {
 public:
  static constexpr bool kTransposes = false, kOneKey = kFlat;
  static constexpr int kPacks = kPacks_, kShare = kPacks * kWidth<T>, kStrip = kLoopThreads * kShare;
  using Index = std::conditional_t<kFlat, int64_t, int>;

  struct Plan {
    Index count;
    int rank;
    bool packed[kResultSlot + 1], linear[kResultSlot + 1];  // linear: the offset is a multiple of the index
    struct {
      Divisor size;
      int64_t strides[kResultSlot + 1];
    } axes[kFlat ? 1 : kMaxRank];  // fastest first

    explicit Plan(const Loop& loop) : count(loop.count()), rank(loop.axes.size()) {
      const bool whole_packs = kFlat || loop.axes.back().size % kWidth<T> == 0;
      for (int slot = 0; slot <= kResultSlot; ++slot) {
        linear[slot] = true;
        int64_t inner = 1;
        for (int i = 0; i < rank; ++i) {
          const LoopAxis& axis = loop.axes[rank - 1 - i];
          if (!kFlat) axes[i].size = Divisor(axis.size);
          axes[i].strides[slot] = axis.strides[slot];
          linear[slot] &= axis.strides[slot] == inner * axes[0].strides[slot];
          inner *= axis.size;
        }
        packed[slot] = linear[slot] ? HasAlignedPacks({{loop.axes.back()}, loop.arrays}, slot, 0, kWidth<T>)
                                    : whole_packs && HasAlignedPacks(loop, slot, rank - 1, kWidth<T>);
      }
      if (loop.arrays.noise.key_length)
        packed[kKeySlot] = axes[0].strides[kKeySlot] == 0 && (whole_packs || linear[kKeySlot]);
    }

    int64_t blocks() const { return CeilDiv<int64_t>(count, kStrip); }
  };

  __device__ explicit StripWalk(const Plan& plan)
      : plan_(plan),
        first_(static_cast<Index>(blockIdx.x) * kStrip + threadIdx.x * kWidth<T>),
        left_(Min<Index>(plan.count - first_, kStrip)) {}

  __device__ bool Has(int element) const { return Distance(element) < left_; }
  __device__ bool Packed(int slot) const { return plan_.packed[slot] && Has(kShare - 1); }

  __device__ void Packs(int slot, int64_t (&offsets)[kPacks]) const {
    Locate(slot, offsets, [&](int pack) { return first_ + Distance(pack * kWidth<T>); });
  }

  __device__ void Elements(int slot, int pack, int64_t (&offsets)[kWidth<T>]) const {
    Locate(slot, offsets, [&](int i) { return first_ + Min(Distance(pack * kWidth<T> + i), left_ - 1); });
  }

 private:
  // Neighbouring threads take neighbouring packs.
  __device__ static int Distance(int element) {
    return element / kWidth<T> * kLoopThreads * kWidth<T> + element % kWidth<T>;
  }

  template <int kCount, typename F>
  __device__ __forceinline__ void Locate(int slot, int64_t (&offsets)[kCount], F index_of) const {
    Index indices[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) indices[i] = index_of(i), offsets[i] = 0;
    int axis = 0;
    if constexpr (!kFlat) {
#pragma unroll 1
      for (const int last = plan_.linear[slot] ? 0 : plan_.rank - 1; axis < last; ++axis) {
        const Divisor size = plan_.axes[axis].size;
        const int64_t stride = plan_.axes[axis].strides[slot];
#pragma unroll
        for (int i = 0; i < kCount; ++i) offsets[i] += static_cast<uint32_t>(size.Take(indices[i])) * stride;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      offsets[i] += static_cast<std::make_unsigned_t<Index>>(indices[i]) * plan_.axes[axis].strides[slot];
    }
  }

  const Plan& plan_;
  Index first_;
  int left_;  // elements from `first_` to the end of the loop, as far as it matters
};

}  // namespace jo
