// The projective map from a grid of points to a quad, and back. jax_ops/sampling/perspective/homography.py has the same
// formula for JAX to differentiate.
#pragma once

#include "csrc/common/unguarded.h"
#include "csrc/detection/boxes/box.h"
#include "csrc/sampling/regions.h"

namespace jo {

template <typename A>
struct Vector2 {
  A x, y;

  JO_HOST_DEVICE Vector2 operator-(Vector2 other) const { return {x - other.x, y - other.y}; }
  JO_HOST_DEVICE Vector2 operator+(Vector2 other) const { return {x + other.x, y + other.y}; }
  JO_HOST_DEVICE A Cross(Vector2 other) const { return x * other.y - y * other.x; }
  JO_HOST_DEVICE A Length() const { return UnguardedRoot(x * x + y * y); }
};

template <typename A>
JO_HOST_DEVICE bool IsWithin(Vector2<A> point, const Box<A>& box) {
  return (point.x > box.x1) & (point.x < box.x2) & (point.y > box.y1) & (point.y < box.y2);
}

// The corners that land on the grid's top left, top right, bottom right and bottom left.
template <typename A>
struct Quad {
  Vector2<A> p0, p1, p2, p3;

  JO_HOST_DEVICE static Quad At(const A* quads, int64_t index, A scale) {
    const A* from = quads + 8 * index;
    const auto corner = [&](int n) { return Vector2<A>{from[2 * n] * scale, from[2 * n + 1] * scale}; };
    return {corner(0), corner(1), corner(2), corner(3)};
  }

  JO_HOST_DEVICE bool IsVoid() const {
    const auto usable = [](Vector2<A> p) { return IsUsable(p.x) & IsUsable(p.y); };
    const Vector2<A> top = p1 - p0, right = p2 - p1, bottom = p3 - p2, left = p0 - p3;
    const A a = top.Cross(right), b = right.Cross(bottom), c = bottom.Cross(left), d = left.Cross(top);
    const bool convex = (a > 0 && b > 0 && c > 0 && d > 0) || (a < 0 && b < 0 && c < 0 && d < 0);
    return !(usable(p0) && usable(p1) && usable(p2) && usable(p3) && convex);
  }

  // Its bounds, with a pixel to spare. Only a quad too near a triangle for the arithmetic has points beyond. Those are
  // not sampled, so that the gradient finds every point by looking here.
  JO_HOST_DEVICE Box<A> Reach() const {
    const A x1 = Min(Min(p0.x, p1.x), Min(p2.x, p3.x)), x2 = Max(Max(p0.x, p1.x), Max(p2.x, p3.x));
    const A y1 = Min(Min(p0.y, p1.y), Min(p2.y, p3.y)), y2 = Max(Max(p0.y, p1.y), Max(p2.y, p3.y));
    const A spare = 1 + ((x2 - x1) + (y2 - y1)) * A(1e-5);
    return {x1 - spare, y1 - spare, x2 + spare, y2 + spare};
  }

  // How many of `width` columns keep its shape on `rows` rows.
  JO_HOST_DEVICE int ColumnsFor(int rows, int width) const {
    const A across = (p0 - p1).Length() + (p2 - p3).Length(), down = (p1 - p2).Length() + (p3 - p0).Length();
    const A steps = std::round(UnguardedQuotient(across * (rows - 1), down));
    return steps < width ? static_cast<int>(steps) + 1 : width;
  }
};

// (X, Y, Z) = m (q, p, 1) puts column q of row p at (X / Z, Y / Z).
template <typename A>
struct Homography {
  A m[3][3];

  // For a quad that is not void, and at least two rows and columns.
  JO_HOST_DEVICE static Homography Onto(const Quad<A>& quad, int rows, int columns) {
    const Vector2<A> p0 = quad.p0, p1 = quad.p1, p3 = quad.p3;
    const Vector2<A> e = p1 - quad.p2, f = p3 - quad.p2, s = p0 - p1 + quad.p2 - p3;
    const A a = s.Cross(f) / e.Cross(f), b = e.Cross(s) / e.Cross(f);
    const auto across = [&](A whole) { return UnguardedQuotient<A>(whole, columns - 1); };
    const auto down = [&](A whole) { return UnguardedQuotient<A>(whole, rows - 1); };
    return {{{across(p1.x - p0.x + a * p1.x), down(p3.x - p0.x + b * p3.x), p0.x},
             {across(p1.y - p0.y + a * p1.y), down(p3.y - p0.y + b * p3.y), p0.y},
             {across(a), down(b), 1}}};
  }

