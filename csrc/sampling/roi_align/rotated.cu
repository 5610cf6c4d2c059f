// roi_align of rotated rois and its gradients, on the GPU.
// Strategy: a block takes some bins of one roi, and a group of lanes the channels of one bin after another. Each lane
//   places the bin's samples for itself, which takes fewer instructions than reading them. The gradient for the maps is
//   the gather of by_patch.cuh, with each sample as a bin.
// Bound: the L1 cache, since a sample reads its four pixels even where its neighbours have.
// Determinism: one thread sums each value, and a block sums a roi's gradient in a fixed order.
#include <cub/block/block_reduce.cuh>

#include "csrc/sampling/grad_features/by_patch.cuh"
#include "csrc/sampling/roi_align/rotated.h"

namespace jo {
namespace {

constexpr int kThreads = 256;

struct Plan {
  Divisor lanes, columns, tiles, rois;
  int bins;  // of a tile
  int slices;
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
    item = blockIdx.x, first_bin_ = plan.tiles.Take(item) * plan.bins, roi = plan.rois.Take(item);
    if (threadIdx.x == 0) shared = params.geometry.RegionOf(item, roi), prepare(shared);
    __syncthreads();
    region = &shared;
  }

  // Calls `body(channels, bin, for_each_sample)` for this thread's share. `for_each_sample(visit)` calls
  // `visit(p, q, add)`, where `add(sums)` adds that sample of these channels.
  template <typename F>
  __device__ void ForEachBin(const F& body) const {
    const Planes& map = params_.geometry.maps[region->level];
    const T* image = params_.maps.Image(params_.geometry, item, region->level, region->image);
    const int end = Min(first_bin_ + plan_.bins, params_.geometry.pooled.pixels());
    int group = threadIdx.x;
    const int lane = plan_.lanes.Take(group), groups = plan_.lanes.Quotient(kThreads);
    for (int slice = 0; slice < plan_.slices; ++slice) {
      const C channels(slice, lane, plan_.lanes.value(), map.channels);
      const typename C::Reader reader(channels, image, map.strides());
      for (int bin = first_bin_ + group; bin < end; bin += groups) {
        int row = bin;
        const int column = plan_.columns.Take(row);
        body(channels, bin, [&](const auto& visit) {
          region->ForEachSample(row, column, [&](int p, int q, const BilinearPoint<A>& point) {
            visit(p, q, [&](A(&sums)[C::kCount]) { AddSample(reader, point, sums); });
          });
        });
      }
    }
  }

  int item, roi;
  const RotatedRegion<A>* region;

 private:
  __device__ void AddSample(const typename C::Reader& map, const BilinearPoint<A>& point, A (&sums)[C::kCount]) const {
    typename C::Values values[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (point.Weight(k) != 0) values[k] = map.At(region->Pixel(point, k));
    }
#pragma unroll
    for (int i = 0; i < 4 * C::kCount; ++i) sums[i / 4] = fma(point.Weight(i % 4), values[i % 4][i / 4], sums[i / 4]);
  }

