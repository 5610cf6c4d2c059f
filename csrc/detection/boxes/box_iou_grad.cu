// box_iou_grad on the GPU.
// Strategy: a warp always reads along a row of the cotangent. So a block takes 8 boxes of the first set, one to a warp,
//   or 32 of the second, one to a lane. It measures the other set's boxes into shared memory, a run at a time.
// Bound: arithmetic.
// Determinism: each thread sums its pairs in order, and one thread sums those of a box in order.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/boxes/box_iou_grad.h"

namespace jo {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

template <typename T, typename Measure>
__global__ __launch_bounds__(kThreads) void GradKernel(const __grid_constant__ BoxIouGradParams<T> params,
                                                       const Divisor tiles, const Divisor parts,
                                                       const Measure overlap) {
  __shared__ AlignedBox<T> boxes[kThreads], ordered[kThreads];
  __shared__ T areas[kThreads], angles[kThreads];
  const bool first = params.own_is_first;
  const int mine = first ? WarpNumber() : Lane(), turn = first ? Lane() : WarpNumber(),
            turns = first ? kWarpSize : kWarps;
  int item = blockIdx.x;
  const int box = tiles.Take(item) * (kThreads / turns) + mine, part = parts.Take(item);
  const bool exists = box < params.num_own;
  const MeasuredBox<T> own = overlap.Measure(Box<T>::At(params.own[item], exists ? box : 0));
  const int64_t step = params.Pair(0, turns);

  Box<T> total = {};
  for (int begin = params.FirstOf(part), end = params.FirstOf(part + 1); begin < end; begin += kThreads) {
    const int size = Min(kThreads, end - begin), i = threadIdx.x;
    if (i < size) {
      const MeasuredBox<T> other = overlap.Measure(Box<T>::At(params.others[item], begin + i));
      boxes[i] = {other.box}, ordered[i] = {other.ordered}, areas[i] = other.area, angles[i] = other.angle;
    }
    __syncthreads();
    const T* cotangent = params.cotangent[item] + params.Pair(box, begin + turn);
#pragma unroll 4
    for (int j = turn; exists && j < size; j += turns, cotangent += step) {
      const AlignedBox<T> other = boxes[j], other_ordered = ordered[j];
      total = Added(
          total, OverlapGradient(overlap, own, {other, other_ordered, areas[j], angles[j]}, first, __ldg(cotangent)));
    }
    __syncthreads();
  }

  boxes[mine * turns + turn] = {total};
  __syncthreads();
  if (turn > 0 || !exists) return;
  for (int i = 1; i < turns; ++i) total = Added<T>(total, boxes[mine * turns + i]);
  T* const out = params.ResultAt(item, part, box);
  out[0] = total.x1, out[1] = total.y1, out[2] = total.x2, out[3] = total.y2;
}

}  // namespace

template <typename T>
void BoxIouGrad(CudaStream stream, const BoxIouGradParams<T>& params) {
  const int tiles = CeilDiv(params.num_own, params.own_is_first ? kWarps : kWarpSize);
  const Grid grid = {int64_t{params.batch} * params.parts * tiles, kThreads};
  WithOverlap(params, [&](auto overlap) {
    Launch(stream, grid, GradKernel<T, decltype(overlap)>, params, Divisor(tiles), Divisor(params.parts), overlap);
  });
}

template void BoxIouGrad(CudaStream, const BoxIouGradParams<float>&);
template void BoxIouGrad(CudaStream, const BoxIouGradParams<double>&);

}  // namespace jo
