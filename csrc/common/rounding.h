// Exact rounding to a narrower floating format, in integer arithmetic and without branches.
#pragma once

#include "csrc/common/element.h"

namespace jo {

struct FloatFormat {
  int fraction_bits, bias, width;
  uint64_t largest;  // the code of the largest finite value; the next is infinity, or NaN in a format without one

  JO_HOST_DEVICE static constexpr FloatFormat Of(Kind kind) {
    if (kind == Kind::kFloat8E4M3) return {3, 7, 8, 0x7e};
    if (kind == Kind::kFloat8E5M2) return {2, 15, 8, 0x7b};
    if (kind == Kind::kFloat16) return {10, 15, 16, 0x7bff};
    if (kind == Kind::kBFloat16) return {7, 127, 16, 0x7f7f};
    if (kind == Kind::kFloat32) return {23, 127, 32, 0x7f7fffff};
    return {52, 1023, 64, 0x7fefffffffffffff};
  }

  double LargestValue() const {
    const uint64_t one = uint64_t{1} << fraction_bits;
    return std::ldexp(one + largest % one, static_cast<int>(largest / one) - bias - fraction_bits);
  }
};

// When a magnitude goes up to the next value. What is cut off comes as a binary fraction that fills a word.
template <typename Word>
struct RoundingRule {
  Word threshold, tie_breaker;
  bool overflows;  // whether a finite value can become infinite

  JO_HOST_DEVICE static constexpr RoundingRule NearestEven() { return {~Word{0} / 2 + 1, 1, true}; }
  JO_HOST_DEVICE static constexpr RoundingRule TowardZero() { return {~Word{0}, 0, false}; }

  // Up when the first 32 bits of the fraction exceed a uniform draw.
  JO_HOST_DEVICE static RoundingRule Stochastic(uint32_t draw) {
    return {~(Word{~draw} << (8 * sizeof(Word) - 32)), 0, true};
  }

