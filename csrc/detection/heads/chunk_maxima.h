// The first pass over a head's scores on the GPU, and the only one that reads them all.
#pragma once

#include "csrc/detection/heads/head_plan.h"

namespace jo {

// Fills in the plan's `maxima`, or with `best_class_only` its `best_scores` and `best_labels`.
template <typename T>
void FindChunkMaxima(CudaStream stream, const HeadParams<T>& params, const HeadPlan<T>& plan);

}  // namespace jo
