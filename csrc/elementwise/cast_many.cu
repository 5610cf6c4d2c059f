// A launch takes as many leaves as its parameters hold. A thread block finds its leaf by bisection.
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/elementwise/cast_many.h"

namespace jo {
namespace {

constexpr int kThreads = 256, kRun = 8, kSpan = kThreads * kRun;
constexpr int kChunk = 4 * kSpan;  // a thread takes several runs, which share the cost of the bisection
constexpr int kMaxLeaves = 100;    // which keeps the kernel's parameters within 4 KiB

struct Group {
  Leaf leaves[kMaxLeaves];
  int starts[kMaxLeaves];  // the first thread block of each
  int count;
  int64_t first;  // the number of the first leaf
};

// The bits of a run as they lie in memory. They are taken apart later, so that no load waits for another.
struct Raw {
  uint4 vectors[2];
};

__device__ Raw LoadRun(Element element, const void* data, int64_t first) {
  const char* from = static_cast<const char*>(data) + first * element.bytes;
  Raw raw = {};
  if (element.bytes == 1) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(from);
    raw.vectors[0].x = bytes.x, raw.vectors[0].y = bytes.y;
  } else {
    raw.vectors[0] = *reinterpret_cast<const uint4*>(from);
  }
  if (element.bytes == 4) raw.vectors[1] = reinterpret_cast<const uint4*>(from)[1];
  return raw;
}

__device__ void Unpack(Element element, const Raw& raw, float (&values)[kRun]) {
  uint32_t words[kRun];
  WithBits<4>(element.bytes, [&](auto zero) {
    decltype(zero) stored[kRun];
    memcpy(stored, &raw, sizeof stored);
    Transform(Count<kRun>(), words, [](auto bits) -> uint32_t { return bits; }, +stored);
  });
  Decode(Count<kRun>(), element, words, values);
}

__device__ void StoreRun(Element element, void* data, int64_t first, const uint32_t (&words)[kRun]) {
  WithBits<4>(element.bytes, [&](auto zero) {
    using Stored = decltype(zero);
    constexpr int kWidth = sizeof(Stored) == 4 ? 4 : kRun;
#pragma unroll
    for (int i = 0; i < kRun; i += kWidth) {
      Pack<Stored, kWidth> pack;
      Transform(Count<kWidth>(), pack.values, [](uint32_t word) -> Stored { return word; }, words + i);
      pack.Store(static_cast<Stored*>(data) + first + i);
    }
  });
}

__device__ float LoadOne(Element element, const void* data, int64_t index) {
  uint32_t word;
  float value;
  WithBits<4>(element.bytes, [&](auto zero) { word = static_cast<const decltype(zero)*>(data)[index]; });
  Decode(Count<1>(), element, &word, &value);
  return value;
}

template <bool kRandom>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(kThreads, 6))
    CastManyKernel(const __grid_constant__ Group group, const LeafCast cast,
                   const RealCast<uint32_t, kRandom> functor) {
  int number = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (number + step < group.count && group.starts[number + step] <= blockIdx.x) number += step;
  }
  const Leaf leaf = group.leaves[number];
  const RandomKey key = kRandom ? cast.Key(group.first + number) : RandomKey{};
  const int64_t chunk = int64_t{blockIdx.x - group.starts[number]} * kChunk, end = Min(chunk + kChunk, leaf.size);
  const bool aligned =
      Pack<char>::IsAligned(leaf.x) && Pack<char>::IsAligned(leaf.update) && Pack<char>::IsAligned(leaf.result);
  const int64_t end_of_runs = aligned ? end & -kRun : chunk;

  for (int64_t index = end_of_runs + threadIdx.x; index < end; index += kThreads) {
    float value = LoadOne(cast.from, leaf.x, index);
    if (cast.adds) value += LoadOne(cast.update, leaf.update, index);
    const uint32_t inputs[2][1] = {{BitCast<uint32_t>(value)}, {kRandom ? Philox(key, index / 4)[index % 4] : 0}};
    uint32_t word;
    functor(Count<1>(), inputs, &word);
    WithBits<4>(cast.to.bytes, [&](auto zero) { static_cast<decltype(zero)*>(leaf.result)[index] = word; });
  }

#pragma unroll 1
  for (int64_t first = chunk + threadIdx.x * kRun; first < end_of_runs; first += kSpan) {
    const Raw x = LoadRun(cast.from, leaf.x, first),
              update = cast.adds ? LoadRun(cast.update, leaf.update, first) : Raw{};
    float values[kRun], updates[kRun];
    uint32_t inputs[2][kRun], words[kRun];
    if constexpr (kRandom) DrawEight(key, first, inputs[1]);
    Unpack(cast.from, x, values);
    if (cast.adds) {
      Unpack(cast.update, update, updates);
      Transform(Count<kRun>(), values, [](float a, float b) { return a + b; }, +values, +updates);
    }
    memcpy(inputs[0], values, sizeof values);
    functor(Count<kRun>(), inputs, words);
    StoreRun(cast.to, leaf.result, first, words);
  }
}

template <bool kRandom>
void Run(CudaStream stream, const LeafCast& cast, const std::vector<Leaf>& leaves) {
  for (size_t first = 0; first < leaves.size();) {
    Group group = {};
    group.first = first;
    int64_t blocks = 0;
    for (; first < leaves.size() && group.count < kMaxLeaves && blocks < INT32_MAX / 2; ++first, ++group.count) {
      group.leaves[group.count] = leaves[first], group.starts[group.count] = blocks;
      blocks += CeilDiv(leaves[first].size, kChunk);
    }
    Launch(stream, {blocks, kThreads}, CastManyKernel<kRandom>, group, cast, cast.Functor<kRandom>());
  }
}

}  // namespace

void CastMany(CudaStream stream, const LeafCast& cast, const std::vector<Leaf>& leaves) {
  cast.rounding == Rounding::kStochastic ? Run<true>(stream, cast, leaves) : Run<false>(stream, cast, leaves);
}

}  // namespace jo
