// quantize_amax: the largest magnitude of each item, for a scale that spans more than a tile of `quantize`.
//
// Strategy: maxima of integers, which keep NaN and are exact in any order, so the parts of an item meet in an atomic.
// Bound: memory.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"

#ifdef __CUDACC__
#include <cub/block/block_reduce.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#endif

namespace jo {
namespace quantize {

// The bits of an absolute value. They have the order of the values, and NaN's are the greatest.
JO_HOST_DEVICE uint32_t Magnitude(float x) { return BitCast<uint32_t>(x) & 0x7fffffff; }

template <typename T>
struct AmaxParams {
  int batch;
  int64_t size;
  Operand<T> x;
  uint32_t* result;  // a magnitude for each item
};

template <typename T>
void Amax(const CpuThreads& threads, const AmaxParams<T>& params);
template <typename T>
void Amax(CudaStream stream, const AmaxParams<T>& params);

#ifdef __CUDACC__
// The largest magnitude at each place of some words that hold values of T, found without widening them.
template <typename T>
class WordMaxima {
 public:
  __device__ void Add(uint32_t word) {
    most_ = sizeof(T) == 2 ? __vmaxu2(most_, word & 0x7fff7fff) : Max(most_, word & 0x7fffffff);
  }
  __device__ uint32_t operator[](int i) const { return BitCast<uint32_t>(BitCast<Pack<T, 4 / sizeof(T)>>(most_)[i]); }
  __device__ uint32_t Overall() const { return Max((*this)[0], (*this)[4 / sizeof(T) - 1]); }

 private:
  uint32_t most_ = 0;
};

// This and `Raise` raise a maximum that other threads raise too.
// An H100 takes 2 ns for each atomic on one address, so one for each warp would take longer than reading the matrix.
template <int kThreads>
__device__ void RaiseByBlock(uint32_t* total, uint32_t magnitude) {
  using Reduce = cub::BlockReduce<uint32_t, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  magnitude = Reduce(storage).Reduce(magnitude, [](uint32_t a, uint32_t b) { return Max(a, b); });
  if (threadIdx.x == 0) atomicMax(total, magnitude);
}
#else
inline void Raise(uint32_t* total, uint32_t magnitude) {
  uint32_t seen = __atomic_load_n(total, __ATOMIC_RELAXED);
  while (seen < magnitude &&
         !__atomic_compare_exchange_n(total, &seen, magnitude, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}
#endif

}  // namespace quantize
}  // namespace jo
