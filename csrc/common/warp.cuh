// What a whole warp works out together. Every lane gets the result.
#pragma once

#include "csrc/common/launch.cuh"

namespace jo {

template <typename Int>
__device__ Int WarpMin(Int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, x);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2) x = min(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
#endif
}

__device__ inline uint64_t WarpMin(uint64_t x) {
  const uint32_t high = x >> 32, least_high = WarpMin(high);
  return uint64_t{least_high} << 32 | WarpMin(high == least_high ? static_cast<uint32_t>(x) : UINT32_MAX);
}

__device__ inline int WarpSum(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, x);
#else
  for (int step = kWarpSize / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
#endif
}

}  // namespace jo
