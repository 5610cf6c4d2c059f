// Post-processing of a detector's head: select the best pairs of box and class, decode their boxes, and suppress.
// multiclass_nms, retinanet_detection_output and generate_proposals are settings of this one kernel.
//
// A pair's index is `box * classes + class`, with boxes counted through the levels. With a top-k for each level, all
// candidates are selected at once. Without one they come in waves, best first and each larger than the last, until
// `max_output` boxes are kept. A wave starts with the boxes kept so far, which come first and are kept again, so
// suppression needs no memory of earlier waves.
#pragma once

#include "csrc/common/device.h"
#include "csrc/common/divisor.h"
#include "csrc/common/floats.h"
#include "csrc/detection/boxes/coder.h"
#include "csrc/detection/nms/sort.h"
#include "csrc/detection/nms/suppress.h"

namespace jo {

inline constexpr int kMaxLevels = 16;  // they travel in a kernel's parameters

enum class Grouping { kByClass, kByLevel, kAllInOne };

struct HeadOptions {
  int num_levels = 0, max_output = 0;
  Divisor classes;
  int top_k_per_level = kNoLimit;
  // These seven are for a single level with no top-k of its own and no anchors.
  int top_k_per_class = kNoLimit, top_k = kNoLimit, max_per_class = kNoLimit;
  int background_class = -1;
  bool best_class_only = false, boxes_per_class = false, rotated = false;
  bool from_logits = false, anchored = false;
  Grouping grouping = Grouping::kByClass;

  // Whether suppression is told each candidate's group. A limit for each class needs the classes in any case.
  JO_HOST_DEVICE bool labelled() const { return grouping != Grouping::kAllInOne || max_per_class != kNoLimit; }
  JO_HOST_DEVICE int box_size() const { return rotated ? 5 : 4; }
  JO_HOST_DEVICE bool in_waves() const { return top_k_per_level == kNoLimit; }

  // Enough candidates to fill the result, for most detectors.
  int FirstWave() const { return Min<int64_t>(Max<int64_t>(12 * int64_t{max_output}, 1800), top_k); }
};

template <typename T>
struct HeadParams {
  struct Level {
    int first_box, num_boxes;
    FloatOperand<T> scores;   // [num_boxes, classes], in the same format on every level
    FloatOperand<T> boxes;    // [num_boxes, box_size] or [num_boxes * classes, box_size]; deltas if `anchored`
    FloatOperand<T> anchors;  // [num_boxes, 4]
  };

  HeadOptions options;
  int batch;
  T offset;
  Operand<T> iou_threshold, eta;
  Operand<T> weights, image_size;                   // [4], [2], if `anchored`
  Operand<T> max_log_scale, image_scale, min_size;  // optional, like the next two
  Operand<T> score_threshold;                       // [num_levels]
  Operand<bool> valid;                              // [num_boxes]
  T *boxes, *scores;                                // [batch, max_output, box_size], [batch, max_output]
  int32_t *labels, *indices, *counts;               // [batch, max_output] twice, [batch]
  Scratch scratch;
  Level levels[kMaxLevels];

  int Pairs(int level) const { return levels[level].num_boxes * options.classes.value(); }
  int Pairs() const {
    const Level& last = levels[options.num_levels - 1];
    return (last.first_box + last.num_boxes) * options.classes.value();
  }
};

template <typename T>
void Detect(const CpuThreads& threads, const HeadParams<T>& params);
template <typename T>
void Detect(CudaStream stream, const HeadParams<T>& params);

// One batch item. It is set up in parts, so that a block's threads can share the loads.
template <typename T>
class Head {
 public:
  using Key = RankKey<T>;

  struct Level {
    int first_box, num_boxes;
    Floats<T> scores, boxes, anchors;
    Key gate;  // a pair passes the score threshold if its key comes before this
  };

  HeadOptions options;
  SuppressionRule<T> rule;
  Level levels[kMaxLevels];

  JO_HOST_DEVICE void SetUp(const HeadParams<T>& params, int item) {
    options = params.options;
    valid_ = params.valid[item];
    rule = {*params.iou_threshold[item],
            *params.eta[item],
            params.offset,
            params.options.max_output,
            params.options.max_per_class,
            params.options.grouping == Grouping::kAllInOne};
  }

  JO_HOST_DEVICE void SetUpDecoding(const HeadParams<T>& params, int item) {
    has_min_size_ = false;
    if (!params.options.anchored) return;
    const auto value_or = [&](const Operand<T>& operand, T missing) { return operand ? *operand[item] : missing; };
    const T *weights = params.weights[item], *size = params.image_size[item];
    const T scale = value_or(params.image_scale, 1), min_size = value_or(params.min_size, 0);
    const T height = size[0], width = size[1];
    coder_ = {
        {weights[0], weights[1], weights[2], weights[3]}, value_or(params.max_log_scale, INFINITY), params.offset};
    height_ = params.image_scale ? std::round(height / scale) : height;
    width_ = params.image_scale ? std::round(width / scale) : width;
    scale_ = scale, min_size_ = min_size, has_min_size_ = static_cast<bool>(params.min_size);
  }

