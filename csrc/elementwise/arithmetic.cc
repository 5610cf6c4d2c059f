#include "csrc/elementwise/arithmetic.h"
#include "csrc/elementwise/map_cpu.h"

namespace jo {

void Arithmetic(const CpuThreads& threads, const Loop& loop, Operation operation) {
  RunArithmetic(threads, loop, operation);
}

}  // namespace jo
