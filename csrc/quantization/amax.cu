#include "csrc/common/pack.cuh"
#include "csrc/quantization/amax.h"

namespace jo {
namespace quantize {
namespace {

constexpr int kThreads = 256, kPacks = 8;  // for each thread

template <typename T>
constexpr int kChunk = kThreads * kPacks * sizeof(Pack<T>) / sizeof(T);

// Chunks start at the item's first aligned element. The first one also takes the few before it and after the last pack.
// The blocks go backwards, so that `quantize` finds its first tiles in the cache.
template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    AmaxKernel(const __grid_constant__ AmaxParams<T> params, const uint32_t chunks) {
  constexpr int kWidth = sizeof(Pack<T>) / sizeof(T);
  const uint32_t block = gridDim.x - 1 - blockIdx.x, item = block / chunks, chunk = block % chunks;
  const T* x = params.x[item];
  const int64_t head = Min<int64_t>(-reinterpret_cast<uintptr_t>(x) % sizeof(Pack<T>) / sizeof(T), params.size);
  const int64_t packs = (params.size - head) / kWidth, tail = head + packs * kWidth;
  Pack<uint32_t> loaded[kPacks] = {};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int64_t pack = (int64_t{chunk} * kPacks + i) * kThreads + threadIdx.x;
    if (pack < packs) loaded[i] = Pack<uint32_t>::Load(x + head + pack * kWidth);
  }
  uint32_t largest = 0;
  if (chunk == 0 && threadIdx.x < head) largest = Magnitude(Widen(x[threadIdx.x]));
  if (chunk == 0 && tail + threadIdx.x < params.size) largest = Max(largest, Magnitude(Widen(x[tail + threadIdx.x])));
  WordMaxima<T> maxima;
#pragma unroll
  for (int i = 0; i < 4 * kPacks; ++i) maxima.Add(loaded[i / 4].values[i % 4]);
  RaiseByBlock<kThreads>(params.result + item, Max(largest, maxima.Overall()));
}

}  // namespace

template <typename T>
void Amax(CudaStream stream, const AmaxParams<T>& params) {
  CheckCuda(cudaMemsetAsync(params.result, 0, params.batch * sizeof(uint32_t), stream.handle));
  const int64_t chunks = CeilDiv(params.size, kChunk<T>);
  Launch(stream, {chunks * params.batch, kThreads}, AmaxKernel<T>, params, static_cast<uint32_t>(chunks));
}

template void Amax(CudaStream, const AmaxParams<Float16>&);
template void Amax(CudaStream, const AmaxParams<BFloat16>&);
template void Amax(CudaStream, const AmaxParams<float>&);

}  // namespace quantize
}  // namespace jo
