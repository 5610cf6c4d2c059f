// Task-aligned assignment on the GPU, with a launch for each stage.
// Strategy: to claim and to trim, a block takes a truth and lists the runs that it meets. Its warps share those out,
//   and each keeps its best points in order across its lanes. In the other stages a thread takes a point, and a whole
//   warp searches the truths for a point that is contested.
// Bound: latency, since a truth reads a box and one score for each of the few points inside it.
// Determinism: a choice is the first of a total order, and the only atomics on results are on integers and commute.
#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/first_of_warp.cuh"
#include "csrc/detection/targets/task_aligned.h"

namespace jo {
namespace {

using namespace task_aligned;

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kListedRuns = 2048;  // runs that a block tests between barriers
static_assert(kRun == kWarpSize);

// A thread's batch item and its place in it, where each item has `blocks` blocks.
struct Place {
  __device__ explicit Place(int blocks)
      : item(blockIdx.x / blocks), index(blockIdx.x % blocks * kThreads + threadIdx.x) {}
  int item, index;
};

template <typename Shape, typename T = typename Shape::Real>
__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ TaskAlignedParams<T> params, int blocks) {
  const auto [item, index] = Place(blocks);
  const Image<Shape> image(params, item);
  if (index < params.num_truths) image.PrepareTruth(index);
  Box<T> bounds = image.PointAt(index);
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    const auto other = [step](T x) { return __shfl_xor_sync(kAllLanes, x, step); };
    bounds = Hull(bounds, {other(bounds.x1), other(bounds.y1), other(bounds.x2), other(bounds.y2)});
  }
  if (index >= params.num_points) return;
  image.PreparePoint(index);
  if (Lane() == 0) image.runs[index / kRun] = {bounds};
}

// The first `count` keys that a warp has been offered, at most one in each lane, in order.
template <typename T>
struct WarpList {
  int count;
  RankKey<T> own = RankKey<T>::AfterAll(), bar = RankKey<T>::AfterAll();

  // The best goes in first, so at most `count` do, in whatever order the lanes hold them.
  __device__ void Offer(RankKey<T> key) {
    while (__any_sync(kAllLanes, key < bar)) {
      const RankKey<T> next = FirstOfWarp(key);
      if (!(next < key)) key = RankKey<T>::AfterAll();
      const RankKey<T> before = OfLane(Max(Lane() - 1, 0));
      if (next < own) own = Lane() > 0 && next < before ? before : next;
      bar = OfLane(count - 1);
    }
  }

  __device__ RankKey<T> OfLane(int lane) const {
    return {__shfl_sync(kAllLanes, own.index, lane), __shfl_sync(kAllLanes, own.order, lane)};
  }
};

template <typename T>
struct Shared {
  RankKey<T> found[kThreads], last;
  int runs[kListedRuns], num_runs, num_found;
};

