// From an anchor and its deltas to a box in the image. jax_ops/detection/boxes/coder.py has the same formulas for JAX
// to differentiate.
#pragma once

#include "csrc/common/exp_log.h"
#include "csrc/detection/boxes/box.h"

namespace jo {

// Limits are applied by comparing, not with Min and Max, so that NaN stays NaN on both platforms.
template <typename T>
struct BoxCoder {
  T weights[4];
  T max_log_scale;
  T offset;

  // `deltas` holds (dx, dy, dw, dh).
  JO_HOST_DEVICE Box<T> Decode(const Box<T>& deltas, const Box<T>& anchor) const {
    const Span x = DecodeAxis(deltas.x1 / weights[0], deltas.x2 / weights[2], anchor.x1, anchor.Width(offset));
    const Span y = DecodeAxis(deltas.y1 / weights[1], deltas.y2 / weights[3], anchor.y1, anchor.Height(offset));
    return {x.low, y.low, x.high, y.high};
  }

  JO_HOST_DEVICE Box<T> Clip(const Box<T>& box, T height, T width) const {
    const auto clip = [&](T x, T size) {
      const T inside = x > size - offset ? size - offset : x;
      return inside < 0 ? T(0) : inside;
    };
    return {clip(box.x1, width), clip(box.y1, height), clip(box.x2, width), clip(box.y2, height)};
  }

 private:
  struct Span {
    T low, high;
  };

  JO_HOST_DEVICE Span DecodeAxis(T shift, T log_scale, T start, T length) const {
    const T centre = shift * length + (start + length / 2);
    const T size = static_cast<T>(Exp(log_scale > max_log_scale ? max_log_scale : log_scale)) * length;
    return {centre - size / 2, centre + size / 2 - offset};
  }
};

}  // namespace jo
