// Kernel launches. A CUDA error becomes an exception that says what to do.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "csrc/common/device.h"

namespace jo {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;
inline constexpr size_t kDefaultSharedBytes = 48 << 10;  // a kernel must ask for more

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }
__device__ inline int WarpNumber() { return threadIdx.x / kWarpSize; }  // in its block

inline void CheckCuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::string message = cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". This build of jax_ops has no code for this GPU: reinstall it from source on this machine, "
        "or with CMAKE_CUDA_ARCHITECTURES set to the GPU's compute capability";
  } else if (error == cudaErrorInsufficientDriver) {
    message += ". jax_ops was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
               ": update the NVIDIA driver, or reinstall jax_ops from source with an older nvcc";
  }
  throw std::runtime_error(message);
}

inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device, value;
  CheckCuda(cudaGetDevice(&device));
  CheckCuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;  // all blocks run at once, so they may wait for each other
};

template <typename... Params>
void Launch(CudaStream stream, Grid grid, void (*kernel)(Params...), const Params&... params) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX)
    throw std::invalid_argument("the work needs 2^31 thread blocks or more: split the batch");
  cudaLaunchAttribute cooperative = {};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config = {dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes,
                                     stream.handle,     &cooperative,       grid.cooperative ? 1u : 0u};
  CheckCuda(cudaLaunchKernelEx(&config, kernel, params...));
}

}  // namespace jo
