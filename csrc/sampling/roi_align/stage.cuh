// A channels-first result is transposed in shared memory, its stage.
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"

namespace jo {

// Writes `channels` rows of `bins` values, which are `pitch` apart in the stage and `stride` apart in the result.
template <typename S, typename T>
__device__ void Unstage(const S* stage, int channels, int bins, int pitch, T* out, int64_t stride) {
  constexpr int kWidth = 16 / sizeof(S);
  const auto narrow = [](S value) {
    if constexpr (std::is_same_v<S, T>) {
      return value;
    } else {
      return Narrow<T>(value);
    }
  };
  if (bins == pitch && bins == stride && channels % kWidth == 0 && Pack<T, kWidth>::IsAligned(out)) {
    for (int i = threadIdx.x * kWidth; i < channels * bins; i += blockDim.x * kWidth) {
      const Pack<S> staged = *reinterpret_cast<const Pack<S>*>(stage + i);
      Pack<T, kWidth> pack;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) pack.values[j] = narrow(staged.values[j]);
      pack.Store(out + i);
    }
    return;
  }
  for (int c = threadIdx.x / kWarpSize; c < channels; c += blockDim.x / kWarpSize) {
    for (int bin = threadIdx.x % kWarpSize; bin < bins; bin += kWarpSize)
      out[c * stride + bin] = narrow(stage[c * pitch + bin]);
  }
}

}  // namespace jo
