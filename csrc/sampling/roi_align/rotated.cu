// roi_align of rotated rois and its gradients, on the GPU.
// Strategy: a block takes some bins of one roi, and a group of lanes the channels of one bin after another. For the op
//   itself, a thread first lists each bin's pixels with their total weights, since its samples share many. The gradient
//   for the maps is the gather of by_patch.cuh, with each sample as a bin.
// Bound: the cache.
// Determinism: one thread sums each value, and a block sums a roi's gradient in a fixed order.
#include <cub/block/block_reduce.cuh>

#include "csrc/sampling/grad_features/by_patch.cuh"
#include "csrc/sampling/roi_align/rotated.h"
#include "csrc/sampling/roi_align/stage.cuh"

namespace jo {
namespace {

constexpr int kThreads = 256;

struct Plan {
  Divisor lanes, columns, tiles, rois;
  int bins;  // of a tile
  int slices;
  int room, stage_at;  // taps in a bin's list, and where in shared memory a channels-first result is transposed
  Axis axis;           // of a gradient for the rois
};

// A block's roi and its bins.
template <typename C, typename Params>
class RoiBlock {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  // `prepare(region)` may change the region before the block shares it.
  template <typename F>
  __device__ RoiBlock(const Params& params, const Plan& plan, const F& prepare) : params_(params), plan_(plan) {
    __shared__ RotatedRegion<A> shared;
    item = blockIdx.x, first_bin = plan.tiles.Take(item) * plan.bins, roi = plan.rois.Take(item);
    bins = Min(plan.bins, params.geometry.pooled.pixels() - first_bin);
    if (threadIdx.x == 0) shared = params.geometry.RegionOf(item, roi), prepare(shared);
    __syncthreads();
    region = &shared;
  }

  // Calls `body(channels, map, bin)` for this thread's share of a slice. Bins count from `first_bin`.
  template <typename F>
  __device__ void ForEachBin(int slice, const F& body) const {
    const Planes& map = params_.geometry.maps[region->level];
    int group = threadIdx.x;
    const C channels(slice, plan_.lanes.Take(group), plan_.lanes.value(), map.channels);
    const typename C::Reader reader(channels, params_.maps.Image(params_.geometry, item, region->level, region->image),
                                    map.strides());
    for (int bin = group; bin < bins; bin += plan_.lanes.Quotient(blockDim.x)) body(channels, reader, bin);
  }

  template <typename F>
  __device__ void ForEachSample(int bin, const F& visit) const {
    int row = first_bin + bin;
    const int column = plan_.columns.Take(row);
    region->ForEachSample(row, column, visit);
  }

  __device__ void AddSample(const typename C::Reader& map, const BilinearPoint<A>& point, A (&sums)[C::kCount]) const {
    typename C::Values values[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (point.Weight(k) != 0) values[k] = map.At(region->Pixel(point, k));
    }
#pragma unroll
    for (int i = 0; i < 4 * C::kCount; ++i) sums[i / 4] = fma(point.Weight(i % 4), values[i % 4][i / 4], sums[i / 4]);
  }

  int item, roi, first_bin, bins;
  const RotatedRegion<A>* region;

