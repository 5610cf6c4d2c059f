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

// ProbIoU, as jax_ops/detection/boxes/probiou.py derives it. It is 0 if `b` is void.
template <typename T>
JO_HOST_DEVICE T ProbIou(const RotatedBox<T>& a, const RotatedBox<T>& b) {
  const auto square = [](T x) { return x * x; };
  const T unit = 1 / (a.half_width + a.half_height), dx = (b.x - a.x) * unit, dy = (b.y - a.y) * unit;
  const T wa = a.half_width * unit, ha = a.half_height * unit, wb = b.half_width * unit, hb = b.half_height * unit;
  const auto distance = [&](const Direction<T>& direction, T w, T h) {
    return square(h * direction.Along(dx, dy)) + square(w * direction.Across(dx, dy));
  };
  const T c = a.direction.Along(b.direction.cos, b.direction.sin);
  const T s = a.direction.Across(b.direction.cos, b.direction.sin), base = 4 * ((wa * ha) * (wb * hb));
  const T total =
      base + (square(wa * ha - wb * hb) + (square(c * (wa * hb - ha * wb)) + square(s * (wa * wb - ha * hb))));
  const T exponent = (distance(a.direction, wa, ha) + distance(b.direction, wb, hb)) / total * T(-0.75);
  const T uncapped = PositiveNormal(static_cast<T>(Exp(exponent)) * std::sqrt(PositiveNormal(base / total)));
  const T coefficient = Min(uncapped, T(1 - 1e-7));
  return b.is_void() ? T(0) : PositiveNormal(coefficient / (1 + std::sqrt(1 - coefficient)));
}

// A ground truth, as points and their predictions are compared with it. `Region` is an upright box that strictly holds
// its points, and `Holds` decides for the points in that.
template <typename Shape>
struct Target;

template <typename T>
struct Target<Box<T>> {
  Box<T> box;
  T angle;

  JO_HOST_DEVICE static bool IsReal(const Box<T>& box) {
    return box.Width(0) > 0 && box.Height(0) > 0 && box.Area(0) < INFINITY;
  }

  JO_HOST_DEVICE static Target Of(const Box<T>& box, T) { return {box, AspectAngle(box)}; }

  JO_HOST_DEVICE Box<T> Region(T least) const {
    Box<T> region = box;
    const T width = box.Width(0), height = box.Height(0), x = box.x1 + width / 2, y = box.y1 + height / 2;
    if (width < least) region.x1 = x - least / 2, region.x2 = x + least / 2;
    if (height < least) region.y1 = y - least / 2, region.y2 = y + least / 2;
    return region;
  }

  JO_HOST_DEVICE bool Holds(T, T) const { return true; }

  // Calls `use` with the function that gives the overlap of this kind with a box.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Use>
  JO_HOST_DEVICE auto WithOverlap(IouKind kind, const Use& use) const {
    switch (kind) {
      case IouKind::kIou: return use(Measure<IouKind::kIou>{*this});
      case IouKind::kGiou: return use(Measure<IouKind::kGiou>{*this});
      case IouKind::kDiou: return use(Measure<IouKind::kDiou>{*this});
      default: return use(Measure<IouKind::kCiou>{*this});
    }
  }

  template <IouKind kKind>
  struct Measure {
    Target target;
    JO_HOST_DEVICE T operator()(const Box<T>& other) const {
      return PositiveOverlap<kKind>(target.box, target.angle, other);
    }
  };
};

template <typename T>
struct Target<RotatedBox<T>> {
  RotatedBox<T> box;
  T reach_along, reach_across;  // its half sides, once grown

  JO_HOST_DEVICE static bool IsReal(const RotatedBox<T>& box) { return !box.is_void(); }

  JO_HOST_DEVICE static Target Of(const RotatedBox<T>& box, T least) {
    const auto grown = [least](T half) { return half < least / 2 ? Min(least / 2, T(RotatedBox<T>::kLongest)) : half; };
    return {box, grown(box.half_width), grown(box.half_height)};
  }

  JO_HOST_DEVICE Box<T> Region(T) const {
    RotatedBox<T> grown = box;
    grown.half_width = reach_along, grown.half_height = reach_across;
    return grown.Bounds();
  }

  JO_HOST_DEVICE bool Holds(T x, T y) const {
    const T dx = x - box.x, dy = y - box.y;
    return (std::fabs(box.direction.Along(dx, dy)) <= reach_along) &
           (std::fabs(box.direction.Across(dx, dy)) <= reach_across);
  }

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Use>
  JO_HOST_DEVICE auto WithOverlap(IouKind kind, const Use& use) const {
    return kind == IouKind::kIou ? use(Measure<IouKind::kIou>{box}) : use(Measure<IouKind::kProbiou>{box});
  }

  template <IouKind kKind>
  struct Measure {
    RotatedBox<T> truth;
    JO_HOST_DEVICE T operator()(const RotatedBox<T>& other) const {
      return kKind == IouKind::kIou ? PositiveNormal(RotatedOverlap(truth, other, false)) : ProbIou(truth, other);
    }
  };
};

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
    score = PositiveNormal(from_logits ? Sigmoid(score) : score);
    if (score == 0) return 0;
    return Min(PositiveNormal(alpha(score) * beta(overlap)), T(sizeof(T) == 4 ? FLT_MAX : DBL_MAX));
  }
};

}  // namespace jo
