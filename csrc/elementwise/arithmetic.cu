#include "csrc/elementwise/arithmetic.h"
#include "csrc/elementwise/map.cuh"

namespace jo {

void Arithmetic(CudaStream stream, const Loop& loop, Operation operation) { RunArithmetic(stream, loop, operation); }

}  // namespace jo
