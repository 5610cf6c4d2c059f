// The first of a warp's keys by rank.
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/sort.h"

namespace jo {

__device__ inline uint32_t LeastOfWarp(uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, x);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2) x = Min(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
#endif
}

__device__ inline uint64_t LeastOfWarp(uint64_t x) {
  const uint32_t high = x >> 32, least_high = LeastOfWarp(high);
  return uint64_t{least_high} << 32 | LeastOfWarp(high == least_high ? static_cast<uint32_t>(x) : UINT32_MAX);
}

// Every lane gets the result.
template <typename T>
__device__ RankKey<T> FirstOfWarp(RankKey<T> key) {
  const auto order = LeastOfWarp(key.order);
  return {LeastOfWarp(key.order == order ? key.index : UINT32_MAX), order};
}

}  // namespace jo
