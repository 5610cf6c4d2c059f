// A repeatable scatter: adds weighted rows of channels to squares of pixels, as a gather and with no atomics.
//
// The squares come sorted by cell, which is the pixel of their first tap, on one head of one map. A pixel is then a tap
// of just four cells: its own, and those to its left, above it and above to the left.
// Strategy: a team owns a pixel, reads those four lists side by side, and writes the pixel once. Lists differ widely in
//   length, so an earlier launch sums each whole chunk of a list, for all four taps at once. That also reads a row once
//   where the pixels would read it four times.
// Determinism: a list keeps the order of the points, and its chunks start at its own head, so no other list affects it.
#pragma once

#include "csrc/sampling/points/teams.cuh"

namespace jo::points {

inline constexpr int kChunk = 32;  // not tuned; the scratch has room for the sums of chunks of this length or more

struct alignas(8) List {
  int begin, end;
};

// Cells are numbered by map, then head, then pixel.
template <typename A>
struct SortedSquares {
  int count;
  const uint32_t* cells;
  TapWeights<A>* weights;
  int* rows;      // each one's query, counted through the whole array of samples
  List* lists;    // for each cell
  A* chunk_sums;  // [count / kChunk, 4, channels]; a chunk that starts at square i is number i / kChunk
};

template <typename C, typename T = typename C::Element>
struct ScatterPlan {
  ScatterPlan(const Points<Wide<T>>& points, TeamShape<C> shape, const SortedSquares<Wide<T>>& sorted, const T* samples,
              T* maps, int map_count)
      : shape(shape),
        sorted(sorted),
        samples(samples),
        maps(maps),
        channels(points.channels),
        pixels(points.pixels),
        heads(points.heads) {
    int tallest = 1, widest = 1, total = 0;
    for (int i = 0; i < points.level_count; ++i) {
      tallest = Max(tallest, points.levels[i].height), widest = Max(widest, points.levels[i].width);
    }
    // Nearly square, so that most lists serve all their pixels from one block, but no larger than a thin map.
    while (1 << 2 * width_shift < shape.teams()) ++width_shift;
    while (width_shift > 0 && 1 << width_shift >= 2 * widest) --width_shift;
    while (shape.teams() >> width_shift >= 2 * tallest) ++width_shift;
    for (int i = 0; i < points.level_count; ++i) {
      const Level& level = points.levels[i];
      const int across = CeilDiv(level.width, 1 << width_shift);
      const int count = across * CeilDiv(level.height, shape.teams() >> width_shift);
      levels[i] = {level, Divisor(Max(across, 1)), total, total + count};
      total += count;
    }
    tiles = Divisor(total);
    blocks = int64_t{map_count} * points.heads * total;
  }

  __device__ Strides strides() const { return {heads.value() * channels, 1}; }

  struct TiledLevel {
    Level level;
    Divisor across;
    int first_tile, end_tile;
  };

