#include "csrc/elementwise/map.cuh"
#include "csrc/strided/copy.h"

namespace jo {

void StridedCopy(CudaStream stream, const Loop& loop) { RunCopy<4>(stream, loop); }

}  // namespace jo
