// Both copies on the GPU. A thread block takes a square tile, and each thread a square of it. The largest magnitudes of
// all runs meet in shared memory, where each half of the block makes the scales of one copy. The transposed codes pass
// through there too, so that they leave in whole lines.
// Bound: L2. A tile has only a few bytes of each row of scales, and each such part of a sector is a request.
#include "csrc/quantization/encode.cuh"

namespace jo {
namespace quantize {
namespace {

using Rowwise = InSquares<false>;
using Colwise = InSquares<true>;
constexpr int kSide = 1 << kSquareShift, kRun = Rowwise::kRun, kAcross = Rowwise::kAcross;

using Codes = Pack<uint32_t, kRun / 4>;  // a byte for each element of a run

// A value for each run of a thread's square.
template <typename T>
struct alignas(16) OfRuns {
  T values[kRun];
};

// A number for each row of a tile. Its padding moves the next column to other banks.
template <typename T>
struct alignas(16) Column {
  T rows[kSide + 4];

  __device__ OfRuns<T>& From(int row) { return reinterpret_cast<OfRuns<T>&>(rows[row]); }
};

struct Shared {
  Column<float> multipliers[2][kSide >> kGroupShift];  // for each copy, and each column of blocks
  union {
    Column<uint32_t> maxima[2][kAcross];          // for each column of runs
    uint8_t codes[kAcross][kRun * kSide + kRun];  // for each row of squares, with padding
  };

