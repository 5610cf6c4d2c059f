// nms and nms_from_iou: exact greedy suppression, best score first.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/common/floats.h"
#include "csrc/detection/nms/sort.h"
#include "csrc/detection/nms/suppress.h"

namespace jo {

enum class Overlaps { kUpright, kRotated, kGiven };

template <typename T>
struct NmsParams {
  int batch, num_boxes, max_output;
  Overlaps overlaps;
  T offset;
  FloatOperand<T> boxes;   // [num_boxes, 4], [num_boxes, 5], or the given overlaps [num_boxes, num_boxes]
  FloatOperand<T> scores;  // [num_boxes]
  Operand<T> iou_threshold;
  Operand<T> eta, score_threshold;  // optional, like the rest
  Operand<int32_t> labels32;
  Operand<int64_t> labels64;
  Operand<bool> valid;
  int32_t* indices;  // [batch, max_output]
  int32_t* counts;   // [batch]
  Scratch scratch;
};

template <typename T>
void Nms(const CpuThreads& threads, const NmsParams<T>& params);
template <typename T>
void Nms(CudaStream stream, const NmsParams<T>& params);

// Stands for a box whose overlaps are given.
template <typename T>
struct MatrixRow {
  using Real = T;

  const void* data;
  Format format;
  int index;

  JO_HOST_DEVICE Floats<T> overlaps() const { return {data, format}; }
  JO_HOST_DEVICE T Area(T) const { return 0; }
};

template <typename T>
JO_HOST_DEVICE T Iou(const MatrixRow<T>& kept, T, const MatrixRow<T>& candidate, T, T) {
  return kept.overlaps()[candidate.index];
}

// Calls `body` with a value of the Shape that `params` has.
template <typename T, typename F>
void WithShape(const NmsParams<T>& params, const F& body) {
  switch (params.overlaps) {
    case Overlaps::kUpright: return body(Box<T>{});
    case Overlaps::kRotated: return body(RotatedBox<T>{});
    case Overlaps::kGiven: return body(MatrixRow<T>{});
  }
}

// The candidates of one batch item.
template <typename Shape_, typename T = typename Shape_::Real>
class NmsCandidates {
 public:
  using Shape = Shape_;

  JO_HOST_DEVICE NmsCandidates(const NmsParams<T>& params, int item)
      : count_(params.num_boxes),
        boxes_(params.boxes[item]),
        scores_(params.scores[item]),
        score_threshold_(params.score_threshold[item]),
        labels32_(params.labels32[item]),
        labels64_(params.labels64[item]),
        valid_(params.valid[item]) {}

  JO_HOST_DEVICE RankKey<T> KeyAt(int index) const {
    const T score = scores_[index];
    const bool passes = score_threshold_ ? score > *score_threshold_ : score == score;
    return passes && (!valid_ || valid_[index]) ? RankKey<T>::Of(score, index) : RankKey<T>::Dropped(index);
  }

  JO_HOST_DEVICE Shape BoxAt(int index) const {
    if constexpr (std::is_same_v<Shape, MatrixRow<T>>) {
      return {static_cast<const char*>(boxes_.data) + int64_t{index} * count_ * boxes_.width(), boxes_.format, index};
    } else {
      return ReadShape<Shape>(boxes_, index);
    }
  }

  JO_HOST_DEVICE bool labelled() const { return labels32_ || labels64_; }
  JO_HOST_DEVICE int64_t LabelAt(int index) const {
    return labels32_ ? labels32_[index] : labels64_ ? labels64_[index] : 0;
  }

 private:
  int count_;
  Floats<T> boxes_, scores_;
  const T* score_threshold_;
  const int32_t* labels32_;
  const int64_t* labels64_;
  const bool* valid_;
};

template <typename T>
JO_HOST_DEVICE SuppressionRule<T> RuleOf(const NmsParams<T>& params, int item) {
  return {*params.iou_threshold[item], params.eta ? *params.eta[item] : T(1), params.offset, params.max_output};
}

}  // namespace jo
