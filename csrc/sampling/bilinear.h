// Bilinear sampling, one axis at a time. Every region op reads the map through these.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// A point on an axis, as weights on `pixel` and `pixel + 1`. The second is 0 at the map's last pixel.
// Kernels skip a weight of 0, so they never read past the map, and a NaN stays where it is sampled.
template <typename A>
struct Sample {
  int pixel;
  A near, far;

  // On an axis of `size` pixels, with weights that add up to `share`.
  JO_HOST_DEVICE static Sample At(A x, int size, A share) {
    const A inside = Clamp(x, A(0), A(size - 1));
    const int pixel = static_cast<int>(inside);
    const A fraction = inside - pixel;
    return {pixel, (1 - fraction) * share, fraction * share};
  }

  // The derivatives of those weights, as the point moves at `rate`.
  JO_HOST_DEVICE static Sample Moving(A x, int size, A rate) {
    const A derivative = x >= 0 && x < A(size - 1) ? rate : A(0);
    return {At(x, size, 1).pixel, -derivative, derivative};
  }

  JO_HOST_DEVICE A WeightOn(int other) const { return other == pixel ? near : other == pixel + 1 ? far : A(0); }
};

// The weight of a pixel from those of its row and column. Either may be a NaN tangent.
template <typename A>
JO_HOST_DEVICE A PixelWeight(A row, A column) {
  return row != 0 && column != 0 ? row * column : A(0);
}

// Without weights unless it is sampled.
template <typename A>
struct BilinearPoint {
  bool sampled;
  Sample<A> y, x;

  // Of the four pixels around it, in row-major order.
  JO_HOST_DEVICE A Weight(int k) const { return PixelWeight(k / 2 ? y.far : y.near, k % 2 ? x.far : x.near); }

  // Of the rows from `i` on, and the columns from `j` on.
  template <int kRows, int kColumns>
  JO_HOST_DEVICE void WeightsFrom(int i, int j, A (&down)[kRows], A (&across)[kColumns]) const {
    for (int k = 0; k < kRows; ++k) down[k] = y.WeightOn(i + k);
    for (int k = 0; k < kColumns; ++k) across[k] = x.WeightOn(j + k);
  }
};

}  // namespace jo
