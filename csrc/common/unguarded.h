// Float division and square roots for values that are not extreme. The GPU guards each `/` and `sqrt` with a branch, so
// that they run one after another. These round the same, have no branch, and so overlap.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// `x / y`, if x, y and the result have sizes from 2^-100 to 2^126, or x is 0, which may lose its sign. With a smaller x
// or result, the last place may be off. With any other value beyond that range, the result may be 0 or NaN.
template <typename A>
JO_HOST_DEVICE A UnguardedQuotient(A x, A y) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    float rough;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(y));
    const float reciprocal = fmaf(rough, fmaf(-y, rough, 1), rough), quotient = x * reciprocal;
    return fmaf(reciprocal, fmaf(-y, quotient, x), quotient);
  }
#endif
  return x / y;
}

// `sqrt(x)`, for x from 0 to 2^63.
template <typename A>
JO_HOST_DEVICE A UnguardedRoot(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) {
    const float scaled = x * 0x1p64f;  // clear of the subnormals
    float reciprocal;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fmaxf(scaled, 0x1p-100f)));
    const float root = scaled * reciprocal;
    return fmaf(fmaf(-root, root, scaled), reciprocal / 2, root) * 0x1p-32f;
  }
#endif
  return std::sqrt(x);
}

}  // namespace jo
