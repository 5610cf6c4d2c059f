// A task keeps a tile of running sums while it walks the members of its group, then folds the tile.
#include "csrc/elementwise/gradient.h"

#include <numeric>
#include <utility>

#include "csrc/common/simd.h"
#include "csrc/elementwise/tile_cpu.h"

namespace jo {
namespace {

// Adds up `count` runs of `length` values, pairwise, into the first.
template <typename T>
void Fold(T* values, int count, int length) {
  for (int half; (half = count / 2) > 0; count -= half) {
    AddEach(Count<kTileCapacity<T>>{half * length}, values, values + (count - half) * length, values);
  }
}

struct CpuSummer {
  struct Tiles {
    Tiling tiling;
  };

  // Not the number of threads, so that sums do not depend on it.
  static int Tasks() { return 64; }

  static void Clear(const CpuThreads&, char* data, int64_t bytes) { memset(data, 0, bytes); }

  template <typename T>
  static Tiles Plan(const Loop& loop, int inputs) {
    return {PlanCpuTiles(loop, inputs, sizeof(T))};
  }

  template <typename T, bool kDivides>
  static void Run(const CpuThreads& threads, const Tiles& plan, const Arrays& arrays, Segments segments,
                  Gradients<T, kDivides> functor) {
    const Tiling& tiling = plan.tiling;
    const double cost = 0.3 * sizeof(T) * tiling.rows * tiling.columns * segments.members;
    threads.ParallelFor(tiling.groups * segments.count, cost, [&](int64_t begin, int64_t end) {
      TileReader<T> readers[3];
      for (int64_t task = begin; task < end; ++task) {
        const int group = task % tiling.groups, segment = task / tiling.groups, first = segment * segments.members;
        LoopTile whole = tiling.At(group);  // no member is larger than the first
        alignas(64) T sums[kTileCapacity<T>];
        std::fill_n(sums, whole.rows * whole.columns, T{});
        for (int member = first; member < Min<int64_t>(int64_t{first} + segments.members, tiling.members); ++member) {
          AddTile(arrays, tiling, tiling.At(group, member), functor, readers, sums, whole.columns);
        }
        FoldTile(tiling, whole, sums);
        whole.offsets[kSumSlot] += segment * segments.stride;
        TileIo<T>::Store(sums, Patch(arrays, tiling, whole, kSumSlot));
      }
    });
  }

  template <typename T, bool kDivides>
  static void AddTile(const Arrays& arrays, const Tiling& tiling, const LoopTile& tile, Gradients<T, kDivides> functor,
                      TileReader<T>* readers, T* sums, int pitch) {
    using Values = Count<kTileCapacity<T>>;
    const T* inputs[3] = {};
    for (int k = 0; k < 3; ++k) inputs[k] = arrays[k].data ? readers[k].Read(Patch(arrays, tiling, tile, k)) : nullptr;
    const auto run = [&](T* result) {
      Vectorized([&] {
        alignas(64) T terms[kTileCapacity<T>];
        const Values all = {tile.rows * tile.columns}, run = tile.columns == pitch ? all : Values{tile.columns};
        functor(all, inputs, result, terms);
        T* row = sums;
        for (int i = 0; i < all.value; i += run.value, row += pitch) AddEach(run, row, terms + i, row);
      });
    };
    functor.both ? WriteTile<T>(Patch(arrays, tiling, tile, kResultSlot), run) : run(nullptr);
  }

  template <typename T>
  JO_OUT_OF_LINE static void FoldTile(const Tiling& tiling, LoopTile& tile, T* sums) {
    Vectorized([&] {
      if (tiling.sums_down) Fold(sums, std::exchange(tile.rows, 1), tile.columns);
      if (!tiling.sums_across) return;
      const int columns = std::exchange(tile.columns, 1);
      for (int row = 0; row < tile.rows; ++row) {
        T* values = sums + row * columns;
        if (columns > 16) Fold(values, columns, 1);
        sums[row] = std::accumulate(values + 1, values + (columns > 16 ? 1 : columns), values[0]);
      }
    });
  }
};

}  // namespace

void ArithmeticGradient(const CpuThreads& threads, const GradientParams& params) {
  RunGradient<CpuSummer>(threads, params);
}

}  // namespace jo
