// The first of a warp's keys by rank.
#pragma once

#include "csrc/common/warp.cuh"
#include "csrc/detection/nms/sort.h"

namespace jo {

// Every lane gets the result.
template <typename T>
__device__ RankKey<T> FirstOfWarp(RankKey<T> key) {
  const auto order = WarpMin(key.order);
  return {WarpMin(key.order == order ? key.index : UINT32_MAX), order};
}

}  // namespace jo
