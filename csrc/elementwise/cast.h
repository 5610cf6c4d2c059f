// cast: any element type to any other, with one rounding.
//
// Strategy: decode to a type that holds the source exactly, clamp there, and round once to the target. The types are
// run-time values, so there is an instance only for each word size, with and without random bits.
// Bound: memory.
#pragma once

#include "csrc/elementwise/loop.h"

namespace jo {

enum class Rounding { kNearestEven, kTowardZero, kStochastic };

struct CastParams {
  Loop loop;  // one input; for stochastic rounding, keys and positions too
  Rounding rounding;
  bool saturate;
};

void Cast(const CpuThreads& threads, const CastParams& params);
void Cast(CudaStream stream, const CastParams& params);

// From and to real types. A complex64 element in a word reads as its real part, and a real part as the element.
template <typename Word, bool kRandom_>
class RealCast {
 public:
  using Value = Word;
  static constexpr int kInputs = 1;
  static constexpr bool kRandom = kRandom_;

  RealCast(Element from, Element to, Rounding rounding, bool saturate)
      : from_(from.part()), to_(to.part()), rounding_(rounding), saturate_(saturate) {
    if (to_.is_integer()) {
      low_ = Least(to_), high_ = Greatest(to_);
      real_low_ = static_cast<Int>(low_), real_high_ = std::ldexp(Real{1}, 8 * to_.bytes - (to_.kind == Kind::kSigned));
      if (from_.is_integer()) low_ = Max<Int>(low_, Least(from_)), high_ = Min(high_, Greatest(from_));
    } else {
      format_ = FloatFormat::Of(to_.kind);
      real_high_ = format_.LargestValue(), real_low_ = -real_high_;
    }
  }

  template <typename N, typename In>
  JO_HOST_DEVICE void operator()(N count, const In& inputs, Word* result) const {
    const Word *words = inputs[0], *draws = inputs[kRandom];  // `draws` is ignored unless kRandom
    if (!kRandom && from_.is_integer() && to_.is_integer()) return BetweenIntegers(count, words, result);
    Real values[N::kCapacity];
    if (from_.is_integer() && from_.bytes == sizeof(Word) && !(to_.bytes == sizeof(Word) && IsToNearest())) {
      FromLongInteger(count, words, draws, values);
    } else {
      Decode(count, from_, words, values);
    }
    to_.is_integer() ? ToInteger(count, values, draws, result) : ToFloat(count, values, draws, result);
  }

 private:
  using Int = std::make_signed_t<Word>;
  using Real = std::conditional_t<sizeof(Word) == 8, double, float>;
  using Rule = RoundingRule<Word>;
  static constexpr Word kTopBit = ~Word{0} / 2 + 1;

  static Word Greatest(Element type) {
    return ~Word{0} >> (8 * (sizeof(Word) - type.bytes) + (type.kind == Kind::kSigned));
  }
  static Word Least(Element type) { return type.kind == Kind::kSigned ? ~Greatest(type) : 0; }

  JO_HOST_DEVICE bool IsToNearest() const { return !kRandom && rounding_ == Rounding::kNearestEven; }

  // A function from an element's draw to its rule.
  JO_HOST_DEVICE auto Rules() const {
    const Rule fixed = rounding_ == Rounding::kTowardZero ? Rule::TowardZero() : Rule::NearestEven();
    return [=](Word draw) { return kRandom ? Rule::Stochastic(draw) : fixed; };
  }

  template <typename N>
  JO_HOST_DEVICE void BetweenIntegers(N count, const Word* words, Word* result) const {
    Decode(count, from_, words, result);
    if (to_.kind == Kind::kBool) {
      Encode(count, to_, result, result);
    } else if (saturate_) {
      const Word flip = from_.kind == Kind::kSigned ? kTopBit : 0;  // puts signed numbers in unsigned order
      const Word low = low_ ^ flip, high = high_ ^ flip;
      Transform(count, result, [=](Word x) { return Clamp<Word>(x ^ flip, low, high) ^ flip; }, result);
    }
  }

  // A Real does not hold these exactly, so they are rounded to the target's digits first. What follows is exact.
  template <typename N>
  JO_HOST_DEVICE void FromLongInteger(N count, const Word* words, const Word* draws, Real* values) const {
    const int digits = format_.fraction_bits + 1;
    const Word sign = from_.kind == Kind::kSigned ? kTopBit : 0;
    const auto round = [=, rules = Rules()](Word x, Word draw) {
      const Real size = RoundToDigits<Real>(digits, x & sign ? -x : x, rules(draw));
      return BitCast<Real>(BitCast<Word>(size) | (x & sign));
    };
    Transform(count, values, round, words, draws);
  }

