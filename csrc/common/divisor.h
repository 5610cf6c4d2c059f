// Division by a number that is known before a loop starts, as a multiplication and a shift.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

template <typename Int>
class BasicDivisor {
 public:
  BasicDivisor() = default;

  explicit BasicDivisor(Int value) : value_(value) {
    while ((Unsigned{1} << shift_) < static_cast<Unsigned>(value)) ++shift_;
    multiplier_ = static_cast<Unsigned>((__uint128_t{1} << (kBits + shift_)) / value + 1);  // the top bit is implied
  }

  JO_HOST_DEVICE Int value() const { return value_; }

  // For any x >= 0.
  JO_HOST_DEVICE Int Quotient(Int x) const { return (HighHalf(x, multiplier_) + x) >> shift_; }

  // Splits the fastest coordinate, which runs from 0 to `value()`, off a flat index.
  JO_HOST_DEVICE Int Take(Int& index) const {
    const Int whole = index;
    index = Quotient(whole);
    return whole - index * value_;
  }

 private:
  using Unsigned = std::make_unsigned_t<Int>;
  static constexpr int kBits = 8 * sizeof(Int);

  JO_HOST_DEVICE static Unsigned HighHalf(Unsigned a, Unsigned b) {
#ifdef __CUDA_ARCH__
    return kBits == 32 ? __umulhi(a, b) : __umul64hi(a, b);
#else
    return __uint128_t{a} * b >> kBits;
#endif
  }

  Int value_ = 1;
  int shift_ = 0;
  Unsigned multiplier_ = 1;
};

using Divisor = BasicDivisor<int>;
using LongDivisor = BasicDivisor<int64_t>;

}  // namespace jo
