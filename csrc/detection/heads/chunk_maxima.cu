// The maximum of each chunk of a head's scores, or the best class of each box, on the GPU.
// Strategy: a warp reads whole chunks, 16 bytes a lane, and reduces each to its maximum with shuffles.
// Bound: reading the scores, whatever their values.
#include "csrc/common/launch.cuh"
#include "csrc/detection/heads/chunk_maxima.h"
#include "csrc/detection/heads/score_packs.cuh"

namespace jo {
namespace {

constexpr int kThreads = 256, kPacksPerThread = 4, kTilePacks = kThreads * kPacksPerThread;

// Nothing here depends on the type of the arithmetic.
struct ChunkMaximaParams {
  struct Level {
    const void* scores;
    BatchMap offset;
    int pairs, first_tile;
    Maxima maxima;
  };

  HeadOptions options;
  Operand<bool> valid;
  Scratch scratch;
  Divisor tiles;  // of an item
  Level levels[kMaxLevels];
};

// With `kMasked`, pairs that take no part are left out, or a background class would be the maximum of every chunk.
template <typename Stored, bool kMasked>
__global__ __launch_bounds__(kThreads) void MaximaKernel(const __grid_constant__ ChunkMaximaParams params) {
  using Packs = ScorePacks<Stored>;
  int item = blockIdx.x, number = 0;
  const int tile = params.tiles.Take(item);
  while (number + 1 < params.options.num_levels && tile >= params.levels[number + 1].first_tile) ++number;
  const auto& level = params.levels[number];
  const Packs packs(static_cast<const Stored*>(level.scores) + level.offset(item), level.pairs);
  const int start = (tile - level.first_tile) * kTilePacks;
  const int first = start + threadIdx.x / kWarpSize * kWarpSize * kPacksPerThread + threadIdx.x % kWarpSize;

  Pack<Stored> loaded[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) loaded[i] = packs.template Load<true>(first + i * kWarpSize);

  Wide<Stored> best[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    unsigned absent = 0;
    if constexpr (kMasked) {
      const int pack = first + i * kWarpSize, length = pack < packs.count() ? Packs::kWidth : 0;
      const int classes = params.options.classes.value();
      const bool* valid = params.valid[item];
      int box = length > 0 ? packs.FirstOf(pack) : 0;
      // Each step takes the part of the pack that belongs to one box.
      for (int row = -params.options.classes.Take(box); row < length; row += classes, ++box) {
        const int background = row + params.options.background_class;
        if (params.options.background_class >= 0 && background >= 0 && background < length) absent |= 1u << background;
        if (valid && !valid[box]) absent |= (1u << Min(row + classes, length)) - (1u << Max(row, 0));
      }
    }
    best[i] = NAN;
#pragma unroll
    for (int j = 0; j < Packs::kWidth; ++j) {
      if (!(absent >> j & 1)) best[i] = fmax(best[i], loaded[i][j]);
    }
  }

  const int lanes = 1 << level.maxima.shift;  // of a chunk
  for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) best[i] = fmax(best[i], __shfl_xor_sync(kAllLanes, best[i], step));
  }
  const int padded = CeilDiv(level.maxima.size, Packs::kWidth) * Packs::kWidth;  // to whole packs
  auto* maxima = reinterpret_cast<Stored*>(level.maxima.In(params.scratch.data + item * params.scratch.bytes));
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const int chunk = (first + i * kWarpSize) >> level.maxima.shift;
    if ((threadIdx.x & (lanes - 1)) == 0 && chunk < padded) maxima[chunk] = Narrow<Stored>(best[i]);
  }
}

// `2^shift` lanes share a box.
template <typename Stored>
__global__ __launch_bounds__(kThreads) void BestClassKernel(const __grid_constant__ ChunkMaximaParams params, int shift,
                                                            Region<char> scores, Region<int> labels) {
  using Key = RankKey<Wide<Stored>>;
  int item = blockIdx.x;
  const int box = params.tiles.Take(item) * (kThreads >> shift) + (threadIdx.x >> shift);
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  const auto& level = params.levels[0];
  Key best = Key::AfterAll();
  if (box < labels.size && (!params.valid || params.valid[item][box])) {
    const Stored* row = static_cast<const Stored*>(level.scores) + level.offset(item);
    best = BestClass<Wide<Stored>>(params.options, row + box * params.options.classes.value(), lane, lanes);
  }
  for (int step = 1; step < lanes; step *= 2) best = Earlier(best, ShuffleXor(best, step));
  if (lane > 0 || box >= labels.size) return;
  char* scratch = params.scratch.data + item * params.scratch.bytes;
  reinterpret_cast<Stored*>(scores.In(scratch))[box] = Narrow<Stored>(best.dropped() ? NAN : Key::ScoreOf(best.order));
  labels.In(scratch)[box] = best.index;
}

template <typename T, typename Stored>
void FindChunkMaximaAs(CudaStream stream, const HeadParams<T>& head, const HeadPlan<T>& plan) {
  ChunkMaximaParams params = {head.options, head.valid, head.scratch};
  int tiles = 0;
  for (int i = 0; i < head.options.num_levels; ++i) {
    const FloatOperand<T>& scores = head.levels[i].scores;
    params.levels[i] = {scores.whole.data, scores.offset, head.Pairs(i), tiles, plan.maxima[i]};
    tiles += CeilDiv(plan.maxima[i].size, kTilePacks >> plan.maxima[i].shift);
  }
  int shift = 0;
  if (head.options.best_class_only) {
    constexpr int kClassesPerLane = 8;
    while (1 << shift < kWarpSize && 2 * kClassesPerLane << shift <= head.options.classes.value()) ++shift;
    tiles = CeilDiv(plan.best_labels.size, kThreads >> shift);
  }
  if (tiles == 0) return;
  params.tiles = Divisor(tiles);
  const Grid grid = {int64_t{head.batch} * tiles, kThreads};
  if (head.options.best_class_only) {
    Launch(stream, grid, BestClassKernel<Stored>, params, shift, plan.best_scores, plan.best_labels);
  } else if (head.valid || head.options.background_class >= 0) {
    Launch(stream, grid, MaximaKernel<Stored, true>, params);
  } else {
    Launch(stream, grid, MaximaKernel<Stored, false>, params);
  }
}

}  // namespace

template <typename T>
void FindChunkMaxima(CudaStream stream, const HeadParams<T>& params, const HeadPlan<T>& plan) {
  params.levels[0].scores.whole.Visit([&](const auto* scores) {
    FindChunkMaximaAs<T, std::remove_cv_t<std::remove_pointer_t<decltype(scores)>>>(stream, params, plan);
  });
}

template void FindChunkMaxima(CudaStream, const HeadParams<float>&, const HeadPlan<float>&);
template void FindChunkMaxima(CudaStream, const HeadParams<double>&, const HeadPlan<double>&);

}  // namespace jo
