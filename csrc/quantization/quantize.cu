// A thread block takes a tile. Each thread keeps eight runs of eight elements in registers, from the load to the store.
// For both copies its runs lie one above the other, so it transposes them by reading its registers in another order.
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/quantization/quantize.h"

namespace jo {
namespace quantize {
namespace {

constexpr int kRun = 8, kRunShift = 3, kThreads = (1 << kTileShift) / (kRun * kRun);

enum class Mode { kOneCopy, kBothCopies, kFake };

using Run = float[kRun];

struct Place {
  int row, column;
};

// Runs follow each other through the tile, thread by thread. So do the lanes that share a block.
struct InOrder {
  static constexpr int kLaneStep = 1, kLaneShift = 5;
  int column_shift;

  __device__ Place operator()(int run) const {
    const int start = (run * kThreads + threadIdx.x) * kRun;
    return {start >> column_shift, start & ((1 << column_shift) - 1)};
  }
};

// A warp has 4 x 8 squares of 8 x 8 elements, so that it fills whole sectors of memory in either direction.
template <bool kTransposed>
struct InSquares {
  static constexpr int kLaneStep = kTransposed ? 8 : 1, kLaneShift = kTransposed ? 2 : 3;

  __device__ Place operator()(int run) const {
    const int down = (WarpNumber() / 2 * 4 + Lane() / 8) * kRun, across = (WarpNumber() % 2 * 8 + Lane() % 8) * kRun;
    return kTransposed ? Place{across + run, down} : Place{down + run, across};
  }
};

// How many elements of a run lie in the matrix. It may be negative, or more than a run.
__device__ int Inside(const Tile& tile, Place place) { return place.row < tile.rows ? tile.columns - place.column : 0; }

// Elements outside the matrix read as 0.
template <typename T, typename Layout>
__device__ void Load(const Params& params, const Tile& tile, Layout layout, const T* x, Run (&runs)[kRun]) {
  using Vector = Pack<T>;
  constexpr int kWidth = sizeof(Vector) / sizeof(T);
  const auto address = [&](Place place) { return x + tile.Position(params, place.row, place.column); };
  if (params.copies[0].columns % kRun != 0 || !Vector::IsAligned(x)) {
#pragma unroll
    for (int run = 0; run < kRun; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        runs[run][i] = Widen(i < Inside(tile, layout(run)) ? address(layout(run))[i] : T{});
    }
    return;
  }
  Vector vectors[kRun][kRun / kWidth] = {};
#pragma unroll
  for (int run = 0; run < kRun; ++run) {
#pragma unroll
    for (int i = 0; i < kRun; i += kWidth) {
      if (Inside(tile, layout(run)) > 0) vectors[run][i / kWidth] = Vector::Load(address(layout(run)) + i);
    }
  }
#pragma unroll
  for (int run = 0; run < kRun; ++run) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) runs[run][i] = vectors[run][i / kWidth][i % kWidth];
  }
}

struct Table {
  uint32_t maxima[kMaxSlots];
  Scale scales[kMaxSlots];
};

// The scale of a block, which is read if it is given, and otherwise made and stored.
__device__ Scale ScaleOf(const Params& params, const Tile& tile, int64_t block, uint32_t magnitude) {
  const Copy& copy = params.copies[tile.copy];
  if (params.rule == ScaleRule::kGiven) return GivenScale(copy, tile.item, block);
  const StoredScale scale = ScaleFor(params.rule, LargestOf(params.type), magnitude, params.factors[tile.item]);
  WithScaleCodes(params.rule, copy, tile.item, [&](auto* codes) { codes[block] = scale.code; });
  return scale.value;
}

// Fills the table with the scales of the tile's blocks. Every thread must call it.
template <typename Layout>
__device__ void Settle(const Params& params, const Tile& tile, Layout layout, const Run (&runs)[kRun], Table& table) {
  const Slots slots(params, tile);
  const bool reports = params.amax && tile.copy == 0;
  if (params.rule != ScaleRule::kGiven || reports) {
    for (int slot = threadIdx.x; slot < slots.count; slot += kThreads) table.maxima[slot] = 0;
    __syncthreads();
    uint32_t maxima[kRun] = {};
#pragma unroll
    for (int run = 0; run < kRun; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) maxima[run] = Max(maxima[run], Magnitude(runs[run][i]));
    }
    const int lanes = 1 << Min(slots.column_shift - kRunShift, +Layout::kLaneShift);  // that share a row of a block
    for (int step = Layout::kLaneStep; step < lanes * Layout::kLaneStep; step *= 2) {
#pragma unroll
      for (int run = 0; run < kRun; ++run)
        maxima[run] = Max(maxima[run], __shfl_xor_sync(kAllLanes, maxima[run], step));
    }
#pragma unroll
    for (int run = 0; run < kRun; ++run) {
      const Place place = layout(run);
      if ((Lane() / Layout::kLaneStep & (lanes - 1)) == 0 && place.row < tile.rows) {
        atomicMax(&table.maxima[slots.Of(place.row, place.column)], maxima[run]);
      }
    }
    __syncthreads();
  }
  uint32_t amax = 0;
  for (int slot = threadIdx.x; slot < slots.count; slot += kThreads) {
    const uint32_t magnitude = params.rule != ScaleRule::kGiven || reports ? table.maxima[slot] : 0;
    if (slots.IsInside(tile, slot))
      table.scales[slot] = ScaleOf(params, tile, slots.Block(params, tile, slot), magnitude);
    amax = Max(amax, magnitude);
  }
  if (reports && WarpNumber() * kWarpSize < slots.count) {
    RaiseByWarp(params.amax + tile.item, amax);
  }
  __syncthreads();
}

