// XLA may flush a subnormal number to 0. A kernel that does the same selects what its plain form selects.
#pragma once

#include <cfloat>

#include "csrc/common/numeric.h"

namespace jo {

// `x` if it is positive and not subnormal, and otherwise 0. NaN gives 0.
template <typename T>
JO_HOST_DEVICE T PositiveNormal(T x) {
  return x >= T(sizeof(T) == 4 ? FLT_MIN : DBL_MIN) ? x : T(0);
}

}  // namespace jo
