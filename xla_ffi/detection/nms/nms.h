#pragma once

#include "csrc/detection/nms/nms.h"
#include "xla_ffi/kernel.h"

namespace jo {

// With `kGiven`, operand 0 is the matrix of overlaps.
template <bool kGiven>
struct NmsHandler {
  enum { kBoxes, kScores, kIouThreshold, kEta, kScoreThreshold, kLabels, kValid };

  template <typename Stored>
  static void Run(const Context& context, const Call& call) {
    using T = Wide<Stored>;
    NmsParams<T> params;
    const int n = params.num_boxes = call.InputSize(kBoxes, 0);
    const bool rotated = call.AttributeOr("rotated", false);
    params.batch = call.batch();
    params.max_output = call.OutputSize(0, 0);
    params.overlaps = kGiven ? Overlaps::kGiven : rotated ? Overlaps::kRotated : Overlaps::kUpright;
    params.offset = !kGiven && call.Attribute<bool>("pixel_offset");
    params.boxes = call.FloatInput<T>(kBoxes, {n, kGiven ? n : rotated ? 5 : 4});
    params.scores = call.FloatInput<T>(kScores, {n});
    params.iou_threshold = call.Input<T>(kIouThreshold, {});
    if (!kGiven) params.eta = call.Input<T>(kEta, {});
    params.score_threshold = call.OptionalInput<T>(kScoreThreshold, {});
    if (call.Has(kLabels) && call.InputType(kLabels) == ffi::S64) {
      params.labels64 = call.Input<int64_t>(kLabels, {n});
    } else {
      params.labels32 = call.OptionalInput<int32_t>(kLabels, {n});
    }
    params.valid = call.OptionalInput<bool>(kValid, {n});
    params.indices = call.Output<int32_t>(0, {params.max_output});
    params.counts = call.Output<int32_t>(1, {});
    params.scratch = call.Workspace(2);
    Nms(context.device(), params);
  }
};

}  // namespace jo
