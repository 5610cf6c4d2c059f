// Squares sorted by cell, which is the pixel of their first tap on one head of one map, and the sums of long lists.
//
// Lists differ widely in length. So a launch first sums each whole chunk of a list, for all four taps at once, and
// another sums each kChunk chunks of a list into the first of them. A list keeps the order of the points, and its
// chunks start at its own head, so no other list affects its sums.
#pragma once

#include "csrc/sampling/points/teams.cuh"

namespace jo::points {

inline constexpr int kChunk = 32;  // the scratch has room for the sums of chunks of this length or more

struct alignas(8) List {
  int begin, end;

  __device__ int chunks() const { return static_cast<unsigned>(end - begin) / kChunk; }
  __device__ int rest() const { return static_cast<unsigned>(end - begin) % kChunk; }  // the squares after them
};

template <typename A>
struct Weighted {
  TapWeights<A> weights;
  int row;  // its query, counted through the whole array of samples
};

// Cells are numbered by map, then head, then pixel.
template <typename T, typename A = Wide<T>>
struct SortedSquares {
  int count, channels;
  Divisor pixels, heads;
  const uint32_t* cells;
  List* lists;    // for each cell
  A* chunk_sums;  // [count / kChunk, 4, channels]; a chunk that starts at square i is number i / kChunk
  const T* samples;

  __device__ Strides strides() const { return {heads.value() * channels, 1}; }

  template <typename C>
  __device__ typename C::Reader ReaderOf(const C& own, int head) const {
    return {own, samples + head * channels, strides()};
  }

  __device__ A* SumsOf(int chunk, int tap) const { return chunk_sums + (int64_t{chunk} * 4 + tap) * channels; }

  // The first square of the run of `length` that starts in stretch number `stretch` of that length. -1 if none does.
  __device__ int RunIn(int stretch, int length) const {
    if (stretch >= count / length) return -1;
    const int last = stretch * length + length - 1;
    const List list = lists[cells[last]];
    const int begin = last - (last - list.begin) % length;
    return begin + length <= list.end ? begin : -1;
  }

  // Adds what a list's chunks give to one tap.
  template <typename C>
  __device__ void AddChunks(List list, int tap, const C& own, A (&sums)[C::kCount]) const {
    const A* from = SumsOf(list.begin / kChunk, tap);
#pragma unroll 2
    for (int left = list.chunks(), step; left > 0; left -= step, from += int64_t{step} * 4 * channels) {
      step = left >= kChunk ? kChunk : 1;
#pragma unroll
      for (int i = 0; i < C::kCount; ++i) sums[i] += own.Has(i) ? from[own.Channel(i)] : 0;
    }
  }
};

template <typename A, int kCount, typename Reader>
__device__ void AddSquare(const Weighted<A>& square, const Reader& reader, A (&sums)[4][kCount]) {
  const auto values = reader.At(square.row);
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) AddIfKept(values, square.weights.values[tap], sums[tap]);
}

// A team takes a chunk. `squares[i]` is a Weighted.
template <typename C, typename Squares, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, C::kCount > 4 ? 2 : kBlocks<T>) void SumChunksKernel(
    const __grid_constant__ SortedSquares<T> sorted, const __grid_constant__ Squares squares, const TeamShape<C> shape) {
  const int chunk = blockIdx.x * shape.teams() + shape.team(), begin = sorted.RunIn(chunk, kChunk);
  if (begin < 0) return;
  int plane = sorted.pixels.Quotient(sorted.cells[begin]);
  const int head = sorted.heads.Take(plane);
  for (int slice = 0; slice < shape.slices(); ++slice) {
    const C channels = shape.Slice(slice, sorted.channels);
    const auto reader = sorted.ReaderOf(channels, head);
    Wide<T> sums[4][C::kCount] = {};
#pragma unroll(kIsAlone<C> ? 1 : 4)
    for (int i = begin; i < begin + kChunk; ++i) AddSquare(squares[i], reader, sums);
#pragma unroll
    for (int i = 0; i < 4 * C::kCount; ++i) {
      const int tap = i / C::kCount, own = i % C::kCount;
      if (channels.Has(own)) sorted.SumsOf(chunk, tap)[channels.Channel(own)] = sums[tap][own];
    }
  }
}

// A warp takes kChunk chunks.
template <typename T>
__global__ __launch_bounds__(kThreads) void MergeChunksKernel(const __grid_constant__ SortedSquares<T> sorted) {
  const int begin = sorted.RunIn(blockIdx.x * (kThreads / kWarpSize) + WarpNumber(), kChunk * kChunk);
  if (begin < 0) return;
  for (int64_t i = Lane(); i < int64_t{4} * sorted.channels; i += kWarpSize) {
    Wide<T> total = 0;
#pragma unroll 16
    for (int k = 0; k < kChunk; ++k) total += sorted.SumsOf(begin / kChunk + k, 0)[i];
    sorted.SumsOf(begin / kChunk, 0)[i] = total;
  }
}

template <typename T, typename Squares, typename C>
void SumChunks(CudaStream stream, const SortedSquares<T>& sorted, const Squares& squares, TeamShape<C> shape) {
  const int chunks = sorted.count / kChunk;
  Launch(stream, {CeilDiv(chunks, shape.teams()), kThreads}, SumChunksKernel<C, Squares>, sorted, squares, shape);
  Launch(stream, {CeilDiv(chunks / kChunk, kThreads / kWarpSize), kThreads}, MergeChunksKernel<T>, sorted);
}

}  // namespace jo::points
