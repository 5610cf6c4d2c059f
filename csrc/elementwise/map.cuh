// Runs a functor over a loop on the GPU: one launch, on the contiguous, the tiled or the general path.
#pragma once

#include "csrc/elementwise/walk_strips.cuh"
#include "csrc/elementwise/walk_tiles.cuh"

namespace jo {

__device__ __noinline__ inline RandomBlock PhiloxOutOfLine(const Arrays& arrays, int64_t key, uint64_t counter) {
  return Philox(arrays.Key(key), counter);
}

// The random bits of a thread's elements, `shift` positions on.
template <typename Word, typename Walk>
__device__ __forceinline__ void Draw(const Walk& walk, const Arrays& arrays, uint64_t shift, uint32_t* draws) {
  constexpr int kLanes = kWidth<Word>;
  const uint64_t origin = arrays.noise.Origin() + shift;
  if (walk.Packed(kKeySlot) && walk.Packed(kPositionSlot) && origin % kLanes == 0) {  // a block serves a pack
    int64_t keys[Walk::kPacks], positions[Walk::kPacks];
    walk.Packs(kKeySlot, keys), walk.Packs(kPositionSlot, positions);
#pragma unroll
    for (int p = 0; p < Walk::kPacks; ++p) {
      const uint64_t position = origin + positions[p];
      const RandomBlock block = Philox(arrays.Key(Walk::kOneKey ? 0 : keys[p]), position / 4);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) draws[p * kLanes + i] = block[(position & (4 - kLanes)) + i];
    }
    return;
  }
#pragma unroll
  for (int p = 0; p < Walk::kPacks; ++p) {
    int64_t keys[kLanes], positions[kLanes];
    walk.Elements(kKeySlot, p, keys), walk.Elements(kPositionSlot, p, positions);
    RandomBlock block;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const uint64_t position = origin + positions[i];
      if (i == 0 || keys[i] != keys[i - 1] || position / 4 != (origin + positions[i - 1]) / 4) {
        block = PhiloxOutOfLine(arrays, keys[i], position / 4);
      }
      draws[p * kLanes + i] = block[position % 4];
    }
  }
}

template <typename Walk, typename Functor>
constexpr int kMapBlocks = Walk::kPacks == 1  ? 6
                           : Functor::kRandom ? 3
                                              : 4;  // on a multiprocessor

template <typename Walk, typename Functor>
__global__ void __launch_bounds__(kLoopThreads, ResidentBlocks(kLoopThreads, kMapBlocks<Walk, Functor>))
    MapKernel(const __grid_constant__ typename Walk::Plan plan, const __grid_constant__ Arrays arrays,
              const __grid_constant__ Functor functor) {
  using T = typename Functor::Value;
  constexpr Count<Walk::kShare> kCount{};
  const Walk walk(plan);
  if (!walk.Has(0)) return;

  T inputs[Functor::kInputs + Functor::kRandom][Walk::kShare], result[Walk::kShare];
  LoadInputs<Functor::kInputs>(walk, arrays, inputs);
  if constexpr (Functor::kRandom) {
    uint32_t draws[Walk::kShare], imaginary[Walk::kShare];
    Draw<T>(walk, arrays, 0, draws);
    if constexpr (sizeof(T) == 16) {
      Draw<T>(walk, arrays, Noise::kImaginary, imaginary);
      Transform(kCount, inputs[1], [](uint32_t re, uint32_t im) { return T{re, im}; }, &draws[0], &imaginary[0]);
    } else {
      Transform(kCount, inputs[1], [](uint32_t draw) -> T { return draw; }, &draws[0]);
    }
  }
  functor(kCount, inputs, result);
  StoreValues(walk, arrays[kResultSlot], kResultSlot, result);
}

template <typename Walk, typename Functor>
void MapOn(CudaStream stream, const typename Walk::Plan& plan, const Arrays& arrays, const Functor& functor) {
  Launch(stream, {plan.blocks(), kLoopThreads}, MapKernel<Walk, Functor>, plan, arrays, functor);
}

template <typename Functor>
void Map(CudaStream stream, Loop loop, const Functor& functor) {
  using T = typename Functor::Value;
  // Four packs a thread share the set-up, which matters for narrow elements. Two wide inputs keep enough loads in
  // flight with one, and spill with four: on an H100, 2^26 complex64 quotients take 531, 541 and 580 us with
  // one, two and four packs.
  using Flat = StripWalk<T, true, (Functor::kInputs == 2 && sizeof(T) >= 8 ? 1 : 4)>;
  using General = StripWalk<T, false, 4>;
  using Tiled = TileWalk<T, 4>;
  if (loop.count() == 0) return;
  loop.Collapse();
  const LoopAxis& last = loop.axes.back();
  if (loop.axes.size() == 1 && !(Functor::kRandom && last.strides[kKeySlot] != 0)) {
    return MapOn<Flat>(stream, typename Flat::Plan(loop), loop.arrays, functor);
  }
  // A few short rows are read well as so many streams, and tiles that are mostly empty are not worth having.
  const TileAxes axes(loop, Functor::kInputs, /*small=*/General::kStrip / 8);
  const bool rows_split_draws = Functor::kRandom && last.size % kWidth<T> != 0 && DrawsInPacks(loop, kWidth<T>);
  if (((axes.transposed || rows_split_draws) && last.size >= 16) || loop.count() > INT32_MAX - General::kStrip) {
    return MapOn<Tiled>(stream, typename Tiled::Plan(loop, axes), loop.arrays, functor);
  }
  MapOn<General>(stream, typename General::Plan(loop), loop.arrays, functor);
}

}  // namespace jo
