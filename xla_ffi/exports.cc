// What a library of kernels exports, whether it is ours or built with the kit. The interface is plain C, so one build
// serves every version of Python.
#include "xla_ffi/kernel.h"

// The handler of kernel `number`, with its name and its dtypes between spaces, or null past the last.
extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler* jax_ops_kernel_v1(int number, const char** text) {
  static const auto kernels = [] {
    std::vector<std::pair<std::string, XLA_FFI_Handler*>> found;
    for (const jo::Kernel& kernel : jo::Registry()) {
      found.emplace_back(kernel.name, kernel.handler);
      for (const std::string_view dtype : kernel.dtypes) found.back().first.append(" ").append(dtype);
    }
    return found;
  }();
  if (number < 0 || number >= static_cast<int>(kernels.size())) return nullptr;
  *text = kernels[number].first.c_str();
  return kernels[number].second;
}
