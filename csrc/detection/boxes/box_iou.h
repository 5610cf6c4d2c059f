// box_iou: a measure of overlap, for all pairs of two sets of boxes.
#pragma once

#include <stdexcept>

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/detection/boxes/rotated_box.h"

namespace jo {

// Numbered as KINDS in jax_ops/detection/boxes/iou.py.
enum class IouKind { kIou, kGiou, kDiou, kCiou, kIoa, kProbiou };

template <typename T>
struct BoxIouParams {
  int batch, num_a, num_b;
  IouKind kind;
  bool rotated;
  T offset;
  Operand<T> a, b;  // [num_a, 4], [num_b, 4], or 5 columns if `rotated`
  T* result;        // [batch, num_a, num_b]
};

template <typename T>
void BoxIou(const CpuThreads& threads, const BoxIouParams<T>& params);
template <typename T>
void BoxIou(CudaStream stream, const BoxIouParams<T>& params);

// A box with what is worth computing once for all its pairs.
template <typename T>
struct MeasuredBox {
  Box<T> box;
  Box<T> ordered;  // the box between its corners, which differs if it is inverted
  T area, angle;
};

template <typename T, IouKind kKind>
struct Overlap {
  T offset;

  JO_HOST_DEVICE MeasuredBox<T> Measure(const Box<T>& box) const {
    if constexpr (kKind == IouKind::kIou || kKind == IouKind::kIoa) return {box, {}, box.Area(offset), T(0)};

    // An inverted box covers nothing but reaches as far as its corners, so no box gains by being inverted.
    // Sides are compared, not passed to Max, so that NaN stays NaN on both platforms.
    const T width = box.Width(offset), height = box.Height(offset);
    Box<T> ordered = box;
    if (width < 0) ordered.x1 = box.x2 + offset, ordered.x2 = box.x1 - offset;
    if (height < 0) ordered.y1 = box.y2 + offset, ordered.y2 = box.y1 - offset;
    const T angle = kKind == IouKind::kCiou ? std::atan2(std::fabs(width), std::fabs(height)) : T(0);
    return {box, ordered, (width < 0 ? T(0) : width) * (height < 0 ? T(0) : height), angle};
  }

  JO_HOST_DEVICE T operator()(const MeasuredBox<T>& first, const MeasuredBox<T>& second) const {
    if constexpr (kKind == IouKind::kIoa) {
      return ShareOf(second.area < T(HUGE_VAL) ? SharedArea(first.box, second.box, offset) : T(0), first.area);
    }
    const T iou = Iou(first.box, first.area, second.box, second.area, offset);
    if constexpr (kKind == IouKind::kIou) return iou;

    const Box<T>&a = first.ordered, &b = second.ordered;
    const Box<T> hull = Hull(a, b);
    const T width = hull.Width(offset), height = hull.Height(offset);
    if constexpr (kKind == IouKind::kGiou) {
      const T covered = (first.area + second.area) - SharedArea(first.box, second.box, offset);
      return iou - Ratio(width * height - covered, width * height);
    }

    const T dx = (a.x1 + a.Width(offset) / 2) - (b.x1 + b.Width(offset) / 2);
    const T dy = (a.y1 + a.Height(offset) / 2) - (b.y1 + b.Height(offset) / 2);
    const T diou = iou - Ratio(dx * dx + dy * dy, width * width + height * height);
    if constexpr (kKind == IouKind::kDiou) return diou;

    const T angle_gap = first.angle - second.angle;
    const T v = T(4 / (M_PI * M_PI)) * (angle_gap * angle_gap);
    return diou - Ratio(v, 1 - iou + v) * v;
  }

 private:
  // 0 where the divisor is. A NaN stays, since the hull may have lost it on one platform and not the other.
  JO_HOST_DEVICE static T Ratio(T top, T bottom) {
    const T ratio = top / bottom;
    return ((bottom == 0) & (top == top)) ? T(0) : ratio;
  }
};

// Calls `body` with the Overlap that `params` asks for.
template <typename Params, typename F>
void WithOverlap(const Params& params, F body) {
  using T = decltype(params.offset);
  switch (params.kind) {
    case IouKind::kIou: return body(Overlap<T, IouKind::kIou>{params.offset});
    case IouKind::kGiou: return body(Overlap<T, IouKind::kGiou>{params.offset});
    case IouKind::kDiou: return body(Overlap<T, IouKind::kDiou>{params.offset});
    case IouKind::kCiou: return body(Overlap<T, IouKind::kCiou>{params.offset});
    case IouKind::kIoa: return body(Overlap<T, IouKind::kIoa>{params.offset});
    default: throw std::invalid_argument("unknown kind of IoU");
  }
}

// The IoU of rotated boxes, or with `over_first` their intersection over the area of `a`.
template <typename T>
JO_HOST_DEVICE T RotatedOverlap(const RotatedBox<T>& a, const RotatedBox<T>& b, bool over_first) {
  const T shared = SharedArea(a, b);
  return ShareOf(shared, over_first ? a.Area() : (a.Area() + b.Area()) - shared);
}

}  // namespace jo