  TeamShape<C> shape;
  SortedSquares<Wide<T>> sorted;
  const T* samples;
  T* maps;
  int channels;
  Divisor pixels, heads, tiles;
  int width_shift = 0;  // a block takes a tile of pixels, which is 2 to this power wide
  int64_t blocks;
  TiledLevel levels[kMaxLevels];
};

// Team i takes the chunk that starts in the i-th stretch of kChunk squares, if there is one.
template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, kBlocks<T>) void SumChunksKernel(const __grid_constant__ ScatterPlan<C> plan) {
  using A = Wide<T>;
  const SortedSquares<A>& sorted = plan.sorted;
  const int chunk = blockIdx.x * plan.shape.teams() + plan.shape.team();
  if (chunk >= sorted.count / kChunk) return;
  const int last = chunk * kChunk + kChunk - 1, cell = sorted.cells[last];
  const List list = sorted.lists[cell];
  const int begin = last - (last - list.begin) % kChunk;
  if (begin + kChunk > list.end) return;

  int plane = plan.pixels.Quotient(cell);
  const int head = plan.heads.Take(plane);
  for (int slice = 0; slice < plan.shape.slices(); ++slice) {
    const C channels = plan.shape.Slice(slice, plan.channels);
    const typename C::Reader reader(channels, plan.samples + head * plan.channels, plan.strides());
    A sums[4][C::kCount] = {};
#pragma unroll 4
    for (int i = begin; i < begin + kChunk; ++i) {
      const TapWeights<A> weights = sorted.weights[i];
      const typename C::Values values = reader.At(sorted.rows[i]);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        AddIfKept(values, weights.values[tap], sums[tap]);
      }
    }
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      A* to = sorted.chunk_sums + (int64_t{chunk} * 4 + tap) * plan.channels;
#pragma unroll
      for (int i = 0; i < C::kCount; ++i) {
        if (channels.Has(i)) to[channels.Channel(i)] = sums[tap][i];
      }
    }
  }
}

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, kBlocks<T>) void SumPixelsKernel(const __grid_constant__ ScatterPlan<C> plan) {
  using A = Wide<T>;
  const SortedSquares<A>& sorted = plan.sorted;
  int plane = blockIdx.x, tile = plan.tiles.Take(plane), number = 0;
  while (tile >= plan.levels[number].end_tile) ++number;
  const Level& level = plan.levels[number].level;
  tile -= plan.levels[number].first_tile;
  const int team = plan.shape.team(), shift = plan.width_shift;
  const int x = (plan.levels[number].across.Take(tile) << shift) + (team & ((1 << shift) - 1));
  const int y = tile * (plan.shape.teams() >> shift) + (team >> shift);
  if (x >= level.width || y >= level.height) return;
  const int pixel = level.first_pixel + y * level.width + x, cell = plane * plan.pixels.value() + pixel;
  const int head = plan.heads.Take(plane);

  List lists[4];  // of the squares that have this pixel as that tap
  int longest_rest = 0, most_chunks = 0;
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    lists[tap] = x >= tap % 2 && y >= tap / 2 ? sorted.lists[cell - tap % 2 - tap / 2 * level.width] : List{0, 0};
    const unsigned length = lists[tap].end - lists[tap].begin;
    longest_rest = Max<int>(longest_rest, length % kChunk), most_chunks = Max<int>(most_chunks, length / kChunk);
  }

  for (int slice = 0; slice < plan.shape.slices(); ++slice) {
    const C channels = plan.shape.Slice(slice, plan.channels);
    A sums[C::kCount] = {};
#pragma unroll
    for (int tap = 0; tap < 4 && most_chunks > 0; ++tap) {
      const int64_t step = 4 * plan.channels;
      const A* from = sorted.chunk_sums + lists[tap].begin / kChunk * step + tap * plan.channels;
#pragma unroll 4
      for (int left = (lists[tap].end - lists[tap].begin) / kChunk; left > 0; --left, from += step) {
#pragma unroll
        for (int i = 0; i < C::kCount; ++i) sums[i] += channels.Has(i) ? from[channels.Channel(i)] : 0;
      }
    }

    // The squares after each list's last whole chunk, from the end.
    const typename C::Reader reader(channels, plan.samples + head * plan.channels, plan.strides());
    for (int step = 0; step < longest_rest; ++step) {
      A weights[4];
      int rows[4];
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const bool exists = step < static_cast<unsigned>(lists[tap].end - lists[tap].begin) % kChunk;
        const int i = lists[tap].end - 1 - step;
        weights[tap] = exists ? sorted.weights[i].values[tap] : -A(0), rows[tap] = exists ? sorted.rows[i] : 0;
      }
      typename C::Values values[4] = {};
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        if (IsKept(weights[tap])) values[tap] = reader.At(rows[tap]);
      }
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) AddScaled(values[tap], weights[tap], sums);
    }
    const int64_t first = int64_t{plane} * plan.pixels.value() * plan.strides().pixel + head * plan.channels;
    channels.Store(sums, plan.maps + first, pixel, plan.strides());
  }
}

// Writes `map_count` maps, whose sizes are those in `points`.
template <typename T, typename C>
void Scatter(CudaStream stream, const Points<Wide<T>>& points, TeamShape<C> shape, const SortedSquares<Wide<T>>& sorted,
             const T* samples, T* maps, int map_count) {
  const ScatterPlan<C> plan(points, shape, sorted, samples, maps, map_count);
  Launch(stream, {CeilDiv(sorted.count / kChunk, shape.teams()), kThreads}, SumChunksKernel<C>, plan);
  Launch(stream, {plan.blocks, kThreads}, SumPixelsKernel<C>, plan);
}

}  // namespace jo::points
