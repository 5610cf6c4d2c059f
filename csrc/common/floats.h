// An operand whose floating format is known only at run time, read in place as a wider type. For kernels that
// spend little of their time loading, where an instance for each format would only slow the build.
#pragma once

#include "csrc/common/batch.h"

namespace jo {

// kWide is the type that the values are read as. So kFloat32 occurs only where that is double.
enum class Format { kFloat16, kBFloat16, kFloat32, kWide };

template <typename A>
struct Floats {
  const void* data;
  Format format;

  // Calls `use` with the data as a pointer to its own type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Use>
  JO_HOST_DEVICE auto Visit(const Use& use) const {
    if (format == Format::kWide) return use(static_cast<const A*>(data));
    if constexpr (sizeof(A) > sizeof(float)) {
      if (format == Format::kFloat32) return use(static_cast<const float*>(data));
    }
    if (format == Format::kFloat16) return use(static_cast<const Float16*>(data));
    return use(static_cast<const BFloat16*>(data));
  }

  JO_HOST_DEVICE int width() const {
    return format == Format::kWide ? sizeof(A) : format == Format::kFloat32 ? sizeof(float) : sizeof(Float16);
  }

  JO_HOST_DEVICE A operator[](int64_t i) const {
    return Visit([i](const auto* values) { return A{Widen(values[i])}; });
  }

  // The same in two steps, so that a GPU can do other work while it waits for the first.
  using Raw = Bits<sizeof(A)>;
  JO_HOST_DEVICE Raw Fetch(int64_t i) const {
    return Visit([i](const auto* values) { return Raw{BitCast<Bits<sizeof *values>>(values[i])}; });
  }
  JO_HOST_DEVICE A Decode(Raw raw) const {
    return Visit([raw](const auto* like) {
      return A{Widen(BitCast<std::decay_t<decltype(*like)>>(static_cast<Bits<sizeof *like>>(raw)))};
    });
  }
};

template <typename A>
struct FloatOperand {
  Floats<A> whole;
  BatchMap offset;

  JO_HOST_DEVICE Floats<A> operator[](int item) const {
    return {static_cast<const char*>(whole.data) + offset(item) * whole.width(), whole.format};
  }
};

}  // namespace jo
