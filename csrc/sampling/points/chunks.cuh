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

// Cells are numbered by map, then head, then pixel.
template <typename T, typename A = Wide<T>>
struct SortedSquares {
  int count, channels;
  Divisor pixels, heads;
  const uint32_t* cells;
  TapWeights<A>* weights;
  int* rows;      // each one's query, counted through the whole array of samples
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

  // Adds the squares from `first` on, but none from `end` on, to all four taps. Their loads are in flight together.
  template <int kSquares, typename Reader, int kCount>
  __device__ void AddSquares(int first, int end, const Reader& reader, A (&sums)[4][kCount]) const {
    int own_rows[kSquares];
    TapWeights<A> own_weights[kSquares];
    decltype(reader.At(0)) values[kSquares];
#pragma unroll
    for (int k = 0; k < kSquares; ++k) own_rows[k] = rows[Min(first + k, end - 1)];
#pragma unroll
    for (int k = 0; k < kSquares; ++k)
      own_weights[k] = weights[Min(first + k, end - 1)], values[k] = reader.At(own_rows[k]);
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i) {
      AddIfKept(values[i / 4], i < 4 || first + i / 4 < end ? own_weights[i / 4].values[i % 4] : -A(0), sums[i % 4]);
    }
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

// A team takes a chunk.
template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, C::kCount > 4 || sizeof(T) == 8 ? 2 : 3) void SumChunksKernel(
    const __grid_constant__ SortedSquares<T> sorted, const TeamShape<C> shape) {
  const int chunk = blockIdx.x * shape.teams() + shape.team(), begin = sorted.RunIn(chunk, kChunk);
  if (begin < 0) return;
  int plane = sorted.pixels.Quotient(sorted.cells[begin]);
  const int head = sorted.heads.Take(plane);
  for (int slice = 0; slice < shape.slices(); ++slice) {
    const C channels = shape.Slice(slice, sorted.channels);
    const auto reader = sorted.ReaderOf(channels, head);
    Wide<T> sums[4][C::kCount] = {};
#pragma unroll 1
    for (int i = begin; i < begin + kChunk; i += 4) sorted.template AddSquares<4>(i, i + 4, reader, sums);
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

template <typename T, typename C>
void SumChunks(CudaStream stream, const SortedSquares<T>& sorted, TeamShape<C> shape) {
  const int chunks = sorted.count / kChunk;
  Launch(stream, {CeilDiv(chunks, shape.teams()), kThreads}, SumChunksKernel<C>, sorted, shape);
  Launch(stream, {CeilDiv(chunks / kChunk, kThreads / kWarpSize), kThreads}, MergeChunksKernel<T>, sorted);
}

}  // namespace jo::points
