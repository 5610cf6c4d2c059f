// The gradient of roi_align for the features, for large maps with few channels.
// Strategy: a thread owns a pixel. For a few regions at a time, the block works out which bins reach each row
//   and column of its tile, and with what weight; each thread then gathers the bins of its row and column.
// Determinism: one thread sums each pixel, in order of region and bin.
#pragma once

#include "csrc/common/channels.cuh"
#include "csrc/sampling/grad_features/tiles.cuh"
#include "csrc/sampling/roi_align/roi_align.h"

namespace jo {

template <typename T>
class GatherByPixel {
  using A = Wide<T>;
  using C = FewChannels<T>;

 public:
  static constexpr int kRows = 16, kColumns = 16, kChannels = C::kCount;
  static constexpr int kThreads = kRows * kColumns, kBlocksPerProcessor = sizeof(A) == 4 ? 4 : 2;

 private:
  using Search = RegionSearch<RoiGradFeaturesParams<T>, kThreads>;
  static constexpr int kLines = kRows + kColumns, kRegions = 4;
  static constexpr int kTabled = 124 / sizeof(A);  // odd, to avoid bank conflicts; only a tiny region has more

  // A row or a column of the tile, as one region sees it.
  struct Line {
    Range bins;
    A weights[kTabled];
  };

 public:
  struct Shared {
    typename Search::Shared search;
    Line lines[kRegions][kLines];
  };

  __device__ GatherByPixel(const RoiGradFeaturesParams<T>& params, const PlanOf<RoiGradFeaturesParams<T>>& plan,
                           const Tile& tile, Shared& shared)
      : params_(params),
        plan_(plan),
        tile_(tile),
        shared_(shared),
        channels_(tile.slice, 0, 1, params.geometry.channels()) {}

  __device__ void Run() {
    const Planes& map = params_.geometry.maps[tile_.level];
    const int row = threadIdx.x / kColumns, column = threadIdx.x % kColumns;
    const int i = tile_.rows.begin + row, j = tile_.columns.begin + column;
    const bool inside = i < map.height && j < map.width;
    Search(params_, plan_, tile_, shared_.search).ForEachBatch([&](int regions) {
      for (int first = 0; first < regions; first += kRegions) {
        const OverlappingRegion<RoiGradFeaturesParams<T>>* found = shared_.search.overlapping + first;
        const int count = Min(kRegions, regions - first);
        __syncthreads();
        if (threadIdx.x < count * kLines) FillLine(found[threadIdx.x / kLines].region);
        __syncthreads();
        for (int v = 0; inside && v < count; ++v)
          Gather(found[v], shared_.lines[v][row], shared_.lines[v][kRows + column], i, j);
      }
    });
    if (inside) channels_.Store(sums_, tile_.Image(params_), i * map.width + j, map.strides());
  }

 private:
  __device__ static A WeightOf(const RoiAxis<A>& axis, int bin, int pixel) {
    A weight[1];
    axis.Weights(bin, pixel, weight);
    return weight[0];
  }

  __device__ void FillLine(const RoiRegion<A>& region) const {
    const int number = threadIdx.x % kLines;
    const RoiAxis<A> axis = *(number < kRows ? &region.y : &region.x);
    const int pixel = number < kRows ? tile_.rows.begin + number : tile_.columns.begin + number - kRows;
    Line& line = shared_.lines[threadIdx.x / kLines][number];
    const Range bins = line.bins = axis.BinsNear({pixel, pixel + 1});
    for (int k = 0; k < Min(bins.size(), kTabled); ++k) line.weights[k] = WeightOf(axis, bins.begin + k, pixel);
  }

  __device__ void Gather(const OverlappingRegion<RoiGradFeaturesParams<T>>& found, const Line& row, const Line& column,
                         int i, int j) {
    const Planes& pooled = params_.geometry.pooled;
    const Range rows = row.bins, columns = column.bins;
    const typename C::Reader reader(channels_, params_.pooled.data + found.offset, pooled.strides());
    for (int p = 0; p < rows.size() && columns.size() > 0; ++p) {
      const A down = p < kTabled ? row.weights[p] : WeightOf(found.region.y, rows.begin + p, i);
      if (down == 0) continue;
      const auto add = [&](int q, A across) {
        const typename C::Values values = reader.At((rows.begin + p) * pooled.width + columns.begin + q);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums_[c] = across != 0 ? fma(down * across, values[c], sums_[c]) : sums_[c];
      };
#pragma unroll 4
      for (int q = 0; q < Min(columns.size(), kTabled); ++q) add(q, column.weights[q]);
      for (int q = kTabled; q < columns.size(); ++q) add(q, WeightOf(found.region.x, columns.begin + q, j));
    }
  }

  const RoiGradFeaturesParams<T>& params_;
  const PlanOf<RoiGradFeaturesParams<T>>& plan_;
  const Tile tile_;
  Shared& shared_;
  const C channels_;
  A sums_[kChannels] = {};
};

}  // namespace jo
