// Element types as run-time values, for kernels that serve every dtype without an instance for each.
#pragma once

#include "csrc/common/complex.h"

namespace jo {

enum class Kind {
  kBool,
  kSigned,
  kUnsigned,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex,
};

struct Element {
  Kind kind;
  int bytes;

  template <typename T>
  JO_HOST_DEVICE static constexpr Element Of() {
    if (std::is_same_v<T, bool>) return {Kind::kBool, 1};
    if (std::is_same_v<T, Float8E4M3>) return {Kind::kFloat8E4M3, 1};
    if (std::is_same_v<T, Float8E5M2>) return {Kind::kFloat8E5M2, 1};
    if (std::is_same_v<T, Float16>) return {Kind::kFloat16, 2};
    if (std::is_same_v<T, BFloat16>) return {Kind::kBFloat16, 2};
    if (std::is_same_v<T, float>) return {Kind::kFloat32, 4};
    if (std::is_same_v<T, double>) return {Kind::kFloat64, 8};
    return {kIsComplex<T> ? Kind::kComplex : std::is_signed_v<T> ? Kind::kSigned : Kind::kUnsigned, sizeof(T)};
  }

  JO_HOST_DEVICE bool operator==(Element other) const { return kind == other.kind && bytes == other.bytes; }
  JO_HOST_DEVICE bool is_integer() const { return kind <= Kind::kUnsigned; }  // bool too
  JO_HOST_DEVICE bool is_complex() const { return kind == Kind::kComplex; }

  // The type of the real part.
  JO_HOST_DEVICE Element part() const { return !is_complex() ? *this : bytes == 8 ? Of<float>() : Of<double>(); }
};

// Cuts bits off the top, or fills it with zeros.
template <typename To, typename From>
JO_HOST_DEVICE To Resize(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Bits128>) {
    return static_cast<To>(x.low);
  } else if constexpr (std::is_same_v<To, Bits128>) {
    return {x, 0};
  } else {
    return static_cast<To>(x);
  }
}

// Calls `body` with a zero of the unsigned type of `bytes` bytes, which is at most `kLargest`.
template <int kLargest, typename F>
JO_HOST_DEVICE void WithBits(int bytes, F body) {
  if (kLargest == 1 || bytes == kLargest) {
    body(Bits<kLargest>{});
  } else if constexpr (kLargest > 1) {
    WithBits<kLargest / 2>(bytes, body);
  }
}

}  // namespace jo
