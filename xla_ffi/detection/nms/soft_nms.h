#pragma once

#include "csrc/detection/nms/soft_nms.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct SoftNmsHandler {
  enum { kBoxes, kScores, kSigma, kIouThreshold, kScoreThreshold, kLabels, kValid };

  template <typename Stored>
  static void Run(const Context& context, const Call& call) {
    using T = Wide<Stored>;
    SoftNmsParams<T> params;
    params.batch = call.batch();
    const int n = params.num_boxes = call.InputSize(kBoxes, 0);
    const int k = params.max_output = call.OutputSize(0, 0);
    params.gaussian = call.Attribute<bool>("gaussian");
    params.offset = call.Attribute<bool>("pixel_offset");
    params.boxes = call.FloatInput<T>(kBoxes, {n, 4});
    params.scores = call.FloatInput<T>(kScores, {n});
    params.sigma = call.Input<T>(kSigma, {});
    params.iou_threshold = call.Input<T>(kIouThreshold, {});
    params.score_threshold = call.Input<T>(kScoreThreshold, {});
    params.labels = call.OptionalInput<int32_t>(kLabels, {n});
    params.valid = call.OptionalInput<bool>(kValid, {n});
    params.kept_boxes = call.Output<T>(0, {k, 4});
    params.kept_scores = call.Output<T>(1, {k});
    params.kept_labels = call.Output<int32_t>(2, {k});
    params.indices = call.Output<int32_t>(3, {k});
    params.counts = call.Output<int32_t>(4, {});
    params.scratch = call.Workspace(5);
    if (params.batch > 0) SoftNms(context.device(), params);
  }
};

}  // namespace jo
