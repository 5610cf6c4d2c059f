// Training targets: matching, sampling, and the two in one call.
#pragma once

#include "csrc/detection/targets/match.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct MatchHandler {
  enum { kAnchors, kTruths, kPositiveIou, kNegativeIou, kValid, kTruthValid, kIsCrowd, kImageSize, kStraddle, kEnd };

  template <typename T>
  static MatchParams<T> Read(const Call& call, Scratch scratch) {
    MatchParams<T> params;
    params.batch = call.batch();
    const int anchors = params.num_anchors = call.InputSize(kAnchors, 0);
    const int truths = params.num_truths = call.InputSize(kTruths, 0);
    params.offset = call.Attribute<bool>("pixel_offset");
    params.keep_best = call.Attribute<bool>("keep_best");
    params.rotated = call.AttributeOr("rotated", false);
    params.anchors = call.Input<T>(kAnchors, {anchors, params.rotated ? 5 : 4});
    params.truths = call.Input<T>(kTruths, {truths, params.rotated ? 5 : 4});
    params.positive_iou = call.Input<T>(kPositiveIou, {});
    params.negative_iou = call.Input<T>(kNegativeIou, {});
    params.valid = call.OptionalInput<bool>(kValid, {anchors});
    params.truth_valid = call.OptionalInput<bool>(kTruthValid, {truths});
    params.is_crowd = call.OptionalInput<bool>(kIsCrowd, {truths});
    params.straddle_threshold = call.OptionalInput<T>(kStraddle, {});
    if (params.straddle_threshold) params.image_size = call.Input<T>(kImageSize, {2});
    params.bits = StatusBits::In(scratch, anchors);
    return params;
  }

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    MatchParams<T> params = Read<T>(call, call.Workspace(3));
    params.status = call.Output<int32_t>(0, {params.num_anchors});
    params.matched = call.Output<int32_t>(1, {params.num_anchors});
    params.iou = call.Output<T>(2, {params.num_anchors});
    MatchBoxes(context.device(), params);
  }
};

struct SampleHandler : Untyped {
  static constexpr int kScratch = 4;

  static SampleParams Read(const Call& call, int first_operand, int num_boxes) {
    enum { kPositiveFraction, kKey, kImage };
    SampleParams params;
    params.batch = call.batch();
    params.num_boxes = num_boxes;
    const int samples = params.num_samples = call.OutputSize(0, 0);
    params.key_length = call.Has(first_operand + kKey) ? call.InputSize(first_operand + kKey, 0) : 1;
    if (params.key_length == 0) throw std::invalid_argument("the key is empty");
    params.positive_fraction = call.Input<float>(first_operand + kPositiveFraction, {});
    params.key = call.OptionalInput<uint32_t>(first_operand + kKey, {params.key_length});
    params.image = call.OptionalInput<int32_t>(first_operand + kImage, {});
    params.bits = StatusBits::In(call.Workspace(kScratch), num_boxes);
    params.sample_indices = call.Output<int32_t>(0, {samples});
    params.sample_status = call.Output<int32_t>(1, {samples});
    params.sample_matched = call.Output<int32_t>(2, {samples});
    params.counts = call.Output<int32_t>(3, {});
    return params;
  }

  static void Run(const Context& context, const Call& call) {
    enum { kStatus, kMatched, kEnd };
    SampleParams params = Read(call, kEnd, call.InputSize(kStatus, 0));
    params.status = call.Input<int32_t>(kStatus, {params.num_boxes});
    params.matched = call.Input<int32_t>(kMatched, {params.num_boxes});
    SampleMatches(context.device(), params);
  }
};

// Matching leaves its answer in the scratch, where sampling looks for it.
struct RpnTargetsHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    const MatchParams<T> matching = MatchHandler::Read<T>(call, call.Workspace(SampleHandler::kScratch));
    SampleParams sampling = SampleHandler::Read(call, MatchHandler::kEnd, matching.num_anchors);
    MatchBoxes(context.device(), matching);
    sampling.matched = matching.Nearest();
    SampleMatches(context.device(), sampling);
  }
};

}  // namespace jo