  JO_HOST_DEVICE A Row(int row, A p, A q) const { return m[row][0] * q + m[row][1] * p + m[row][2]; }
  JO_HOST_DEVICE Vector2<A> operator()(A p, A q) const {
    return {UnguardedQuotient(Row(0, p, q), Row(2, p, q)), UnguardedQuotient(Row(1, p, q), Row(2, p, q))};
  }
};

// Finds the grid points that a homography, with all its rounding, may put in a box.
template <typename A>
class Preimage {
 public:
  Preimage() = default;  // trivial, for shared memory

  // For boxes within `extent` of the origin.
  JO_HOST_DEVICE Preimage(const Homography<A>& forward, int rows, int columns, A extent)
      : unstable_{}, rows_(rows), columns_(columns) {
    // The adjugate, which is the inverse but for a factor. Products of floats are exact as doubles.
    const auto m = [&](int i, int j) { return double{forward.m[i % 3][j % 3]}; };
    for (int i = 0; i < 3; ++i) {
      for (int j = 0; j < 3; ++j) {
        const double product = m(j + 1, i + 2) * m(j + 2, i + 1);
        back_[i][j] = fma(m(j + 1, i + 1), m(j + 2, i + 2), -product);
        if (sizeof(A) == 8) back_[i][j] -= fma(m(j + 1, i + 2), m(j + 2, i + 1), -product);
      }
    }
    const double x = back_[2][0] * m(0, 2), y = back_[2][1] * m(1, 2), determinant = x + y + back_[2][2];
    positive_ = determinant > 0, sign_is_sure_ = std::fabs(determinant) > 1e-14 * (std::fabs(x) + std::fabs(y));

    // Rounding moves a point by at most `error / Z`. Where the quad is all but a triangle, Z nears 0 at a corner or
    // along a side. The few points there may land anywhere, so they are always found, and the margin is for the rest.
    const A p = rows - 1, q = columns - 1, down = forward.m[2][1], across = forward.m[2][0];
    const auto terms = [&](int i) {
      return std::fabs(forward.m[i][0]) * q + std::fabs(forward.m[i][1]) * p + std::fabs(forward.m[i][2]);
    };
    const A error = A(1e-6) * (terms(0) + terms(1) + extent * terms(2));
    const A least = 1 + Min(down * p, A(0)) + Min(across * q, A(0)), enough = terms(2) / 512;
    margin_ = error * Reciprocal(Max(least, enough));
    if (least < enough) unstable_ = {Within(enough - least, down, rows), Within(enough - least, across, columns)};
    if (!(error < A(1e30))) unstable_ = {{0, rows}, {0, columns}};
    stable_bounds_ = StableBounds(forward);
  }

  // From here on it serves only boxes inside this one. Of the points that may land anywhere, most land elsewhere.
  JO_HOST_DEVICE void Focus(const Homography<A>& forward, const Box<A>& box) {
    if (unstable_.rows.size() == 0) return;
    Bins found = {{rows_, 0}, {columns_, 0}};
    for (int p = unstable_.rows.begin; p < unstable_.rows.end; ++p) {
      for (int q = unstable_.columns.begin; q < unstable_.columns.end; ++q) {
        if (IsWithin(forward(p, q), box)) found = Hull(found, {{p, p + 1}, {q, q + 1}});
      }
    }
    unstable_ = found.rows.size() > 0 ? found : Bins{};
  }

  JO_HOST_DEVICE Bins Of(const Box<A>& box) const {
    const Bins stable = StablePoints(box);
    if (unstable_.rows.size() == 0) return stable;
    return stable.count() == 0 ? unstable_ : Hull(stable, unstable_);
  }

 private:
  JO_HOST_DEVICE static Bins Hull(const Bins& a, const Bins& b) {
    const auto both = [](Range a, Range b) { return Range{Min(a.begin, b.begin), Max(a.end, b.end)}; };
    return {both(a.rows, b.rows), both(a.columns, b.columns)};
  }

