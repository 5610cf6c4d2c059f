// The gradient of roi_align for the rois' edges, on the GPU.
// Strategy: pools with differentiated weights, and multiplies by the cotangent.
// Bound: the cache, as for roi_align.
// Determinism: one block sums each gradient, in a fixed order.
#include <cub/block/block_reduce.cuh>

#include "csrc/sampling/roi_align/pooler.cuh"

namespace jo {
namespace {

using namespace pooler;

// A block for each edge of each roi.
template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kMaxThreads, 3) void GradRoisKernel(const __grid_constant__ RoiGradRoisParams<T> params,
                                                                 const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Reduce = cub::BlockReduce<A, kMaxThreads>;
  extern __shared__ __align__(16) char shared[];
  __shared__ typename Reduce::TempStorage reduce;
  const Planes& pooled = params.geometry.pooled;
  int item = blockIdx.x / 2;
  const int edge = blockIdx.x % 2, roi = plan.rois.Take(item);

  A total = 0;
  for (int tile = 0; tile < plan.tiles.value(); ++tile) {
    if (tile > 0) __syncthreads();
    const TilePooler<C> pooler(plan, params.geometry, tile, shared, [&] {
      RoiRegion<A> region = params.geometry.RegionOf(item, roi);
      region.Differentiate(params.axis, edge == 0, edge == 1);
      return region;
    });
    for (int slice = 0; slice < plan.slices; ++slice) {
      const C channels = ChannelsOfThread<C>(plan, slice, pooled.channels);
      const typename C::Reader reader = pooler.ReaderOf(channels, params.geometry, params.maps, item);
      const typename C::Reader cotangent(channels, params.pooled[item] + pooled.Offset(roi), pooled.strides());
      pooler.template ForEachBin<false>(reader, [&](int bin, const auto& sums) {
        const typename C::Values values = cotangent.At(pooler.first_bin() + bin);
#pragma unroll
        for (int c = 0; c < C::kCount; ++c) {
          if (channels.Has(c) && sums[c] != 0) total = fma(sums[c], values[c], total);
        }
      });
    }
  }
  total = Reduce(reduce).Sum(total, blockDim.x);
  if (threadIdx.x == 0) params.gradients[blockIdx.x] = total;
}

template <typename C, typename T>
void LaunchGradRois(CudaStream stream, const RoiGradRoisParams<T>& params) {
  const Plan plan = MakePlan<C>(params.geometry, false, false);
  const int64_t blocks = int64_t{2} * params.geometry.batch * params.geometry.pooled.count;
  Launch(stream, {blocks, plan.tiles.value() > 1 ? kMaxThreads : plan.threads, size_t(plan.shared_bytes)},
         GradRoisKernel<C>, params, plan);
}

}  // namespace

template <typename T>
void RoiAlignGradRois(CudaStream stream, const RoiGradRoisParams<T>& params) {
  const bool packed = params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled.data);
  packed ? LaunchGradRois<PackedChannels<T>>(stream, params) : LaunchGradRois<FewChannels<T>>(stream, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, CudaStream, RoiGradRoisParams);

}  // namespace jo