  template <typename N>
  JO_HOST_DEVICE void ToInteger(N count, Real* values, const Word* draws, Word* result) const {
    if (to_.kind == Kind::kBool) return Transform(count, result, [](Real x) -> Word { return x != 0; }, values);
    if constexpr (kRandom) {
      const auto round = [](Real x, Word draw) {
        const Real whole = std::trunc(x), cut = std::fabs(x - whole);  // NaN for an infinity
        const bool up = static_cast<uint32_t>((cut < 1 ? cut : 0) * Real{0x1p32}) > static_cast<uint32_t>(draw);
        return whole + std::copysign(up ? Real{1} : Real{0}, x);
      };
      Transform(count, values, round, values, draws);
    } else if (rounding_ == Rounding::kNearestEven) {
      Transform(count, values, [](Real x) { return std::rint(x); }, values);
    }
    const auto clamp_and_truncate = [&](auto integer) {
      const auto convert = [low = real_low_, past = real_high_, high = high_](Real x) -> Word {
        const Word inside = static_cast<decltype(integer)>(x < past ? Max(x, low) : 0);  // NaN is not below `past`
        return x >= past ? high : inside;
      };
      Transform(count, result, convert, values);
    };
    to_.kind == Kind::kUnsigned&& to_.bytes == sizeof(Word) ? clamp_and_truncate(Word{}) : clamp_and_truncate(Int{});
  }

  template <typename N>
  JO_HOST_DEVICE void ToFloat(N count, Real* values, const Word* draws, Word* result) const {
    if (saturate_) {
      Transform(count, values, [high = real_high_](Real x) { return Saturate(x, high); }, values);
    }
    const auto rules = Rules();
    if (IsNative<Real>(to_)) {
      Transform(count, result, [](Real x) { return BitCast<Word>(x); }, values);
    } else if (IsToNearest()) {
      Encode(count, to_, values, result);
    } else if (sizeof(Word) == 4 && to_.kind == Kind::kBFloat16) {
      const auto round = [=](Real x, Word draw) {
        return RoundTo<true>(FloatFormat::Of(Kind::kBFloat16), x, rules(draw));
      };
      Transform(count, result, round, values, draws);
    } else {
      const auto round = [=, format = format_](Real x, Word draw) { return RoundTo(format, x, rules(draw)); };
      Transform(count, result, round, values, draws);
    }
  }

  Element from_, to_;
  Rounding rounding_;
  bool saturate_;
  FloatFormat format_ = {};
  Word low_ = 0, high_ = 0;
  Real real_low_, real_high_;  // for an integer target, `real_high_` is the first value past its range
};

// Casts both parts of a number, for the pairs in which they do not fit one 8-byte word or the second one matters.
template <bool kRandom_>
class ComplexCast {
 public:
  using Value = Bits128;
  static constexpr int kInputs = 1;
  static constexpr bool kRandom = kRandom_;

  ComplexCast(Element from, Element to, Rounding rounding, bool saturate)
      : parts_(from, to, rounding, saturate), from_(from), to_(to) {}

  template <typename N, typename In>
  JO_HOST_DEVICE void operator()(N count, const In& inputs, Bits128* result) const {
    // All real parts, then all imaginary ones. Those of a real source are zero bits.
    uint64_t parts[1 + kRandom][2 * N::kCapacity], cast[2 * N::kCapacity];
    for (int k = 0; k <= kRandom; ++k) {
      const bool narrow = k == 0 && from_.is_complex() && from_.bytes == 8;
      Transform(count, parts[k], [](Bits128 z) { return z.low; }, &inputs[k][0]);
      Transform(count, parts[k] + count.value, [=](Bits128 z) { return narrow ? z.low >> 32 : z.high; }, &inputs[k][0]);
    }
    parts_(Count<2 * N::kCapacity>{2 * count.value}, parts, cast);

    // A bool is true if either part is. Bits beyond the target's size are never stored.
    const int shift = to_.kind == Kind::kBool ? 0 : 32;
    const uint64_t keep = to_.kind == Kind::kBool || (to_.is_complex() && to_.bytes == 8) ? ~uint64_t{0} : 0;
    const auto join = [=](uint64_t re, uint64_t im) { return Bits128{re | (im << shift & keep), im}; };
    Transform(count, result, join, &cast[0], cast + count.value);
  }

 private:
  RealCast<uint64_t, kRandom> parts_;
  Element from_, to_;
};

// Calls `run(loop, functor)` with the functor of the narrowest word that serves.
template <bool kRandom, typename F>
void WithCastFunctor(const CastParams& params, F run) {
  Loop loop = params.loop;
  const Element from = loop.arrays[0].element, to = loop.arrays[kResultSlot].element;
  for (const int slot : {0, kResultSlot}) loop.arrays.slots[slot].element.kind = Kind::kUnsigned;  // bits as they are

  const int bytes = Max(from.bytes, to.bytes);
  if (bytes == 16 || (from.is_complex() && (to.is_complex() || to.kind == Kind::kBool))) {
    return run(loop, ComplexCast<kRandom>(from, to, params.rounding, params.saturate));
  }
  if (bytes == 8) return run(loop, RealCast<uint64_t, kRandom>(from, to, params.rounding, params.saturate));
  run(loop, RealCast<uint32_t, kRandom>(from, to, params.rounding, params.saturate));
}

template <typename Device>
void RunCast(const Device& device, const CastParams& params) {
  const auto run = [&](const Loop& loop, const auto& functor) { Map(device, loop, functor); };
  const bool exact = params.loop.arrays[0].element.is_integer() && params.loop.arrays[kResultSlot].element.is_integer();
  const bool random = params.rounding == Rounding::kStochastic && !exact;
  random ? WithCastFunctor<true>(params, run) : WithCastFunctor<false>(params, run);
}

}  // namespace jo
