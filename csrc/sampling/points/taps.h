// From a point's coordinates to the pixels that it reads, its taps, and their weights. docs/sampling.md has the rules.
//
// Every mode comes down to squares of up to 2 x 2 neighbouring taps. A bicubic point is four squares, since padding
// leaves neighbouring taps neighbours or makes them one. Any other point is one square. So the kernels know no modes.
#pragma once

#include "csrc/common/numeric.h"

namespace jo::points {

// These are numbered as in jax_ops/sampling/points/sampler.py.
enum class Mode { kBilinear, kNearest, kBicubic, kDiscrete };
enum class Padding { kZeros, kBorder, kReflection };
enum class Coordinates { kSigned, kUnit, kPixel };

// A coordinate u is at x = (u + before) * (per_pixel * size + extra) + after, in pixels.
template <typename A>
struct Scaling {
  A before = 0, per_pixel = 0, extra = 1, after = 0;
  A margin;  // from the outermost pixels to where reflection mirrors
};

template <typename A>
struct Sampler {
  // `orders` says how often the weights are differentiated in the point's first and second coordinate, up to 3.
  static Sampler Make(Mode mode, Padding padding, Coordinates coordinates, bool align_corners, const int (&orders)[2]) {
    const bool usual = mode == Mode::kBilinear && padding == Padding::kZeros && orders[0] + orders[1] == 0;
    if (mode == Mode::kDiscrete) padding = Padding::kBorder;
    Sampler sampler = {mode, padding, usual, {}, {}, {}};
    Scaling<A>& scaling = sampler.scaling;
    scaling.margin = align_corners ? 0 : 0.5;
    if (coordinates != Coordinates::kPixel) {
      scaling.before = coordinates == Coordinates::kSigned;
      scaling.per_pixel = coordinates == Coordinates::kSigned ? 0.5 : 1;
      scaling.extra = align_corners ? -scaling.per_pixel : 0;
      scaling.after = mode == Mode::kDiscrete ? 0.5 : -scaling.margin;
    }
    constexpr A kConstant[4][4] = {{1}}, kLinear[4][4] = {{1, -1}, {0, 1}};
    constexpr A kCubic[4][4] = {
        {0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
    for (int axis = 0; axis < 2; ++axis) {
      sampler.order[axis][orders[axis]] = 1;
      auto& basis = sampler.basis[axis];
      memcpy(basis, mode == Mode::kBilinear ? kLinear : mode == Mode::kBicubic ? kCubic : kConstant, sizeof(basis));
      for (int step = 0; step < orders[axis]; ++step) {
        for (A* c : basis) c[0] = c[1], c[1] = 2 * c[2], c[2] = 3 * c[3], c[3] = 0;
      }
    }
    return sampler;
  }

  JO_HOST_DEVICE int squares() const { return mode == Mode::kBicubic ? 4 : 1; }

  Mode mode;
  Padding padding;
  bool usual;  // bilinear, with zeros around the map, and not differentiated
  Scaling<A> scaling;
  A order[2][4];     // for each axis, the polynomial that raises a number to the power of its order
  A basis[2][4][4];  // for each axis and tap, the weight as a polynomial in x - floor(x)
};

// One axis of a square: `count` taps from `pixel` on, all on the map.
template <typename A>
struct AxisTaps {
  int pixel, count;
  A weight[2];
  A slope[2];  // the weights' derivatives in the coordinate
};

// Places points on one axis, for the first or second `half` of a bicubic point's taps. It has no branch that depends
// on a coordinate or a size, so that the CPU can place a vector of points at once.
template <typename A>
class Axis {
 public:
  JO_HOST_DEVICE Axis(const Sampler<A>& sampler, int axis, int half)
      : scaling_(sampler.scaling), first_tap_(2 * half - 1) {
    for (int i = 0; i < 4; ++i) {
      order_[i] = sampler.order[axis][i];
      basis_[0][i] = sampler.basis[axis][2 * half][i], basis_[1][i] = sampler.basis[axis][2 * half + 1][i];
    }
  }

  // The sampler's mode and padding are arguments, so that a caller can make them constants. `kUsual` promises the
  // bilinear weights themselves, and not their derivatives, which saves evaluating a polynomial.
  template <bool kUsual = false>
  JO_HOST_DEVICE AxisTaps<A> Taps(A u, int size, Mode mode, Padding padding) const {
    const A scale = scaling_.per_pixel * A(size) + scaling_.extra, last = A(size - 1);
    bool live = u == u;
    A x = (Clamp(u, -kHuge, kHuge) + scaling_.before) * scale + scaling_.after;  // the clamp makes a NaN a number
    if (padding == Padding::kReflection) {
      live &= std::fabs(x) <= kFarthestReflected;
      x = Clamp(x, -kFarthestReflected, kFarthestReflected);
    } else {
      x = Clamp(x, A(-4), last + 5);  // no tap reaches the map from farther away
    }
    if (mode == Mode::kBicubic) return Cubic(x, size, scale, padding, live);

    const Moved moved = Pad(x, last, padding);
    const A whole = mode == Mode::kNearest ? std::rint(moved.x) : std::floor(moved.x), f = moved.x - whole;
    const int pixel = static_cast<int>(whole);
    const A rate = scale * moved.direction, gain = order_[1] * rate + order_[0];  // a higher derivative is 0
    const auto tap = [&](int i, bool used) {
      const bool kept = used & OnMap(pixel + i, size);
      if (kUsual) return Tap{pixel + i, kept, i ? f : 1 - f, i ? rate : -rate};
      return Tap{pixel + i, kept, (basis_[i][1] * f + basis_[i][0]) * gain, basis_[i][1] * rate};
    };
    return Join(tap(0, live), tap(1, live & (mode == Mode::kBilinear)));
  }

 private:
  static constexpr A kHuge = 1e30;  // finite after scaling, so that an infinity never meets a scale of 0
  static constexpr A kFarthestReflected = 1 << 20;

  struct Moved {
    A x, direction;  // the second is the derivative of the first: -1, 0 or 1
  };
  struct Tap {
    int pixel;
    bool kept;
    A weight, slope;
  };

  JO_HOST_DEVICE static bool OnMap(int pixel, int size) { return unsigned(pixel) < unsigned(size); }
  JO_HOST_DEVICE static A Polynomial(const A (&c)[4], A x) { return ((c[3] * x + c[2]) * x + c[1]) * x + c[0]; }

  JO_HOST_DEVICE Moved Pad(A x, A last, Padding padding) const {
    if (padding == Padding::kZeros) return {x, 1};
    A direction = 1;
    if (padding == Padding::kReflection) {
      const A margin = scaling_.margin, span = last + 2 * margin, period = Max(2 * span, A(1));
      const A distance = std::fabs(x + margin), rest = distance - std::floor(distance / period) * period;
      const A phase = rest < 0 ? rest + period : rest;  // the quotient may have rounded up to a whole number
      direction = std::copysign(A(1), x + margin) * std::copysign(A(1), span - phase);
      x = Min(phase, period - phase) - margin;
    }
    return {Clamp(x, A(0), last), (x > 0) & (x < last) ? direction : A(0)};
  }

  JO_HOST_DEVICE AxisTaps<A> Cubic(A x, int size, A scale, Padding padding, bool live) const {
    const A whole = std::floor(x), f = x - whole, gain = Polynomial(order_, scale);
    const auto tap = [&](int i) {
      const int pixel = static_cast<int>(Pad(whole + A(first_tap_ + i), A(size - 1), padding).x);
      const A(&c)[4] = basis_[i];
      return Tap{pixel, bool(live & OnMap(pixel, size)), Polynomial(c, f) * gain,
                 ((3 * c[3] * f + 2 * c[2]) * f + c[1]) * (gain * scale)};
    };
    Tap a = tap(0), b = tap(1);  // GCC would keep constant ones in memory, and not vectorise
    if (padding == Padding::kZeros) return Join(a, b);

    // Both are on the map, unless the point is void or the map empty. They may have swapped places or become one.
    const bool same = a.pixel == b.pixel, swapped = b.pixel < a.pixel;
    const auto first = [&](A of_a, A of_b) { return (swapped ? of_b : of_a) + (same ? of_b : A(0)); };
    return {a.kept ? Min(a.pixel, b.pixel) : 0,
            a.kept ? Max(a.pixel, b.pixel) - Min(a.pixel, b.pixel) + 1 : 0,
            {first(a.weight, b.weight), swapped ? a.weight : b.weight},
            {first(a.slope, b.slope), swapped ? a.slope : b.slope}};
  }

  JO_HOST_DEVICE static AxisTaps<A> Join(const Tap& low, const Tap& high) {
    return {low.kept    ? low.pixel
            : high.kept ? high.pixel
                        : 0,
            (low.kept ? 1 : 0) + (high.kept ? 1 : 0),
            {low.kept ? low.weight : high.weight, high.weight},
            {low.kept ? low.slope : high.slope, high.slope}};
  }

  Scaling<A> scaling_;
  int first_tap_;
  A order_[4], basis_[2][4];
};

// Tap t of a square is `t % 2` pixels to the right of the first, and `t / 2` below it.
template <typename A>
struct Square {
  AxisTaps<A> x, y;

  JO_HOST_DEVICE bool Has(int tap) const { return (tap % 2 < x.count) & (tap / 2 < y.count); }

  // A bit for each tap that it has.
  JO_HOST_DEVICE int kept() const {
    const int row = x.count | x.count >> 1;
    return (y.count > 0 ? row : 0) | (y.count > 1 ? row << 2 : 0);
  }

  JO_HOST_DEVICE int Pixel(int width) const { return y.pixel * width + x.pixel; }

  // Unspecified for a tap that it lacks. That is skipped, since even a weight of 0 would pass on a NaN.
  JO_HOST_DEVICE A Weight(int tap, A factor) const { return factor * y.weight[tap / 2] * x.weight[tap % 2]; }

  struct Gradient {
    A x, y, factor;
  };

  // The gradient of the sum of `Weight(tap, factor) * dots[tap]`. A skipped tap's dot product must be 0.
  JO_HOST_DEVICE Gradient Differentiate(const A (&dots)[4], A factor) const {
    const auto total = [&](const A(&across)[2], const A(&down)[2]) {
      return down[0] * (across[0] * dots[0] + across[1] * dots[1]) +
             down[1] * (across[0] * dots[2] + across[1] * dots[3]);
    };
    factor = Has(0) ? factor : A(0);
    return {factor * total(x.slope, y.weight), factor * total(x.weight, y.slope), total(x.weight, y.weight)};
  }
};

}  // namespace jo::points
