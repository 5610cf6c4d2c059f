// The tiled path: a block takes a rectangle, and a thread a small one inside it.
//
// A transposed operand is loaded in packs that run down the columns and is transposed in registers, with no shared
// memory and no barrier. A warp then spans several rows and columns, so that both its loads and its stores fill
// sectors. Where packs would be unaligned, a thread's elements lie apart instead, and neighbouring threads touch
// neighbouring elements.
#pragma once

#include "csrc/elementwise/access.cuh"
#include "csrc/elementwise/tiling.h"

namespace jo {

// How a block's threads lie in a tile. From the lowest, the bits of a thread's number are: `near_across` of its
// column, `near_down` of its row, the rest of its column, and the rest of its row.
struct ThreadGrid {
  int across, near_across, near_down;  // numbers of bits
  bool packs_in_a_row;                 // a thread's packs follow one another along a row, not down a column

  ThreadGrid(const TileAxes& axes, int width, int packs_a_thread, bool in_packs) {
    constexpr int kBits = 8;
    static_assert(1 << kBits == kLoopThreads);
    const auto bits = [](int64_t count) {
      int bits = 0;
      while (bits < kBits && 1 << bits < count) ++bits;
      return bits;
    };
    packs_in_a_row =
        !axes.transposed && axes.down.size <= packs_a_thread / 2 && axes.across.size > kLoopThreads * width;
    // Transposing 16,383^2 floats on an H100 takes 672 us with warps 16 wide and 853 with 8. With packs, a warp 8 wide
    // takes 557 us for 16,384^2, and one 16 wide 596.
    const int transposing_bits = in_packs ? 3 : 4;
    const int64_t packs = CeilDiv(axes.across.size, width);
    across = Min(bits(packs), axes.transposed ? transposing_bits : 5);
    while (across > 3 && 4 * (CeilDiv(packs, 1 << across) << across) > 5 * packs) --across;  // too much overhang
    across = Max(across, kBits - bits(CeilDiv(axes.down.size, packs_a_thread)));
    near_across = axes.transposed ? Min(across, transposing_bits) : across;
    near_down = Clamp(5 - near_across, 0, kBits - across);
  }

  JO_HOST_DEVICE int columns() const { return 1 << across; }
  JO_HOST_DEVICE int rows() const { return kLoopThreads >> across; }

  // The bits of a thread's number that hold its column.
  JO_HOST_DEVICE int ColumnBits() const {
    return ((1 << near_across) - 1) | (columns() - (1 << near_across)) << near_down;
  }
  __device__ int Column() const {
    return (threadIdx.x & ((1 << near_across) - 1)) | (threadIdx.x >> near_down & (columns() - (1 << near_across)));
  }
  __device__ int Row() const {
    return (threadIdx.x >> near_across & ((1 << near_down) - 1)) | threadIdx.x >> (across + near_down) << near_down;
  }
};

template <typename T, int kPacks_>
class TileWalk {
 public:
  static constexpr int kPacks = kPacks_, kShare = kPacks * kWidth<T>;
  static constexpr bool kTransposes = kWidth<T> > 1 && kPacks % kWidth<T> == 0, kOneKey = false;

  struct Plan {
    ThreadGrid threads;
    Tiling tiling;
    bool packed[kSlots] = {}, transposed[kSlots] = {};
    // Rows and columns from a thread to the next, from a pack to the next, and from an element to the next.
    int thread_down, thread_across, pack_down, pack_across, element_across;

    Plan(const Loop& loop, const TileAxes& axes)
        : threads(axes, kWidth<T>, kPacks, InPacks(loop)),
          tiling(loop, axes, threads.rows() * (threads.packs_in_a_row ? 1 : kPacks),
                 threads.columns() * (threads.packs_in_a_row ? kShare : kWidth<T>)) {
      for (int slot = 0; slot < kSlots; ++slot) {
        packed[slot] = HasAlignedPacks(loop, slot, loop.axes.size() - 1, kWidth<T>);
        transposed[slot] = axes.transposed && kTransposes && HasAlignedPacks(loop, slot, axes.down_index, kWidth<T>);
      }
      if (loop.arrays.noise.key_length) packed[kKeySlot] = axes.across.strides[kKeySlot] == 0;
      const bool in_packs = InPacks(loop);
      const bool any_transposed = transposed[0] || transposed[1] || transposed[2];
      for (bool& flag : packed) flag &= in_packs;
      thread_across = in_packs ? kWidth<T> : 1, element_across = in_packs ? 1 : threads.columns();
      thread_down = any_transposed ? kPacks : 1;
      pack_down = threads.packs_in_a_row ? 0 : any_transposed ? 1 : threads.rows();
      pack_across = threads.packs_in_a_row ? threads.columns() * kWidth<T> : 0;
    }

    int64_t blocks() const { return tiling.groups; }

    // Stores have no cache to gather them, so the result decides, or where there is none the first input. But random
    // bits cost four times as much outside packs.
    static bool InPacks(const Loop& loop) {
      const int slot = loop.arrays[kResultSlot].data ? kResultSlot : 0;
      return HasAlignedPacks(loop, slot, loop.axes.size() - 1, kWidth<T>) || DrawsInPacks(loop, kWidth<T>);
    }
  };

  __device__ explicit TileWalk(const Plan& plan) : TileWalk(plan, plan.tiling.At(blockIdx.x)) {}

  __device__ TileWalk(const Plan& plan, const LoopTile& tile)
      : plan_(plan),
        tile_(tile),
        row_(plan.threads.Row() * plan.thread_down),
        column_(plan.threads.Column() * plan.thread_across) {}

  __device__ bool Has(int element) const { return Row(element) < tile_.rows && Column(element) < tile_.columns; }
  __device__ bool Packed(int slot) const { return plan_.packed[slot] && IsWhole(); }
  __device__ bool Transposed(int slot) const { return plan_.transposed[slot] && IsWhole(); }

  __device__ void Packs(int slot, int64_t (&offsets)[kPacks]) const {
    const int64_t first = Offset(slot, row_, column_), step = Stride(slot, plan_.pack_down, plan_.pack_across);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) offsets[p] = first + p * step;
  }

  // Column after column.
  __device__ void TransposedPacks(int slot, int64_t (&offsets)[kPacks]) const {
    const int64_t first = Offset(slot, row_, column_), step = Stride(slot, 0, plan_.element_across);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) offsets[p] = first + p * kWidth<T> / kPacks * step + p * kWidth<T> % kPacks;
  }

  __device__ void Elements(int slot, int pack, int64_t (&offsets)[kWidth<T>]) const {
    const int64_t first = Offset(slot, Min(Row(pack * kWidth<T>), tile_.rows - 1), 0);
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) {
      offsets[i] = first + Stride(slot, 0, Min(Column(pack * kWidth<T> + i), tile_.columns - 1));
    }
  }

 private:
  __device__ bool IsWhole() const { return Has(kShare - 1); }
  __device__ int Row(int element) const { return row_ + element / kWidth<T> * plan_.pack_down; }
  __device__ int Column(int element) const {
    return column_ + element / kWidth<T> * plan_.pack_across + element % kWidth<T> * plan_.element_across;
  }
  __device__ int64_t Stride(int slot, uint32_t rows, uint32_t columns) const {
    return rows * plan_.tiling.down.strides[slot] + columns * plan_.tiling.across.strides[slot];
  }
  __device__ int64_t Offset(int slot, int row, int column) const {
    return tile_.offsets[slot] + Stride(slot, row, column);
  }

  const Plan& plan_;
  LoopTile tile_;
  int row_, column_;
};

}  // namespace jo
