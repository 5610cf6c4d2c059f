// box_iou on the GPU.
// Strategy: a block takes a tile of the result. The rows' boxes go to shared memory, and a thread keeps one
//   column's box in registers. Narrow results put several rows side by side, so stores stay coalesced.
// Bound: writing the result for "iou"; the divisions for the other kinds.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/boxes/box_iou.h"

namespace jo {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRows = 512;
constexpr int kRowsPerThread = 32;

struct Tiling {
  Divisor columns, across, down;
  int rows;
};

template <typename T, typename Measure>
__global__ __launch_bounds__(kThreads) void BoxIouKernel(const __grid_constant__ BoxIouParams<T> params,
                                                         const Tiling tiling, const Measure overlap) {
  __shared__ AlignedBox<T> boxes[kMaxRows], ordered[kMaxRows];
  __shared__ T areas[kMaxRows], angles[kMaxRows];

  int item = blockIdx.x;
  const int first_column = tiling.across.Take(item) * tiling.columns.value();
  const int first_row = tiling.down.Take(item) * tiling.rows;
  const int rows = Min(tiling.rows, params.num_a - first_row);
  for (int i = threadIdx.x; i < rows; i += kThreads) {
    const MeasuredBox<T> row = overlap.Measure(Box<T>::At(params.a[item], first_row + i));
    boxes[i] = {row.box}, ordered[i] = {row.ordered}, areas[i] = row.area, angles[i] = row.angle;
  }
  __syncthreads();

  const int step = tiling.columns.Quotient(kThreads);
  int i = threadIdx.x;
  const int j = tiling.columns.Take(i);
  if (i >= step || j >= params.num_b - first_column) return;
  const MeasuredBox<T> column = overlap.Measure(Box<T>::At(params.b[item], first_column + j));
  T* out = params.result + (int64_t{item} * params.num_a + first_row) * params.num_b + first_column + j;
#pragma unroll 4
  for (; i < rows; i += step) {
    const AlignedBox<T> box = boxes[i], ordered_box = ordered[i];
    out[int64_t{i} * params.num_b] = overlap({box, ordered_box, areas[i], angles[i]}, column);
  }
}

}  // namespace

template <typename T>
void BoxIou(CudaStream stream, const BoxIouParams<T>& params) {
  const int columns = Min(params.num_b, kThreads);
  const int rows = Min(kThreads / columns * kRowsPerThread, kMaxRows);
  const int across = CeilDiv(params.num_b, columns), down = CeilDiv(params.num_a, rows);
  const Tiling tiling = {Divisor(columns), Divisor(across), Divisor(down), rows};
  WithOverlap(params, [&](auto overlap) {
    const Grid grid = {int64_t{params.batch} * down * across, kThreads};
    Launch(stream, grid, BoxIouKernel<T, decltype(overlap)>, params, tiling, overlap);
  });
}

template void BoxIou(CudaStream, const BoxIouParams<float>&);
template void BoxIou(CudaStream, const BoxIouParams<double>&);

}  // namespace jo
