// Rotated boxes and their overlap. jax_ops/detection/boxes/rotated_plain.py takes the same steps.
#pragma once

#include "csrc/common/sin_cos.h"
#include "csrc/detection/boxes/box.h"

namespace jo {

// A box (cx, cy, w, h, t), with what is worth computing once for all its pairs. Its functions take an `offset` only so
// that they match those of Box.
template <typename T>
struct RotatedBox {
  using Real = T;
  static constexpr int kStored = 5;
  static constexpr T kLongest = sizeof(T) == 4 ? 0x1p61 : 0x1p509;  // half a side, from which an area could overflow

  T x, y;
  T radius;  // of a circle that holds it with room for any rounding; NaN if the box is void
  T angle;   // wrapped
  T half_width, half_height;
  Direction<T> direction;

  template <typename Stored>
  JO_HOST_DEVICE static RotatedBox At(const Stored* boxes, int64_t index) {
    const Stored* row = boxes + kStored * index;
    const T x = Widen(row[0]), y = Widen(row[1]), w = T(Widen(row[2])) / 2, h = T(Widen(row[3])) / 2, t = Widen(row[4]);
    const auto finite = [](T value) { return std::fabs(value) < T(HUGE_VAL); };
    const bool real = finite(x) & finite(y) & finite(t) & (w > 0) & (w < kLongest) & (h > 0) & (h < kLongest);
    const T angle = WrapAngle(t), radius = std::sqrt(w * w + h * h) * T(1.001);
    return {x, y, real ? radius : T(NAN), angle, w, h, Direction<T>::Of(angle)};
  }

  JO_HOST_DEVICE bool is_void() const { return radius != radius; }
  JO_HOST_DEVICE T Area(T = 0) const { return 4 * (half_width * half_height); }

  // False only for boxes that share nothing.
  JO_HOST_DEVICE bool IsNear(const RotatedBox& other) const {
    const T dx = other.x - x, dy = other.y - y, reach = radius + other.radius;
    return dx * dx + dy * dy <= reach * reach;
  }

  // An upright box that holds it strictly, whatever is rounded.
  JO_HOST_DEVICE Box<T> Bounds() const {
    const T c = std::fabs(direction.cos), s = std::fabs(direction.sin), spare = (half_width + half_height) * T(0.001);
    constexpr T kRounding = sizeof(T) == 4 ? 0x1p-22 : 0x1p-51;
    const T dx = half_width * c + half_height * s + (spare + std::fabs(x) * kRounding);
    const T dy = half_width * s + half_height * c + (spare + std::fabs(y) * kRounding);
    const Box<T> none = Box<T>::Nowhere();
    const bool real = !is_void();
    return {real ? x - dx : none.x1, real ? y - dy : none.y1, real ? x + dx : none.x2, real ? y + dy : none.y2};
  }
};

template <typename Shape>
inline constexpr bool kIsRotated = std::is_same_v<Shape, RotatedBox<typename Shape::Real>>;

// Twice the integral of x dy along the edge from p to q, once that is clamped into [-w, w] x [-h, h]. `run` and `rise`
// are the edge's dx / dy and dy / dx.
template <typename T>
JO_HOST_DEVICE T ClampedEdge(T px, T py, T qx, T qy, T run, T rise, T w, T h) {
  const T y0 = Clamp(py, -h, h), y1 = Clamp(qy, -h, h), low = Min(px, qx), high = Max(px, qx);
  const T x0 = Clamp(px + (y0 - py) * run, low, high), x1 = Clamp(qx + (y1 - qy) * run, low, high);
  const T c0 = Clamp(x0, -w, w), c1 = Clamp(x1, -w, w), height = y1 - y0;
  const T inside = Clamp((c1 - c0) * rise, Min(height, T(0)), Max(height, T(0)));  // the height where x is not clamped
  return height * (c0 + c1) + inside * ((x0 - c0) + (x1 - c1));
}

// In the frame of `a`, the outline of `b` is clamped into `a`, which leaves a curve that encloses just what they share.
// So there is no list of vertices, no sort and no tolerance. Swapping the two can change the last bits.
template <typename T>
JO_HOST_DEVICE T SharedArea(const RotatedBox<T>& a, const RotatedBox<T>& b) {
  const bool near = a.IsNear(b);
#ifdef __CUDA_ARCH__
  if (!near) return 0;
#endif
  const T dx = b.x - a.x, dy = b.y - a.y, x = a.direction.Along(dx, dy), y = a.direction.Across(dx, dy);
  const Direction<T> turn = Direction<T>::Of(b.angle - a.angle);
  const T w = a.half_width, h = a.half_height, c = std::fabs(turn.cos), s = std::fabs(turn.sin);
  const T ux = b.half_width * turn.cos, uy = b.half_width * turn.sin;
  const T vx = -(b.half_height * turn.sin), vy = b.half_height * turn.cos;
  const bool overlap = near & (std::fabs(x) < w + (std::fabs(ux) + std::fabs(vx))) &
                       (std::fabs(y) < h + (std::fabs(uy) + std::fabs(vy))) &
                       (std::fabs(turn.Along(x, y)) < b.half_width + (w * c + h * s)) &
                       (std::fabs(turn.Across(x, y)) < b.half_height + (w * s + h * c));

  const T tan = turn.sin / (c < T(1e-18) ? T(1e-18) : turn.cos), cot = turn.cos / (s < T(1e-18) ? T(1e-18) : turn.sin);
  const T x0 = (x - ux) - vx, x1 = (x + ux) - vx, x2 = (x + ux) + vx, x3 = (x - ux) + vx;
  const T y0 = (y - uy) - vy, y1 = (y + uy) - vy, y2 = (y + uy) + vy, y3 = (y - uy) + vy;
  const T twice = (ClampedEdge(x0, y0, x1, y1, cot, tan, w, h) + ClampedEdge(x2, y2, x3, y3, cot, tan, w, h)) +
                  (ClampedEdge(x1, y1, x2, y2, -tan, -cot, w, h) + ClampedEdge(x3, y3, x0, y0, -tan, -cot, w, h));
  return overlap & (twice > 0) ? Min(twice / 2, Min(a.Area(), b.Area())) : T(0);
}

// `a` is the kept box in suppression, the anchor in matching, and the ground truth in task-aligned assignment.
template <typename T>
JO_HOST_DEVICE T Iou(const RotatedBox<T>& a, T area_a, const RotatedBox<T>& b, T area_b, T /*offset*/) {
  const T shared = SharedArea(a, b);
  return ShareOf(shared, (area_a + area_b) - shared);
}

}  // namespace jo
