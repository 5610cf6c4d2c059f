// An operand whose floating format is known only at run time, read in place as a wider type. For kernels that
// spend little of their time loading, where an instance for each format would only slow the build.
#pragma once

#include "csrc/common/batch.h"

namespace jo {

enum class Format { kFloat16, kBFloat16, kWide };

template <typename A>
struct Floats {
  const void* data;
  Format format;

  JO_HOST_DEVICE A operator[](int64_t i) const {
    if (format == Format::kWide) return static_cast<const A*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[i];
    return format == Format::kFloat16 ? Widen(Float16{bits}) : Widen(BFloat16{bits});
  }
};

template <typename A>
struct FloatOperand {
  const void* data;
  BatchMap offset;
  Format format;

  JO_HOST_DEVICE Floats<A> operator[](int item) const {
    const int64_t width = format == Format::kWide ? sizeof(A) : sizeof(uint16_t);
    return {static_cast<const char*>(data) + offset(item) * width, format};
  }
};

}  // namespace jo
