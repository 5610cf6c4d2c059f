// Complex numbers for host and device. Every operation gives the same bits on both.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

template <typename T>
struct Complex {
  T re, im;

  JO_HOST_DEVICE friend Complex operator-(Complex a) { return {-a.re, -a.im}; }
  JO_HOST_DEVICE friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  JO_HOST_DEVICE friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }

  // Fused by name, because GCC fuses this pattern when it vectorises, whatever -ffp-contract says.
  JO_HOST_DEVICE friend Complex operator*(Complex a, Complex b) {
    return {std::fma(a.re, b.re, -(a.im * b.im)), std::fma(a.re, b.im, a.im * b.re)};
  }
};

template <typename T>
inline constexpr bool kIsComplex = false;
template <typename T>
inline constexpr bool kIsComplex<Complex<T>> = true;

namespace division {

// a * b + c * d to within 2 units in the last place, however much cancels: Kahan's method.
JO_HOST_DEVICE double SumOfProducts(double a, double b, double c, double d) {
  const double rounded = c * d;
  return std::fma(a, b, rounded) + std::fma(c, d, -rounded);
}

// Products of such numbers, and their rounding errors, are far from both ends of the range.
JO_HOST_DEVICE bool IsModerate(double x) {
  const double size = std::fabs(x);
  return (size < 0x1p450) & ((size > 0x1p-450) | (size == 0));
}

// A double with an exponent that cannot overflow.
struct Scaled {
  double fraction;
  int exponent;

  JO_HOST_DEVICE static Scaled Of(double x) {
    int exponent;
    const double fraction = std::frexp(x, &exponent);
    return {fraction, x == 0 ? -10000 : exponent};
  }
};

JO_HOST_DEVICE Scaled SumOfProducts(Scaled a, Scaled b, Scaled c, Scaled d) {
  const int left = a.exponent + b.exponent, right = c.exponent + d.exponent, top = Max(left, right);
  return {
      SumOfProducts(std::ldexp(a.fraction, left - top), b.fraction, std::ldexp(c.fraction, right - top), d.fraction),
      top};
}

// Which way an infinite number points: 1 or -1 for an infinite part, and 0 for the other.
JO_HOST_DEVICE Complex<double> Direction(Complex<double> z) {
  return {std::copysign(std::isinf(z.re) ? 1.0 : 0.0, z.re), std::copysign(std::isinf(z.im) ? 1.0 : 0.0, z.im)};
}

// Any quotient. Zeros, infinities and NaNs follow Annex G of the C standard.
JO_HOST_DEVICE Complex<double> Careful(Complex<double> x, Complex<double> y) {
  const bool x_finite = std::isfinite(x.re) && std::isfinite(x.im);
  const bool y_finite = std::isfinite(y.re) && std::isfinite(y.im);
  if (y.re == 0 && y.im == 0) return {x.re / y.re, x.im / y.re};
  if (x_finite && y_finite) {
    const Scaled a = Scaled::Of(x.re), b = Scaled::Of(x.im), c = Scaled::Of(y.re), d = Scaled::Of(y.im);
    const Scaled re = SumOfProducts(a, c, b, d), im = SumOfProducts(b, c, {-a.fraction, a.exponent}, d);
    const Scaled norm = SumOfProducts(c, c, d, d);
    return {std::ldexp(re.fraction / norm.fraction, re.exponent - norm.exponent),
            std::ldexp(im.fraction / norm.fraction, im.exponent - norm.exponent)};
  }
  if (y_finite && (std::isinf(x.re) || std::isinf(x.im))) {
    const Complex<double> way = Direction(x) * Complex<double>{y.re, -y.im};
    return {way.re * HUGE_VAL, way.im * HUGE_VAL};
  }
  if (x_finite && (std::isinf(y.re) || std::isinf(y.im))) {
    const Complex<double> way = x * Direction({y.re, -y.im});
    return {std::copysign(0.0, way.re), std::copysign(0.0, way.im)};
  }
  return {NAN, NAN};
}

}  // namespace division

// Division comes in two steps, so that a loop over the first has no branch and vectorises. This one gives the
// quotient, or a NaN part where it would take more care.
template <typename T>
JO_HOST_DEVICE Complex<T> QuickQuotient(Complex<T> x, Complex<T> y) {
  const double a = x.re, b = x.im, c = y.re, d = y.im;
  if constexpr (std::is_same_v<T, float>) {  // products of floats are exact in double, and in range
    const double scale = 1 / (c * c + d * d);
    return {static_cast<T>((a * c + b * d) * scale), static_cast<T>((b * c - a * d) * scale)};
  } else {
    using division::IsModerate, division::SumOfProducts;
    const bool moderate = IsModerate(a) & IsModerate(b) & IsModerate(c) & IsModerate(d);
    const double norm = moderate ? SumOfProducts(c, c, d, d) : NAN;
    return {SumOfProducts(a, c, b, d) / norm, SumOfProducts(b, c, -a, d) / norm};
  }
}

template <typename T>
JO_HOST_DEVICE bool HasNan(Complex<T> z) {
  return (z.re != z.re) | (z.im != z.im);
}

// The second step.
template <typename T>
JO_OUT_OF_LINE void SettleQuotients(int count, const Complex<T>* x, const Complex<T>* y, Complex<T>* quotients) {
  for (int i = 0; i < count; ++i) {
    if (!HasNan(quotients[i])) continue;
    const Complex<double> top = {x[i].re, x[i].im}, bottom = {y[i].re, y[i].im}, z = division::Careful(top, bottom);
    quotients[i] = {static_cast<T>(z.re), static_cast<T>(z.im)};
  }
}

#ifdef __CUDACC__
// The value of the lane whose number differs in the bits of `flip`. The whole warp must take part.
template <typename T>
__device__ T ShuffleXor(T x, int flip) {
  if constexpr (kIsComplex<T>) {
    return {ShuffleXor(x.re, flip), ShuffleXor(x.im, flip)};
  } else {
    return __shfl_xor_sync(~0u, x, flip);
  }
}
#endif

}  // namespace jo
