#include "csrc/elementwise/cast.h"
#include "csrc/elementwise/map.cuh"

namespace jo {

void Cast(CudaStream stream, const CastParams& params) { RunCast(stream, params); }

}  // namespace jo
