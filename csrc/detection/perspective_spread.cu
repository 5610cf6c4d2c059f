// The transpose of roi_perspective_transform on the GPU.
#include "csrc/detection/perspective.h"
#include "csrc/detection/spread_by_patch.cuh"

namespace jo {
namespace {

// For large maps with few channels: a thread owns a pixel, and sums the points around it in order.
template <typename T>
class GatherPoints {
  using A = Wide<T>;
  using C = FewChannels<T>;
  using Params = WarpSpreadParams<T>;

 public:
  static constexpr int kRows = 8, kColumns = 16, kChannels = C::kCount;
  static constexpr int kThreads = kRows * kColumns, kBlocksPerProcessor = sizeof(A) == 4 ? 8 : 4;
  using Search = VisitorSearch<Params, kThreads>;
  using Shared = typename Search::Shared;

  __device__ GatherPoints(const Params& params, const PlanOf<Params>& plan, const Tile& tile, Shared& shared)
      : params_(params), plan_(plan), tile_(tile), shared_(shared) {}

  __device__ void Run() const {
    const Planes &map = params_.geometry.maps[0], &pooled = params_.geometry.pooled;
    const int i = tile_.rows.begin + threadIdx.x / kColumns, j = tile_.columns.begin + threadIdx.x % kColumns;
    const bool on_map = i < map.height && j < map.width;
    const C channels(tile_.slice, 0, 1, map.channels);
    A sums[kChannels] = {};
    Search(params_, plan_, tile_, shared_).ForEachBatch([&](int visitors) {
      for (int v = 0; on_map && v < visitors; ++v) {
        const QuadRegion<A>& region = shared_.visitors[v].region;
        const typename C::Reader reader(channels, params_.pooled.data + shared_.visitors[v].offset, pooled.strides());
        const Bins near = region.BinsNear({i, i + 1}, {j, j + 1});
        for (int p = near.rows.begin; p < near.rows.end; ++p) {
          for (int q = near.columns.begin; q < near.columns.end; ++q) {
            const typename C::Values values = reader.At(p * pooled.width + q);
            A down[1], across[1];
            region.Weights(p, q, i, j, down, across);
            const A weight = PixelWeight(down[0], across[0]);
#pragma unroll
            for (int c = 0; c < kChannels; ++c) sums[c] = weight != 0 ? fma(weight, values[c], sums[c]) : sums[c];
          }
        }
      }
    });
    if (on_map) channels.Store(sums, tile_.Image(params_), i * map.width + j, map.strides());
  }

 private:
  const Params& params_;
  const PlanOf<Params>& plan_;
  const Tile tile_;
  Shared& shared_;
};

}  // namespace

template <typename T>
void WarpSpread(CudaStream stream, const WarpSpreadParams<T>& params) {
  using ByPixel = GatherPoints<T>;
  const Planes& map = params.geometry.maps[0];
  if (map.channels <= 8 && map.pixels() >= 128 * 128)
    return LaunchTiles<ByPixel>(stream, params, PlanTiles<ByPixel>(params, {ByPixel::kRows, ByPixel::kColumns, 1}));
  LaunchPatches<true>(stream, params, {8, 4});
}

JO_INSTANTIATE_FOR_FLOATS(WarpSpread, CudaStream, WarpSpreadParams);

}  // namespace jo
