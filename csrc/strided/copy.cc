#include "csrc/strided/copy.h"
#include "csrc/elementwise/map_cpu.h"

namespace jo {

void StridedCopy(const CpuThreads& threads, const Loop& loop) { RunCopy<1>(threads, loop); }

}  // namespace jo
