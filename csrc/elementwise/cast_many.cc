#include "csrc/elementwise/cast_many.h"

#include <algorithm>

#include "csrc/elementwise/tile_cpu.h"

namespace jo {
namespace {

constexpr int kChunk = 1024;

template <bool kRandom>
void CastChunk(const LeafCast& cast, const RealCast<uint32_t, kRandom>& functor, const Leaf& leaf, int64_t number,
               int64_t first) {
  const Count<kChunk> count = {static_cast<int>(Min<int64_t>(kChunk, leaf.size - first))};
  const auto patch = [&](Element element, const void* data) {
    return Patch(element, const_cast<char*>(static_cast<const char*>(data)) + first * element.bytes, count.value, 1);
  };
  const auto load = [&](Element element, const void* data, float* values) {
    patch(element, data).PrefetchNext();
    TileIo<float>::Load(patch(element, data), values);
  };
  alignas(64) float values[kChunk], updates[kChunk];
  alignas(64) uint32_t inputs[2][kChunk], words[kChunk];
  load(cast.from, leaf.x, values);
  if (cast.adds) load(cast.update, leaf.update, updates);
  if (kRandom) DrawRun(cast.Key(number), first, count.value, inputs[1]);
  Vectorized([&] {
    if (cast.adds) Transform(count, values, [](float x, float update) { return x + update; }, +values, +updates);
    memcpy(inputs[0], values, count.value * sizeof(float));
    functor(count, inputs, words);
  });
  TileIo<uint32_t>::Store(words, patch({Kind::kUnsigned, cast.to.bytes}, leaf.result));
}

template <bool kRandom>
void Run(const CpuThreads& threads, const LeafCast& cast, const std::vector<Leaf>& leaves) {
  std::vector<int64_t> starts = {0};
  for (const Leaf& leaf : leaves) starts.push_back(starts.back() + CeilDiv(leaf.size, kChunk));
  const auto functor = cast.Functor<kRandom>();
  threads.ParallelFor(starts.back(), 0.5 * kChunk, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t number = std::upper_bound(starts.begin(), starts.end(), chunk) - starts.begin() - 1;
      CastChunk(cast, functor, leaves[number], number, (chunk - starts[number]) * kChunk);
    }
  });
}

}  // namespace

void CastMany(const CpuThreads& threads, const LeafCast& cast, const std::vector<Leaf>& leaves) {
  cast.rounding == Rounding::kStochastic ? Run<true>(threads, cast, leaves) : Run<false>(threads, cast, leaves);
}

}  // namespace jo
