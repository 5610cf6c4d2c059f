// The gradient of roi_perspective_transform for the features, on the GPU.
#include "csrc/sampling/grad_features/by_patch.cuh"
#include "csrc/sampling/grad_features/near_bins.cuh"
#include "csrc/sampling/perspective/perspective.h"

namespace jo {
namespace {

// For few channels, and enough pixels to keep the card busy with large tiles.
// Strategy: a lane places a point, and each warp adds its points into its own copy of the tile, in shared memory.
//   Of the lanes whose points lie between the same four pixels, the first adds for all, so no two write to one pixel.
// Bound: the latency of a tile's search.
// Determinism: points are assigned in order of quad and bin, and lanes and copies are summed in a fixed order.
template <typename T>
class GatherByPoint {
  using A = Wide<T>;
  using C = FewChannels<T>;
  using Params = PerspectiveGradFeaturesParams<T>;

 public:
  static constexpr int kRows = 64 / sizeof(A), kColumns = 16, kChannels = C::kCount;
  static constexpr int kThreads = 128, kBlocksPerProcessor = sizeof(A) == 4 ? 6 : 4;

 private:
  using Search = RegionSearch<Params, kThreads>;
  static constexpr int kWarps = kThreads / kWarpSize, kPixels = kRows * kColumns;

  struct alignas(16) Pixel {
    A of[kChannels];

    __device__ void Add(const A (&values)[kChannels]) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) of[c] += values[c];
    }
  };

  struct Copy {
    Pixel pixels[kPixels];
    PatchWeights<A> weights[kWarpSize];  // of each lane's point
    Pixel values[kWarpSize];
  };

 public:
  struct Shared {
    typename Search::Shared search;
    Copy copies[kWarps];
  };

  __device__ GatherByPoint(const Params& params, const PlanOf<Params>& plan, const Tile& tile, Shared& shared)
      : params_(params),
        plan_(plan),
        tile_(tile),
        shared_(shared),
        copy_(shared.copies[WarpNumber()]),
        channels_(tile.slice, 0, 1, params.geometry.channels()) {}

  __device__ void Run() const {
    for (int pixel = Lane(); pixel < kPixels; pixel += kWarpSize) copy_.pixels[pixel] = {};
    Search(params_, plan_, tile_, shared_.search).ForEachBatch([&](int count) {
      for (int first = 0; first < count; first += kWarpSize)
        AddRegions(shared_.search.overlapping + first, count - first);
    });
    __syncthreads();

    const Planes& map = params_.geometry.maps[0];
    for (int pixel = threadIdx.x; pixel < kPixels; pixel += kThreads) {
      const int i = tile_.rows.begin + pixel / kColumns, j = tile_.columns.begin + pixel % kColumns;
      Pixel sums = {};
      for (const Copy& copy : shared_.copies) sums.Add(copy.pixels[pixel].of);
      if (i < map.height && j < map.width)
        channels_.Store(sums.of, tile_.Image(params_), i * map.width + j, map.strides());
    }
  }

 private:
  // Adds this warp's share of the points of the first 32 regions.
  __device__ void AddRegions(const OverlappingRegion<Params>* overlapping, int count) const {
    const Planes& pooled = params_.geometry.pooled;
    const NearBins near(Lane() < count ? overlapping[Lane()].region.BinsNear(tile_.rows, tile_.columns) : Bins{});
    for (int number = threadIdx.x; number - Lane() < near.total(); number += kThreads) {
      const auto [v, p, q] = near[number];
      typename QuadSampler<A>::Point point = {};
      if (number < near.total()) {
        const typename C::Reader reader(channels_, params_.pooled.data + overlapping[v].offset, pooled.strides());
        const typename C::Values values = reader.At(p * pooled.width + q);
        point = overlapping[v].region.sampler.At(p, q);
        copy_.weights[Lane()] = {{point.Weight(0), point.Weight(1), point.Weight(2), point.Weight(3)}};
        copy_.values[Lane()] = {{values[0], values[1], values[2], values[3]}};
      }
      __syncwarp();
      AddPoints(point.sampled, point.y.pixel - tile_.rows.begin, point.x.pixel - tile_.columns.begin);
    }
  }

  // Each lane names the first of its point's four pixels.
  __device__ void AddPoints(bool sampled, int row, int column) const {
    const bool touches = sampled && row >= -1 && row < kRows && column >= -1 && column < kColumns;
    uint32_t alike = __match_any_sync(kAllLanes, touches ? (row + 1) * (kColumns + 1) + column + 1 : -1);
    const bool adds = touches && __ffs(alike) - 1 == Lane();
    A sums[4][kChannels] = {};
    for (; adds && alike; alike &= alike - 1) {
      const int lane = __ffs(alike) - 1;
      PatchWeights<A>(copy_.weights[lane]).Add(Pixel(copy_.values[lane]).of, sums);
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const unsigned i = row + k / 2, j = column + k % 2;
      if (adds && i < kRows && j < kColumns) copy_.pixels[i * kColumns + j].Add(sums[k]);
      __syncwarp();
    }
  }

  const Params& params_;
  const PlanOf<Params>& plan_;
  const Tile tile_;
  Shared& shared_;
  Copy& copy_;
  const C channels_;
};

}  // namespace

template <typename T>
void PerspectiveGradFeatures(CudaStream stream, const PerspectiveGradFeaturesParams<T>& params) {
  using ByPoint = GatherByPoint<T>;
  if (params.geometry.channels() <= 8 && CountPixels(params) >= 128 * 128)
    return LaunchTiles<ByPoint>(stream, params, PlanTiles<ByPoint>(params, {ByPoint::kRows, ByPoint::kColumns, 1}));
  LaunchPatches</*kCrowd=*/256>(stream, params, {8, 4});
}

JO_INSTANTIATE_FOR_FLOATS(PerspectiveGradFeatures, CudaStream, PerspectiveGradFeaturesParams);

}  // namespace jo