// Claims a truth's best points or, with `kTrim`, keeps the best of those that it was given. Each pass over its points
// finds up to a warp's worth that come after those of the last pass.
template <typename Shape, bool kTrim, typename T = typename Shape::Real>
__global__ void __launch_bounds__(kThreads) ChooseKernel(const __grid_constant__ TaskAlignedParams<T> params) {
  __shared__ Shared<T> shared;
  const int index = blockIdx.x % params.num_truths;
  const Image<Shape> image(params, blockIdx.x / params.num_truths);
  const Truth<Shape> truth = image.truths[index];
  if (truth.label == kNone) return;

  const auto key_of = [&](int point) {
    if (!truth.Holds(image.PointAt(point))) return RankKey<T>::AfterAll();
    if constexpr (kTrim) return image.TrimKey(point, index);
    const T score = image.ScoreAt(point, truth.label);
    return image.ClaimKey(point, score, image.OverlapOf(truth, image.BoxAt(point)));
  };

  const int wanted = kTrim ? params.final_top_k : params.top_k;
  for (int done = 0; done < wanted; done += kWarpSize) {
    WarpList<T> list = {Min(wanted - done, kWarpSize)};
    for (int first = 0; first < params.num_runs(); first += kListedRuns) {
      if (threadIdx.x == 0) shared.num_runs = shared.num_found = 0;
      __syncthreads();
#pragma unroll 4
      for (int run = first + threadIdx.x; run < Min(first + kListedRuns, params.num_runs()); run += kThreads) {
        const AlignedBox<T> bounds = image.runs[run];
        if (truth.Meets(bounds)) shared.runs[atomicAdd(&shared.num_runs, 1)] = run;
      }
      __syncthreads();
      for (int i = WarpNumber(); i < shared.num_runs; i += kWarps) {
        const RankKey<T> key = key_of(shared.runs[i] * kRun + Lane());
        list.Offer(done == 0 || shared.last < key ? key : RankKey<T>::AfterAll());
      }
      __syncthreads();
    }

    if (Lane() < list.count && !list.own.dropped()) shared.found[atomicAdd(&shared.num_found, 1)] = list.own;
    __syncthreads();
    const int num_found = shared.num_found;
    if (threadIdx.x < num_found) {
      const RankKey<T> key = shared.found[threadIdx.x];
      int rank = 0;
      for (int i = 0; i < num_found; ++i) rank += shared.found[i] < key;
      if (rank < list.count) kTrim ? image.Keep(key.index, index) : image.Claim(key.index, index);
      if (rank == list.count - 1) shared.last = key;
    }
    if (num_found < list.count) return;
    __syncthreads();
  }
}

template <typename Shape, typename T = typename Shape::Real>
__global__ void __launch_bounds__(kThreads)
    SettleKernel(const __grid_constant__ TaskAlignedParams<T> params, int blocks) {
  const auto [item, point] = Place(blocks);
  const Image<Shape> image(params, item);
  int truth = point < params.num_points ? image.matched[point] : kNone;
  for (uint32_t lanes = __ballot_sync(kAllLanes, truth == kContested); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const RankKey<T> best = FirstOfWarp(image.BestTruth(point - Lane() + lane, Lane(), kWarpSize));
    if (Lane() == lane) truth = best.index;
  }
  if (truth != kNone) image.Settle(point, truth);
}

template <typename Shape, typename T = typename Shape::Real>
__global__ void __launch_bounds__(kThreads)
    NormalizeKernel(const __grid_constant__ TaskAlignedParams<T> params, int blocks) {
  const auto [item, point] = Place(blocks);
  if (point < params.num_points) Image<Shape>(params, item).Normalize(point);
}

template <typename Shape, typename T>
void LaunchStages(CudaStream stream, const TaskAlignedParams<T>& params) {
  params.template RequireScratch<Shape>();
  const int64_t batch = params.batch;
  const int blocks = CeilDiv(params.num_points, kThreads), wider = Max(blocks, CeilDiv(params.num_truths, kThreads));
  const Grid by_point = {batch * blocks, kThreads}, by_truth = {batch * params.num_truths, kThreads};
  Launch(stream, {batch * wider, kThreads}, PrepareKernel<Shape>, params, wider);
  Launch(stream, by_truth, ChooseKernel<Shape, false>, params);
  Launch(stream, by_point, SettleKernel<Shape>, params, blocks);
  if (params.final_top_k > 0) Launch(stream, by_truth, ChooseKernel<Shape, true>, params);
  Launch(stream, by_point, NormalizeKernel<Shape>, params, blocks);
}

}  // namespace

template <typename T>
void TaskAlignedAssign(CudaStream stream, const TaskAlignedParams<T>& params) {
  params.rotated ? LaunchStages<RotatedBox<T>>(stream, params) : LaunchStages<Box<T>>(stream, params);
}

template void TaskAlignedAssign(CudaStream, const TaskAlignedParams<float>&);
template void TaskAlignedAssign(CudaStream, const TaskAlignedParams<double>&);

}  // namespace jo
