// task_aligned_assign: each ground truth claims the points inside it whose predictions are best aligned with it.
//
// The stages are: prepare, claim, settle, trim if there is a `final_top_k`, and normalise. Only pairs with the point
// inside matter, so a truth skips each run of consecutive points whose bounding box it does not meet.
#pragma once

#include "csrc/common/device.h"
#include "csrc/detection/nms/sort.h"
#include "csrc/detection/targets/alignment.h"

namespace jo {
namespace task_aligned {

inline constexpr int kRun = 32;
inline constexpr int kNone = -1;
inline constexpr int kContested = -2;  // in place of the truth of a point with several claims

template <typename Shape, typename T = typename Shape::Real>
struct alignas(16) Truth {
  Box<T> region;  // which holds its points; `Nowhere` if it takes no part
  Target<Shape> target;
  Bits<sizeof(T)> best_overlap, best_alignment;  // of the points that it ends up with, as bits for an atomic maximum
  int32_t label;                                 // `kNone` if it takes no part

  JO_HOST_DEVICE bool Meets(const Box<T>& other) const {
    return (other.x2 > region.x1) & (other.x1 < region.x2) & (other.y2 > region.y1) & (other.y1 < region.y2);
  }

  // The point is a box with no area.
  JO_HOST_DEVICE bool Holds(const Box<T>& point) const { return Meets(point) && target.Holds(point.x1, point.y1); }
};

}  // namespace task_aligned

template <typename T>
struct TaskAlignedParams {
  int batch, num_points, num_classes, num_truths;
  int top_k, final_top_k;  // the second is negative for no limit
  IouKind kind;
  bool rotated;
  Alignment<T> alignment;
  FloatOperand<T> scores, boxes;  // [num_points, num_classes], [num_points, 4 or 5]
  Operand<T> points, gt_boxes, min_size;
  Operand<int32_t> gt_labels;
  Operand<bool> gt_valid;  // optional
  int32_t *matched, *labels;
  T* targets;
  Scratch scratch;

  JO_HOST_DEVICE int num_runs() const { return CeilDiv(num_points, task_aligned::kRun); }

  // An item's scratch holds its truths, the bounding box of each run, and each point's overlap with its truth.
  template <typename Shape>
  void RequireScratch() const {
    scratch.Require(num_truths * sizeof(task_aligned::Truth<Shape>) + num_runs() * sizeof(Box<T>) +
                    num_points * sizeof(T));
  }
};

template <typename T>
void TaskAlignedAssign(const CpuThreads& threads, const TaskAlignedParams<T>& params);
template <typename T>
void TaskAlignedAssign(CudaStream stream, const TaskAlignedParams<T>& params);

namespace task_aligned {

// One batch item. Until the last stage, `targets` holds alignments, and `labels` marks the points that are kept.
template <typename Shape>
class Image {
  using T = typename Shape::Real;

 public:
  JO_HOST_DEVICE Image(const TaskAlignedParams<T>& params, int item)
      : truths(reinterpret_cast<Truth<Shape>*>(params.scratch.data + item * params.scratch.bytes)),
        runs(reinterpret_cast<AlignedBox<T>*>(truths + params.num_truths)),
        matched(params.matched + int64_t{item} * params.num_points),
        params_(params),
        item_(item),
        scores_(params.scores[item]),
        boxes_(params.boxes[item]),
        points_(params.points[item]),
        overlaps_(reinterpret_cast<T*>(runs + params.num_runs())),
        targets_(params.targets + int64_t{item} * params.num_points),
        labels_(params.labels + int64_t{item} * params.num_points) {}

  // A point as a box with no area. One that is NaN or past the end is nowhere.
  JO_HOST_DEVICE Box<T> PointAt(int point) const {
    if (point >= params_.num_points) return Box<T>::Nowhere();
    const T x = points_[2 * int64_t{point}], y = points_[2 * int64_t{point} + 1];
    return (x == x) & (y == y) ? Box<T>{x, y, x, y} : Box<T>::Nowhere();
  }

  JO_HOST_DEVICE Shape BoxAt(int point) const { return ReadShape<Shape>(boxes_, point); }
  JO_HOST_DEVICE T ScoreAt(int point, int label) const { return scores_[int64_t{point} * params_.num_classes + label]; }

