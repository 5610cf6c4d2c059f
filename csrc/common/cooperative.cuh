// When a launch may be cooperative, so that its blocks can wait for each other. CUDA has three rules:
//   1. The device must support it.
//   2. Under MPS, it must not be in the body of a graph's conditional node, which XLA may make of a loop or a branch.
//   3. All its blocks must be resident at once.
#pragma once

#include "csrc/common/launch.cuh"

namespace jo {

inline bool UsesMps() {
  // This is cudaDevAttrMpsEnabled, which came with CUDA 12.3. A driver that refuses it has no conditional nodes either.
  constexpr auto kMpsEnabled = static_cast<cudaDeviceAttr>(133);
  int device, enabled = 0;
  CheckCuda(cudaGetDevice(&device));
  if (cudaDeviceGetAttribute(&enabled, kMpsEnabled, device) == cudaSuccess) return enabled;
  cudaGetLastError();  // as in CheckCuda
  return false;
}

inline bool MayCooperate(CudaStream stream) {
  if (!DeviceAttribute(cudaDevAttrCooperativeLaunch)) return false;
  if (!UsesMps()) return true;
  // A capture does not know where its graph will be put, so any may end up in a conditional node.
  cudaStreamCaptureStatus capture;
  CheckCuda(cudaStreamIsCapturing(stream.handle, &capture));
  return capture == cudaStreamCaptureStatusNone;
}

// Calls `launch(true)`, which may make one cooperative launch, or else `launch(false)`, which must make none. The
// caller sizes its grid for the device. That is still too large if the process has been given fewer multiprocessors
// than the device reports, in which case CUDA refuses the launch and nothing has run.
template <typename Launcher>
void CooperateIfAllowed(CudaStream stream, Launcher launch) {
  if (MayCooperate(stream)) {
    try {
      return launch(true);
    } catch (const CudaError& error) {
      if (error.code != cudaErrorCooperativeLaunchTooLarge) throw;
    }
  }
  launch(false);
}

}  // namespace jo
