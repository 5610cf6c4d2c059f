// How well a point's prediction is aligned with a ground truth: score^alpha * overlap^beta.
//
// The platforms' own `atan2` and `pow` differ in the last place, which would change which points are chosen. These use
// only operations that IEEE 754 rounds exactly. jax_ops/detection/targets/alignment.py takes the same steps.
#pragma once

#include "csrc/common/exp_log.h"
#include "csrc/common/normal.h"
#include "csrc/detection/boxes/box_iou.h"

namespace jo {

// 1 / (2 k + 1) - z / (2 k + 3) + z^2 / (2 k + 5) - ..., to the precision of T for z up to tan^2(pi / 8).
template <typename T, int k = 1>
JO_HOST_DEVICE T AtanTail(T z) {
  if constexpr (k == (sizeof(T) == 4 ? 8 : 19)) {
    return T(1.0 / (2 * k + 1));
  } else {
    return T(1.0 / (2 * k + 1)) - z * AtanTail<T, k + 1>(z);
  }
}

// atan(width / height), for a box with a positive, finite area.
template <typename T>
JO_HOST_DEVICE T AspectAngle(const Box<T>& box) {
  const T width = box.Width(0), height = box.Height(0), low = Min(width, height), high = Max(width, height);
  const bool squarish = low > T(M_SQRT2 - 1) * high;  // if so, the angle is measured from the diagonal
  const T x = (squarish ? high - low : low) / (squarish ? high + low : high), z = x * x;
  const T small = x - x * (z * AtanTail(z)), angle = squarish ? T(M_PI_4) - small : small;
  return width > height ? T(M_PI_2) - angle : angle;
}

// `box_iou` of a ground truth, given with its `AspectAngle`, and a box. It is 0 unless it and the IoU are positive.
template <IouKind kKind, typename T>
JO_HOST_DEVICE T PositiveOverlap(const Box<T>& truth, T truth_angle, const Box<T>& box) {
  const MeasuredBox<T> first = {truth, truth, truth.Area(0), truth_angle};
  const MeasuredBox<T> second = {box, box, box.Area(0), kKind == IouKind::kCiou ? AspectAngle(box) : T(0)};
  const T overlap = PositiveNormal(Overlap<T, kKind>{0}(first, second));
  return Iou(truth, first.area, box, second.area, T(0)) > 0 ? overlap : T(0);
}

template <typename T>
class Power {
 public:
  Power() = default;
  explicit Power(double exponent) : exponent_(exponent) {
    if (exponent >= 0 && exponent <= 16 && 2 * exponent == std::floor(2 * exponent)) halves_ = 2 * exponent;
  }

  // For `x > 0`. A subnormal result is 0.
  JO_HOST_DEVICE T operator()(T x) const {
    if (halves_ < 0) return PositiveNormal(static_cast<T>(Exp(exponent_ * static_cast<T>(Log(x)))));
    T product = halves_ % 2 ? std::sqrt(x) : T(1);
    for (int whole = halves_ / 2; whole > 0; whole /= 2, x *= x) {
      if (whole % 2) product *= x;
    }
    return PositiveNormal(product);
  }

 private:
  T exponent_ = 0;
  int halves_ = -1;  // twice the exponent, where a square root and a few products make the power
};

template <typename T>
struct Alignment {
  Power<T> alpha, beta;
  bool from_logits;

  // For a positive overlap. The result is finite and not negative.
  JO_HOST_DEVICE T operator()(T score, T overlap) const {
    score = PositiveNormal(from_logits ? static_cast<T>(1 / (1 + Exp(-score))) : score);
    if (score == 0) return 0;
    return Min(PositiveNormal(alpha(score) * beta(overlap)), T(sizeof(T) == 4 ? FLT_MAX : DBL_MAX));
  }
};

}  // namespace jo
