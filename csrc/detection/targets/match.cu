// Matching on the GPU, in one launch with a barrier between the passes, or one for each where CUDA allows no barrier.
// Strategy: a warp takes a run of anchors. Its lanes test 32 ground truths at a time against the run's bounds, and
//   the warp then computes IoUs with each that passed.
// Bound: instructions.
// Determinism: a ground truth's best IoU is an atomic maximum, and every other value is written by one warp.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "csrc/common/cooperative.cuh"
#include "csrc/common/divisor.h"
#include "csrc/common/pack.cuh"
#include "csrc/detection/targets/match.h"

namespace jo {
namespace {

namespace cg = cooperative_groups;

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kEach = kAnchorRun / kWarpSize;  // anchors a thread

template <typename I>
__device__ I WarpMax(I x) {
  return cg::reduce(cg::tiled_partition<kWarpSize>(cg::this_thread_block()), x, cg::greater<I>());
}

// The bits of an IoU are in the order of its value.
template <typename T>
using IouBits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;

template <typename Shape>
class AnchorRun {
  using T = typename Shape::Real;

 public:
  __device__ AnchorRun(const MatchParams<T>& params, const MatchScratch<T>& scratch, int item, int run)
      : params_(params), scratch_(scratch), rules_(params.RulesOf(item, *scratch.first_truth)), item_(item), run_(run) {
    const T* anchors = params.anchors[item];
    const auto* aligned = reinterpret_cast<const Aligned<Shape>*>(anchors);
    const bool in_one_load = kIsUpright<Shape> && Pack<T>::IsAligned(anchors);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int a = Min(Index(i), params.num_anchors - 1);
      const Shape anchor = in_one_load ? Shape(Aligned<Shape>(aligned[a])) : Shape::At(anchors, a);
      takes_part_[i] = (a == Index(i)) & (!rules_.valid || rules_.valid[a]) & rules_.IsInside(anchor);
      anchors_[i] = OrNowhere(anchor, takes_part_[i], params.offset);
      areas_[i] = anchors_[i].Area(params.offset);
    }
  }

  // The first pass finds the best ground truth of each anchor, and the best IoU of each ground truth.
  __device__ void Match() const {
    const Box<T> bounds = Bounds();
    T best[kEach] = {};
    int nearest[kEach];
    for (int& truth : nearest) truth = rules_.first_truth;
    for (int first = 0; first < params_.num_truths; first += kWarpSize) {
      const int mine = first + Lane();
      const bool near = mine < params_.num_truths && MayOverlap(bounds, TruthBounds(mine), params_.offset);
      IouBits<T> top = 0;
      for (uint32_t left = __ballot_sync(kAllLanes, near); left; left &= left - 1) {
        const int g = first + __ffs(left) - 1;
        T ious[kEach], highest = 0;
        Compare(g, ious);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          if (ious[i] > best[i]) best[i] = ious[i], nearest[i] = g;
          highest = i == 0 ? ious[i] : Max(highest, ious[i]);
        }
        const IouBits<T> of_warp = WarpMax(BitCast<IouBits<T>>(highest));
        if (g == mine) top = of_warp;
      }
      if (top > 0) atomicMax(reinterpret_cast<IouBits<T>*>(&scratch_.tops[mine].value), top);
    }

    T highest = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int status = rules_.Status(takes_part_[i], best[i]);
      const uint32_t positives = __ballot_sync(kAllLanes, status == kPositive);
      const uint32_t negatives = __ballot_sync(kAllLanes, status == kNegative);
      if (Lane() == 0) Positives(i) = positives, Negatives(i) = negatives;
      if (status != kPositive) highest = Max(highest, best[i]);
      if (status == kPositive || best[i] > 0) scratch_.nearest[Index(i)] = nearest[i];
      if (params_.status && Index(i) < params_.num_anchors) {
        params_.status[Place(i)] = status, params_.iou[Place(i)] = best[i];
        params_.matched[Place(i)] = status == kPositive ? nearest[i] : -1;
      }
    }
    highest = BitCast<T>(WarpMax(BitCast<IouBits<T>>(highest)));
    if (Lane() == 0) scratch_.summaries[run_] = {{bounds}, highest};
  }

  // The second pass makes positive the best anchors of the ground truths in `candidates`, which count from `first`.
  __device__ void Promote(int first, uint32_t candidates) const {
    bool is_best[kEach] = {};
    for (; candidates; candidates &= candidates - 1) {
      const int g = first + __ffs(candidates) - 1;
      T ious[kEach];
      Compare(g, ious);
#pragma unroll
      for (int i = 0; i < kEach; ++i) is_best[i] |= IsNearTop(ious[i], scratch_.tops[g].value);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t promoted = __ballot_sync(kAllLanes, is_best[i]);
      if (promoted && Lane() == 0) atomicOr(&Positives(i), promoted), atomicAnd(&Negatives(i), ~promoted);
      if (!is_best[i] || !params_.status) continue;
      params_.status[Place(i)] = kPositive, params_.matched[Place(i)] = scratch_.nearest[Index(i)];
    }
  }

 private:
  __device__ int Index(int i) const { return run_ * kAnchorRun + i * kWarpSize + Lane(); }
  __device__ int64_t Place(int i) const { return int64_t{item_} * params_.num_anchors + Index(i); }
  __device__ uint32_t& Positives(int i) const { return params_.bits.Positives(item_)[run_ * kEach + i]; }
  __device__ uint32_t& Negatives(int i) const { return params_.bits.Negatives(item_)[run_ * kEach + i]; }
  __device__ AlignedBox<T> TruthBounds(int g) const { return scratch_.truths[g]; }

  __device__ Box<T> Bounds() const {
    Box<T> own = anchors_[0].Bounds();
#pragma unroll
    for (int i = 1; i < kEach; ++i) own = Hull(own, anchors_[i].Bounds());
    const auto largest = [](T x) { return FromOrdered<T>(WarpMax(Ordered(x))); };
    return {-largest(-own.x1), -largest(-own.y1), largest(own.x2), largest(own.y2)};
  }

  __device__ void Compare(int g, T (&ious)[kEach]) const {
    const Aligned<Shape> truth = scratch_.template Truth<Shape>(g);
    const T area = truth.Area(params_.offset);
#pragma unroll
    for (int i = 0; i < kEach; ++i) ious[i] = Iou<T>(anchors_[i], areas_[i], truth, area, params_.offset);
  }

  const MatchParams<T>& params_;
  const MatchScratch<T> scratch_;
  const MatchRules<T> rules_;
  const int item_, run_;
  Shape anchors_[kEach];
  T areas_[kEach];
  bool takes_part_[kEach];
};

