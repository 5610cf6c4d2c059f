// A thread block takes a tile. Where a block of the matrix lies within a warp, its scale comes from shuffles. Larger
// blocks meet in a table in shared memory.
#include "csrc/quantization/runs.cuh"

namespace jo {
namespace quantize {
namespace {

enum class Mode { kOneCopy, kBothCopies, kFake };

struct Table {
  uint32_t maxima[kMaxSlots];
  Scale scales[kMaxSlots];
};

// The scales of a tile's blocks, by the place in it of one of their elements.
class TileScales {
 public:
  __device__ TileScales(const Params& params, const Tile& tile)
      : params_(params), across_(params.copies[tile.copy].blocks_across), largest_(LargestOf(params.type)) {
    const Copy& copy = params.copies[tile.copy];
    const int64_t corner = tile.Block(params, 0, 0);
    if (params.rule == ScaleRule::kGiven) given_ = copy.given[tile.item] + 2 * corner;
    if (params.factors) factors_[0] = params.factors[tile.item][0], factors_[1] = params.factors[tile.item][1];
    WithScaleCodes(params.rule, copy, tile.item, [&](auto* codes) { codes_ = codes + corner; });
  }

  __device__ Scale Given(Place place) const {
    return {__ldg(given_ + 2 * Block(place)), __ldg(given_ + 2 * Block(place) + 1)};
  }

  // Calls `use(make)`, where `make(place, magnitude, stores)` gives a scale and may store its code. That tests the rule
  // once for many scales.
  template <typename F>
  __device__ void WithMaker(const F& use) const {
    const auto with = [&](ScaleRule rule, auto code) {
      use([&](Place place, uint32_t magnitude, bool stores) {
        const StoredScale scale = ScaleFor(rule, largest_, magnitude, factors_);
        if (stores && codes_) __stcg(static_cast<decltype(code)*>(codes_) + Block(place), scale.code);
        return scale.value;
      });
    };
    if (params_.rule == ScaleRule::kExact) return with(ScaleRule::kExact, uint32_t{});
    if (params_.rule == ScaleRule::kCeil) return with(ScaleRule::kCeil, uint32_t{});
    if (params_.rule == ScaleRule::kNvfp4) return with(ScaleRule::kNvfp4, uint8_t{});
    with(params_.rule == ScaleRule::kMxCeil ? ScaleRule::kMxCeil : ScaleRule::kMxFloor, uint8_t{});
  }

 private:
  __device__ int64_t Block(Place place) const {
    return int64_t{place.row >> params_.block_row_shift} * across_ + (place.column >> params_.block_column_shift);
  }

  const Params& params_;
  int across_;
  float largest_, factors_[2] = {};
  const float* given_ = nullptr;
  void* codes_ = nullptr;
};

// Finds the scale of each run from its largest magnitude, and stores the scales' codes. Every thread must call it.
template <typename Layout, int kRuns>
__device__ void FindScales(const Params& params, const Tile& tile, uint32_t (&maxima)[kRuns], Scale (&scales)[kRuns]) {
  __shared__ Table table;
  const auto each_run = [&](auto body) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Place place = Layout::At(tile, run);
      body(run, place, place.Inside(tile) > 0);
    }
  };
  const TileScales of_tile(params, tile);
  if (params.rule == ScaleRule::kGiven) {
    return each_run([&](int run, Place place, bool inside) { scales[run] = of_tile.Given(inside ? place : Place{}); });
  }

  const Slots slots(params, tile);
  const int wanted = slots.column_shift - Layout::kRunShift, lanes = 1 << Min(wanted, +Layout::kLaneShift);
  const bool leads = (Lane() / Layout::kLaneStep & (lanes - 1)) == 0;  // the lanes that share a row of a block
  for (int step = Layout::kLaneStep; step < lanes * Layout::kLaneStep; step *= 2) {
#pragma unroll
    for (uint32_t& most : maxima) most = Max(most, __shfl_xor_sync(kAllLanes, most, step));
  }
  const bool in_warp = slots.row_shift == 0 && wanted <= Layout::kLaneShift;
  if (in_warp && std::is_same_v<Layout, InOrder>) {  // with shorter runs, too many lanes would repeat each scale
    return of_tile.WithMaker([&](auto make) {
      each_run([&](int run, Place place, bool inside) { scales[run] = make(place, maxima[run], leads && inside); });
    });
  }

