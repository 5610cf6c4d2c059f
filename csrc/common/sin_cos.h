// Sine and cosine with the same bits on every platform, from operations that IEEE 754 rounds exactly.
// jax_ops/core/sin_cos.py takes the same steps.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// `angle - quarters * pi / 2`. The constant is in three parts, of which the first two have short significands.
template <typename T>
JO_HOST_DEVICE T LessQuarterTurns(T angle, T quarters) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr T kHigh = kSingle ? 0x1.92p0 : 0x1.921fb544p0, kMiddle = kSingle ? 0x1.fb4p-12 : 0x1.0b4611a6p-34;
  constexpr T kLow = kSingle ? 0x1.4442d2p-24 : 0x1.3198a2e037073p-69;
  return ((angle - quarters * kHigh) - quarters * kMiddle) - quarters * kLow;
}

// The same direction within a turn of 0, where an angle stays as it is. Past 8,000 turns, the error is about that of
// the angle's own rounding. Any value gives a number from -7 to 7.
template <typename T>
JO_HOST_DEVICE T WrapAngle(T angle) {
  return Clamp(LessQuarterTurns(angle, 4 * std::trunc(angle * T(0.5 / M_PI))), T(-7), T(7));
}

// 1 / k! - z / (k + 2)! + z^2 / (k + 4)! - ..., to the precision of T for z up to (pi / 4)^2.
template <typename T, int k, int64_t kFactorial>
JO_HOST_DEVICE T SinCosTail(T z) {
  if constexpr (k >= (sizeof(T) == 4 ? 9 : 16)) {
    return T(1.0 / kFactorial);
  } else {
    return T(1.0 / kFactorial) - z * SinCosTail<T, k + 2, kFactorial*(k + 1) * (k + 2)>(z);
  }
}

template <typename T>
struct Direction {
  T cos, sin;

  // For a wrapped angle, or the difference of two. 0 gives exactly (1, 0).
  JO_HOST_DEVICE static Direction Of(T angle) {
    const T quarters = std::rint(angle * T(2 / M_PI)), r = LessQuarterTurns(angle, quarters), z = r * r;
    const T c = 1 - z * SinCosTail<T, 2, 2>(z), s = r - r * (z * SinCosTail<T, 3, 6>(z));
    const T quadrant = quarters - 4 * std::floor(quarters / 4);
    const bool odd = (quadrant == 1) | (quadrant == 3);
    const T x = odd ? -s : c, y = odd ? c : s;
    return {quadrant >= 2 ? -x : x, quadrant >= 2 ? -y : y};
  }

  // A vector's parts along this direction, and along the one that is a quarter turn further.
  JO_HOST_DEVICE T Along(T x, T y) const { return x * cos + y * sin; }
  JO_HOST_DEVICE T Across(T x, T y) const { return y * cos - x * sin; }
};

}  // namespace jo
