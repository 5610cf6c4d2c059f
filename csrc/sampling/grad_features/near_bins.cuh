// Distributes the bins of several regions over the lanes of a warp.
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/sampling/regions.h"

namespace jo {

// Each lane brings some bins of one region. They are numbered in order of lane, row and column. All lanes of the warp
// make every call.
class NearBins {
 public:
  struct Bin {
    int lane, p, q;
  };

  __device__ explicit NearBins(const Bins& mine) : mine_(mine), end_(mine.count()) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, end_, distance);
      if (Lane() >= distance) end_ += before;
    }
    total_ = __shfl_sync(kAllLanes, end_, kWarpSize - 1);
  }

  __device__ int total() const { return total_; }

  // Unspecified from `total()` on.
  __device__ Bin operator[](int number) const {
    int lane = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      lane += __shfl_sync(kAllLanes, end_, lane + step - 1) <= number ? step : 0;
    const auto theirs = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    const unsigned own = number - theirs(end_ - mine_.count()), width = Max(theirs(mine_.columns.size()), 1);
    const int p = theirs(mine_.rows.begin) + own / width, q = theirs(mine_.columns.begin) + own % width;
    return {lane, p, q};
  }

 private:
  Bins mine_;
  int end_, total_;
};

}  // namespace jo
