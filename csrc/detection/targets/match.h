// Matches anchors to ground truths, in two passes and with no matrix of the pairs.
//
// Anchors are taken in runs, and a run meets only the ground truths that overlap its bounds. The first pass gives
// each anchor its status by the thresholds, and each ground truth its top IoU. The second promotes the anchors that
// come near a top. Few runs can hold one, and a summary from the first pass tells which.
#pragma once

#include "csrc/detection/boxes/rotated_box.h"
#include "csrc/detection/targets/sample.h"

namespace jo {

inline constexpr int kAnchorRun = 64;

// Sends a box that has no IoU with anything to nowhere, so that no NaN reaches a minimum or maximum.
template <typename T>
JO_HOST_DEVICE Box<T> OrNowhere(const Box<T>& box, bool takes_part, T offset) {
  const bool real = takes_part & (box.Width(offset) > 0) & (box.Height(offset) > 0);
  const Box<T> none = Box<T>::Nowhere();
  return {real ? box.x1 : none.x1, real ? box.y1 : none.y1, real ? box.x2 : none.x2, real ? box.y2 : none.y2};
}

template <typename T>
JO_HOST_DEVICE RotatedBox<T> OrNowhere(RotatedBox<T> box, bool takes_part, T) {
  box.radius = takes_part ? box.radius : T(NAN);
  return box;
}

// True if any box within `bounds` has an IoU with `truth`: rounding is monotonic.
template <typename T>
JO_HOST_DEVICE bool MayOverlap(const Box<T>& bounds, const Box<T>& truth, T offset) {
  const Box<T> shared = Intersect(bounds, truth);
  return (shared.Width(offset) > 0) & (shared.Height(offset) > 0);
}

template <typename T>
JO_HOST_DEVICE bool IsNearTop(T iou, T top) {
  return (iou > 0) & (top - iou < T(1e-5));
}

template <typename T>
struct RunSummary {
  AlignedBox<T> bounds;
  T highest;  // IoU of an anchor that is not positive yet

  JO_HOST_DEVICE bool MayHoldBest(const Box<T>& truth, T top, T offset) const {
    return IsNearTop(highest, top) & MayOverlap(bounds, truth, offset);
  }
};

// A ground truth's top IoU. Each has a sector of the GPU's cache to itself, so that atomics do not contend.
template <typename T>
struct TopIou {
  T value;
  char padding[32 - sizeof(T)];
};

// What decides the anchors of one image.
template <typename T>
struct MatchRules {
  const bool* valid;
  bool bounded;
  Box<T> limits;
  T offset, positive_iou, negative_iou;
  int first_truth;  // the lowest valid one, or -1

  JO_HOST_DEVICE bool IsInside(const Box<T>& anchor) const {
    const auto before = [&](T x, T limit) { return (x < limit) | ((x == limit) & (offset == 0)); };
    return (!bounded) | ((anchor.x1 >= limits.x1) & (anchor.y1 >= limits.y1) & before(anchor.x2, limits.x2) &
                         before(anchor.y2, limits.y2));
  }

  JO_HOST_DEVICE bool IsInside(const RotatedBox<T>&) const { return true; }

  JO_HOST_DEVICE int Status(bool takes_part, T iou) const {
    const int by_iou = iou >= positive_iou ? kPositive : iou < negative_iou ? kNegative : kIgnored;
    return !takes_part ? kIgnored : first_truth < 0 ? kNegative : by_iou;
  }
};

// The rest of an image's scratch, after its StatusBits.
template <typename T>
struct MatchScratch {
  AlignedBox<T>* truths;  // their bounds, if they are rotated
  TopIou<T>* tops;
  RunSummary<T>* summaries;
  int32_t* first_truth;
  int32_t* nearest;  // each anchor's ground truth, whatever its status
  Aligned<RotatedBox<T>>* rotated_truths;

  template <typename Shape>
  JO_HOST_DEVICE Aligned<Shape>& Truth(int index) const {
    if constexpr (kIsRotated<Shape>) {
      return rotated_truths[index];
    } else {
      return truths[index];
    }
  }
};

template <typename T>
struct MatchParams {
  int batch, num_anchors, num_truths;
  T offset;
  bool keep_best, rotated;
  Operand<T> anchors, truths;
  Operand<T> positive_iou, negative_iou;
  Operand<bool> valid, truth_valid, is_crowd;  // optional
  Operand<T> image_size, straddle_threshold;   // both or neither, and only for upright boxes
  StatusBits bits;
  int32_t *status = nullptr, *matched = nullptr;  // all three or none
  T* iou = nullptr;

  JO_HOST_DEVICE int runs() const { return bits.words / (kAnchorRun / 32); }

  JO_HOST_DEVICE MatchScratch<T> ScratchOf(int item) const {
    MatchScratch<T> parts;
    parts.truths = reinterpret_cast<AlignedBox<T>*>(bits.Ranks(item) + bits.words);
    parts.tops = reinterpret_cast<TopIou<T>*>(parts.truths + num_truths);
    parts.summaries = reinterpret_cast<RunSummary<T>*>(parts.tops + num_truths);
    parts.first_truth = reinterpret_cast<int32_t*>(parts.summaries + runs());
    parts.nearest = parts.first_truth + 4;
    parts.rotated_truths = reinterpret_cast<Aligned<RotatedBox<T>>*>(parts.nearest + CeilDiv(num_anchors, 4) * 4);
    return parts;
  }

  void RequireScratch() const {
    const int64_t of_truths = num_truths * (sizeof(AlignedBox<T>) + sizeof(TopIou<T>));
    const int64_t if_rotated = rotated ? 16 + num_truths * sizeof(RotatedBox<T>) : 0;
    bits.scratch.Require(bits.bytes() + of_truths + if_rotated + runs() * sizeof(RunSummary<T>) +
                         (num_anchors + int64_t{4}) * 4);
  }

  Operand<int32_t> Nearest() const { return {ScratchOf(0).nearest, BatchMap({batch}, {bits.scratch.bytes / 4})}; }

  JO_HOST_DEVICE bool IsTruth(int item, int truth) const {
    return (!truth_valid || truth_valid[item][truth]) && !(is_crowd && is_crowd[item][truth]);
  }

  template <typename Shape>
  JO_HOST_DEVICE void PrepareTruth(int item, int truth) const {
    const MatchScratch<T> scratch = ScratchOf(item);
    const Shape shape = OrNowhere(Shape::At(truths[item], truth), IsTruth(item, truth), offset);
    scratch.truths[truth] = {shape.Bounds()};
    if constexpr (kIsRotated<Shape>) scratch.rotated_truths[truth] = {shape};
    scratch.tops[truth].value = 0;
  }

  JO_HOST_DEVICE MatchRules<T> RulesOf(int item, int first_truth) const {
    Box<T> limits = {};
    if (straddle_threshold) {
      const T margin = *straddle_threshold[item];
      limits = {-margin, -margin, image_size[item][1] + margin, image_size[item][0] + margin};
    }
    return {valid[item],         bool(straddle_threshold), limits,     offset,
            *positive_iou[item], *negative_iou[item],      first_truth};
  }
};

template <typename T>
void MatchBoxes(const CpuThreads& threads, const MatchParams<T>& params);
template <typename T>
void MatchBoxes(CudaStream stream, const MatchParams<T>& params);

}  // namespace jo
