// The values that a functor works on at once, and their conversion from and to any stored type.
//
// Memory is moved as words, each holding one element in its low bytes. A functor computes in one type of the word's
// size. Every choice made at run time stands outside the loops here, so one instance serves many dtypes at speed.
#pragma once

#include "csrc/common/rounding.h"

namespace jo {

template <typename T>
using WordOf = Bits<sizeof(T)>;

// On the GPU, a thread's registers, which are always full. On the CPU, a tile in the cache.
template <int kMost>
struct Count {
  static constexpr int kCapacity = kMost;
  int value = kMost;
};

// to[i] = f(from[i]...). `to` may be one of `from`.
template <int kCapacity, typename To, typename F, typename... From>
JO_HOST_DEVICE void Transform(Count<kCapacity> count, To* to, F f, const From*... from) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < kCapacity; ++i) to[i] = f(from[i]...);
#else
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int i = 0; i < count.value; ++i) to[i] = f(from[i]...);
#endif
}

// Calls `body` with a zero of the type in which elements are computed and summed. Integers wrap.
template <typename F>
void WithComputeType(Element element, F body) {
  if (element.is_integer()) return element.bytes == 8 ? body(uint64_t{}) : body(uint32_t{});
  if (element.is_complex()) return element.bytes == 16 ? body(Complex<double>{}) : body(Complex<float>{});
  return element.bytes == 8 ? body(double{}) : body(float{});
}

// Whether stored elements are values of T as they stand.
template <typename T>
JO_HOST_DEVICE bool IsNative(Element element) {
  return element.bytes == sizeof(T) && (Element::Of<T>().is_integer() || element.kind == Element::Of<T>().kind);
}

// Calls `body` with a function from a word to a T. An integer T takes the bits of any element, extending the sign of a
// signed one. Otherwise the element is one that promotes to T.
template <typename T, typename F>
JO_HOST_DEVICE void WithDecoder(Element from, F body) {
  using Word = WordOf<T>;
  if (IsNative<T>(from)) return body([](Word word) { return BitCast<T>(word); });
  if constexpr (kIsComplex<T>) {
    using Part = decltype(T::re);
    if constexpr (sizeof(T) == 16) {
      if (from.is_complex()) {
        return body([](Word word) {
          return T{BitCast<float>(Resize<uint32_t>(word)), BitCast<float>(Resize<uint32_t>(word.low >> 32))};
        });
      }
    }
    WithDecoder<Part>(from,
                      [&](auto decode) { body([=](Word word) { return T{decode(Resize<WordOf<Part>>(word)), 0}; }); });
  } else if constexpr (sizeof(T) == 16) {
    body([](Word word) { return word; });
  } else if (from.kind == Kind::kSigned) {
    const Word sign = Word{1} << (8 * from.bytes - 1);
    body([=](Word word) { return static_cast<T>(static_cast<std::make_signed_t<Word>>((word ^ sign) - sign)); });
  } else if (std::is_integral_v<T> || from.is_integer()) {
    body([](Word word) { return static_cast<T>(word); });
  } else if constexpr (!std::is_integral_v<T>) {
    if (from.kind == Kind::kFloat8E4M3) {
      body([](Word word) -> T { return Widen(Float8E4M3{static_cast<uint8_t>(word)}); });
    } else if (from.kind == Kind::kFloat8E5M2 || from.kind == Kind::kFloat16) {  // one is the other's top half
      const int shift = 16 - 8 * from.bytes;
      body([=](Word word) -> T { return Widen(Float16{static_cast<uint16_t>(static_cast<uint32_t>(word) << shift)}); });
    } else {  // and so are bfloat16 and float32
      const int shift = 32 - 8 * from.bytes;
      body([=](Word word) -> T { return BitCast<float>(static_cast<uint32_t>(word) << shift); });
    }
  }
}

// Calls `body` with a function from a T to a word. It rounds to nearest, wraps an integer, and stores the real part of
// a complex number in a real element. Only an integer T goes to an integer element.
template <typename T, typename F>
JO_HOST_DEVICE void WithEncoder(Element to, F body) {
  using Word = WordOf<T>;
  if constexpr (std::is_integral_v<T>) {
    if (to.kind == Kind::kBool) return body([](T x) -> Word { return x != 0; });
  }
  if (Element::Of<T>().is_integer() || IsNative<T>(to)) return body([](T x) { return BitCast<Word>(x); });
  if constexpr (kIsComplex<T>) {
    if constexpr (sizeof(T) == 16) {
      if (to.is_complex()) {
        return body([](T z) {
          return Word{BitCast<uint64_t>(Complex<float>{static_cast<float>(z.re), static_cast<float>(z.im)}), 0};
        });
      }
    }
    WithEncoder<decltype(T::re)>(to, [&](auto encode) { body([=](T z) { return Resize<Word>(encode(z.re)); }); });
  } else if constexpr (std::is_same_v<T, double>) {
    if (to.kind == Kind::kFloat32) return body([](T x) -> Word { return BitCast<uint32_t>(static_cast<float>(x)); });
    WithEncoder<float>(to, [&](auto encode) { body([=](T x) -> Word { return encode(RoundToOdd(x)); }); });
  } else if constexpr (std::is_same_v<T, float>) {
    if (to.kind == Kind::kBFloat16) return body([](T x) -> Word { return Narrow<BFloat16>(x).bits; });
    if (to.kind == Kind::kFloat16) return body([](T x) -> Word { return Narrow<Float16>(x).bits; });
    if (to.kind == Kind::kFloat8E4M3) return body([](T x) -> Word { return Narrow<Float8E4M3>(x).bits; });
    body([](T x) -> Word { return Narrow<Float8E5M2>(x).bits; });
  }
}

template <typename N, typename T>
JO_HOST_DEVICE void Decode(N count, Element from, const WordOf<T>* words, T* values) {
  WithDecoder<T>(from, [&](auto decode) { Transform(count, values, decode, words); });
}

template <typename N, typename T>
JO_HOST_DEVICE void Encode(N count, Element to, const T* values, WordOf<T>* words) {
  WithEncoder<T>(to, [&](auto encode) { Transform(count, words, encode, values); });
}

}  // namespace jo
