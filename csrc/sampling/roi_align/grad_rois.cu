// The gradient of roi_align for the rois' edges, on the GPU.
// Strategy: a block takes a roi, and reads each tap of each bin once. The tap's dot product with the bin's cotangent
//   serves all four edges. That order of summing does not let a weight of 0 hide a NaN, so a roi whose gradient is not
//   finite is pooled again for each edge. So is one whose taps do not fit the tables, and so are higher derivatives.
// Bound: the cache, as for roi_align.
// Determinism: one block sums each gradient, in a fixed order.
#include <cub/block/block_reduce.cuh>

#include "csrc/sampling/roi_align/pooler.cuh"

namespace jo {
namespace {

using namespace pooler;

// A number for the low and the high edge along x, and then along y.
template <typename A>
struct Edges {
  A of[4];

  __device__ Edges operator+(const Edges& other) const {
    return {{of[0] + other.of[0], of[1] + other.of[1], of[2] + other.of[2], of[3] + other.of[3]}};
  }
};

// The taps of each row of bins, and then of each column.
template <typename A>
struct SlopeTables {
  static constexpr int kTaps = 384, kLines = 128;

  struct alignas(16) Entry {
    int pixel;  // for rows, the first pixel of the row
    typename RoiAxis<A>::Slopes slopes;
  };

  // The whole block calls it, and waits for it.
  __device__ void Build(const RoiGeometry<A>& geometry, int item, int roi) {
    const int rows = geometry.pooled.height, lines = rows + geometry.pooled.width;
    if (threadIdx.x < lines) {
      const RoiRegion<A> region = geometry.RegionOf(item, roi);
      const int most = Max(region.y.MaxTaps(), region.x.MaxTaps());
      const bool fits = lines <= Min<int>(kLines, blockDim.x) && lines * most <= kTaps;
      if (threadIdx.x == 0) room = fits ? most : -1, level = region.level, image = region.image;
      if (fits) {
        const bool is_row = threadIdx.x < rows;
        const RoiAxis<A> axis = is_row ? region.y : region.x;
        int count = 0;
        axis.ForEachSlope(is_row ? threadIdx.x : threadIdx.x - rows, [&](int pixel, const auto& slopes) {
          entries[threadIdx.x * most + count++] = {is_row ? pixel * region.x.size() : pixel, slopes};
        });
        counts[threadIdx.x] = count;
      }
    }
    __syncthreads();
  }