// The codes of a run, a byte for each.
template <typename T, bool kRandom>
__device__ uint64_t Codes(const Run& run, float multiplier, const uint32_t (&draws)[kRun]) {
  uint32_t halves[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const float first = Scaled(run[i], multiplier), second = Scaled(run[i + 1], multiplier);
    const uint32_t pair = kRandom ? RandomCode<T>(first, draws[i]) | RandomCode<T>(second, draws[i + 1]) << 8
                                  : NarrowSaturatedPair<T>(first, second);
    halves[i / 4] |= pair << i % 4 * 8;
  }
  return uint64_t{halves[1]} << 32 | halves[0];
}

__device__ __noinline__ void StoreBytes(uint8_t* to, uint64_t bytes, int count) {
  for (int i = 0; i < count; ++i) to[i] = bytes >> 8 * i;
}

__device__ void StoreCodes(const Copy& copy, int64_t start, int count, uint64_t codes) {
  if (copy.packed) {
    const uint64_t pairs = codes | codes >> 4;
    codes = __byte_perm(pairs, pairs >> 32, 0x6420);
  }
  uint8_t* to = static_cast<uint8_t*>(copy.values) + (start >> copy.packed);
  const bool whole = count >= kRun && (reinterpret_cast<uintptr_t>(to) & (kRun - 1) >> copy.packed) == 0;
  if (!whole) return StoreBytes(to, codes, Min(count, +kRun) >> copy.packed);
  if (copy.packed) return BitCast<Pack<uint8_t, 4>>(static_cast<uint32_t>(codes)).Store(to);
  BitCast<Pack<uint8_t, 8>>(codes).Store(to);
}

template <typename T>
__device__ void StoreFloats(T* to, int count, const Run& run) {
  using Vector = Pack<T>;
  constexpr int kWidth = sizeof(Vector) / sizeof(T);
  const bool whole = count >= kRun && Vector::IsAligned(to);
#pragma unroll
  for (int first = 0; first < kRun; first += kWidth) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      vector.values[i] = Narrow<T>(run[first + i]);
      if (!whole && first + i < count) to[first + i] = vector.values[i];
    }
    if (whole) vector.Store(to + first);
  }
}

