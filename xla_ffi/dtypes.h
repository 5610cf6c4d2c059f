// XLA's element types and the C++ types that kernels use for them.
#pragma once

#include <stdexcept>
#include <string_view>

#include "csrc/common/element.h"
#include "xla/ffi/api/ffi.h"

namespace jo {

namespace ffi = xla::ffi;

struct Dtype {
  ffi::DataType id;
  std::string_view name;  // NumPy's
};

template <typename T>
struct DtypeOf;

#define JO_DTYPE(Type, id, name)                              \
  template <>                                                 \
  struct DtypeOf<Type> {                                      \
    static constexpr Dtype value = {ffi::DataType::id, name}; \
  }
JO_DTYPE(bool, PRED, "bool");
JO_DTYPE(int8_t, S8, "int8");
JO_DTYPE(int16_t, S16, "int16");
JO_DTYPE(int32_t, S32, "int32");
JO_DTYPE(int64_t, S64, "int64");
JO_DTYPE(uint8_t, U8, "uint8");
JO_DTYPE(uint16_t, U16, "uint16");
JO_DTYPE(uint32_t, U32, "uint32");
JO_DTYPE(uint64_t, U64, "uint64");
JO_DTYPE(Float8E4M3, F8E4M3FN, "float8_e4m3fn");
JO_DTYPE(Float8E5M2, F8E5M2, "float8_e5m2");
JO_DTYPE(Float16, F16, "float16");
JO_DTYPE(BFloat16, BF16, "bfloat16");
JO_DTYPE(float, F32, "float32");
JO_DTYPE(double, F64, "float64");
JO_DTYPE(Complex<float>, C64, "complex64");
JO_DTYPE(Complex<double>, C128, "complex128");
#undef JO_DTYPE

template <typename... Ts>
struct Types {};

using BoxTypes = Types<float, double>;
using FloatTypes = Types<Float16, BFloat16, float, double>;
using MapTypes = Types<Float16, BFloat16, float, double, bool, uint8_t>;

template <typename T>
using BoolAsByte = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <typename... Ts>
using InexactTypesAnd =
    Types<Ts..., Float8E4M3, Float8E5M2, Float16, BFloat16, float, double, Complex<float>, Complex<double>>;
using InexactTypes = InexactTypesAnd<>;
using AllTypes = InexactTypesAnd<bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;

template <typename... Ts>
Element ElementOf(ffi::DataType type, Types<Ts...>) {
  Element element = {};
  if (((type == DtypeOf<Ts>::value.id && (element = Element::Of<Ts>(), true)) || ...)) return element;
  throw std::invalid_argument("a buffer has a dtype that no kernel takes");
}

}  // namespace jo
