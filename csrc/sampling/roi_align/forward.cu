// roi_align on the GPU.
// Strategy: a block takes a tile of one region's bins, and a thread a few channels of one bin after another.
// Bound: the cache where regions overlap, and so read the map many times over; else memory.
// Summing each row of the map once for a column of bins reads 40% less, but waits longer, and gains nothing.
// Determinism: each output is summed in a fixed order, by one thread or by four.
#include "csrc/sampling/roi_align/plane_pooler.cuh"
#include "csrc/sampling/roi_align/stage.cuh"

namespace jo {
namespace {

using namespace pooler;

// A block's share of the work, with its tables built.
template <typename C, typename T = typename C::Element>
struct Block {
  int item, tile, roi, part;
  TilePooler<C> pooler;

  __device__ Block(const RoiAlignParams<T>& params, const Plan& plan, char* shared)
      : item(blockIdx.x),
        tile(plan.tiles.Take(item)),
        roi(plan.rois.Take(item)),
        part(plan.parts.Take(item)),
        pooler(plan, params.geometry, tile, shared, [&] { return params.geometry.RegionOf(item, roi); }) {}

  // The first channel of its first bin.
  __device__ Sampled<T>* Out(const RoiAlignParams<T>& params) const {
    const Planes& pooled = params.geometry.pooled;
    return params.pooled + pooled.Offset(int64_t{item} * pooled.count + roi) +
           int64_t{pooler.first_bin()} * pooled.pixel_stride();
  }
};

// Each thread takes one pack, which needs fewer registers.
using ThinChannels = Channels<float, 4, 4>;

template <typename C>
constexpr int kBlocksPerProcessor = std::is_same_v<C, ThinChannels>                      ? 5
                                    : sizeof(typename C::Element) == 4 && !C::kWholeWarp ? 4
                                                                                         : 3;

// With `kStaged`, results pass through shared memory to be written channels first.
template <typename C, bool kStaged, typename T = typename C::Element>
__global__ __launch_bounds__(kMaxThreads, ResidentBlocks(kMaxThreads, kBlocksPerProcessor<C>)) void PoolKernel(
    const __grid_constant__ RoiAlignParams<T> params, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(16) char shared[];
  const Planes& pooled = params.geometry.pooled;
  const Block<C> block(params, plan, shared);
  const TilePooler<C>& pooler = block.pooler;
  Sampled<T>* out = block.Out(params);
  for (int slice = block.part; slice < plan.slices; slice += plan.parts.value()) {
    const C channels = ChannelsOfThread<C>(plan, slice, pooled.channels);
    const typename C::Reader reader = pooler.ReaderOf(channels, params.geometry, params.maps, block.item);
    if constexpr (kStaged) {
      const int width = plan.lanes.value() * C::kCount, first = slice * width;
      const int pitch = pooler.bins() | 1;  // odd, to avoid bank conflicts
      T* stage = reinterpret_cast<T*>(shared + plan.stage_at);
      if (slice > 0) __syncthreads();
      pooler.template ForEachBin<true>(reader, [&](int bin, const auto& sums) {
#pragma unroll
        for (int c = 0; c < C::kCount; ++c) stage[(channels.Channel(c) - first) * pitch + bin] = Narrow<T>(sums[c]);
      });
      __syncthreads();
      Unstage(stage, Min(width, pooled.channels - first), pooler.bins(), pitch, out + first * pooled.channel_stride(),
              pooled.channel_stride());
    } else {
      const Strides strides = pooled.strides();
      pooler.template ForEachBin<false>(reader,
                                        [&](int bin, const auto& sums) { channels.Store(sums, out, bin, strides); });
    }
  }
}

constexpr int kMaxPlaneThreads = 7 * kWarpSize;  // five such blocks fit a processor, against four of eight warps

// From channels-first maps to a channels-first result. A block takes one slice of the channels.
template <typename C, typename T = typename C::Element>
__global__ void __launch_bounds__(kMaxPlaneThreads, ResidentBlocks(kMaxPlaneThreads, sizeof(T) < 8 ? 5 : 3))
    PlanesKernel(const __grid_constant__ RoiAlignParams<T> params, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(16) char shared[];
  const Planes& pooled = params.geometry.pooled;
  const Block<C> block(params, plan, shared);
  const int first = block.part * plan.lanes.value() * C::kCount;
  const int channels = Min(plan.lanes.value() * C::kCount, pooled.channels - first), pitch = block.pooler.bins() | 1;
  const int pixels = block.pooler.Map(params.geometry).pixels();
  const T* planes = block.pooler.Image(params.geometry, params.maps, block.item) + int64_t{first} * pixels;
  Wide<T>* stage = reinterpret_cast<Wide<T>*>(shared + plan.stage_at);
  PlanePooler<C>(block.pooler, planes, pixels, channels).Run(stage, pitch);
  __syncthreads();
  Unstage(stage, channels, block.pooler.bins(), pitch, block.Out(params) + first * pooled.channel_stride(),
          pooled.channel_stride());
}

template <typename T>
void LaunchBlocks(CudaStream stream, void (*kernel)(RoiAlignParams<T>, Plan), const RoiAlignParams<T>& params,
                  const Plan& plan) {
  const int64_t rois = int64_t{params.geometry.batch} * params.geometry.pooled.count;
  const int64_t blocks = rois * plan.tiles.value() * plan.parts.value();
  Launch(stream, {blocks, plan.threads, size_t(plan.shared_bytes)}, kernel, params, plan);
}

template <typename C, bool kStaged, typename T>
void LaunchPool(CudaStream stream, const RoiAlignParams<T>& params, int slice_lanes = 0) {
  LaunchBlocks(stream, PoolKernel<C, kStaged>, params, MakePlan<C>(params.geometry, kStaged, true, slice_lanes));
}

template <typename T>
void LaunchPlanes(CudaStream stream, const RoiAlignParams<T>& params) {
  Plan plan = MakePlan<LooseChannels<Wide<T>>>(params.geometry, true, false, 16);
  plan.threads = Min(plan.rows.value() * CeilDiv(plan.columns.value(), kBinsPerWarp) * kWarpSize, kMaxPlaneThreads);
  LaunchBlocks(stream, PlanesKernel<LooseChannels<T>>, params, plan);
}

// With a slice of the channels at a time, what an image's rois share of large maps stays in L2 (H100, a pyramid of 256
// channels: 189 us against 207). The more of the maps they cover, the thinner the slice. Returns its lanes, or 0.
int LanesPerSlice(const RoiGeometry<float>& geometry) {
  int64_t pixels = 0;
  for (int level = 0; level < geometry.levels; ++level) pixels += geometry.maps[level].pixels();
  const int64_t bytes = pixels * geometry.channels() * sizeof(float);
  if (geometry.channels() <= kWarpSize * ThinChannels::kCount) return 0;
  if (bytes < DeviceAttribute(cudaDevAttrL2CacheSize) / 2) return 0;
  const int64_t bins = int64_t{geometry.pooled.count} * geometry.pooled.pixels();
  return bins < pixels * geometry.maps[0].count ? kWarpSize : kWarpSize / 2;
}

}  // namespace

template <typename T>
void RoiAlign(CudaStream stream, const RoiAlignParams<T>& params) {
  const Planes &map = params.geometry.maps[0], &pooled = params.geometry.pooled;
  const bool packed = params.maps.IsPacked(params.geometry);
  if (map.channels <= FewChannels<T>::kCount) return LaunchPool<FewChannels<T>, false>(stream, params);
  if (pooled.channels_first) {
    if (map.channels_first) return LaunchPlanes(stream, params);
    if (packed) return LaunchPool<PackedChannels<T>, true>(stream, params);
    return LaunchPool<FewChannels<T>, true>(stream, params);
  }
  if (packed && pooled.IsPacked(params.pooled)) {
    if constexpr (std::is_same_v<T, float>) {
      if (const int lanes = LanesPerSlice(params.geometry))
        return LaunchPool<ThinChannels, false>(stream, params, lanes);
    }
    return LaunchPool<PackedChannels<T>, false>(stream, params);
  }
  if (map.channels_first || map.channels <= kWarpSize * FewChannels<T>::kCount)
    return LaunchPool<FewChannels<T>, false>(stream, params);
  LaunchPool<LooseChannels<T, true>, false>(stream, params);
}

// Bytes are images and masks, which have few channels.
template <>
void RoiAlign(CudaStream stream, const RoiAlignParams<uint8_t>& params) {
  LaunchPool<FewChannels<uint8_t>, false>(stream, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, CudaStream, RoiAlignParams);

}  // namespace jo