template <Mode kMode, bool kRandom, typename Layout>
__device__ void Convert(const Params& params, const Tile& tile, Layout layout, Run (&runs)[kRun], Table& table) {
  Settle(params, tile, layout, runs, table);
  const Slots slots(params, tile);
  const Copy& copy = params.copies[tile.copy];
  const RandomKey key = kRandom ? RandomKey::Load(params.key[tile.item], params.key_length) : RandomKey{};
  const uint64_t origin = kRandom ? tile.Origin(params) : 0;
  const float tensor_scale = kMode == Mode::kFake ? tile.TensorScale(params) : 1;
#pragma unroll
  for (int run = 0; run < kRun; ++run) {
    const Place place = layout(run);
    const int count = Inside(tile, place);
    if (count <= 0) continue;
    const Scale scale = table.scales[slots.Of(place.row, place.column)];
    const int64_t position = tile.Position(params, place.row, place.column), start = tile.ItemStart(params) + position;
    uint32_t draws[kRun] = {};
    if constexpr (kRandom) DrawEight(key, origin + position, draws);
    uint64_t codes;
    WithValueType(params.type, [&](auto zero) {
      using T = decltype(zero);
      codes = Codes<T, kRandom>(runs[run], scale.multiplier, draws);
      if constexpr (kMode == Mode::kFake) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          runs[run][i] = ScaledBack(Widen(T{static_cast<uint8_t>(codes >> 8 * i)}), scale.scale, tensor_scale);
        }
      }
    });
    if constexpr (kMode == Mode::kFake) {
      params.x.whole.Visit([&](const auto* like) {
        StoreFloats(static_cast<std::decay_t<decltype(*like)>*>(copy.values) + start, count, runs[run]);
      });
    } else {
      StoreCodes(copy, start, count, codes);
    }
  }
}

template <Mode kMode, bool kRandom>
__global__ void __launch_bounds__(kThreads, 2)
    QuantizeKernel(const __grid_constant__ Params params, const Tiles tiles) {
  __shared__ Table tables[kMode == Mode::kBothCopies ? 2 : 1];
  const Tile tile = tiles[blockIdx.x];
  const auto layout = [&] {
    if constexpr (kMode == Mode::kBothCopies) {
      return InSquares<false>{};
    } else {
      return InOrder{tile.column_shift};
    }
  }();
  Run runs[kRun];
  params.x[tile.item].Visit([&](const auto* x) { Load(params, tile, layout, x, runs); });
  Convert<kMode, kRandom>(params, tile, layout, runs, tables[0]);
  if constexpr (kMode == Mode::kBothCopies) {
    Run columns[kRun];
#pragma unroll
    for (int i = 0; i < kRun * kRun; ++i) columns[i / kRun][i % kRun] = runs[i % kRun][i / kRun];
    Convert<kMode, kRandom>(params, tile.Transposed(), InSquares<true>{}, columns, tables[1]);
  }
}

template <bool kRandom>
auto KernelFor(const Params& params) {
  if (params.both) return QuantizeKernel<Mode::kBothCopies, kRandom>;
  return params.fake ? QuantizeKernel<Mode::kFake, kRandom> : QuantizeKernel<Mode::kOneCopy, kRandom>;
}

}  // namespace

void Quantize(CudaStream stream, const Params& params) {
  if (params.amax) CheckCuda(cudaMemsetAsync(params.amax, 0, params.batch * sizeof(uint32_t), stream.handle));
  const Tiles tiles(params, kTileShift, /*width_shift=*/9);
  Launch(stream, {tiles.count(), kThreads}, params.key ? KernelFor<true>(params) : KernelFor<false>(params), params,
         tiles);
}

}  // namespace quantize
}  // namespace jo
