// A task sums a tile of the result in the cache.
#include "csrc/strided/overlap_add.h"

#include "csrc/common/simd.h"
#include "csrc/elementwise/tile_cpu.h"

namespace jo {
namespace {

template <typename T>
void SumTile(const OverlapAddArrays& arrays, const Runs<int64_t>& runs, int item, int64_t begin, int width, T* sums) {
  const auto patch = [](const Array& array, int64_t offset, int count, int64_t step) {
    return Patch(array.element, array.At<char>(offset * array.element.bytes), count, step);
  };
  if (arrays.base.data) {
    TileIo<T>::Load(patch(arrays.base, arrays.base_offset(item) + begin, width, 1), sums);
  } else {
    std::fill_n(sums, width, T{});
  }

  const auto &along = runs.along(), &between = runs.between();
  const int64_t stride = along.stride.value(), start = arrays.updates_offset(item);
  const bool native = IsNative<T>(arrays.updates.element);
  alignas(64) T decoded[kTileCapacity<T>];
  const auto add_run = [&](int64_t place, int64_t update) {
    const auto span = along.Touching(place, width);
    if (span.first > span.last) return;
    const int count = span.last - span.first + 1;
    const Patch from = patch(arrays.updates, start + update + span.first * along.step, count, along.step);
    if (!native) TileIo<T>::Load(from, decoded);
    const T* terms = native ? reinterpret_cast<const T*>(from.data) : decoded;
    const int64_t step = native ? along.step : 1;
    T* to = sums + (span.first * stride - place);
    if (stride == 1 && step == 1) return AddEach(Count<kTileCapacity<T>>{count}, to, terms, to);
    for (int i = 0; i < count; ++i) to[i * stride] = to[i * stride] + terms[i * step];
  };
  Vectorized([&] {
    runs.Crossing(begin, width, [&](int64_t place, int64_t update, int64_t count) {
      for (int64_t i = 0; i < count; ++i) add_run(place - i * between.stride.value(), update + i * between.step);
    });
  });
  TileIo<T>::Store(sums, patch(arrays.result, item * arrays.length + begin, width, 1));
}

}  // namespace

void OverlapAdd(const CpuThreads& threads, const OverlapAddArrays& arrays, const Places& places) {
  const Runs<int64_t> runs(places);
  WithComputeType(arrays.result.element, [&](auto zero) {
    using T = decltype(zero);
    const int width = Min<int64_t>(kTileCapacity<T> / 2, arrays.length);
    const int64_t tiles = CeilDiv(arrays.length, width);
    threads.ParallelFor(arrays.batch * tiles, 0.5 * sizeof(T) * width, [&](int64_t first, int64_t end) {
      alignas(64) T sums[kTileCapacity<T>];
      for (int64_t tile = first; tile < end; ++tile) {
        const int64_t begin = tile % tiles * width;
        SumTile(arrays, runs, tile / tiles, begin, Min<int64_t>(width, arrays.length - begin), sums);
      }
    });
  });
}

}  // namespace jo