 private:
  const Params& params_;
  const Plan& plan_;
};

template <typename A>
struct alignas(2 * sizeof(A)) Tap {
  int pixel;
  A weight;
};

constexpr int kMostTaps = 32, kMostListedSamples = 36;

template <typename A>
constexpr int kMostBins = 224 / sizeof(A);  // of a tile, so that its lists and its stage fit in shared memory

// Lists a bin's taps, `step` apart, and returns their number. It is -1 if they do not fit. Derivatives are not merged,
// since they may cancel where an infinite pixel would give NaN.
template <typename Block, typename A>
__device__ int ListTaps(const Block& block, int bin, Tap<A>* taps, int step, int room) {
  const RotatedRegion<A>& region = *block.region;
  if (int64_t{region.down.per_bin} * region.across.per_bin > kMostListedSamples) return -1;
  const bool merges = !region.x_motion.moves && !region.y_motion.moves;
  int count = 0;
  block.ForEachSample(bin, [&](int, int, const BilinearPoint<A>& point) {
    int places[4] = {-1, -1, -1, -1};
#pragma unroll 4
    for (int i = 0; merges && i < Min(count, room); ++i) {
      const int pixel = taps[i * step].pixel;
#pragma unroll
      for (int k = 0; k < 4; ++k) places[k] = pixel == region.Pixel(point, k) ? i : places[k];
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (point.Weight(k) == 0) continue;
      if (places[k] >= 0) {
        taps[places[k] * step].weight += point.Weight(k);
      } else if (count++ < room) {
        taps[(count - 1) * step] = {region.Pixel(point, k), point.Weight(k)};
      }
    }
  });
  return count <= room ? count : -1;
}

// A fixed number lets the loads be in flight together.
template <int kTaps, typename C, typename A>
__device__ void AddTaps(const typename C::Reader& map, const Tap<A>* taps, int step, A (&sums)[C::kCount]) {
  Tap<A> own[kTaps];
  typename C::Values values[kTaps];
#pragma unroll
  for (int k = 0; k < kTaps; ++k) own[k] = taps[k * step], values[k] = map.At(own[k].pixel);
#pragma unroll
  for (int i = 0; i < kTaps * C::kCount; ++i) {
    sums[i / kTaps] = fma(own[i % kTaps].weight, values[i % kTaps][i / kTaps], sums[i / kTaps]);
  }
}

// With `kStaged`, results pass through shared memory to be written channels first.
template <typename C, bool kStaged, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads,
                             sizeof(T) < 8 ? 4 : 2) void PoolKernel(const __grid_constant__ RotatedRoiParams<T> params,
                                                                    const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  extern __shared__ __align__(16) char shared[];
  __shared__ int counts[kMostBins<A>];
  const RoiBlock<C, RotatedRoiParams<T>> block(params, plan, [](auto&) {});
  Tap<A>* const lists = reinterpret_cast<Tap<A>*>(shared);
  const int step = plan.bins;
  for (int bin = threadIdx.x; bin < block.bins; bin += blockDim.x) {
    counts[bin] = ListTaps(block, bin, lists + bin, step, plan.room);
  }

  const Planes& pooled = params.geometry.pooled;
  Sampled<T>* const out = params.pooled + pooled.Offset(int64_t{block.item} * pooled.count + block.roi) +
                          int64_t{block.first_bin} * pooled.pixel_stride();
  T* const stage = reinterpret_cast<T*>(shared + plan.stage_at);
  const int width = plan.lanes.value() * C::kCount, pitch = block.bins | 1;  // odd, to avoid bank conflicts
  for (int slice = 0; slice < plan.slices; ++slice) {
    if (kStaged || slice == 0) __syncthreads();
    block.ForEachBin(slice, [&](const C& channels, const typename C::Reader& map, int bin) {
      A sums[C::kCount] = {};
      const Tap<A>* taps = lists + bin;
      int count = counts[bin];
#pragma unroll 1
      for (; count >= 4; count -= 4, taps += 4 * step) AddTaps<4, C>(map, taps, step, sums);
      if (count == 3) AddTaps<3, C>(map, taps, step, sums);
      if (count == 2) AddTaps<2, C>(map, taps, step, sums);
      if (count == 1) AddTaps<1, C>(map, taps, step, sums);
      if (count < 0) block.ForEachSample(bin, [&](int, int, const auto& point) { block.AddSample(map, point, sums); });
      if constexpr (kStaged) {
#pragma unroll
        for (int c = 0; c < C::kCount; ++c)
          stage[(channels.Channel(c) - slice * width) * pitch + bin] = Narrow<T>(sums[c]);
      } else {
        channels.Store(sums, out, bin, pooled.strides());
      }
    });
    if constexpr (kStaged) {
      __syncthreads();
      Unstage(stage, Min(width, pooled.channels - slice * width), block.bins, pitch,
              out + slice * width * pooled.channel_stride(), pooled.channel_stride());
    }
  }
}

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads) void GradRoisKernel(const __grid_constant__ RotatedGradRoisParams<T> params,
                                                           const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Reduce = cub::BlockReduce<A, kThreads>;
  __shared__ typename Reduce::TempStorage storage[3];
  const RoiBlock<C, RotatedGradRoisParams<T>> block(params, plan,
                                                    [&](auto& region) { region.Differentiate(plan.axis); });
  const Planes& pooled = params.geometry.pooled;
  const T* bins = params.pooled[block.item] + pooled.Offset(block.roi);
  A totals[3] = {};
  for (int slice = 0; slice < plan.slices; ++slice) {
    block.ForEachBin(slice, [&](const C& channels, const typename C::Reader& map, int bin) {
      const auto cotangent = typename C::Reader(channels, bins, pooled.strides()).At(bin);
      block.ForEachSample(bin, [&](int p, int q, const BilinearPoint<A>& point) {
        A sums[C::kCount] = {}, dot = 0;
        block.AddSample(map, point, sums);
#pragma unroll
        for (int c = 0; c < C::kCount; ++c)
          dot = channels.Has(c) && sums[c] != 0 ? fma(sums[c], cotangent[c], dot) : dot;
        totals[0] += dot;
        totals[1] += dot * block.region->across.Fraction(q), totals[2] += dot * block.region->down.Fraction(p);
      });
    });
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const A total = Reduce(storage[i]).Sum(totals[i]);
    if (threadIdx.x == 0) params.gradients(plan.axis)[int64_t{3} * blockIdx.x + i] = total;
  }
}