  Entry entries[kTaps];
  int counts[kLines];
  int room, level, image;  // `room` is for each line, and -1 if they do not fit
};

// A fixed width lets a row's loads be in flight together.
template <int kWidth, typename C, typename Entry, typename A>
__device__ void AddStrip(const typename C::Reader& map, const A (&cotangent)[C::kCount], const Entry* rows, int height,
                         const Entry* columns, Edges<A>& totals) {
#pragma unroll 1
  for (const Entry* end = rows + height; rows != end; ++rows) {
    typename C::Values values[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values[j] = map.At(rows->pixel + columns[j].pixel);
    A weighted = 0, low = 0, high = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      A dot = 0;
#pragma unroll
      for (int c = 0; c < C::kCount; ++c) dot = fma(values[j][c], cotangent[c], dot);
      const auto across = columns[j].slopes;
      weighted = fma(across.weight, dot, weighted), low = fma(across.low, dot, low), high = fma(across.high, dot, high);
    }
    const auto down = rows->slopes;
    totals = {{fma(down.weight, low, totals.of[0]), fma(down.weight, high, totals.of[1]),
               fma(down.low, weighted, totals.of[2]), fma(down.high, weighted, totals.of[3])}};
  }
}

// These two give a thread's share of a roi's gradients.
template <typename C, typename T, typename A>
__device__ Edges<A> InOnePass(const RoiGradRoisParams<T>& params, const Plan& plan, const SlopeTables<A>& tables,
                              int item, int roi) {
  const Planes& pooled = params.geometry.pooled;
  const T* const image = params.maps.Image(params.geometry, item, tables.level, tables.image);
  const int groups = plan.lanes.Quotient(blockDim.x), group = plan.lanes.Quotient(threadIdx.x);
  Edges<A> totals = {};
  for (int slice = 0; slice < plan.slices && group < groups; ++slice) {
    const C channels = ChannelsOfThread<C>(plan, slice, pooled.channels);
    const typename C::Reader map(channels, image, params.geometry.maps[tables.level].strides());
    const typename C::Reader bins(channels, params.pooled[item] + pooled.Offset(roi), pooled.strides());
    for (int bin = group; bin < pooled.pixels(); bin += groups) {
      const int row = bin / pooled.width, column = pooled.height + bin % pooled.width;
      const typename C::Values given = bins.At(bin);
      if (bin + groups < pooled.pixels()) bins.Prefetch(bin + groups);
      A cotangent[C::kCount];
#pragma unroll
      for (int c = 0; c < C::kCount; ++c) cotangent[c] = channels.Has(c) ? given[c] : A(0);
      const auto *rows = tables.entries + row * tables.room, *columns = tables.entries + column * tables.room;
      const int height = tables.counts[row];
      int width = tables.counts[column];
      for (; width >= 4; width -= 4, columns += 4) AddStrip<4, C>(map, cotangent, rows, height, columns, totals);
      if (width == 1) AddStrip<1, C>(map, cotangent, rows, height, columns, totals);
      if (width == 2) AddStrip<2, C>(map, cotangent, rows, height, columns, totals);
      if (width == 3) AddStrip<3, C>(map, cotangent, rows, height, columns, totals);
    }
  }
#pragma unroll
  for (A& total : totals.of) total *= ScaleOfLevel<A>(tables.level);
  return totals;
}

template <typename C, typename T, typename A = Wide<T>>
__device__ Edges<A> EdgeByEdge(const RoiGradRoisParams<T>& params, const Plan& plan, int item, int roi) {
  extern __shared__ __align__(16) char shared[];
  const Planes& pooled = params.geometry.pooled;
  Edges<A> totals = {};
#pragma unroll 1
  for (int edge = 0; edge < 4; ++edge) {
    const Axis axis = edge < 2 ? Axis::kX : Axis::kY;
    A total = 0;
    for (int tile = 0; params.gradients(axis) && tile < plan.tiles.value(); ++tile) {
      __syncthreads();
      const TilePooler<C> pooler(plan, params.geometry, tile, shared, [&] {
        RoiRegion<A> region = params.geometry.RegionOf(item, roi);
        region.Differentiate(axis, edge % 2 == 0, edge % 2 == 1);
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
    totals = {{totals.of[1], totals.of[2], totals.of[3], total}};  // an index would move them out of registers
  }
  return totals;
}

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kMaxThreads, sizeof(T) < 8 ? 3 : 2) void GradRoisKernel(
    const __grid_constant__ RoiGradRoisParams<T> params, const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Reduce = cub::BlockReduce<Edges<A>, kMaxThreads>;
  __shared__ typename Reduce::TempStorage reduce;
  __shared__ SlopeTables<A> tables;
  int item = blockIdx.x;
  const int roi = plan.rois.Take(item);

  Edges<A> totals = {};
  bool again = params.geometry.x_tangent || params.geometry.y_tangent;
  if (!again) {
    tables.Build(params.geometry, item, roi);
    if (tables.room > 0) totals = InOnePass<C>(params, plan, tables, item, roi);
    const A sum = (totals.of[0] + totals.of[1]) + (totals.of[2] + totals.of[3]);
    again = __syncthreads_or(tables.room < 0 || !(std::fabs(sum) < A(HUGE_VAL)));
  }
  if (again) totals = EdgeByEdge<C>(params, plan, item, roi);
  totals = Reduce(reduce).Sum(totals, blockDim.x);
#pragma unroll
  for (int edge = 0; edge < 4; ++edge) {
    A* const result = params.results[edge / 2];
    if (result && threadIdx.x == 0) result[int64_t{2} * blockIdx.x + edge % 2] = totals.of[edge];
  }
}

template <typename C, typename T>
void LaunchGradRois(CudaStream stream, const RoiGradRoisParams<T>& params) {
  const Plan plan = MakePlan<C>(params.geometry, false, false);
  const int64_t blocks = int64_t{params.geometry.batch} * params.geometry.pooled.count;
  const Grid grid = {blocks, plan.tiles.value() > 1 ? kMaxThreads : plan.threads, size_t(plan.shared_bytes)};
  Launch(stream, grid, GradRoisKernel<C>, params, plan);
}

}  // namespace

template <typename T>
void RoiAlignGradRois(CudaStream stream, const RoiGradRoisParams<T>& params) {
  const bool packed = params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled.data);
  packed ? LaunchGradRois<PackedChannels<T>>(stream, params) : LaunchGradRois<FewChannels<T>>(stream, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, CudaStream, RoiGradRoisParams);

}  // namespace jo