  JO_HOST_DEVICE void SetUpLevel(const HeadParams<T>& params, int item, int level) {
    const auto& given = params.levels[level];
    const Key gate = params.score_threshold ? Gate(params.score_threshold[item][level], params.options.from_logits)
                                            : Key::AfterAll();
    levels[level] = {given.first_box,   given.num_boxes,     given.scores[item],
                     given.boxes[item], given.anchors[item], gate};
  }

  JO_HOST_DEVICE int classes() const { return options.classes.value(); }

  JO_HOST_DEVICE bool masked() const { return valid_ || options.background_class >= 0; }
  JO_HOST_DEVICE bool Admits(int box, int label) const {
    return label != options.background_class && (!valid_ || valid_[box]);
  }

  JO_HOST_DEVICE int GroupOf(int index) const {
    const int label = options.classes.Take(index);
    if (options.grouping == Grouping::kByLevel) return LevelOf(index);
    return options.labelled() ? label : 0;
  }

  template <typename Shape>
  JO_HOST_DEVICE Shape BoxOf(int index) const {
    const int box = options.classes.Quotient(index);
    const Level& level = levels[LevelOf(box)];
    const int row = options.boxes_per_class ? index : box - level.first_box;
    const Shape given = ReadShape<Shape>(level.boxes, row);
    if constexpr (kIsUpright<Shape>) {
      if (options.anchored) {
        const Box<T> b = coder_.Decode(given, ReadBox(level.anchors, row));
        return coder_.Clip({b.x1 / scale_, b.y1 / scale_, b.x2 / scale_, b.y2 / scale_}, height_, width_);
      }
    }
    return given;
  }

  JO_HOST_DEVICE bool LargeEnough(const Box<T>& box) const {
    return !has_min_size_ || (box.Width(rule.offset) >= min_size_ && box.Height(rule.offset) >= min_size_);
  }
  JO_HOST_DEVICE bool LargeEnough(const RotatedBox<T>&) const { return true; }

  // `row` counts through the batch.
  template <typename Shape>
  JO_HOST_DEVICE void Write(const HeadParams<T>& params, int64_t row, int index, const Shape& box) const {
    int number = index;
    const int label = options.classes.Take(number);
    const Level& level = levels[LevelOf(number)];
    const T score = level.scores[index - level.first_box * classes()];
    T* out = params.boxes + Shape::kStored * row;
    if constexpr (kIsUpright<Shape>) {
      out[0] = box.x1, out[1] = box.y1, out[2] = box.x2, out[3] = box.y2;
    } else {
      const int64_t given = options.boxes_per_class ? index : number;
      for (int i = 0; i < Shape::kStored; ++i) out[i] = level.boxes[Shape::kStored * given + i];
    }
    Store(params, row, options.from_logits ? Sigmoid(score) : score, label, number);
  }

  template <typename Shape>
  JO_HOST_DEVICE static void Pad(const HeadParams<T>& params, int64_t row) {
    for (int i = 0; i < Shape::kStored; ++i) params.boxes[Shape::kStored * row + i] = 0;
    Store(params, row, 0, -1, -1);
  }

 private:
  JO_HOST_DEVICE static Key Gate(T threshold, bool from_logits) {
    if (threshold != threshold) return Key::BeforeAll();
    if (!from_logits) return Key::Of(threshold, 0);
    const T chance = Clamp(threshold, T(0), T(1));
    return Key::Of(static_cast<T>(Log(chance / (1 - chance))), 0);
  }

  JO_HOST_DEVICE int LevelOf(int box) const {
    int level = options.num_levels - 1;
    while (box < levels[level].first_box) --level;
    return level;
  }

  JO_HOST_DEVICE static void Store(const HeadParams<T>& params, int64_t row, T score, int label, int index) {
    params.scores[row] = score, params.labels[row] = label, params.indices[row] = index;
  }

  const bool* valid_;
  BoxCoder<T> coder_;
  T scale_, height_, width_, min_size_;
  bool has_min_size_;
};

// The key of the best of the classes `first, first + step, ...` in a box's row of scores, with the class as its
// index. Dropped if none of them takes part.
template <typename T, typename Stored>
JO_HOST_DEVICE RankKey<T> BestClass(const HeadOptions& options, const Stored* row, int first, int step) {
  T best = NAN;
  int label = -1;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
  for (int c = first; c < options.classes.value(); c += step) {
    const T score = Widen(row[c]);
    if (!(score <= best) && score == score && c != options.background_class) best = score, label = c;
  }
  return label < 0 ? RankKey<T>::AfterAll() : RankKey<T>::Of(best, label);
}

}  // namespace jo