template <typename C, typename A>
Plan MakePlan(const RotatedRoiGeometry<A>& geometry, int most_lanes, int most_bins) {
  const Planes& pooled = geometry.pooled;
  const int lanes = geometry.maps[0].channels_first ? 1 : Min(LanesFor<C>(pooled.channels), most_lanes);
  const int bins = CeilDiv(pooled.pixels(), CeilDiv(pooled.pixels(), most_bins));
  return {Divisor(lanes),
          Divisor(pooled.width),
          Divisor(CeilDiv(pooled.pixels(), bins)),
          Divisor(pooled.count),
          bins,
          CeilDiv(pooled.channels, lanes * C::kCount)};
}

template <typename C, bool kStaged, typename T>
void LaunchPool(CudaStream stream, const RotatedRoiParams<T>& params) {
  using A = Wide<T>;
  constexpr int kBytes = C::kCount * sizeof(T);
  const auto& geometry = params.geometry;
  // A roi's bins are shared among more blocks where there are too few to fill the GPU.
  const int64_t rois = int64_t{geometry.batch} * geometry.pooled.count;
  const int64_t each = rois * geometry.pooled.pixels() / (4 * DeviceAttribute(cudaDevAttrMultiProcessorCount));
  Plan plan = MakePlan<C>(geometry, kStaged ? 512 / kBytes : kWarpSize, Clamp<int64_t>(each, 8, kMostBins<A>));
  plan.room =
      geometry.sampling_ratio > 0 ? Min(4 * geometry.sampling_ratio * geometry.sampling_ratio, kMostTaps) : kMostTaps;
  plan.stage_at = CeilDiv<int>(plan.room * plan.bins * sizeof(Tap<A>), 16) * 16;
  const int lanes = plan.lanes.value(), passes = CeilDiv(plan.bins, (kBytes <= 16 ? kThreads / 2 : kThreads) / lanes);
  const int threads = CeilDiv(CeilDiv(plan.bins, passes) * lanes, kWarpSize) * kWarpSize;
  const size_t bytes = plan.stage_at + (kStaged ? (plan.bins | 1) * lanes * kBytes : 0);
  Launch(stream, {rois * plan.tiles.value(), threads, bytes}, PoolKernel<C, kStaged>, params, plan);
}

template <typename C, typename T>
void LaunchGradRois(CudaStream stream, const RotatedGradRoisParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  Plan plan = MakePlan<C>(params.geometry, kWarpSize, pooled.pixels());
  for (const Axis axis : {Axis::kX, Axis::kY}) {
    if (!params.gradients(plan.axis = axis)) continue;
    Launch(stream, {int64_t{params.geometry.batch} * pooled.count, kThreads}, GradRoisKernel<C>, params, plan);
  }
}

}  // namespace

template <typename T>
void RoiAlign(CudaStream stream, const RotatedRoiParams<T>& params) {
  if constexpr (sizeof(T) > 1) {
    const Planes& pooled = params.geometry.pooled;
    if (params.maps.IsPacked(params.geometry)) {
      if (pooled.channels_first) return LaunchPool<PackedChannels<T>, true>(stream, params);
      if (pooled.IsPacked(params.pooled)) return LaunchPool<PackedChannels<T>, false>(stream, params);
    }
  }
  LaunchPool<FewChannels<T>, false>(stream, params);
}

template <typename T>
void RoiAlignGradRois(CudaStream stream, const RotatedGradRoisParams<T>& params) {
  if (params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled.data))
    return LaunchGradRois<PackedChannels<T>>(stream, params);
  LaunchGradRois<FewChannels<T>>(stream, params);
}

template <typename T>
void RoiAlignGradFeatures(CudaStream stream, const RotatedGradFeaturesParams<T>& params) {
  LaunchPatches</*kCrowd=*/3072>(stream, params, {32, 2});
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, CudaStream, RotatedRoiParams);
template void RoiAlign(CudaStream, const RotatedRoiParams<uint8_t>&);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, CudaStream, RotatedGradRoisParams);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradFeatures, CudaStream, RotatedGradFeaturesParams);

}  // namespace jo
