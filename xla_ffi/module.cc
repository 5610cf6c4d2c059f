// The Python module of one platform: it hands the registry over and does nothing else.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "xla_ffi/kernel.h"

namespace nb = nanobind;

NB_MODULE(JO_MODULE, module) {
  module.attr("build") = JO_BUILD;
  module.def("registry", [] {
    nb::dict kernels;
    for (const jo::Kernel& kernel : jo::Registry()) {
      kernels[nb::cast(kernel.name)] =
          nb::make_tuple(kernel.dtypes, nb::capsule(reinterpret_cast<void*>(kernel.handler)));
    }
    return kernels;
  });
}
