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

template <typename A>
struct Sampler {
  // `orders` says how often the weights are differentiated in the point's first and second coordinate.
  static Sampler Make(Mode mode, Padding padding, Coordinates coordinates, bool align_corners, const int (&orders)[2]) {
    Sampler sampler = {mode, padding, align_corners, 0, 0, 1, 0, {orders[0], orders[1]}, {}};
    if (coordinates != Coordinates::kPixel) {
      sampler.before = coordinates == Coordinates::kSigned;
      sampler.per_pixel = coordinates == Coordinates::kSigned ? 0.5 : 1;
      sampler.extra = align_corners ? -sampler.per_pixel : 0;
      sampler.after = mode == Mode::kDiscrete ? 0.5 : align_corners ? 0 : -0.5;
    }
    constexpr A kConstant[4][4] = {{1}}, kLinear[4][4] = {{1, -1}, {0, 1}};
    constexpr A kCubic[4][4] = {
        {0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
    for (int axis = 0; axis < 2; ++axis) {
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
  bool align_corners;
  A before, per_pixel, extra, after;  // x = (u + before) * (per_pixel * size + extra) + after
  int order[2];
  A basis[2][4][4];  // for each axis and tap, the weight as a polynomial in x - floor(x)
};

// One axis of a square: `count` taps from `pixel` on, all on the map.
template <typename A>
struct AxisTaps {
  int pixel, count;
  A weight[2];
  A slope[2];  // the weights' derivatives in the coordinate
};

// One axis of a map, for the first or second `half` of a bicubic point's taps. It has no branch that depends on a
// coordinate, so that the CPU can place a vector of points at once.
template <typename A>
class Axis {
 public:
  JO_HOST_DEVICE Axis(const Sampler<A>& sampler, int axis, int size, int half)
      : sampler_(sampler),
        basis_(sampler.basis[axis] + 2 * half),
        size_(size),
        first_tap_(2 * half - 1),
        last_(A(size - 1)),
        scale_(sampler.per_pixel * A(size) + sampler.extra),
        differentiated_(sampler.order[axis] > 0) {
    for (int step = 0; step < sampler.order[axis]; ++step) gain_ *= scale_;
  }

  JO_HOST_DEVICE AxisTaps<A> Taps(A u) const { return Taps(u, sampler_.mode, sampler_.padding); }

  // For a caller that knows the sampler's mode and padding at compile time.
  JO_HOST_DEVICE AxisTaps<A> Taps(A u, Mode mode, Padding padding) const {
    bool live = u == u;
    A x = (Clamp(live ? u : A(0), -kHuge, kHuge) + sampler_.before) * scale_ + sampler_.after;
    if (padding == Padding::kReflection) {
      live &= std::fabs(x) <= kFarthestReflected;
      x = live ? x : A(0);
    } else {
      x = Clamp(x, A(-4), last_ + 5);  // no tap reaches the map from farther away
    }
    if (mode == Mode::kBicubic) return Cubic(x, padding, live);

    const Moved moved = Pad(x, padding);
    const A whole = mode == Mode::kNearest ? std::rint(moved.x) : std::floor(moved.x), f = moved.x - whole;
    const int pixel = static_cast<int>(whole);
    const A rate = gain_ * scale_ * moved.direction;
    const A gain = gain_ * (differentiated_ * moved.direction + (1 - differentiated_));
    const auto tap = [&](int i, bool used) {
      return Tap{pixel + i, used && OnMap(pixel + i), (basis_[i][0] + basis_[i][1] * f) * gain, basis_[i][1] * rate};
    };
    return Join(tap(0, live), tap(1, live && mode == Mode::kBilinear));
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

  JO_HOST_DEVICE bool OnMap(int pixel) const { return static_cast<unsigned>(pixel) < static_cast<unsigned>(size_); }

  JO_HOST_DEVICE Moved Pad(A x, Padding padding) const {
    if (padding == Padding::kZeros) return {x, 1};
    A direction = 1;
    if (padding == Padding::kReflection) {
      const A margin = A(0.5) * !sampler_.align_corners, span = last_ + 2 * margin, period = Max(2 * span, A(1));
      const A distance = std::fabs(x + margin), rest = distance - std::floor(distance / period) * period;
      const A phase = rest < 0 ? rest + period : rest;  // the quotient may have rounded up to a whole number
      direction = (x + margin < 0 ? A(-1) : A(1)) * (phase < span ? A(1) : A(-1));
      x = Min(phase, period - phase) - margin;
    }
    return {Clamp(x, A(0), last_), (x > 0) & (x < last_) ? direction : A(0)};
  }

  JO_HOST_DEVICE AxisTaps<A> Cubic(A x, Padding padding, bool live) const {
    const A whole = std::floor(x), f = x - whole;
    const auto tap = [&](int i) {
      const int pixel = static_cast<int>(Pad(whole + A(first_tap_ + i), padding).x);
      const A* c = basis_[i];
      return Tap{pixel, live && OnMap(pixel), (((c[3] * f + c[2]) * f + c[1]) * f + c[0]) * gain_,
                 ((3 * c[3] * f + 2 * c[2]) * f + c[1]) * (gain_ * scale_)};
    };
    const Tap a = tap(0), b = tap(1);
    const bool same = a.pixel == b.pixel, turned = b.pixel < a.pixel;
    const auto pick = [](bool first, const Tap& p, const Tap& q) {
      return Tap{first ? p.pixel : q.pixel, static_cast<bool>((first & p.kept) | (!first & q.kept)),
                 first ? p.weight : q.weight, first ? p.slope : q.slope};
    };
    Tap low = pick(turned, b, a), high = pick(turned, a, b);
    low.weight += same ? high.weight : A(0), low.slope += same ? high.slope : A(0);
    high.kept &= !same;
    return Join(low, high);
  }

  JO_HOST_DEVICE static AxisTaps<A> Join(const Tap& low, const Tap& high) {
    return {low.kept    ? low.pixel
            : high.kept ? high.pixel
                        : 0,
            (low.kept ? 1 : 0) + (high.kept ? 1 : 0),
            {low.kept ? low.weight : high.weight, high.weight},
            {low.kept ? low.slope : high.slope, high.slope}};
  }

  const Sampler<A>& sampler_;
  const A (*basis_)[4];
  int size_, first_tap_;
  A last_, scale_, differentiated_, gain_ = 1;
};

// A tap that is off the map has the weight -0, and no other does. It is skipped, since even a weight of 0 would pass on
// a NaN.
template <typename A>
JO_HOST_DEVICE bool IsKept(A weight) {
  return BitCast<Bits<sizeof(A)>>(weight) != BitCast<Bits<sizeof(A)>>(-A(0));
}

// Tap t of a square is `t % 2` pixels to the right of the first, and `t / 2` below it.
template <typename A>
struct Square {
  AxisTaps<A> x, y;

  JO_HOST_DEVICE bool Has(int tap) const { return (tap % 2 < x.count) & (tap / 2 < y.count); }
  JO_HOST_DEVICE int Pixel(int width) const { return y.pixel * width + x.pixel; }

  JO_HOST_DEVICE A Weight(int tap, A factor) const {
    return Has(tap) ? factor * y.weight[tap / 2] * x.weight[tap % 2] + A(0) : -A(0);
  }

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
