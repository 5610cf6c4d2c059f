// The gradient of roi_align for the rois' edges, on the CPU.
// Strategy: each tap of each bin is read once, and its dot product with the bin's cotangent serves all four edges. That
//   order of summing does not let a weight of 0 hide a NaN, so a roi whose gradient is not finite is pooled again for
//   each edge. So are higher derivatives, and maps that do not have a vector of channels side by side.
// Determinism: one thread sums each gradient, in a fixed order.
#include <array>

#include "csrc/sampling/roi_align/order_cpu.h"
#include "csrc/sampling/roi_align/pooler_cpu.h"

namespace jo {
namespace {

// A number for the low and the high edge along x, and then along y.
template <typename A>
using Edges = std::array<A, 4>;

template <typename T>
class OnePass {
  using A = Wide<T>;

 public:
  static bool Serves(const RoiGeometry<A>& geometry) {
    return HaveChannelVectors(geometry.pooled, geometry.maps[0]) && !geometry.x_tangent && !geometry.y_tangent;
  }

  Edges<A> Run(const RoiGeometry<A>& geometry, const RoiRegion<A>& region, const T* image, const T* cotangent) {
    const Planes& pooled = geometry.pooled;
    rows_.Build(region.y, {0, pooled.height}), columns_.Build(region.x, {0, pooled.width});
    const int64_t depth = pooled.channels, row_stride = geometry.maps[region.level].width * depth;
    alignas(64) A totals[4][kDotLanes] = {};
    Vectorized([&](auto isa) {
      for (int bin = 0; bin < pooled.pixels(); ++bin) {
        const T* const given = cotangent + bin * depth;
        Prefetch(given, 2 * depth * sizeof(T), depth * sizeof(T));
        ForEachBlock(depth, [&](int64_t first, auto size) {
          AddBin<size>(isa, bin / pooled.width, bin % pooled.width, image + first, row_stride, depth, given + first,
                       totals);
        });
      }
    });
    Edges<A> edges;
    for (int edge = 0; edge < 4; ++edge)
      edges[edge] = SumByHalves<kDotLanes>(totals[edge]) * ScaleOfLevel<A>(region.level);
    return edges;
  }

 private:
  // `kSize` of the channels. The sums stay spread over lanes until the roi is done.
  template <int kSize, typename Isa>
  void AddBin(Isa isa, int p, int q, const T* image, int64_t row_stride, int64_t depth, const T* given,
              A (&totals)[4][kDotLanes]) const {
    constexpr int kWidth = kSize < kDotLanes ? kSize : kDotLanes;
    for (const auto& row : rows_[p]) {
      A weighted[kWidth] = {}, low[kWidth] = {}, high[kWidth] = {};
      for (const auto& column : columns_[q]) {
        A dots[kWidth] = {};
        AddProducts<kSize>(isa, image + row.pixel * row_stride + column.pixel * depth, given, dots);
        AddScaled(dots, column.weight.weight, kWidth, weighted);
        AddScaled(dots, column.weight.low, kWidth, low), AddScaled(dots, column.weight.high, kWidth, high);
      }
      const auto down = row.weight;
      ForEachLane(kWidth, [&](int64_t i) {
        totals[0][i] += down.weight * low[i], totals[1][i] += down.weight * high[i];
        totals[2][i] += down.low * weighted[i], totals[3][i] += down.high * weighted[i];
      });
    }
  }

  TapTable<A, typename RoiAxis<A>::Slopes> rows_, columns_;
};

template <typename T, typename A = Wide<T>>
A OfOneEdge(LinePooler<T>& pooler, const RoiGeometry<A>& geometry, RoiRegion<A> region, int edge, const T* image,
            const T* cotangent) {
  const int64_t step = geometry.pooled.pixel_stride(), stride = geometry.pooled.channel_stride();
  region.Differentiate(edge < 2 ? Axis::kX : Axis::kY, edge % 2 == 0, edge % 2 == 1);
  alignas(64) A totals[kLargestBlock] = {};
  const auto add = [=, &totals](int64_t bin, int64_t channel, const auto& sums) {
    constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
    A values[kSize];
    WidenRun(cotangent + bin * step + channel * stride, stride, kSize, values);
#pragma omp simd
    for (int i = 0; i < kSize; ++i) totals[i] += Weigh(sums[i], values[i]);
  };
  pooler.Run(geometry, region, image, {0, geometry.pooled.height}, add);
  return SumByHalves<kLargestBlock>(totals);
}

}  // namespace

template <typename T>
void RoiAlignGradRois(const CpuThreads& threads, const RoiGradRoisParams<T>& params) {
  using A = Wide<T>;
  const RoiGeometry<A>& geometry = params.geometry;
  const Planes& pooled = geometry.pooled;
  const std::vector<int64_t> order = OrderByPlace(geometry);
  const bool in_one_pass = OnePass<T>::Serves(geometry);
  threads.ParallelFor(order.size(), 2 * pooled.height * CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    OnePass<T> pass;
    LinePooler<T> pooler;
    for (int64_t n = begin; n < end; ++n) {
      const int item = order[n] / pooled.count, roi = order[n] % pooled.count;
      const RoiRegion<A> region = geometry.RegionOf(item, roi);
      const T* const image = params.maps.Image(geometry, item, region.level, region.image);
      const T* const cotangent = params.pooled[item] + pooled.Offset(roi);
      const Edges<A> edges = in_one_pass ? pass.Run(geometry, region, image, cotangent) : Edges<A>{};
      const bool settled = in_one_pass && std::isfinite((edges[0] + edges[1]) + (edges[2] + edges[3]));
      for (int edge = 0; edge < 4; ++edge) {
        if (A* const result = params.gradients(edge < 2 ? Axis::kX : Axis::kY)) {
          result[2 * order[n] + edge % 2] =
              settled ? edges[edge] : OfOneEdge(pooler, geometry, region, edge, image, cotangent);
        }
      }
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, const CpuThreads&, RoiGradRoisParams);

}  // namespace jo
