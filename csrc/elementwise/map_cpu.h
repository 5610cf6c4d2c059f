// Runs a functor over a loop on the CPU, a tile at a time.
//
// A contiguous operand of the functor's own type is used in place. Any other goes through a tile in the cache. It is
// copied there in square blocks if it is transposed, and otherwise row by row.
#pragma once

#include "csrc/common/simd.h"
#include "csrc/elementwise/tile_cpu.h"

namespace jo {

// Whether each value is touched only once on its way from the operands to the result.
template <typename Functor>
bool TakesOnePass(const Loop& loop, const Functor& functor) {
  if constexpr (Functor::kInputs == 2) {
    const auto native = [&](int slot) { return IsNative<typename Functor::Value>(loop.arrays[slot].element); };
    return native(0) && native(1) && native(kResultSlot) && !RereadsResult(functor);
  }
  return kIsIdentity<Functor>;
}

template <typename Functor>
void Map(const CpuThreads& threads, Loop loop, const Functor& functor) {
  using T = typename Functor::Value;
  if (loop.count() == 0) return;
  loop.Collapse();
  const Tiling tiling = PlanCpuTiles(loop, Functor::kInputs, sizeof(T), TakesOnePass(loop, functor));
  threads.ParallelFor(tiling.groups, 0.2 * sizeof(T) * tiling.rows * tiling.columns, [&](int64_t begin, int64_t end) {
    TileReader<T> readers[Functor::kInputs];
    alignas(64) T draws[Functor::kRandom ? kTileCapacity<T> : 1];
    for (int64_t index = begin; index < end; ++index) {
      const LoopTile tile = tiling.At(index);
      const auto patch = [&](int slot) { return Patch(loop.arrays, tiling, tile, slot); };
      if constexpr (kIsIdentity<Functor>) {
        WriteTile<T>(patch(kResultSlot), [&](T* result) { TileIo<T>::Load(patch(0), result); });
        continue;
      }
      if (Functor::kInputs == 1) patch(0).PrefetchNext();  // a tenth or more off a cast; two inputs gain nothing
      const T* inputs[Functor::kInputs + 1];
      for (int k = 0; k < Functor::kInputs; ++k) inputs[k] = readers[k].Read(patch(k));
      if constexpr (Functor::kRandom) DrawTile(loop.arrays, tiling, tile, draws);
      inputs[Functor::kInputs] = draws;
      WriteTile<T>(patch(kResultSlot), [&](T* result) {
        Vectorized([&] { functor(Count<kTileCapacity<T>>{tile.rows * tile.columns}, inputs, result); });
      });
    }
  });
}

}  // namespace jo