  const Params& params_;
  const Plan& plan_;
  int first_bin_;
};

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads,
                             sizeof(T) < 8 ? 3 : 2) void PoolKernel(const __grid_constant__ RotatedRoiParams<T> params,
                                                                    const __grid_constant__ Plan plan) {
  const RoiBlock<C, RotatedRoiParams<T>> block(params, plan, [](auto&) {});
  const Planes& pooled = params.geometry.pooled;
  Sampled<T>* out = params.pooled + pooled.Offset(int64_t{block.item} * pooled.count + block.roi);
  block.ForEachBin([&](const C& channels, int bin, const auto& for_each_sample) {
    Wide<T> sums[C::kCount] = {};
    for_each_sample([&](int, int, const auto& add) { add(sums); });
    channels.Store(sums, out, bin, pooled.strides());
  });
}

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads) void GradRoisKernel(const __grid_constant__ RotatedGradRoisParams<T> params,
                                                           const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Reduce = cub::BlockReduce<A, kThreads>;
  __shared__ typename Reduce::TempStorage storage[3];
  const RoiBlock<C, RotatedGradRoisParams<T>> block(params, plan,
                                                    [&](auto& region) { region.Differentiate(params.axis); });
  const Planes& pooled = params.geometry.pooled;
  const T* bins = params.pooled[block.item] + pooled.Offset(block.roi);
  A totals[3] = {};
  block.ForEachBin([&](const C& channels, int bin, const auto& for_each_sample) {
    const auto cotangent = typename C::Reader(channels, bins, pooled.strides()).At(bin);
    for_each_sample([&](int p, int q, const auto& add) {
      A sums[C::kCount] = {}, dot = 0;
      add(sums);
#pragma unroll
      for (int c = 0; c < C::kCount; ++c) dot = channels.Has(c) && sums[c] != 0 ? fma(sums[c], cotangent[c], dot) : dot;
      totals[0] += dot;
      totals[1] += dot * block.region->across.Fraction(q), totals[2] += dot * block.region->down.Fraction(p);
    });
  });
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const A total = Reduce(storage[i]).Sum(totals[i]);
    if (threadIdx.x == 0) params.gradients[int64_t{3} * blockIdx.x + i] = total;
  }
}

// With `split`, a roi's bins are shared among several blocks where there are too few to fill the GPU.
template <typename C, typename Params>
void LaunchRois(CudaStream stream, void (*kernel)(Params, Plan), const Params& params, bool split) {
  const Planes& pooled = params.geometry.pooled;
  const int lanes = params.geometry.maps[0].channels_first ? 1 : LanesFor<C>(pooled.channels),
            groups = kThreads / lanes;
  const int64_t rois = int64_t{params.geometry.batch} * pooled.count;
  const int64_t enough = 8 * DeviceAttribute(cudaDevAttrMultiProcessorCount);
  const int wanted = split ? Clamp<int64_t>(enough / rois, 1, CeilDiv(pooled.pixels(), groups)) : 1;
  const int bins = CeilDiv(CeilDiv(pooled.pixels(), wanted), groups) * groups, tiles = CeilDiv(pooled.pixels(), bins);
  const Plan plan = {Divisor(lanes), Divisor(pooled.width),
                     Divisor(tiles), Divisor(pooled.count),
                     bins,           CeilDiv(pooled.channels, lanes * C::kCount)};
  Launch(stream, {rois * tiles, kThreads}, kernel, params, plan);
}

}  // namespace

template <typename T>
void RoiAlign(CudaStream stream, const RotatedRoiParams<T>& params) {
  if constexpr (sizeof(T) > 1) {
    if (params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled))
      return LaunchRois<PackedChannels<T>>(stream, PoolKernel<PackedChannels<T>>, params, true);
  }
  LaunchRois<FewChannels<T>>(stream, PoolKernel<FewChannels<T>>, params, true);
}

template <typename T>
void RoiAlignGradRois(CudaStream stream, const RotatedGradRoisParams<T>& params) {
  if (params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled.data))
    return LaunchRois<PackedChannels<T>>(stream, GradRoisKernel<PackedChannels<T>>, params, false);
  LaunchRois<FewChannels<T>>(stream, GradRoisKernel<FewChannels<T>>, params, false);
}

template <typename T>
void RoiAlignGradFeatures(CudaStream stream, const RotatedGradFeaturesParams<T>& params) {
  LaunchPatches<false>(stream, params, {32, 2});
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, CudaStream, RotatedRoiParams);
template void RoiAlign(CudaStream, const RotatedRoiParams<uint8_t>&);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, CudaStream, RotatedGradRoisParams);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradFeatures, CudaStream, RotatedGradFeaturesParams);

}  // namespace jo
