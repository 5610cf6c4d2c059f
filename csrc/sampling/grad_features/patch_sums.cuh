// Sums of bins for a patch of four pixels, which a thread keeps in registers.
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/common/numeric.h"

namespace jo {

// Starts a slice of a bin's channels on its way from memory to L2. Bins are loaded only a few at a time, and each few
// would otherwise wait for memory.
template <typename T>
__device__ void Prefetch(const T* bin, int slice, int width, int channels) {
  const int begin = slice * width, end = Min(begin + width, channels);
#pragma unroll 1
  for (int c = begin; c < end; c += 128 / sizeof(T)) asm volatile("prefetch.global.L2 [%0];" ::"l"(bin + c));
}

// A bin's weights on four pixels.
template <typename A>
struct alignas(16) PatchWeights {
  A of[4];

  // A weight of 0 is skipped rather than multiplied, so a NaN reaches only the pixels that its bin reads.
  template <typename Values, int kChannels>
  __device__ void Add(const Values& values, A (&sums)[4][kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const A value = values[c];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (of[k] != 0) sums[k][c] = fma(of[k], value, sums[k][c]);
      }
    }
  }
};

// Adds up the sums of a warp's workers, which are `distance` lanes apart. A worker is a group of lanes that covers a
// slice of the channels, and each worker adds different bins.
template <typename A, int kChannels>
__device__ void SumWorkers(int distance, A (&sums)[4][kChannels]) {
#pragma unroll 1
  for (; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 4 * kChannels; ++i)
      sums[i % 4][i / 4] += __shfl_xor_sync(kAllLanes, sums[i % 4][i / 4], distance);
  }
}

}  // namespace jo
