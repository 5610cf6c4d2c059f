// Division by a number that is known at launch, as a multiplication and a shift.
#pragma once

#include <cstdint>

namespace jo {

class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((uint64_t{1} << (32 + shift_)) / value + 1);  // bit 32 is implied
  }

  __host__ __device__ int value() const { return value_; }

  // For any x >= 0.
  __device__ int Quotient(int x) const { return (__umulhi(x, multiplier_) + x) >> shift_; }

  // Splits the fastest coordinate, which runs from 0 to `value()`, off a flat index.
  __device__ int Take(int& index) const {
    const int whole = index;
    index = Quotient(whole);
    return whole - index * value_;
  }

 private:
  int value_ = 1, shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace jo
