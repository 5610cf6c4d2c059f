// as_strided_add and fold: result = base + updates, each added at its place in a strided layout.
//
// Strategy: a gather. Whoever owns a stretch of the result finds the runs of the layout that cross it by division,
// from the coarsest axis down, and writes once. No atomics and no zero fill.
// Bound: memory, for windows and slices. Strides that interleave without nesting add a search.
// Determinism: each element is summed in the order of the runs, on both platforms.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/elementwise/arithmetic.h"
#include "csrc/strided/runs.h"

namespace jo {

struct OverlapAddArrays {
  int batch;
  int64_t length;       // of one item's result
  Array updates, base;  // the base may be left out; both promote to the type in which the result is summed
  BatchMap updates_offset, base_offset;
  Array result;
};

void OverlapAdd(const CpuThreads& threads, const OverlapAddArrays& arrays, const Places& places);
void OverlapAdd(CudaStream stream, const OverlapAddArrays& arrays, const Places& places);

}  // namespace jo
