// nms: exact greedy suppression, best score first.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/common/floats.h"
#include "csrc/detection/nms/sort.h"
#include "csrc/detection/nms/suppress.h"

namespace jo {

template <typename T>
struct NmsParams {
  int batch, num_boxes, max_output;
  T offset;
  FloatOperand<T> boxes, scores;  // [num_boxes, 4], [num_boxes]
  Operand<T> iou_threshold, eta;
  Operand<T> score_threshold;  // optional, like the rest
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

// The candidates of one batch item.
template <typename T>
class NmsCandidates {
 public:
  JO_HOST_DEVICE NmsCandidates(const NmsParams<T>& params, int item)
      : boxes_(params.boxes[item]),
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

  JO_HOST_DEVICE Box<T> BoxAt(int index) const { return ReadBox(boxes_, index); }

  JO_HOST_DEVICE bool labelled() const { return labels32_ || labels64_; }
  JO_HOST_DEVICE int64_t LabelAt(int index) const {
    return labels32_ ? labels32_[index] : labels64_ ? labels64_[index] : 0;
  }

 private:
  Floats<T> boxes_, scores_;
  const T* score_threshold_;
  const int32_t* labels32_;
  const int64_t* labels64_;
  const bool* valid_;
};

template <typename T>
JO_HOST_DEVICE SuppressionRule<T> RuleOf(const NmsParams<T>& params, int item) {
  return {*params.iou_threshold[item], *params.eta[item], params.offset, params.max_output};
}

}  // namespace jo