  // A truth without a positive, finite area overlaps nothing, so it is left out with the padding.
  JO_HOST_DEVICE void PrepareTruth(int index) const {
    const Shape box = Shape::At(params_.gt_boxes[item_], index);
    const int32_t label = params_.gt_labels[item_][index];
    const bool valid = !params_.gt_valid || params_.gt_valid[item_][index];
    if (!(valid && label >= 0 && label < params_.num_classes && Target<Shape>::IsReal(box))) {
      truths[index] = {Box<T>::Nowhere(), {}, 0, 0, kNone};
      return;
    }
    const T least = *params_.min_size[item_];
    const auto target = Target<Shape>::Of(box, least);
    truths[index] = {target.Region(least), target, 0, 0, label};
  }

  JO_HOST_DEVICE void PreparePoint(int point) const { matched[point] = labels_[point] = kNone; }

  JO_HOST_DEVICE T OverlapOf(const Truth<Shape>& truth, const Shape& box) const {
    return truth.target.WithOverlap(params_.kind, [&](const auto& overlap) { return overlap(box); });
  }

  // The rank of a point among those that a truth may claim.
  JO_HOST_DEVICE RankKey<T> ClaimKey(int point, T score, T overlap) const {
    const T alignment = overlap > 0 ? params_.alignment(score, overlap) : T(0);
    return alignment > 0 ? RankKey<T>::Of(alignment, point) : RankKey<T>::AfterAll();
  }

  // Truths may claim at the same time, and the outcome does not depend on their order.
  JO_HOST_DEVICE void Claim(int point, int truth) const {
#ifdef __CUDA_ARCH__
    if (atomicCAS(matched + point, kNone, truth) != kNone) atomicExch(matched + point, kContested);
#else
    if (!__sync_bool_compare_and_swap(matched + point, kNone, truth)) {
      __atomic_store_n(matched + point, kContested, __ATOMIC_RELAXED);
    }
#endif
  }

  // The first by overlap of the truths `first`, `first + step` and so on that hold a point.
  JO_HOST_DEVICE RankKey<T> BestTruth(int point, int first, int step) const {
    const Box<T> place = PointAt(point);
    const Shape box = BoxAt(point);
    RankKey<T> best = RankKey<T>::AfterAll();
    for (int i = first; i < params_.num_truths; i += step) {
      if (truths[i].Holds(place)) best = Earlier(best, RankKey<T>::Of(OverlapOf(truths[i], box), i));
    }
    return best;
  }

  // Gives a claimed point its truth. Their overlap is positive, since it is at least that of a claimant.
  JO_HOST_DEVICE void Settle(int point, int truth) const {
    const T score = ScoreAt(point, truths[truth].label);
    const T overlap = overlaps_[point] = OverlapOf(truths[truth], BoxAt(point));
    matched[point] = truth, targets_[point] = params_.alignment(score, overlap);
    if (params_.final_top_k < 0) Keep(point, truth);
  }

  // The rank of a point among those that were settled on a truth.
  JO_HOST_DEVICE RankKey<T> TrimKey(int point, int truth) const {
    return matched[point] == truth ? RankKey<T>::Of(targets_[point], point) : RankKey<T>::AfterAll();
  }

  // On the CPU, only one thread at a time may keep points for a truth.
  JO_HOST_DEVICE void Keep(int point, int truth) const {
    labels_[point] = truths[truth].label;
    Raise(&truths[truth].best_overlap, overlaps_[point]);
    Raise(&truths[truth].best_alignment, targets_[point]);
  }

  JO_HOST_DEVICE void Normalize(int point) const {
    if (labels_[point] == kNone) {
      matched[point] = kNone, targets_[point] = 0;
      return;
    }
    const Truth<Shape>& truth = truths[matched[point]];
    targets_[point] = targets_[point] * BitCast<T>(truth.best_overlap) / (BitCast<T>(truth.best_alignment) + T(1e-9));
  }

  Truth<Shape>* const truths;
  AlignedBox<T>* const runs;
  int32_t* const matched;

 private:
  // The bits of floats that are not negative are in their order.
  JO_HOST_DEVICE static void Raise(Bits<sizeof(T)>* most, T value) {
#ifdef __CUDA_ARCH__
    using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
    atomicMax(reinterpret_cast<Word*>(most), BitCast<Word>(value));
#else
    *most = Max(*most, BitCast<Bits<sizeof(T)> >(value));
#endif
  }

  const TaskAlignedParams<T>& params_;
  int item_;
  Floats<T> scores_, boxes_;
  const T* points_;
  T *overlaps_, *targets_;
  int32_t* labels_;
};

}  // namespace task_aligned
}  // namespace jo
