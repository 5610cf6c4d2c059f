#pragma once

#include "csrc/detection/targets/task_aligned.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct TaskAlignedHandler {
  enum { kScores, kBoxes, kPoints, kGtBoxes, kGtLabels, kMinSize, kGtValid };

  template <typename Stored>
  static void Run(const Context& context, const Call& call) {
    using T = Wide<Stored>;
    TaskAlignedParams<T> params;
    params.batch = call.batch();
    const int points = params.num_points = call.InputSize(kScores, 0);
    const int classes = params.num_classes = call.InputSize(kScores, 1);
    const int truths = params.num_truths = call.InputSize(kGtBoxes, 0);
    params.top_k = Clamp<int64_t>(call.Attribute<int64_t>("top_k"), 0, points);
    params.final_top_k = Clamp<int64_t>(call.Attribute<int64_t>("final_top_k"), -1, points);
    const bool rotated = params.rotated = call.AttributeOr("rotated", false);
    const IouKind kind = params.kind = static_cast<IouKind>(call.Attribute<int64_t>("kind"));
    const bool known = rotated ? kind == IouKind::kProbiou : kind >= IouKind::kGiou && kind <= IouKind::kCiou;
    if (!known && kind != IouKind::kIou) throw std::invalid_argument("unknown kind of IoU");
    params.alignment = {Power<T>(call.Attribute<double>("alpha")), Power<T>(call.Attribute<double>("beta")),
                        call.Attribute<bool>("from_logits")};
    params.scores = call.FloatInput<T>(kScores, {points, classes});
    params.boxes = call.FloatInput<T>(kBoxes, {points, rotated ? 5 : 4});
    params.points = call.Input<T>(kPoints, {points, 2});
    params.gt_boxes = call.Input<T>(kGtBoxes, {truths, rotated ? 5 : 4});
    params.gt_labels = call.Input<int32_t>(kGtLabels, {truths});
    params.min_size = call.Input<T>(kMinSize, {});
    params.gt_valid = call.OptionalInput<bool>(kGtValid, {truths});
    params.matched = call.Output<int32_t>(0, {points});
    params.labels = call.Output<int32_t>(1, {points});
    params.targets = call.Output<T>(2, {points});
    params.scratch = call.Workspace(3);
    if (params.batch > 0 && points > 0) TaskAlignedAssign(context.device(), params);
  }
};

}  // namespace jo
