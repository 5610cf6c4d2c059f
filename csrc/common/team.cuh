// Thread blocks that work on one batch item together and can wait for each other.
#pragma once

#include <cooperative_groups.h>

#include <cuda/atomic>

#include "csrc/common/launch.cuh"

namespace jo {

// A mask of the lanes before lane `n`, for any n.
__device__ inline uint32_t LowBits(int n) { return n >= kWarpSize ? kAllLanes : (1u << max(n, 0)) - 1; }

// A team is `size` consecutive blocks. With `size > 1` the launch must be cooperative.
class Team {
 public:
  // `arrivals` is a word of uninitialised global memory that belongs to this team.
  __device__ Team(int size, unsigned* arrivals) : size_(size), rank_(blockIdx.x % size), arrivals_(arrivals) {}

  __device__ int size() const { return size_; }
  __device__ int rank() const { return rank_; }

  // Warps are numbered across blocks first, so that a short job uses all multiprocessors.
  __device__ int warp() const { return threadIdx.x / kWarpSize * size_ + rank_; }
  __device__ int warps() const { return blockDim.x / kWarpSize * size_; }
  __device__ int thread() const { return warp() * kWarpSize + threadIdx.x % kWarpSize; }
  __device__ int threads() const { return blockDim.x * size_; }

  // The first barrier, which every team of the grid must reach. It clears the counter that later barriers
  // use, which saves a memset before the launch.
  __device__ void FirstSync() {
    if (size_ == 1) return __syncthreads();
    if (rank_ == 0 && threadIdx.x == 0) *arrivals_ = 0;
    cooperative_groups::this_grid().sync();
  }

  // Waits for this team alone, and makes its writes to global memory visible to all of it.
  __device__ void Sync() {
    __syncthreads();
    if (size_ == 1) return;
    expected_ += size_;
    if (threadIdx.x == 0) {
      cuda::atomic_ref<unsigned, cuda::thread_scope_device> arrivals(*arrivals_);
      arrivals.fetch_add(1, cuda::memory_order_release);
      while (static_cast<int>(arrivals.load(cuda::memory_order_acquire) - expected_) < 0) {
      }
    }
    __syncthreads();
  }

 private:
  int size_, rank_;
  unsigned* arrivals_;
  unsigned expected_ = 0;
};

}  // namespace jo
