// XLA's element types and the C++ types that kernels use for them.
#pragma once

#include <string_view>

#include "csrc/common/numeric.h"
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
JO_DTYPE(int32_t, S32, "int32");
JO_DTYPE(int64_t, S64, "int64");
JO_DTYPE(Float16, F16, "float16");
JO_DTYPE(BFloat16, BF16, "bfloat16");
JO_DTYPE(float, F32, "float32");
JO_DTYPE(double, F64, "float64");
#undef JO_DTYPE

template <typename... Ts>
struct Types {};

using BoxTypes = Types<float, double>;
using FloatTypes = Types<Float16, BFloat16, float, double>;

}  // namespace jo