  __device__ Codes& CodesFrom(Place first, int run) {
    return reinterpret_cast<Codes&>(codes[first.row / kRun][run * kSide + first.column]);
  }
};

// Posts the largest magnitude of each run, or of a thread's runs that share a block.
template <typename Layout>
__device__ void PostMaxima(const Params& params, const Tile& tile, OfRuns<uint32_t> maxima, Shared& shared) {
  auto& own = maxima.values;
#pragma unroll
  for (int shift = 0; 1 << shift < kRun; ++shift) {
    if (shift == params.block_row_shift) break;
#pragma unroll
    for (int run = 0; run < kRun; ++run) own[run] = Max(own[run], own[run ^ 1 << shift]);
  }
  const Place place = Layout::At(tile, 0);
  shared.maxima[Layout::kTransposed][place.column / kRun].From(place.row) = maxima;
}

// Finds a multiplier for each row of each block, and stores the scales' codes. Every thread must call it.
__device__ __forceinline__ void FindScales(const Params& params, const Tile& rowwise, Shared& shared) {
  static_assert(kThreads == 2 * kSide);
  const Tile tile = threadIdx.x < kSide ? rowwise : rowwise.Transposed();
  const Slots slots(params, tile);
  const unsigned own = threadIdx.x % kSide, across = own & ((1 << slots.across_shift) - 1);
  const int column = across << slots.column_shift, width = 1 << slots.column_shift, height = 1 << slots.row_shift;
  Column<uint32_t>* const maxima = &shared.maxima[tile.copy][column / kRun];
  float* const multipliers = shared.multipliers[tile.copy][across].rows;

  // A thread stays in one column of blocks.
  Tile strip = tile;
  column < tile.columns ? strip.first_column += column : strip.rows = 0;
  const TileScales scales(params, strip);
  const auto each_row = [&](auto body) {
#pragma unroll 1
    for (int row = own >> slots.across_shift; row < kSide; row += width) body(row, row < strip.rows);
  };
  const auto along = [&](int row) {
    uint32_t most = 0;
#pragma unroll 1
    for (const Column<uint32_t>* pair = maxima; pair < maxima + width / kRun; pair += 2) {
      most = Max(most, Max(pair[0].rows[row], pair[1].rows[row]));
    }
    return most;
  };
  const auto down = [&](int first) {
    uint32_t most = 0;
#pragma unroll 1
    for (int row = first; row < first + height; row += kRun) most = Max(most, maxima->rows[row]);
    return most;
  };

  if (params.rule == ScaleRule::kGiven) {
    return each_row([&](int row, bool inside) { multipliers[row] = scales.Given({inside ? row : 0, 0}).multiplier; });
  }
  const bool tall = height > kRun;
  if (tall) {
    each_row([&](int row, bool) { maxima->rows[row] = along(row); });
    __syncthreads();
  }
  scales.WithMaker([&](auto make) {
    each_row([&](int row, bool inside) {
      const int first = row & -height;
      multipliers[row] = make(Place{row, 0}, tall ? down(first) : along(first), inside && row == first).multiplier;
    });
  });
}

// Calls `use(run, codes)` for a thread's runs in one copy.
template <bool kRandom, typename Layout, typename T, typename Use>
__device__ void Encode(const Params& params, const Tile& tile, const Runs<T, kRun>& runs, Shared& shared,
                       const Use& use) {
  const Encoder<kRandom, Layout> encoder(params, tile);
  const Place first = Layout::At(tile, 0);
  const int across = first.column >> Slots(params, tile).column_shift;
  const OfRuns<float> multipliers = shared.multipliers[tile.copy][across].From(first.row);
  const auto encode = [&](const auto& with_type) {
#pragma unroll
    for (int run = 0; run < kRun; ++run) {
      const Place place = Layout::At(tile, run);
      if (kRandom && place.Inside(tile) <= 0) continue;
      encoder.Encode(runs, run, place.Offset(params.copies[tile.copy]), multipliers.values[run], with_type,
                     [&](auto, const Codes& codes) { use(run, codes); });
    }
  };
  if constexpr (kRandom) {  // the types share the code that draws
    encode([&](auto body) { WithValueType(params.type, body); });
  } else {
    WithValueType(params.type, [&](auto zero) { encode([zero](auto body) { body(zero); }); });
  }
}

// Writes a thread's square to a copy that has aligned runs. `codes_of(run)` gives a row of it.
template <typename CodesOf>
__device__ void WriteRuns(const Params& params, const Tile& tile, const CodesOf& codes_of) {
  const Copy& copy = params.copies[tile.copy];
  const Place first = Rowwise::At(tile, 0);
  const int rows = first.Inside(tile) > 0 ? tile.rows - first.row : 0;
  const auto write = [&](int shift, auto words) {
    uint8_t* to = static_cast<uint8_t*>(copy.values) + ((tile.Start(params) + first.Offset(copy)) >> shift);
#pragma unroll
    for (int run = 0; run < kRun; ++run, to += copy.columns >> shift) {
      if (run < rows) words(codes_of(run)).StoreForReuse(to);  // streaming stores are 3% slower here
    }
  };
  if (copy.packed) return write(1, [](const Codes& codes) { return InPairs(codes); });
  write(0, [](const Codes& codes) { return codes; });
}

// Writes the staged codes to a copy whose rows start anywhere. Runs at odd addresses would write each sector of memory
// in several parts. So a row's whole sectors go in vectors, and its two ends byte by byte in one store.
template <int kShift>
__device__ void WriteSectors(const Params& params, const Tile& tile, const Shared& shared) {
  constexpr int kSector = 32, kVector = sizeof(Pack<uint8_t>), kLanes = kSide / kVector;
  const Copy& copy = params.copies[tile.copy];
  uint8_t* const corner = static_cast<uint8_t*>(copy.values) + (tile.Start(params) >> kShift);
  const int64_t pitch = copy.columns >> kShift;
  const int bytes = tile.columns >> kShift;

  // A row has `head` bytes before its whole sectors, and `middle` in them. So has every 32nd row after it.
  const auto parts_of = [&](int row) {
    const int head = Min<int>(bytes, -reinterpret_cast<uintptr_t>(corner + row * pitch) % kSector);
    return int2{head, (bytes - head) & -kSector};
  };
  const auto each_row_like = [&](unsigned row, unsigned byte, auto write) {
    uint8_t* to = corner + row * pitch + byte;
#pragma unroll
    for (int down = 0; down < kSide; down += kSector, to += kSector * pitch) {
      if (row + down < tile.rows) write(to, shared.codes[row / kRun + down / kRun] + row % kRun * kSide);
    }
  };

  static_assert(kThreads / kLanes == kSector);
  const unsigned own_row = threadIdx.x / kLanes, own_byte = threadIdx.x % kLanes * kVector;
  if (const auto [head, middle] = parts_of(own_row); own_byte < middle) {
    const unsigned first = head + own_byte;
    each_row_like(own_row, first, [&](uint8_t* to, const uint8_t* codes) {
      const uint32_t* const words = reinterpret_cast<const uint32_t*>(codes) + (first << kShift) / 4;
      const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * first << kShift); };
      Pack<uint32_t> vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vector.values[i] = kShift ? InPairs(Codes{word(2 * i), word(2 * i + 1)}).values[0] : word(i);
      }
      vector.StoreForReuse(to);
    });
  }
#pragma unroll 1
  for (int row = WarpNumber(); row < kSector; row += kThreads / kWarpSize) {
    const auto [head, middle] = parts_of(row);
#pragma unroll 1
    for (int end = Lane(); end < bytes - middle; end += kWarpSize) {
      const unsigned i = end < head ? end : end + middle;
      each_row_like(row, i, [&](uint8_t* to, const uint8_t* codes) {
        *to = kShift ? codes[2 * i] | codes[2 * i + 1] << 4 : codes[i];
      });
    }
  }
}

