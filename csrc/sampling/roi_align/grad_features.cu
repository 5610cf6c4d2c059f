// The gradient of roi_align for the features, on the GPU. This file chooses the gather that suits the maps.
#include "csrc/sampling/grad_features/by_patch.cuh"
#include "csrc/sampling/roi_align/grad_by_bin.cuh"
#include "csrc/sampling/roi_align/grad_by_pixel.cuh"
#include "csrc/sampling/roi_align/tile_order.cuh"

namespace jo {
namespace {

// Kernel times on an H100 for 512 rois an image, 7 x 7 bins and a 50 x 84 x 256 float32 map:
//                  8 images   1 image
//   Throughput     175 us     57 us     (139 us for 8 in bfloat16)
//   Latency        199 us     50 us
// Without gain: tiles of 2 x 2 pixels, 4 channels a thread, more loads in flight, prefetching to L1.
// Ordering the tiles saves a tenth, except where memory is the limit: neighbours then no longer share bins in L2.
template <typename T>
struct Throughput {
  static constexpr int kRows = 4, kColumns = 4, kWarpsPerPatch = 2, kInFlight = 4;
  static constexpr int kBlocksPerProcessor = sizeof(T) == 2 ? 3 : 2;
  static constexpr bool kOrdered = sizeof(T) == 2;
};

// For when there are so few tiles that the most crowded one sets the time.
struct Latency {
  static constexpr int kRows = 2, kColumns = 4, kWarpsPerPatch = 4, kInFlight = 4, kBlocksPerProcessor = 2;
  static constexpr bool kOrdered = true;
};

// For arrays that cannot be loaded in packs. Loads of single values take more registers.
struct Loose {
  static constexpr int kRows = 4, kColumns = 4, kWarpsPerPatch = 2, kInFlight = 2, kBlocksPerProcessor = 2;
  static constexpr bool kOrdered = true;
};

template <typename C, typename Tuning, typename T>
void LaunchByBin(CudaStream stream, const RoiGradFeaturesParams<T>& params) {
  const TileShape shape = {Tuning::kRows, Tuning::kColumns, LanesFor<C>(params.geometry.channels())};
  auto plan = PlanTiles<GatherByBin<C, Tuning>>(params, shape);
  if (Tuning::kOrdered) tile_order::Arrange(stream, params, Tuning::kBlocksPerProcessor, plan);
  LaunchTiles<GatherByBin<C, Tuning>>(stream, params, plan);
}

}  // namespace

template <typename T>
void RoiAlignGradFeatures(CudaStream stream, const RoiGradFeaturesParams<T>& params) {
  const Planes &map = params.geometry.maps[0], &pooled = params.geometry.pooled;
  if (map.channels <= 16 && map.pixels() >= 128 * 128)
    return LaunchTiles<GatherByPixel<T>>(stream, params, PlanTiles<GatherByPixel<T>>(params, {16, 16, 1}));

  // With fewer bins than pixels, most tiles have little to do but be written.
  const int64_t pixels = CountPixels(params);
  if (int64_t{params.geometry.batch} * pooled.count * pooled.pixels() < pixels)
    return LaunchPatches<kNeverCrowded>(stream, params, {32, sizeof(T) == 2 ? 4 : 2});

  if (!IsPacked(params)) return LaunchByBin<LooseChannels<T>, Loose>(stream, params);
  if (pixels / 16 < 4 * DeviceAttribute(cudaDevAttrMultiProcessorCount))
    return LaunchByBin<PackedChannels<T>, Latency>(stream, params);
  LaunchByBin<PackedChannels<T>, Throughput<T>>(stream, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradFeatures, CudaStream, RoiGradFeaturesParams);

}  // namespace jo
