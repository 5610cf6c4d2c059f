// box_iou on the GPU.
// Strategy: a block takes a tile of the result. The rows' boxes go to shared memory, and a thread keeps one
//   column's box in registers. Narrow results put several rows side by side, so stores stay coalesced.
//   Most rotated pairs are far apart. A warp queues those that are near, and measures them 32 at a time.
// Bound: writing the result for "iou"; the divisions for the other kinds.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/boxes/box_iou.h"

namespace jo {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRows = 512;
constexpr int kRowsPerThread = 32;
constexpr int kCrowded = 26;  // so many of a warp's rotated pairs are measured sooner where they are than in a queue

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

template <typename T>
__global__ __launch_bounds__(kThreads) void RotatedIouKernel(const __grid_constant__ BoxIouParams<T> params,
                                                             const Tiling tiling) {
  __shared__ Aligned<RotatedBox<T>> row_boxes[kThreads], column_boxes[kThreads];
  __shared__ uint16_t queues[kThreads / kWarpSize][2 * kWarpSize];  // a pair is `row * kThreads + column`

  int item = blockIdx.x;
  const int first_column = tiling.across.Take(item) * tiling.columns.value();
  const int first_row = tiling.down.Take(item) * tiling.rows;
  const int rows = Min(tiling.rows, params.num_a - first_row);
  const int columns = Min(tiling.columns.value(), params.num_b - first_column);
  if (threadIdx.x < rows) row_boxes[threadIdx.x] = {RotatedBox<T>::At(params.a[item], first_row + threadIdx.x)};
  if (threadIdx.x < columns) {
    column_boxes[threadIdx.x] = {RotatedBox<T>::At(params.b[item], first_column + threadIdx.x)};
  }
  __syncthreads();

  const int step = tiling.columns.Quotient(kThreads);
  int own_row = threadIdx.x;
  const int j = tiling.columns.Take(own_row);
  const bool idle = own_row >= step || j >= columns;
  const RotatedBox<T> column = column_boxes[Min(j, columns - 1)];
  T* out = params.result + (int64_t{item} * params.num_a + first_row) * params.num_b + first_column;
  uint16_t* queue = queues[WarpNumber()];
  const bool over_first = params.kind == IouKind::kIoa;
  for (int first = 0, queued = 0; first < rows || queued > 0; first += step) {
    const int i = first + own_row;
    const bool present = !idle && i < rows, near = present && row_boxes[i].IsNear(column);
    const uint32_t lanes = __ballot_sync(kAllLanes, near);
    if (__popc(lanes) >= kCrowded) {
      const Aligned<RotatedBox<T>> row = row_boxes[present ? i : 0];
      if (present) out[int64_t{i} * params.num_b + j] = RotatedOverlap<T>(row, column, over_first);
      continue;
    }
    if (present && !near) out[int64_t{i} * params.num_b + j] = 0;
    if (near) queue[queued + LanesBelow(lanes)] = i * kThreads + j;
    queued += __popc(lanes);
    if (queued < kWarpSize && first < rows) continue;

    __syncwarp();
    if (Lane() < queued) {
      const int pair = queue[queued - 1 - Lane()], a = pair / kThreads, b = pair % kThreads;
      const Aligned<RotatedBox<T>> of_a = row_boxes[a], of_b = column_boxes[b];
      out[int64_t{a} * params.num_b + b] = RotatedOverlap<T>(of_a, of_b, over_first);
    }
    queued = Max(queued - kWarpSize, 0);
    __syncwarp();
  }
}

}  // namespace

template <typename T>
void BoxIou(CudaStream stream, const BoxIouParams<T>& params) {
  const int columns = Min(params.num_b, kThreads);
  const int rows = Min(kThreads / columns * kRowsPerThread, params.rotated ? kThreads : kMaxRows);
  const int across = CeilDiv(params.num_b, columns), down = CeilDiv(params.num_a, rows);
  const Tiling tiling = {Divisor(columns), Divisor(across), Divisor(down), rows};
  const Grid grid = {int64_t{params.batch} * down * across, kThreads};
  if (params.rotated) return Launch(stream, grid, RotatedIouKernel<T>, params, tiling);
  WithOverlap(params,
              [&](auto overlap) { Launch(stream, grid, BoxIouKernel<T, decltype(overlap)>, params, tiling, overlap); });
}

template void BoxIou(CudaStream, const BoxIouParams<float>&);
template void BoxIou(CudaStream, const BoxIouParams<double>&);

}  // namespace jo
