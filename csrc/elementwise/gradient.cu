// The gradients of arithmetic on the GPU.
// A thread keeps running sums in registers while its block walks the members of a group. They are then reduced: within
// the thread, across the warp by shuffles, and across the block through shared memory.
#include "csrc/elementwise/gradient.h"
#include "csrc/elementwise/walk_tiles.cuh"

namespace jo {
namespace {

// With three inputs, two outputs and the sums, more packs would not fit in registers.
template <typename T>
using Walk = TileWalk<T, 2>;

// The elements of a thread that hold a finished sum, as a walk for StoreValues.
template <typename T>
struct SumsWalk : Walk<T> {
  bool folds_packs, folds_lanes;

  __device__ SumsWalk(const typename Walk<T>::Plan& plan, const LoopTile& tile)
      : Walk<T>(plan, tile),
        folds_packs(plan.threads.packs_in_a_row ? plan.tiling.sums_across : plan.tiling.sums_down),
        folds_lanes(plan.tiling.sums_across) {}

  __device__ bool Keeps(int i) const { return !(folds_packs && i >= kWidth<T>) && !(folds_lanes && i % kWidth<T>); }
  __device__ bool Has(int i) const { return Keeps(i) && Walk<T>::Has(i); }
  __device__ bool Packed(int slot) const { return !folds_packs && !folds_lanes && Walk<T>::Packed(slot); }
};

// Adds up the sums of threads whose numbers differ only in the bits of `mask`, into the lowest of them.
template <typename T>
__device__ __forceinline__ void Fold(const SumsWalk<T>& walk, int mask, T (&sums)[Walk<T>::kShare]) {
#pragma unroll
  for (int i = kWidth<T>; i < Walk<T>::kShare; ++i) {
    if (walk.folds_packs) sums[i % kWidth<T>] = sums[i % kWidth<T>] + sums[i];
  }
#pragma unroll
  for (int i = 0; i < Walk<T>::kShare; ++i) {
    if (walk.folds_lanes && i % kWidth<T>) sums[i - i % kWidth<T>] = sums[i - i % kWidth<T>] + sums[i];
  }
  __shared__ T shared[Walk<T>::kShare][kLoopThreads];
#pragma unroll 1
  for (int left = mask; left != 0; left &= left - 1) {
    const int flip = left & -left;
    if (flip < kWarpSize) {
#pragma unroll
      for (int i = 0; i < Walk<T>::kShare; ++i) {
        if (walk.Keeps(i)) sums[i] = sums[i] + ShuffleXor(sums[i], flip);
      }
      continue;
    }
    // A thread gives its sums away in one round at most, so one barrier a round is enough.
    const int merged = threadIdx.x & (mask ^ left), upper = threadIdx.x & flip;
#pragma unroll
    for (int i = 0; i < Walk<T>::kShare; ++i) {
      if (!merged && upper && walk.Keeps(i)) shared[i][threadIdx.x] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Walk<T>::kShare; ++i) {
      if (!merged && !upper && walk.Keeps(i)) sums[i] = sums[i] + shared[i][threadIdx.x + flip];
    }
  }
}

template <typename T, bool kDivides>
__global__ void __launch_bounds__(kLoopThreads, kDivides ? 2 : 3)
    GradientKernel(const __grid_constant__ typename Walk<T>::Plan plan, const __grid_constant__ Arrays arrays,
                   const Segments segments, const Gradients<T, kDivides> functor) {
  const Tiling& tiling = plan.tiling;
  const int group = blockIdx.x % tiling.groups, segment = blockIdx.x / tiling.groups;
  const int first = segment * segments.members, end = first + Min(segments.members, tiling.members - first);
  T sums[Walk<T>::kShare] = {};
  LoopTile tile;
  for (int member = first, in_line = 0; member < end; ++member) {
    tiling.Next(group, member, in_line, tile);
    const Walk<T> walk(plan, tile);
    if (!walk.Has(0)) continue;
    T inputs[3][Walk<T>::kShare], result[Walk<T>::kShare], terms[Walk<T>::kShare];
    LoadInputs<3>(walk, arrays, inputs);
    functor(Count<Walk<T>::kShare>(), inputs, result, terms);
    if (functor.both) StoreValues(walk, arrays[kResultSlot], kResultSlot, result);
#pragma unroll
    for (int i = 0; i < Walk<T>::kShare; ++i) {
      if (walk.Has(i)) sums[i] = sums[i] + terms[i];
    }
  }

  LoopTile whole = tiling.At(group);  // no member is larger than the first
  whole.offsets[kSumSlot] += segment * segments.stride;
  const SumsWalk<T> walk(plan, whole);
  const int columns = plan.threads.ColumnBits();
  const int mask = (tiling.sums_across ? columns : 0) | (tiling.sums_down ? (kLoopThreads - 1) ^ columns : 0);
  Fold(walk, mask, sums);
  if ((threadIdx.x & mask) == 0 && walk.Has(0)) StoreValues(walk, arrays[kSumSlot], kSumSlot, sums);
}

struct CudaSummer {
  // Many short blocks even out the tail. On an H100, 8,192 x 8,192 complex64 takes 557 us, against 590 with
  // a single wave of 396 blocks.
  static int Tasks() { return 8192; }

  static void Clear(CudaStream stream, char* data, int64_t bytes) {
    CheckCuda(cudaMemsetAsync(data, 0, bytes, stream.handle));
  }

  template <typename T>
  static typename Walk<T>::Plan Plan(const Loop& loop, int inputs) {
    return {loop, TileAxes(loop, inputs, /*small=*/kLoopThreads * Walk<T>::kShare / 2)};
  }

  template <typename T, bool kDivides>
  static void Run(CudaStream stream, typename Walk<T>::Plan plan, const Arrays& arrays, Segments segments,
                  Gradients<T, kDivides> functor) {
    plan.packed[kSumSlot] &= segments.count == 1;  // it was found for the array that they end in
    const Grid grid = {int64_t{plan.tiling.groups} * segments.count, kLoopThreads};
    Launch(stream, grid, GradientKernel<T, kDivides>, plan, arrays, segments, functor);
  }
};

}  // namespace

void ArithmeticGradient(CudaStream stream, const GradientParams& params) { RunGradient<CudaSummer>(stream, params); }

}  // namespace jo
