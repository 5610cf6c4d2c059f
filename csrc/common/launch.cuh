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
inline constexpr size_t kMaxSharedBytes = 64 << 10;      // the most that every GPU grants a block; sm_75 has no more

// The second argument of __launch_bounds__: `wanted` blocks, or as many as a multiprocessor holds. ptxas would ignore a
// larger number, and then not limit the registers at all. sm_75 holds 1,024 threads, and every other at least 1,536.
__host__ __device__ constexpr int ResidentBlocks(int threads, int wanted) {
#if __CUDA_ARCH__ == 750
  return wanted * threads > 1024 ? 1024 / threads : wanted;
#else
  return wanted;
#endif
}

__device__ inline int Lane() { return threadIdx.x % kWarpSize; }
__device__ inline int WarpNumber() { return threadIdx.x / kWarpSize; }  // in its block

// How many of some lanes come before this one.
__device__ inline int LanesBelow(uint32_t lanes) { return __popc(lanes & ((1u << Lane()) - 1)); }

struct CudaError : std::runtime_error {
  CudaError(cudaError_t code, const std::string& message) : std::runtime_error(message), code(code) {}
  cudaError_t code;
};

inline void CheckCuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which CUB would otherwise report as its own in a later call
  std::string message = cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". This build of jax_ops has no code for this GPU: reinstall it from source on this machine, "
        "or with CUDAARCHS set to the GPU's compute capability";
  } else if (error == cudaErrorInsufficientDriver) {
    message += ". jax_ops was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
               ": update the NVIDIA driver, or reinstall jax_ops from source with an older nvcc";
  }
  throw CudaError(error, message);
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
  bool cooperative = false;  // all blocks run at once, so they may wait for each other: see cooperative.cuh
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
