#include "csrc/elementwise/cast.h"
#include "csrc/elementwise/map_cpu.h"

namespace jo {

void Cast(const CpuThreads& threads, const CastParams& params) { RunCast(threads, params); }

}  // namespace jo
