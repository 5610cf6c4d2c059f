// One copy on the GPU. A thread block takes a tile. Where a block of the matrix lies within a warp, its scale comes
// from shuffles. Larger blocks meet in a table in shared memory.
#include "csrc/quantization/encode.cuh"

namespace jo {
namespace quantize {
namespace {

constexpr int kRun = InOrder::kRun, kRuns = InOrder::kRuns;

struct Table {
  uint32_t maxima[kMaxSlots];
  Scale scales[kMaxSlots];
};

// Finds the scale of each run from its largest magnitude, and stores the scales' codes. Every thread must call it.
__device__ __forceinline__ void FindScales(const Params& params, const Tile& tile, uint32_t (&maxima)[kRuns],
                                           Scale (&scales)[kRuns]) {
  __shared__ Table table;
  const auto each_run = [&](auto body) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Place place = InOrder::At(tile, run);
      body(run, place, place.Inside(tile) > 0);
    }
  };
  const TileScales of_tile(params, tile);
  if (params.rule == ScaleRule::kGiven) {
    return each_run([&](int run, Place place, bool inside) { scales[run] = of_tile.Given(inside ? place : Place{}); });
  }

  const Slots slots(params, tile);
  const int wanted = 1 << (slots.column_shift - kGroupShift), lanes = Min(wanted, +kWarpSize);
  const bool leads = (Lane() & (lanes - 1)) == 0;  // the lanes that share a row of a block
  for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
    for (uint32_t& most : maxima) most = Max(most, __shfl_xor_sync(kAllLanes, most, step));
  }
  if (slots.row_shift == 0 && wanted <= kWarpSize) {
    return of_tile.WithMaker([&](auto make) {
      each_run([&](int run, Place place, bool inside) { scales[run] = make(place, maxima[run], leads && inside); });
    });
  }

  const auto slot_of = [&](Place place) { return slots.Of(place.row, place.column); };
  for (int slot = threadIdx.x; slot < slots.count; slot += kThreads) table.maxima[slot] = 0;
  __syncthreads();
  each_run([&](int run, Place place, bool inside) {
    if (leads && inside) atomicMax(&table.maxima[slot_of(place)], maxima[run]);
  });
  __syncthreads();
  of_tile.WithMaker([&](auto make) {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots.count; slot += kThreads) {
      table.scales[slot] = make({slots.Row(slot), slots.Column(slot)}, table.maxima[slot], slots.IsInside(tile, slot));
    }
  });
  __syncthreads();
  each_run([&](int run, Place place, bool) { scales[run] = table.scales[slot_of(place)]; });
}

template <int kBytes>
__device__ __noinline__ void StoreAnywhere(uint8_t* to, Pack<uint8_t, kBytes> bytes, int count) {
  if (count >= kBytes) return bytes.StoreInPieces(to);
#pragma unroll
  for (int i = 0; i < kBytes; ++i) {
    if (i < count) to[i] = bytes.values[i];
  }
}

template <typename T>
__device__ void StoreFloats(T* to, int count, const float (&run)[kRun]) {
  using Vector = Pack<T>;
  constexpr int kWidth = sizeof(Vector) / sizeof(T);
  const bool whole = count >= kRun && Vector::IsAligned(to);
#pragma unroll
  for (int first = 0; first < kRun; first += kWidth) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector.values[i] = Narrow<T>(run[first + i]);
    if (whole) {
      vector.StoreForReuse(to + first);
    } else {
      StoreAnywhere(reinterpret_cast<uint8_t*>(to + first), BitCast<Pack<uint8_t>>(vector),
                    Min(count - first, kWidth) * static_cast<int>(sizeof(T)));
    }
  }
}

// Writes the tile, and returns the largest magnitude among this thread's elements.
template <bool kFake, bool kRandom, typename T>
__device__ uint32_t Convert(const Params& params, const Tile& tile, const Runs<T, kRun>& runs) {
  uint32_t maxima[kRuns], amax = 0;
  Scale scales[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) amax = Max(amax, maxima[run] = runs.Largest(run));
  FindScales(params, tile, maxima, scales);

  const Copy& copy = params.copies[0];
  const Encoder<kRandom, InOrder> encoder(params, tile);
  const float tensor_scale = kFake ? tile.TensorScale(params) : 1;
  const int64_t start = tile.Start(params);
  const bool aligned = HasAlignedRuns(copy, kRun);

  const auto convert = [&](bool whole, const auto& with_type) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Place place = InOrder::At(tile, run);
      const int count = whole ? kRun : place.Inside(tile);
      if (count <= 0) continue;
      const Scale scale = scales[run];
      const int64_t offset = place.Offset(copy);
      const auto store_words = [&](const auto& words, int shift) {
        uint8_t* const to = static_cast<uint8_t*>(copy.values) + ((start + offset) >> shift);
        if (whole || aligned) return words.Store(to);
        StoreAnywhere(to, BitCast<Pack<uint8_t, sizeof words>>(words), count >> shift);
      };
      float values[kRun];
      encoder.Encode(runs, run, offset, scale.multiplier, with_type, [&](auto zero, const auto& codes) {
        const bool packed = std::is_same_v<decltype(zero), Float4E2M1> && copy.packed;
        if constexpr (!kFake) packed ? store_words(InPairs(codes), 1) : store_words(codes, 0);
#pragma unroll
        for (int i = 0; kFake && i < kRun; ++i) {
          const decltype(zero) code = {static_cast<uint8_t>(codes.values[i / 4] >> i % 4 * 8)};
          values[i] = ScaledBack(Widen(code), scale.scale, tensor_scale);
        }
      });

      const auto store = [&](const auto* like) {
        StoreFloats(static_cast<std::decay_t<decltype(*like)>*>(copy.values) + start + offset, count, values);
      };
      if constexpr (kFake && kRandom) params.x.whole.Visit(store);
      if constexpr (kFake && !kRandom) store(static_cast<const T*>(nullptr));
    }
  };

  // Most tiles are whole, and need no test for each run.
  if constexpr (!kFake && !kRandom) {
    if (aligned && tile.IsWhole()) {
      WithValueType(params.type, [&](auto zero) { convert(true, [zero](auto body) { body(zero); }); });
      return amax;
    }
  }
  convert(false, [&](auto body) { WithValueType(params.type, body); });
  return amax;
}

template <bool kFake, bool kRandom, typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2
                                            : kFake        ? 3
                                                           : 4)
    QuantizeKernel(const __grid_constant__ Params params, const Tiles tiles) {
  const Tile tile = tiles[blockIdx.x];
  const uint32_t amax = Convert<kFake, kRandom>(params, tile, LoadRuns<kRandom, InOrder, T>(params, tile));
  if (params.amax) RaiseByBlock<kThreads>(params.amax + tile.item, amax);
}

}  // namespace

void Quantize(CudaStream stream, const Params& params) {
  if (params.amax) CheckCuda(cudaMemsetAsync(params.amax, 0, params.batch * sizeof(uint32_t), stream.handle));
  const Tiles tiles(params, kTileShift, /*width_shift=*/9);
  if (params.both) return QuantizeBoth(stream, params, tiles);
  WithHeldType(params, [&](auto random, auto zero) {
    using T = decltype(zero);
    const auto kernel = params.fake ? QuantizeKernel<true, random, T> : QuantizeKernel<false, random, T>;
    Launch(stream, {tiles.count(), kThreads}, kernel, params, tiles);
  });
}

}  // namespace quantize
}  // namespace jo