  // Where the unstable points make up a whole side of the grid, the others crowd at the far corner of the quad, and the
  // horizon passes close by. They lie between their own four corners, each of which rounding may also have moved.
  JO_HOST_DEVICE Box<A> StableBounds(const Homography<A>& forward) const {
    const auto others = [](Range some, int count) {
      return some.begin == 0 ? Range{some.end, count} : Range{0, some.begin};
    };
    const A far = HUGE_VAL;
    const bool of_rows = unstable_.columns.size() == columns_, of_columns = unstable_.rows.size() == rows_;
    if (of_rows == of_columns) return {-far, -far, far, far};
    const Range rows = of_rows ? others(unstable_.rows, rows_) : Range{0, rows_};
    const Range columns = of_columns ? others(unstable_.columns, columns_) : Range{0, columns_};
    Box<A> bounds = Box<A>::Nowhere();
    for (int corner = 0; corner < 4; ++corner) {
      const auto [x, y] = forward(corner / 2 ? rows.end - 1 : rows.begin, corner % 2 ? columns.end - 1 : columns.begin);
      bounds = jo::Hull(bounds, Box<A>{x - 2 * margin_, y - 2 * margin_, x + 2 * margin_, y + 2 * margin_});
    }
    return bounds;
  }

  JO_HOST_DEVICE Bins StablePoints(const Box<A>& box) const {
    Box<A> found = Box<A>::Nowhere();
    int ahead = 0, behind = 0, outside = 15;
    for (int corner = 0; corner < 4; ++corner) {
      const double x = corner % 2 ? box.x2 + margin_ : box.x1 - margin_;
      const double y = corner / 2 ? box.y2 + margin_ : box.y1 - margin_;
      const auto row = [&](int i) {
        const A value = static_cast<A>(fma(back_[i][0], x, fma(back_[i][1], y, back_[i][2])));
        return positive_ ? value : -value;
      };
      const A q = row(0), p = row(1), d = row(2), scale = Reciprocal(d);
      ahead += d > A(1e-30) && d<A(1e30), behind += -d> A(1e-30) && -d < A(1e30);
      outside &= (q < -d) | (q > columns_ * d) << 1 | (p < -d) << 2 | (p > rows_ * d) << 3;
      found = {Min(found.x1, q * scale), Min(found.y1, p * scale), Max(found.x2, q * scale), Max(found.y2, p * scale)};
    }
    if (ahead == 4 || behind == 4) return {Between(found.y1, found.y2, rows_), Between(found.x1, found.x2, columns_)};
    // The box meets the horizon, so its preimage has no bounds. It is most often beyond one of the quad's sides.
    if (outside && sign_is_sure_) return {};
    const Box<A> shared = Intersect(box, stable_bounds_);
    if (shared.x1 > shared.x2 || shared.y1 > shared.y2) return {};
    return {{0, rows_}, {0, columns_}};
  }

  // The indices along an axis at which Z, which changes by `per_step` at each, is within `rise` of its minimum.
  JO_HOST_DEVICE static Range Within(A rise, A per_step, int count) {
    const A steps = rise / std::fabs(per_step);
    const int size = steps < count ? static_cast<int>(steps) + 1 : count;
    return per_step < 0 ? Range{count - size, count} : Range{0, size};
  }

  // To a few units in the last place of a float.
  JO_HOST_DEVICE static A Reciprocal(A x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1.0f, x);
#else
    return 1 / x;
#endif
  }

  JO_HOST_DEVICE static Range Between(A low, A high, int count) {
    const A first = std::ceil(Clamp(low * A(1 - 2e-6), A(0), A(count)));
    const A last = std::floor(Clamp(high * A(1 + 2e-6), A(-1), A(count - 1)));
    return {static_cast<int>(first), static_cast<int>(Max(first, last + 1))};
  }

  double back_[3][3];
  A margin_;
  Box<A> stable_bounds_;
  Bins unstable_;  // the points where Z is so near 0 that they may land anywhere
  int rows_, columns_;
  bool sign_is_sure_, positive_;  // whether the last row of `back_` is positive on the quad
};

}  // namespace jo
