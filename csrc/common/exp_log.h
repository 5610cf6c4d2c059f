// exp and log with the same bits on every platform, for results that feed a comparison: the platforms' own differ
// in the last place. Within an ulp in double, so a float rounded from them is all but always the nearest.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// ln 2 in two parts. The first has trailing zeros, so its product with an exponent is exact.
inline constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

// 1 / k! + r / (k + 1)! + ... + r^(13 - k) / 13!
template <int k = 2, int64_t kFactorial = 2>
JO_HOST_DEVICE double ExpTail(double r) {
  if constexpr (k == 13) {
    return 1.0 / kFactorial;
  } else {
    return 1.0 / kFactorial + r * ExpTail<k + 1, kFactorial*(k + 1)>(r);
  }
}

JO_HOST_DEVICE double Exp(double x) {
  if (x != x) return x;
  x = Clamp(x, -750.0, 750.0);  // past underflow and overflow
  const int n = static_cast<int>(x * 0x1.71547652b82fep0 + (x < 0 ? -0.5 : 0.5));
  const double r = (x - n * kLn2High) - n * kLn2Low;
  const auto power_of_two = [](int exponent) { return BitCast<double>(int64_t{exponent + 1023} << 52); };
  return (1 + (r + r * r * ExpTail(r))) * power_of_two(n / 2) * power_of_two(n - n / 2);
}

// `Exp`, rounded to the type of `x`.
template <typename T>
JO_HOST_DEVICE T RoundedExp(T x) {
#ifdef __CUDA_ARCH__
  // This takes a quarter of the instructions. It is within 2^-40 of the truth, so it rounds to the same float unless it
  // lies all but halfway between two. The series is multiplied by 10!, which makes its constants short.
  if constexpr (sizeof(T) == 4) {
    const double shifted = fma(double{x}, 0x1.71547652b82fep0, 0x1.8p52);
    const double r = fma(shifted - 0x1.8p52, -(kLn2High + kLn2Low), double{x});
    double sum = 1, coefficient = 1;
#pragma unroll
    for (int k = 10; k > 0; --k) sum = fma(sum, r, coefficient *= k);
    sum *= 1 / coefficient;
    const int low = __double2loint(sum), high = __double2hiint(sum) + __double2loint(shifted) * (1 << 20);
    if (fabsf(x) < 87 && ((low + 0x4000u) & 0x1fff8000) != 0x10000000) return __hiloint2double(high, low);
  }
#endif
  return static_cast<T>(Exp(x));
}

template <typename T>
JO_HOST_DEVICE T Sigmoid(T x) {
  return static_cast<T>(1 / (1 + Exp(-x)));
}

// For x >= 0, or NaN.
JO_HOST_DEVICE double Log(double x) {
  if (x == 0) return -HUGE_VAL;
  if (!(x < HUGE_VAL)) return x;
  int n;
  double m = frexp(x, &n);
  if (m < 0x1.6a09e667f3bcdp-1) m *= 2, --n;  // now within a factor sqrt(2) of 1
  // ln m = 2 atanh s = 2 s + s * tail, where 2 s = f - s f.
  const double f = m - 1, s = f / (m + 1);
  double tail = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int k = 23; k >= 3; k -= 2) tail = (tail + 2.0 / k) * (s * s);
  return n * kLn2High + (f - (s * (f - tail) - n * kLn2Low));
}

}  // namespace jo