  JO_HOST_DEVICE Word Apply(Word kept, Word cut) const { return kept + (cut > threshold - (kept & tie_breaker)); }
};

template <typename Word>
struct Split {
  Word kept, cut;
};

// For a shift of 1 or more, and `x` below half a word's range.
template <typename Word, typename Int>
JO_HOST_DEVICE Split<Word> ShiftRight(Word x, Int shift) {
  constexpr Int kWidth = 8 * sizeof(Word);
#ifdef __CUDA_ARCH__
  if constexpr (kWidth == 32) {  // three instructions, not eight
    const uint64_t both = uint64_t{x} << 32 >> Min(shift, 63);
    return {static_cast<Word>(both >> 32), static_cast<Word>(both)};
  }
#endif
  return {x >> Min<Int>(shift, kWidth - 1),
          x << Max<Int>(kWidth - shift, 0) >> Clamp<Int>(shift - kWidth, 0, kWidth - 1)};
}

// The code of `x` in a format with fewer digits, and either the same range or one so much smaller that a subnormal Real
// is too small to matter.
template <bool kSameRange = false, typename Real, typename Word = Bits<sizeof(Real)>>
JO_HOST_DEVICE Word RoundTo(FloatFormat to, Real x, RoundingRule<Word> rule) {
  using Int = std::make_signed_t<Word>;  // one width throughout, or host loops would not vectorise
  constexpr FloatFormat from = FloatFormat::Of(Element::Of<Real>().kind);
  const Word bits = BitCast<Word>(x), magnitude = bits & ~Word{0} / 2, infinity = from.largest + 1;

  // Below the target's least normal exponent, each step down costs one more digit.
  const Int least_normal = from.bias - to.bias + 1;
  const Int exponent = kSameRange ? 1 : Min<Int>(magnitude >> from.fraction_bits, least_normal);
  const Word digits = magnitude - (static_cast<Word>(exponent - 1) << from.fraction_bits);
  const Int shift = from.fraction_bits - to.fraction_bits + least_normal - exponent;
  const Split<Word> split = ShiftRight(digits, shift);
  const Word rounded = rule.Apply(split.kept, split.cut);

  const Word largest = to.largest, sign = Word{1} << (to.width - 1);
  const Word number = Min<Word>(rounded, largest + (rule.overflows | (magnitude == infinity)));
  return (magnitude > infinity ? sign - 1 : number) | (bits >> (from.width - to.width) & sign);
}

// Rounds an integer to `digits` significant bits, which a Real must have.
template <typename Real, typename Word = Bits<sizeof(Real)>>
JO_HOST_DEVICE Real RoundToDigits(int digits, Word magnitude, RoundingRule<Word> rule) {
  using Int = std::make_signed_t<Word>;
  constexpr FloatFormat format = FloatFormat::Of(Element::Of<Real>().kind);
#ifdef __CUDA_ARCH__
  const int length = format.width - (sizeof(Word) == 8 ? __clzll(magnitude) : __clz(magnitude));
#else
  // From the exponent of a conversion that cannot round up, since no two neighbouring bits are set. Unlike a count of
  // leading zeros, this vectorises.
  const Real sparse = static_cast<Int>((magnitude & ~(magnitude >> 1)) >> 1);
  const Int length = (BitCast<Int>(sparse) >> format.fraction_bits) - format.bias + 2;
#endif
  const auto shift = Max<decltype(+length)>(length - digits, 0);
  const Int kept = rule.Apply(magnitude >> shift, magnitude << 1 << (format.width - 1 - shift));
  return static_cast<Real>(kept) * BitCast<Real>(static_cast<Word>(shift + format.bias) << format.fraction_bits);
}

// Toward zero, with the last bit set if anything was lost. A further rounding to 22 digits or fewer then gives what
// rounding `x` itself would.
JO_HOST_DEVICE float RoundToOdd(double x) {
  const float nearest = static_cast<float>(x);
  const double back = nearest;
  const uint32_t truncated = BitCast<uint32_t>(nearest) - (std::fabs(back) > std::fabs(x));
  return BitCast<float>(truncated | (back != x));
}

JO_HOST_DEVICE float Widen(Float8E5M2 x) { return Widen(Float16{static_cast<uint16_t>(x.bits << 8)}); }

JO_HOST_DEVICE float Widen(Float8E4M3 x) {
  const uint32_t magnitude = x.bits & 0x7fu, sign = x.bits & 0x80u;
  const uint32_t half = (magnitude == 0x7f ? 0xffu : magnitude) << 7 | sign << 8;  // the biases differ by 8
  return Widen(Float16{static_cast<uint16_t>(half)}) * 0x1p8f;
}

// It has no infinity and no NaN, so it saturates. The code is the low four bits.
struct Float4E2M1 {
  uint8_t bits;
};

JO_HOST_DEVICE float Widen(Float4E2M1 x) {
  return Widen(Float16{static_cast<uint16_t>((x.bits & 7u) << 9 | (x.bits & 8u) << 12)}) * 0x1p14f;
}

// The values go up in steps of 1/2, then 1, then 2, so the code is the least of three counts of steps. Adding a float
// whose neighbours are one step apart makes each count, and rounds it.
template <>
JO_HOST_DEVICE Float4E2M1 Narrow<Float4E2M1>(float x) {
  const auto count = [x](float step, int first) {
    return BitCast<int32_t>(std::fabs(x) + step * 0x1p23f) - (BitCast<int32_t>(step * 0x1p23f) - first);
  };
  const int32_t code = Min(count(0.5f, 0), Min(count(1, 2), Min(count(2, 4), 7)));
  return {static_cast<uint8_t>(code | (BitCast<uint32_t>(x) >> 28 & 8))};
}

// The GPU's instructions always saturate, so overflow is put back.
template <>
JO_HOST_DEVICE Float8E4M3 Narrow<Float8E4M3>(float x) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {static_cast<uint8_t>(pair + (fabsf(x) > 464))};
#else
  return {static_cast<uint8_t>(NearestCode<8, 3, 0x7e>(x))};
#endif
}

template <>
JO_HOST_DEVICE Float8E5M2 Narrow<Float8E5M2>(float x) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return {static_cast<uint8_t>(pair + (fabsf(x) >= 61440))};
#else
  return {static_cast<uint8_t>(NearestCode<8, 2, 0x7b>(x))};
#endif
}

// The format of a type of 8 bits or fewer.
template <typename T>
JO_HOST_DEVICE constexpr FloatFormat FormatOf() {
  return std::is_same_v<T, Float4E2M1> ? FloatFormat{1, 1, 4, 7} : FloatFormat::Of(Element::Of<T>().kind);
}

template <typename T>
inline constexpr float kLargestOf = std::is_same_v<T, Float4E2M1>   ? 6
                                    : std::is_same_v<T, Float8E4M3> ? 448
                                                                    : 57344;

// NaN stays NaN.
template <typename Real>
JO_HOST_DEVICE Real Saturate(Real x, Real largest) {
  return std::fabs(x) > largest ? std::copysign(largest, x) : x;
}

#ifdef __CUDACC__
// The codes of two values that are clamped and rounded to nearest, each in a byte, with the first in the low one.
template <typename T>
__device__ uint16_t NarrowSaturatedPair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  if constexpr (std::is_same_v<T, Float8E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
  } else if constexpr (std::is_same_v<T, Float8E5M2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
  }
#endif
  if constexpr (std::is_same_v<T, Float4E2M1>) return Narrow<T>(first).bits + Narrow<T>(second).bits * 256;
  return Narrow<T>(Saturate(first, kLargestOf<T>)).bits | Narrow<T>(Saturate(second, kLargestOf<T>)).bits << 8;
}
#endif

}  // namespace jo