template <bool kRandom, typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 4)
    QuantizeBothKernel(const __grid_constant__ Params params, const Tiles tiles) {
  __shared__ Shared shared;
  Tile tile = tiles[blockIdx.x];
  tile.row_shift = tile.column_shift = kSquareShift;  // as they are already, but the compiler cannot know
  Runs<T, kRun> runs = LoadRuns<kRandom, Rowwise, T>(params, tile);
  OfRuns<uint32_t> of_rows, of_columns;
  runs.FindLargest(of_rows.values, of_columns.values);
  PostMaxima<Rowwise>(params, tile, of_rows, shared);
  PostMaxima<Colwise>(params, tile, of_columns, shared);
  if (params.amax) {
    uint32_t amax = 0;
#pragma unroll
    for (uint32_t most : of_columns.values) amax = Max(amax, most);
    RaiseByBlock<kThreads>(params.amax + tile.item, amax);
  }
  __syncthreads();
  FindScales(params, tile, shared);
  __syncthreads();

  const Tile transposed = tile.Transposed();
  const Place own = Rowwise::At(tile, 0), mirrored = Colwise::At(tile, 0);
  Encode<kRandom, Colwise>(params, transposed, runs, shared,
                           [&](int run, Codes codes) { shared.CodesFrom(mirrored, run) = codes; });
  runs.Refresh(/*zero=*/params.fake);
  OfRuns<Codes> square = {};
  Encode<kRandom, Rowwise>(params, tile, runs, shared, [&](int run, Codes codes) { square.values[run] = codes; });

  const auto aligned = [&](const Tile& tile) { return HasAlignedRuns(params.copies[tile.copy], kRun); };
  const auto write_sectors = [&](const Tile& tile) {
    params.copies[tile.copy].packed ? WriteSectors<1>(params, tile, shared) : WriteSectors<0>(params, tile, shared);
  };
  if (aligned(tile)) WriteRuns(params, tile, [&](int run) { return square.values[run]; });
  __syncthreads();
  aligned(transposed) ? WriteRuns(params, transposed, [&](int run) { return shared.CodesFrom(own, run); })
                      : write_sectors(transposed);
  if (!aligned(tile)) {
    __syncthreads();
#pragma unroll
    for (int run = 0; run < kRun; ++run) shared.CodesFrom(own, run) = square.values[run];
    __syncthreads();
    write_sectors(tile);
  }
}

}  // namespace

void QuantizeBoth(CudaStream stream, const Params& params, const Tiles& tiles) {
  WithHeldType(params, [&](auto random, auto zero) {
    Launch(stream, {tiles.count(), kThreads}, QuantizeBothKernel<random, decltype(zero)>, params, tiles);
  });
}

}  // namespace quantize
}  // namespace jo
