// Scalar types and helpers that compile for host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JO_HOST_DEVICE __host__ __device__ __forceinline__
#define JO_OUT_OF_LINE __host__ __device__ __noinline__ inline
#else
#define JO_HOST_DEVICE inline
#define JO_OUT_OF_LINE __attribute__((noinline)) inline
#endif

namespace jo {

// Storage only: arithmetic goes through Widen and Narrow. rounding.h has those of the 8-bit formats.
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which values of T are computed and summed.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The type of what is sampled from a map of T. Bytes are read in place, as whole numbers.
template <typename T>
using Sampled = std::conditional_t<std::is_same_v<T, uint8_t>, float, T>;

struct Bits128 {
  uint64_t low, high;
};

// The unsigned type of a size.
template <int kBytes>
using Bits =
    std::conditional_t<kBytes <= 2, std::conditional_t<kBytes == 1, uint8_t, uint16_t>,
                       std::conditional_t<kBytes <= 8, std::conditional_t<kBytes == 4, uint32_t, uint64_t>, Bits128>>;

template <typename To, typename From>
JO_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename I>
JO_HOST_DEVICE constexpr I CeilDiv(I a, std::common_type_t<I> b) {
  return a / b + (a % b != 0);
}

// One instruction on each platform. Which operand comes back when one is NaN differs between them.
template <typename T>
JO_HOST_DEVICE T Min(T a, T b) {
#ifdef __CUDA_ARCH__
  return min(a, b);
#else
  return a < b ? a : b;
#endif
}

template <typename T>
JO_HOST_DEVICE T Max(T a, T b) {
#ifdef __CUDA_ARCH__
  return max(a, b);
#else
  return a > b ? a : b;
#endif
}

template <typename T>
JO_HOST_DEVICE T Clamp(T x, T low, T high) {
  return Min(Max(x, low), high);
}

// `a / b`, given `1 / b`. The GPU corrects the product once, which rounds as a division would unless it
// overflows or underflows, in a third of the instructions.
template <typename T>
JO_HOST_DEVICE T Divide(T a, T b, T reciprocal) {
#ifdef __CUDA_ARCH__
  const T guess = a * reciprocal;
  return fma(fma(-guess, b, a), reciprocal, guess);
#else
  return a / b;
#endif
}

JO_HOST_DEVICE float Widen(uint8_t x) { return x; }
JO_HOST_DEVICE float Widen(float x) { return x; }
JO_HOST_DEVICE double Widen(double x) { return x; }
JO_HOST_DEVICE float Widen(BFloat16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }

// The host conversions have no branches, so that loops over them vectorise.
JO_HOST_DEVICE float Widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const int32_t magnitude = x.bits & 0x7fff;
  const int32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const float normal = BitCast<float>((magnitude << 13) + (rebias << 23));
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
  const uint32_t sign = (x.bits & 0x8000u) << 16;
  return BitCast<float>(BitCast<uint32_t>(magnitude < 0x400 ? subnormal : normal) | sign);
#endif
}

// The code of the nearest value in a format of less range than float's, where there is no instruction for it.
// `kLargest` is the code of its largest finite value.
template <int kWidth, int kFractionBits, int32_t kLargest>
JO_HOST_DEVICE uint32_t NearestCode(float x) {
  constexpr int32_t kBias = (1 << (kWidth - kFractionBits - 2)) - 1, kShift = 23 - kFractionBits;
  constexpr int32_t kLeastNormal = (128 - kBias) << 23, kSign = 1 << (kWidth - 1);
  const int32_t bits = BitCast<int32_t>(x), magnitude = bits & 0x7fffffff;
  const int32_t rebiased = magnitude - ((127 - kBias) << 23);
  const int32_t normal = Min((rebiased + (1 << (kShift - 1)) - 1 + (magnitude >> kShift & 1)) >> kShift, kLargest + 1);
  // Floats from this one up are as far apart as the format's subnormals, so the addition rounds for us.
  constexpr int32_t kRounder = kLeastNormal + (kShift << 23);
  const int32_t subnormal = BitCast<int32_t>(std::fabs(x) + BitCast<float>(kRounder)) - kRounder;
  const int32_t number = magnitude < kLeastNormal ? subnormal : normal;
  return (magnitude > 0x7f800000 ? kSign - 1 : number) | (bits >> (32 - kWidth) & kSign);
}

// Rounds to nearest, ties to even.
template <typename T>
JO_HOST_DEVICE T Narrow(Wide<T> x) {
  return x;
}

template <>
JO_HOST_DEVICE BFloat16 Narrow<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(x)).x};  // CUDA 12.1 has no __bfloat16_as_ushort on sm_75
#else
  const uint32_t bits = BitCast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(x == x ? rounded : 0x7fff)};
#endif
}

template <>
JO_HOST_DEVICE Float16 Narrow<Float16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  return {static_cast<uint16_t>(NearestCode<16, 10, 0x7bff>(x))};
#endif
}

}  // namespace jo

// Instantiates `void Kernel(Device, const Params<T>&)` for the four floating types.
#define JO_INSTANTIATE_FOR_FLOATS(Kernel, Device, Params) \
  template void Kernel(Device, const Params<Float16>&);   \
  template void Kernel(Device, const Params<BFloat16>&);  \
  template void Kernel(Device, const Params<float>&);     \
  template void Kernel(Device, const Params<double>&)
