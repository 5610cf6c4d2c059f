// The transpose of roi_align on the GPU, as a gather: a block owns a tile of the map, finds the regions that
// touch it, and writes it once. That needs no atomics, no zero fill and no scratch.
#include "csrc/detection/roi_spread_by_bin.cuh"
#include "csrc/detection/roi_spread_by_pixel.cuh"

namespace jo {
namespace {

// Kernel times on an H100 for 512 rois an image, 7 x 7 bins and a 50 x 84 x 256 float32 map:
//                  8 images   1 image
//   Throughput     176 us     57 us     (148 us for 8 in bfloat16)
//   Latency        199 us     50 us
// Without gain: tiles of 2 x 2 pixels, 4 channels a thread, more loads in flight, prefetching to L1.
template <typename T>
struct Throughput {
  static constexpr int kRows = 4, kColumns = 4, kWarpsPerPatch = 2, kInFlight = 4;
  static constexpr int kBlocksPerProcessor = sizeof(T) == 2 ? 3 : 2;
};

// For too few tiles to hide the most crowded one.
struct Latency {
  static constexpr int kRows = 2, kColumns = 4, kWarpsPerPatch = 4, kInFlight = 4, kBlocksPerProcessor = 2;
};

// Loads of single values take more registers.
struct Loose {
  static constexpr int kRows = 4, kColumns = 4, kWarpsPerPatch = 2, kInFlight = 2, kBlocksPerProcessor = 2;
};

}  // namespace

template <typename T>
void RoiSpread(CudaStream stream, const RoiSpreadParams<T>& params) {
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  if (map.channels <= 16 && map.pixels() >= 128 * 128) return LaunchTiles<SpreadByPixel<T>>(stream, params, 1);

  int lanes = 1;
  while (lanes < kWarpSize && lanes * PackedChannels<T>::kCount < map.channels) lanes *= 2;
  if (!pooled.IsPacked(params.pooled.data) || !(map.channels_first || map.IsPacked(params.map))) {
    return LaunchTiles<SpreadByBin<LooseChannels<T>, Loose>>(stream, params, lanes);
  }
  const int64_t tiles = int64_t{params.groups.groups} * map.count * map.pixels() / 16;
  if (tiles < 4 * DeviceAttribute(cudaDevAttrMultiProcessorCount)) {
    return LaunchTiles<SpreadByBin<PackedChannels<T>, Latency>>(stream, params, lanes);
  }
  LaunchTiles<SpreadByBin<PackedChannels<T>, Throughput<T>>>(stream, params, lanes);
}

JO_INSTANTIATE_FOR_FLOATS(RoiSpread, CudaStream, RoiSpreadParams);

}  // namespace jo
