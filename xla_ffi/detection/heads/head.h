// A list of levels takes kMaxLevels operands, of which those past its length are absent.
#pragma once

#include "csrc/detection/heads/head.h"
#include "xla_ffi/kernel.h"

namespace jo {

// Reads what the three ops have in common. `Op` names its operands and reads the rest.
template <typename Op>
struct HeadHandler : Untyped {
  static void Run(const Context& context, const Call& call) {
    call.InputType(Op::kIouThreshold) == ffi::F64 ? RunIn<double>(context, call) : RunIn<float>(context, call);
  }

 private:
  template <typename T>
  static void RunIn(const Context& context, const Call& call) {
    HeadParams<T> params = {};
    const int size = params.options.max_output = call.OutputSize(0, 0);
    params.batch = call.batch();
    params.offset = call.Attribute<bool>("pixel_offset");
    params.iou_threshold = call.Input<T>(Op::kIouThreshold, {});
    params.eta = call.Input<T>(Op::kEta, {});
    Op::Read(call, params);
    params.boxes = call.Output<T>(0, {size, params.options.box_size()});
    params.scores = call.Output<T>(1, {size});
    params.labels = call.Output<int32_t>(2, {size});
    params.indices = call.Output<int32_t>(3, {size});
    params.counts = call.Output<int32_t>(4, {});
    params.scratch = call.Workspace(5);
    Detect(context.device(), params);
  }
};

// A negative attribute means that there is no limit.
inline int AsLimit(int64_t limit) { return limit < 0 ? kNoLimit : Min<int64_t>(limit, kNoLimit); }
inline int TopK(const Call& call, std::string_view name) { return AsLimit(call.Attribute<int64_t>(name)); }

// `row` is the shape of a box's scores.
template <typename T>
typename HeadParams<T>::Level& AddLevel(const Call& call, int scores, const Call::Shape& row, HeadParams<T>& params) {
  HeadOptions& options = params.options;
  const int classes = row.empty() ? 1 : row[0], boxes = call.InputSize(scores, 0);
  const auto* last = options.num_levels > 0 ? &params.levels[options.num_levels - 1] : nullptr;
  const int first_box = last ? last->first_box + last->num_boxes : 0;
  if ((int64_t{first_box} + boxes) * classes > 1 << 30) throw std::invalid_argument("an image has over 2^30 scores");
  if (call.InputType(scores) != call.InputType(0)) throw std::invalid_argument("the levels' scores differ in dtype");

  Call::Shape shape = {boxes};
  shape.insert(shape.end(), row.begin(), row.end());
  options.classes = Divisor(Max(classes, 1));
  // With no classes there are no pairs, which a level of no boxes says as well.
  return params.levels[options.num_levels++] = {first_box, classes > 0 ? boxes : 0, call.FloatInput<T>(scores, shape)};
}

struct MulticlassNmsOperands {
  enum { kScores, kBoxes, kIouThreshold, kEta, kScoreThreshold, kValid };

  template <typename T>
  static void Read(const Call& call, HeadParams<T>& params) {
    HeadOptions& options = params.options;
    const int n = call.InputSize(kScores, 0), classes = call.InputSize(kScores, 1);
    options.boxes_per_class = call.InputSize(kBoxes, 0) != n;
    const int64_t rows = int64_t{n} * (options.boxes_per_class ? classes : 1);
    options.rotated = call.AttributeOr("rotated", false);
    AddLevel(call, kScores, {classes}, params).boxes = call.FloatInput<T>(kBoxes, {rows, options.box_size()});
    options.max_per_class = AsLimit(call.AttributeOr<int64_t>("max_per_class", -1));
    options.top_k = options.max_per_class > 0 ? TopK(call, "top_k") : 0;
    options.top_k_per_class = TopK(call, "top_k_per_class");
    options.background_class = call.Attribute<int64_t>("background_class");
    options.best_class_only = call.Attribute<bool>("best_class_only");
    options.from_logits = call.Attribute<bool>("from_logits");
    options.grouping = call.Attribute<bool>("class_agnostic") ? Grouping::kAllInOne : Grouping::kByClass;
    params.score_threshold = call.OptionalInput<T>(kScoreThreshold, {1});
    params.valid = call.OptionalInput<bool>(kValid, {n});
  }
};

struct AnchoredOperands {
  enum { kScores = 0, kDeltas = kMaxLevels, kAnchors = 2 * kMaxLevels };
  enum { kIouThreshold = 3 * kMaxLevels, kEta, kImageSize, kWeights, kMaxLogScale, kOwn };

  template <typename T>
  static void ReadLevels(const Call& call, const Call::Shape& row, HeadParams<T>& params) {
    for (int i = 0; i < kMaxLevels && call.Has(kScores + i); ++i) {
      auto& level = AddLevel(call, kScores + i, row, params);
      const int n = call.InputSize(kScores + i, 0);
      level.boxes = call.FloatInput<T>(kDeltas + i, {n, 4});
      level.anchors = call.FloatInput<T>(kAnchors + i, {n, 4});
    }
    params.options.anchored = true;
    params.options.top_k_per_level = TopK(call, "top_k");
    params.image_size = call.Input<T>(kImageSize, {2});
    params.weights = call.Input<T>(kWeights, {4});
    params.max_log_scale = call.OptionalInput<T>(kMaxLogScale, {});
  }
};

struct RetinaNetOperands : AnchoredOperands {
  enum { kImageScale = kOwn, kScoreThreshold };

  template <typename T>
  static void Read(const Call& call, HeadParams<T>& params) {
    ReadLevels(call, {call.InputSize(kScores, 1)}, params);
    params.options.from_logits = call.Attribute<bool>("from_logits");
    params.image_scale = call.Input<T>(kImageScale, {});
    params.score_threshold = call.OptionalInput<T>(kScoreThreshold, {params.options.num_levels});
  }
};

struct ProposalOperands : AnchoredOperands {
  enum { kMinSize = kOwn };

  template <typename T>
  static void Read(const Call& call, HeadParams<T>& params) {
    ReadLevels(call, {}, params);
    params.options.grouping = Grouping::kByLevel;
    params.min_size = call.Input<T>(kMinSize, {});
  }
};

}  // namespace jo