// One warp prepares the 32 ground truths from `first` on.
template <typename Shape, typename T>
__device__ void PrepareTruths(const MatchParams<T>& params, int item, int first) {
  if (first + Lane() < params.num_truths) params.template PrepareTruth<Shape>(item, first + Lane());
  if (first > 0) return;
  int found = -1;
  for (int g = Lane(); found < 0 && g - Lane() < params.num_truths; g += kWarpSize) {
    const uint32_t valid = __ballot_sync(kAllLanes, g < params.num_truths && params.IsTruth(item, g));
    if (valid) found = g - Lane() + __ffs(valid) - 1;
  }
  if (Lane() == 0) *params.ScratchOf(item).first_truth = found;
}

template <typename Shape, typename T>
__device__ void PromoteRun(const MatchParams<T>& params, int item, int run) {
  const MatchScratch<T> scratch = params.ScratchOf(item);
  const RunSummary<T> summary = scratch.summaries[run];
  for (int first = 0; summary.highest > 0 && first < params.num_truths; first += kWarpSize) {
    const int g = Min(first + Lane(), params.num_truths - 1);
    const AlignedBox<T> truth = scratch.truths[g];
    const bool may = (g == first + Lane()) & summary.MayHoldBest(truth, scratch.tops[g].value, params.offset);
    if (const uint32_t candidates = __ballot_sync(kAllLanes, may))
      AnchorRun<Shape>(params, scratch, item, run).Promote(first, candidates);
  }
}

// What a launch does, as bits. Only a cooperative one can do all.
enum Steps { kPrepare = 1, kMatch = 2, kPromote = 4, kAllSteps = 7 };

template <typename Shape, Steps kSteps, typename T = typename Shape::Real>
__global__ __launch_bounds__(kThreads,
                             64 / sizeof(Shape)) void MatchKernel(const __grid_constant__ MatchParams<T> params,
                                                                  const Divisor batch) {
  // Calls `body(item, part)` for this warp's share of the parts. The last come first: a pyramid ends with its largest
  // anchors, which overlap the most ground truths.
  const auto for_each = [&](int parts, auto body) {
    const int warp = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x;
    for (int task = params.batch * parts - 1 - warp; task >= 0; task -= gridDim.x * kWarps) {
      int part = task;
      const int item = batch.Take(part);
      body(item, part);
    }
  };
  const auto prepare = [&](int item, int part) { PrepareTruths<Shape>(params, item, part * kWarpSize); };
  const auto match = [&](int item, int run) { AnchorRun<Shape>(params, params.ScratchOf(item), item, run).Match(); };
  const auto promote = [&](int item, int run) { PromoteRun<Shape>(params, item, run); };
  if constexpr (kSteps & kPrepare) for_each(params.num_truths / kWarpSize + 1, prepare);
  if constexpr (kSteps == kAllSteps) cg::this_grid().sync();
  if constexpr (kSteps & kMatch) for_each(params.runs(), match);
  if (!params.keep_best) return;
  if constexpr (kSteps == kAllSteps) cg::this_grid().sync();
  if constexpr (kSteps & kPromote) for_each(params.runs(), promote);
}

template <typename Shape, Steps kSteps, typename T>
void LaunchSteps(CudaStream stream, const MatchParams<T>& params) {
  int resident;
  CheckCuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, MatchKernel<Shape, kSteps>, kThreads, 0));
  const int64_t blocks = Min<int64_t>(CeilDiv(int64_t{params.batch} * params.runs(), kWarps),
                                      resident * DeviceAttribute(cudaDevAttrMultiProcessorCount));
  Launch(stream, {blocks, kThreads, 0, kSteps == kAllSteps}, MatchKernel<Shape, kSteps>, params, Divisor(params.batch));
}

template <typename Shape, typename T>
void MatchShapes(CudaStream stream, const MatchParams<T>& params) {
  CooperateIfAllowed(stream, [&](bool cooperative) {
    if (cooperative) return LaunchSteps<Shape, kAllSteps>(stream, params);
    LaunchSteps<Shape, kPrepare>(stream, params);
    LaunchSteps<Shape, kMatch>(stream, params);
    if (params.keep_best) LaunchSteps<Shape, kPromote>(stream, params);
  });
}

}  // namespace

template <typename T>
void MatchBoxes(CudaStream stream, const MatchParams<T>& params) {
  params.RequireScratch();
  if (params.runs() == 0) return;
  params.rotated ? MatchShapes<RotatedBox<T>>(stream, params) : MatchShapes<Box<T>>(stream, params);
}

template void MatchBoxes(CudaStream, const MatchParams<float>&);
template void MatchBoxes(CudaStream, const MatchParams<double>&);

}  // namespace jo
