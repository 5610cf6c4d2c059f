// soft_nms: keeps the best candidate, lowers the scores of those that overlap it, and repeats.
//
// A score meets its factors in the order of keeping, so all platforms give the same bits.
// jax_ops/detection/nms/soft_plain.py makes the same products in the same order.
#pragma once

#include "csrc/common/device.h"
#include "csrc/common/exp_log.h"
#include "csrc/common/normal.h"
#include "csrc/detection/boxes/box.h"

namespace jo {

template <typename T>
struct SoftNmsParams {
  int batch, num_boxes, max_output;
  bool gaussian;
  T offset;
  FloatOperand<T> boxes, scores;  // [num_boxes, 4], [num_boxes]
  Operand<T> sigma, iou_threshold, score_threshold;
  Operand<int32_t> labels;  // optional, like `valid`
  Operand<bool> valid;
  T *kept_boxes, *kept_scores;
  int32_t *kept_labels, *indices, *counts;
  Scratch scratch;

  // An item's scratch holds the arrays of `Candidates`, and then each candidate's index among the boxes.
  JO_HOST_DEVICE int64_t capacity() const { return (int64_t{num_boxes} + 3) / 4 * 4; }
  JO_HOST_DEVICE int64_t candidate_bytes() const { return capacity() * (5 * sizeof(T) + 2 * sizeof(int32_t)); }
  JO_HOST_DEVICE char* CandidateMemory(int item) const { return scratch.data + item * scratch.bytes; }
  void RequireScratch() const { scratch.Require(candidate_bytes() + num_boxes * sizeof(int32_t)); }
};

template <typename T>
void SoftNms(const CpuThreads& threads, const SoftNmsParams<T>& params);
template <typename T>
void SoftNms(CudaStream stream, const SoftNmsParams<T>& params);

namespace soft_nms {

// Boxes in order of index. One that has been kept or dropped, or takes no part, has the score 0.
template <typename T>
struct Candidates {
  JO_HOST_DEVICE Candidates(char* memory, int64_t capacity)
      : x1(reinterpret_cast<T*>(memory)),
        y1(x1 + capacity),
        x2(y1 + capacity),
        y2(x2 + capacity),
        scores(y2 + capacity),
        labels(reinterpret_cast<int32_t*>(scores + capacity)),
        open(labels + capacity) {}

#ifdef __CUDA_ARCH__
  // The GPU reads a box in one load, so it keeps whole boxes in the memory of the four arrays.
  JO_HOST_DEVICE Box<T> BoxAt(int place) const { return AlignedBox<T>(reinterpret_cast<AlignedBox<T>*>(x1)[place]); }
  JO_HOST_DEVICE void Set(int place, const Box<T>& box, T score) const {
    reinterpret_cast<AlignedBox<T>*>(x1)[place] = {box}, scores[place] = score;
  }
#else
  JO_HOST_DEVICE Box<T> BoxAt(int place) const { return {x1[place], y1[place], x2[place], y2[place]}; }
  JO_HOST_DEVICE void Set(int place, const Box<T>& box, T score) const {
    x1[place] = box.x1, y1[place] = box.y1, x2[place] = box.x2, y2[place] = box.y2, scores[place] = score;
  }
#endif

  T *x1, *y1, *x2, *y2, *scores;
  int32_t* labels;
  int32_t* open;  // lists of places, which only the GPU has
};

template <typename T>
struct Rule {
  bool gaussian;
  T offset, sigma, iou_threshold, score_threshold;

  JO_HOST_DEVICE T UnlessDropped(T score) const { return score > score_threshold ? PositiveNormal(score) : T(0); }

  JO_HOST_DEVICE T Decayed(T score, T factor) const { return UnlessDropped(score * factor); }

  // What a kept box does to the score of one that has its label.
  JO_HOST_DEVICE T Factor(const Box<T>& box, const Box<T>& kept) const {
    const T iou = IouOf(box, kept);
    return Factor(iou, gaussian ? RoundedExp(Exponent(iou)) : T(0));
  }

  // The same in stages, which the CPU gives a loop each. `bell` is the exponential of `Exponent(iou)`.
  JO_HOST_DEVICE T IouOf(const Box<T>& box, const Box<T>& kept) const {
    return Iou(kept, kept.Area(offset), box, box.Area(offset), offset);
  }
  JO_HOST_DEVICE T Exponent(T iou) const { return -(iou * iou) / sigma; }
  JO_HOST_DEVICE T Factor(T iou, T bell) const {
    const T factor = gaussian ? PositiveNormal(sigma > 0 ? bell : T(0)) : 1 - iou;
    return iou > iou_threshold ? factor : T(1);
  }

  // A box that is apart from this one does not decay with `box`. Below a threshold of 0, no box is safe.
  JO_HOST_DEVICE Box<T> Reach(const Box<T>& box) const {
    if (iou_threshold < 0) return {-INFINITY, -INFINITY, INFINITY, INFINITY};
    return {box.x1 - offset, box.y1 - offset, box.x2 + offset, box.y2 + offset};
  }
};

template <typename T>
JO_HOST_DEVICE bool Apart(const Box<T>& a, const Box<T>& b) {
  return (a.x2 < b.x1) | (a.y2 < b.y1) | (b.x2 < a.x1) | (b.y2 < a.y1);
}

// The operands and results of one batch item.
template <typename T>
class Image {
 public:
  JO_HOST_DEVICE Image(const SoftNmsParams<T>& params, int item, char* memory)
      : rule{params.gaussian, params.offset, *params.sigma[item], *params.iou_threshold[item],
             *params.score_threshold[item]},
        candidates(memory, params.capacity()),
        params_(params),
        boxes_(params.boxes[item]),
        scores_(params.scores[item]),
        labels_(params.labels[item]),
        valid_(params.valid[item]),
        sources_(reinterpret_cast<int32_t*>(params.CandidateMemory(item) + params.candidate_bytes())),
        first_row_(int64_t{item} * params.max_output) {}

  // It is 0 for a box that takes no part.
  JO_HOST_DEVICE T InitialScore(int index) const {
    const T score = rule.UnlessDropped(scores_[index]);
    return !valid_ || valid_[index] ? score : T(0);
  }

  JO_HOST_DEVICE void Admit(int place, int index, T score) const {
    candidates.Set(place, ReadBox(boxes_, index), score);
    candidates.labels[place] = labels_ ? labels_[index] : 0;
    sources_[place] = index;
  }

  // Until `Finish`, a row of the result holds only a score, and the candidate's place in lieu of its index.
  JO_HOST_DEVICE void Keep(int row, int place, T score) const {
    params_.indices[first_row_ + row] = place, params_.kept_scores[first_row_ + row] = score;
  }

  JO_HOST_DEVICE void Finish(int row, int count) const {
    const int64_t at = first_row_ + row;
    Box<T> box = {};
    if (row < count) {
      const int place = params_.indices[at];
      box = candidates.BoxAt(place);
      params_.kept_labels[at] = candidates.labels[place], params_.indices[at] = sources_[place];
    } else {
      params_.kept_scores[at] = 0, params_.kept_labels[at] = params_.indices[at] = -1;
    }
    T* const corners = params_.kept_boxes + 4 * at;
    corners[0] = box.x1, corners[1] = box.y1, corners[2] = box.x2, corners[3] = box.y2;
  }

  const Rule<T> rule;
  const Candidates<T> candidates;

 private:
  const SoftNmsParams<T>& params_;
  Floats<T> boxes_, scores_;
  const int32_t* labels_;
  const bool* valid_;
  int32_t* sources_;
  int64_t first_row_;
};

}  // namespace soft_nms
}  // namespace jo