  const auto slot_of = [&](Place place) { return slots.Of(place.row, place.column); };
  if (!in_warp) {
    for (int slot = threadIdx.x; slot < slots.count; slot += kThreads) table.maxima[slot] = 0;
    __syncthreads();
    each_run([&](int run, Place place, bool inside) {
      if (leads && inside) atomicMax(&table.maxima[slot_of(place)], maxima[run]);
    });
  } else if (leads) {
    each_run([&](int run, Place place, bool) { table.maxima[slot_of(place)] = maxima[run]; });
  }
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

// Short runs at odd addresses would write each sector of memory many times. So a square tile's codes meet in shared
// memory, and leave it a sector at a time.
class Stage {
  static constexpr int kSide = 1 << kSquareShift, kPitch = kSide + 8;

 public:
  static constexpr size_t kBytes = kSide * kPitch;

  __device__ static uint8_t* At(int row, int byte) {
    extern __shared__ __align__(16) uint8_t stage[];
    return stage + row * kPitch + byte;
  }

  // Every thread must call it. `start` is the place of the tile's corner in the copy.
  __device__ __noinline__ static void Write(const Copy& copy, int64_t start, int rows, int columns) {
    const int shift = copy.packed, bytes = columns >> shift;
    __syncthreads();
    for (int row = WarpNumber(); row < rows; row += kThreads / kWarpSize) {
      uint8_t* const to = static_cast<uint8_t*>(copy.values) + ((start + int64_t{row} * copy.columns) >> shift);
      const int first = Lane() - reinterpret_cast<uintptr_t>(to) % kWarpSize;
#pragma unroll
      for (int step = 0; step <= kSide; step += kWarpSize) {
        if (static_cast<unsigned>(first + step) < bytes) __stcg(to + first + step, *At(row, first + step));
      }
    }
    __syncthreads();
  }
};

JO_HOST_DEVICE bool HasAlignedRuns(const Copy& copy, int run) {
  return copy.columns % run == 0 && Pack<uint8_t>::IsAligned(copy.values);
}

// `codes` has a byte for each element.
template <typename V, bool kStaged, int kWords>
__device__ void StoreCodes(const Copy& copy, bool aligned, Place place, int64_t start, int count,
                           const Pack<uint32_t, kWords>& codes) {
  const auto store = [&](const auto& words, int shift) {
    uint8_t* const to = static_cast<uint8_t*>(copy.values) + (start >> shift);
    if (aligned) return words.Store(to);
    if constexpr (kStaged) {
      *reinterpret_cast<std::decay_t<decltype(words)>*>(Stage::At(place.row, place.column >> shift)) = words;
    } else {
      StoreAnywhere(to, BitCast<Pack<uint8_t, sizeof words>>(words), count >> shift);
    }
  };
  Pack<uint32_t, kWords / 2> pairs;
#pragma unroll
  for (int i = 0; i < kWords; i += 2) {
    const uint32_t low = codes.values[i], high = codes.values[i + 1];
    pairs.values[i / 2] = __byte_perm(low + (low >> 4), high + (high >> 4), 0x6420);
  }
  std::is_same_v<V, Float4E2M1>&& copy.packed ? store(pairs, 1) : store(codes, 0);
}

template <typename T, int kRun>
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

// Writes one copy of the tile, and returns the largest magnitude among this thread's elements.
template <Mode kMode, bool kRandom, typename Layout, typename T, int kRun>
__device__ uint32_t Convert(const Params& params, const Tile& tile, const Runs<T, kRun>& runs) {
  uint32_t maxima[Layout::kRuns], amax = 0;
  Scale scales[Layout::kRuns];
#pragma unroll
  for (int run = 0; run < Layout::kRuns; ++run) amax = Max(amax, maxima[run] = runs.template Largest<Layout>(run));
  FindScales<Layout>(params, tile, maxima, scales);

  const Copy& copy = params.copies[tile.copy];
  const RandomKey key = kRandom ? RandomKey::Load(params.key[tile.item], params.key_length) : RandomKey{};
  const uint64_t origin = kRandom ? tile.Origin(params) : 0;
  const float tensor_scale = kMode == Mode::kFake ? tile.TensorScale(params) : 1;
  const int64_t corner = tile.Position(params, 0, 0), start = tile.ItemStart(params) + corner;
  const bool aligned = HasAlignedRuns(copy, kRun);
  constexpr bool kStaged = kMode == Mode::kBothCopies;

  // `with_type(body)` calls `body` with a zero of the values' type.
  const auto convert = [&](bool whole, const auto& with_type) {
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const Place place = Layout::At(tile, run);
      const int count = whole ? kRun : place.Inside(tile);
      if (count <= 0) continue;
      const Scale scale = scales[run];
      const int64_t offset = int64_t{place.row} * copy.columns + place.column;
      float values[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = runs.template At<Layout>(run, i) * scale.multiplier;
      uint32_t draws[kRun / 8][8];
#pragma unroll
      for (int i = 0; kRandom && i < kRun; i += 8) DrawEight(key, origin + corner + offset + i, draws[i / 8]);

      with_type([&](auto zero) {
        using V = decltype(zero);
        const auto pair = [&](int i) {
          if constexpr (!kRandom) return NarrowSaturatedPair<V>(values[i], values[i + 1]);
          return RandomCode<V>(values[i], draws[i / 8][i % 8]) | RandomCode<V>(values[i + 1], draws[i / 8][i % 8 + 1])
                                                                     << 8;
        };
        Pack<uint32_t, kRun / 4> codes;
#pragma unroll
        for (int i = 0; i < kRun; i += 4) {
          const uint32_t four = __byte_perm(pair(i), pair(i + 2), 0x5410);
          codes.values[i / 4] = IsSpoiled(scale.multiplier) ? 0 : four;
        }
        if constexpr (kMode != Mode::kFake)
          StoreCodes<V, kStaged>(copy, whole || aligned, place, start + offset, count, codes);
#pragma unroll
        for (int i = 0; kMode == Mode::kFake && i < kRun; ++i) {
          values[i] =
              ScaledBack(Widen(V{static_cast<uint8_t>(codes.values[i / 4] >> i % 4 * 8)}), scale.scale, tensor_scale);
        }
      });

      const auto store = [&](const auto* like) {
        StoreFloats(static_cast<std::decay_t<decltype(*like)>*>(copy.values) + start + offset, count, values);
      };
      if constexpr (kMode == Mode::kFake && kRandom) params.x.whole.Visit(store);
      if constexpr (kMode == Mode::kFake && !kRandom) store(static_cast<const T*>(nullptr));
    }
  };

  // Most tiles are whole, and need no test for each run.
  if constexpr (kMode != Mode::kFake && !kRandom) {
    if (aligned && tile.rows == 1 << tile.row_shift && tile.columns == 1 << tile.column_shift) {
      WithValueType(params.type, [&](auto zero) { convert(true, [zero](auto body) { body(zero); }); });
      return amax;
    }
  }
  convert(false, [&](auto body) { WithValueType(params.type, body); });
  if (kStaged && !aligned) Stage::Write(copy, start, tile.rows, tile.columns);
  return amax;
}

// `T` is the type of the matrix. Random rounding is bound by its arithmetic, so it holds every type as floats.
template <Mode kMode, bool kRandom, typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4         ? 2
                                            : kMode == Mode::kFake ? 3
                                                                   : 4)
    QuantizeKernel(const __grid_constant__ Params params, const Tiles tiles) {
  using Layout = std::conditional_t<kMode == Mode::kBothCopies, InSquares<false>, InOrder>;
  const Tile tile = tiles[blockIdx.x];
  Runs<T, Layout::kRun> runs;
  const auto load = [&](const auto* x) { runs.template Load<Layout>(params, tile, x); };
  if constexpr (kRandom) {
    params.x[tile.item].Visit(load);
  } else {
    load(static_cast<const T*>(params.x[tile.item].data));
  }
  const uint32_t amax = Convert<kMode, kRandom, Layout>(params, tile, runs);
  if constexpr (kMode == Mode::kBothCopies) {
    runs.Refresh();
    Convert<kMode, kRandom, InSquares<true>>(params, tile.Transposed(), runs);
  }
  if (params.amax) RaiseByBlock<kThreads>(params.amax + tile.item, amax);
}

template <bool kRandom, typename T>
auto KernelFor(const Params& params) {
  if (params.both) return QuantizeKernel<Mode::kBothCopies, kRandom, T>;
  return params.fake ? QuantizeKernel<Mode::kFake, kRandom, T> : QuantizeKernel<Mode::kOneCopy, kRandom, T>;
}

}  // namespace

void Quantize(CudaStream stream, const Params& params) {
  if (params.amax) CheckCuda(cudaMemsetAsync(params.amax, 0, params.batch * sizeof(uint32_t), stream.handle));
  const Tiles tiles(params, kTileShift, /*width_shift=*/9);
  const auto nearest = [&](const auto* x) { return KernelFor<false, std::decay_t<decltype(*x)>>(params); };
  const auto kernel = params.key ? KernelFor<true, float>(params) : params.x.whole.Visit(nearest);
  const auto aligned = [&](int copy) { return HasAlignedRuns(params.copies[copy], InSquares<false>::kRun); };
  const bool staged = params.both && !(aligned(0) && aligned(1));
  Launch(stream, {tiles.count(), kThreads, staged ? Stage::kBytes : 0}, kernel, params, tiles);
}

}  // namespace quantize
}  // namespace jo
