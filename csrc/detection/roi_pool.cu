// roi_align on the GPU, and the gradient for the rois' edges, which pools with differentiated weights.
// Strategy: a block takes a tile of one region's bins and a slice of channels. It first merges the samples
//   of each row and column of bins into taps, in shared memory, so a bin reads each of its pixels once.
//   A thread then takes a few channels of one bin after another.
// Bound: the cache. Regions overlap, so the map is read from L2 many times over.
// Determinism: one thread sums each output, in order of pixel.
#include <cub/block/block_reduce.cuh>

#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.cuh"
#include "csrc/common/launch.cuh"
#include "csrc/detection/roi_align.h"

namespace jo {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kTableBytes = 10 << 10;  // for one axis
constexpr int kStageBytes = 16 << 10;

template <typename A>
struct alignas(2 * sizeof(A)) Tap {
  int pixel;  // for rows, the first pixel of the row
  A weight;
};

// A tile is whole rows of bins or part of one row, so its bins are consecutive in the result.
struct Plan {
  Divisor lanes, slices, columns, across, down, rois;
  int rows;
  int row_taps, column_taps;  // room in the tables
  int stage_at;               // where in shared memory a channels-first result is turned; 0 for nowhere
  int shared_bytes, threads;
};

// Pools the bins of one tile of a region.
template <typename C>
class TilePooler {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  // Builds the tables. All threads of the block must call it.
  __device__ TilePooler(const Plan& plan, const Planes& map, const Planes& pooled, const Region<A>& region, int tile,
                        char* shared)
      : plan_(plan), region_(region), map_width_(map.width) {
    first_column_ = plan.across.Take(tile) * plan.columns.value();
    first_row_ = tile * plan.rows;
    const int rows = Min(plan.rows, pooled.height - first_row_);
    const int columns = Min(plan.columns.value(), pooled.width - first_column_);
    first_bin_ = first_row_ * pooled.width + first_column_, bins_ = rows * columns;

    row_taps_ = reinterpret_cast<Tap<A>*>(shared), column_taps_ = row_taps_ + plan.row_taps;
    row_counts_ = reinterpret_cast<int*>(column_taps_ + plan.column_taps), column_counts_ = row_counts_ + rows;
    row_room_ = region.y.MaxTaps(), column_room_ = region.x.MaxTaps();
    tabled_ = int64_t{rows} * row_room_ <= plan.row_taps && int64_t{columns} * column_room_ <= plan.column_taps;
    for (int i = threadIdx.x; tabled_ && i < rows + columns; i += blockDim.x) {
      const bool is_row = i < rows;
      const RoiAxis<A> axis = is_row ? region.y : region.x;
      Tap<A>* taps = is_row ? row_taps_ + i * row_room_ : column_taps_ + (i - rows) * column_room_;
      int count = 0;
      axis.ForEachTap(is_row ? first_row_ + i : first_column_ + i - rows,
                      [&](int pixel, A weight) { taps[count++] = {is_row ? pixel * map.width : pixel, weight}; });
      row_counts_[i] = count;
    }
    __syncthreads();
  }

  __device__ int first_bin() const { return first_bin_; }
  __device__ int bins() const { return bins_; }

  // Calls `use(bin, sums)` for this thread's share of the tile's bins, which count from `first_bin()`.
  template <typename F>
  __device__ void ForEachBin(const typename C::Reader& map, F use) const {
    const int step = plan_.lanes.Quotient(blockDim.x), first = plan_.lanes.Quotient(threadIdx.x);
    if (first >= step) return;
    const auto each = [&](auto pool) {
      for (int bin = first; bin < bins_; bin += step) {
        int row = bin;
        const int column = plan_.columns.Take(row);
        A sums[C::kCount] = {};
        pool(row, column, sums);
        use(bin, sums);
      }
    };
    if (tabled_) {
      each([&](int row, int column, auto& sums) { PoolFromTables(map, row, column, sums); });
    } else {
      each([&](int row, int column, auto& sums) { PoolDirectly(map, row, column, sums); });
    }
  }

 private:
  __device__ static void Add(const typename C::Values& values, A weight, A (&sums)[C::kCount]) {
#pragma unroll
    for (int c = 0; c < C::kCount; ++c) sums[c] = fma(weight, values[c], sums[c]);
  }

  __device__ void PoolFromTables(const typename C::Reader& map, int row, int column, A (&sums)[C::kCount]) const {
    constexpr int kWidest = C::kPacks > 4 ? 2 : 4;
    const Tap<A>*rows = row_taps_ + row * row_room_, *columns = column_taps_ + column * column_room_;
    const int height = row_counts_[row];
    int width = column_counts_[column];
    for (; width >= kWidest; width -= kWidest, columns += kWidest) AddStrip<kWidest>(map, rows, height, columns, sums);
    if (width == 1) {
      AddStrip<1>(map, rows, height, columns, sums);
    } else if (kWidest > 2 && width == 2) {
      AddStrip<2>(map, rows, height, columns, sums);
    } else if (kWidest > 2 && width == 3) {
      AddStrip<3>(map, rows, height, columns, sums);
    }
  }

  // A fixed width lets a row's loads be in flight together.
  template <int kWidth>
  __device__ static void AddStrip(const typename C::Reader& map, const Tap<A>* rows, int height, const Tap<A>* columns,
                                  A (&sums)[C::kCount]) {
    Tap<A> across[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) across[j] = columns[j];
#pragma unroll 1
    for (int i = 0; i < height; ++i) {
      const Tap<A> row = rows[i];
      typename C::Values values[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[j] = map.At(row.pixel + across[j].pixel);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) Add(values[j], row.weight * across[j].weight, sums);
    }
  }

  // For a region so much larger than the map that its taps might not fit the tables.
  __device__ void PoolDirectly(const typename C::Reader& map, int row, int column, A (&sums)[C::kCount]) const {
    region_.y.ForEachTap(first_row_ + row, [&](int i, A row_weight) {
      region_.x.ForEachTap(first_column_ + column,
                           [&](int j, A weight) { Add(map.At(i * map_width_ + j), row_weight * weight, sums); });
    });
  }

  const Plan& plan_;
  const Region<A>& region_;
  int map_width_, first_row_, first_column_, first_bin_, bins_, row_room_, column_room_;
  Tap<A>*row_taps_, *column_taps_;
  int *row_counts_, *column_counts_;
  bool tabled_;
};

template <typename C>
__device__ C ChannelsOfThread(const Plan& plan, int slice, int channels) {
  int thread = threadIdx.x;
  return C(slice, plan.lanes.Take(thread), plan.lanes.value(), channels);
}

template <typename C, int kMin, typename T = typename C::Element>
__global__ __launch_bounds__(kMaxThreads, kMin) void PoolKernel(const __grid_constant__ RoiPoolParams<T> params,
                                                             const __grid_constant__ Plan plan) {
  extern __shared__ __align__(16) char shared[];
  __shared__ Region<Wide<T>> region;
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  int item = blockIdx.x;
  const int slice = plan.slices.Take(item);
  const int tile_column = plan.across.Take(item), tile = plan.down.Take(item) * plan.across.value() + tile_column;
  T* out = params.pooled + pooled.Offset(item);
  const int roi = plan.rois.Take(item);
  if (threadIdx.x == 0) region = params.geometry.RegionOf(item, roi);
  __syncthreads();

  const TilePooler<C> pooler(plan, map, pooled, region, tile, shared);
  const C channels = ChannelsOfThread<C>(plan, slice, map.channels);
  const typename C::Reader reader(channels, params.map[item] + map.Offset(region.image), map.pixel_stride(),
                                  map.channel_stride());
  out += int64_t{pooler.first_bin()} * pooled.pixel_stride();

  const int first_channel = slice * plan.lanes.value() * C::kCount, pitch = pooler.bins() | 1;  // odd, for the banks
  T* stage = reinterpret_cast<T*>(shared + plan.stage_at);
  pooler.ForEachBin(reader, [&](int bin, const auto& sums) {
    if (!plan.stage_at) return channels.Store(sums, out + int64_t{bin} * pooled.pixel_stride(), pooled.channel_stride());
#pragma unroll
    for (int c = 0; c < C::kCount; ++c) stage[(channels.Channel(c) - first_channel) * pitch + bin] = Narrow<T>(sums[c]);
  });
  if (!plan.stage_at) return;

  __syncthreads();
  const int bins = pooler.bins(), staged = Min(plan.lanes.value() * C::kCount, map.channels - first_channel);
  out += first_channel * pooled.channel_stride();
  if (pitch == pooled.pixels() && bins == pitch) {  // the stage is a piece of the result as it stands
    for (int i = threadIdx.x; i < staged * bins; i += blockDim.x) out[i] = stage[i];
    return;
  }
  for (int c = threadIdx.x / kWarpSize; c < staged; c += blockDim.x / kWarpSize) {
    for (int bin = threadIdx.x % kWarpSize; bin < bins; bin += kWarpSize) {
      out[c * pooled.channel_stride() + bin] = stage[c * pitch + bin];
    }
  }
}

// A block for each edge of each roi.
template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kMaxThreads, 3) void EdgesKernel(const __grid_constant__ RoiEdgesParams<T> params,
                                                              const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Reduce = cub::BlockReduce<A, kMaxThreads>;
  extern __shared__ __align__(16) char shared[];
  __shared__ Region<A> region;
  __shared__ typename Reduce::TempStorage reduce;
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  int item = blockIdx.x / 2;
  const int edge = blockIdx.x % 2, roi = plan.rois.Take(item);
  if (threadIdx.x == 0) {
    region = params.geometry.RegionOf(item, roi);
    region.Differentiate(params.axis, edge == 0, edge == 1);
  }

  A total = 0;
  for (int tile = 0; tile < plan.down.value() * plan.across.value(); ++tile) {
    __syncthreads();
    const TilePooler<C> pooler(plan, map, pooled, region, tile, shared);
    for (int slice = 0; slice < plan.slices.value() && map.channels > 0; ++slice) {
      const C channels = ChannelsOfThread<C>(plan, slice, map.channels);
      const typename C::Reader reader(channels, params.map[item] + map.Offset(region.image), map.pixel_stride(),
                                      map.channel_stride());
      const typename C::Reader cotangent(channels, params.pooled[item] + pooled.Offset(roi), pooled.pixel_stride(),
                                         pooled.channel_stride());
      pooler.ForEachBin(reader, [&](int bin, const auto& sums) {
        const typename C::Values values = cotangent.At(pooler.first_bin() + bin);
#pragma unroll
        for (int c = 0; c < C::kCount; ++c) total += channels.Has(c) && sums[c] != 0 ? sums[c] * values[c] : A(0);
      });
    }
  }
  total = Reduce(reduce).Sum(total);
  if (threadIdx.x == 0) params.edges[blockIdx.x] = total;
}

// `split` cuts regions into more tiles when there are too few of them to fill the card.
template <typename C, typename A>
Plan MakePlan(const RoiGeometry<A>& geometry, bool staged, bool split) {
  constexpr int kMaxBins = 2048, kTableTaps = kTableBytes / sizeof(Tap<A>);
  constexpr int kBytes = C::kCount * sizeof(typename C::Element);
  const Planes &map = geometry.map, &pooled = geometry.pooled;
  const int groups = CeilDiv(Max(map.channels, 1), C::kCount);
  const int slices = CeilDiv(groups, staged ? (256) / kBytes : (kWarpSize));
  const int lanes = Min(CeilDiv(CeilDiv(groups, slices), 8) * 8, groups);

  Plan plan = {Divisor(lanes), Divisor(slices)};
  int bins = staged ? kStageBytes / (lanes * kBytes) - 1 : (kMaxBins);
  if (split) {
    const int64_t all = int64_t{geometry.batch} * pooled.count * pooled.pixels() * slices;
    const int64_t each = all / (8 * DeviceAttribute(cudaDevAttrMultiProcessorCount));
    bins = Min<int64_t>(bins, Max<int64_t>(each, kMaxThreads / lanes));
  }

  // The tables have room for any region up to twice the map's size.
  const auto taps_per_bin = [&](int size, int count) {
    const int64_t taps = Min<int64_t>(int64_t{2} * size / count + 4, Max(size, 1));
    return static_cast<int>(geometry.sampling_ratio > 0 ? Min<int64_t>(taps, 2 * geometry.sampling_ratio) : taps);
  };
  const int row_room = Min(taps_per_bin(map.height, pooled.height), kTableTaps);
  const int column_room = Min(taps_per_bin(map.width, pooled.width), kTableTaps);
  const int across = CeilDiv(pooled.width, Min(bins, kTableTaps / column_room)), columns = CeilDiv(pooled.width, across);
  const int down = CeilDiv(pooled.height, across > 1 ? 1 : Min(bins / columns, kTableTaps / row_room));
  plan.rows = CeilDiv(pooled.height, down);
  plan.columns = Divisor(columns), plan.across = Divisor(across), plan.down = Divisor(down);
  plan.rois = Divisor(pooled.count);
  plan.row_taps = plan.rows * row_room, plan.column_taps = columns * column_room;
  plan.shared_bytes = (plan.row_taps + plan.column_taps) * sizeof(Tap<A>) + (plan.rows + columns) * sizeof(int);
  if (staged) {
    plan.stage_at = CeilDiv(plan.shared_bytes, 16) * 16;
    plan.shared_bytes = plan.stage_at + (plan.rows * columns | 1) * lanes * kBytes;
  }

  // As few passes over the tile as the largest block allows, and no more threads than those need.
  const int tile = plan.rows * columns, passes = CeilDiv(tile, (kMaxThreads) / lanes);
  plan.threads = CeilDiv(CeilDiv(tile, passes) * lanes, kWarpSize) * kWarpSize;
  return plan;
}

template <typename T>
using PackedChannels = Channels<T, sizeof(T) == 8 ? 4 : 8, 16 / sizeof(T)>;

template <typename T>
bool IsPacked(const Planes& planes, const T* data) {
  return !planes.channels_first && planes.channels % (16 / sizeof(T)) == 0 && Pack<T, 16 / sizeof(T)>::IsAligned(data);
}

}  // namespace

template <typename T>
void RoiPool(CudaStream stream, const RoiPoolParams<T>& params) {
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  const auto launch = [&](auto* channels) {
    using C = std::remove_pointer_t<decltype(channels)>;
    const Plan plan = MakePlan<C>(params.geometry, pooled.channels_first && pooled.channels > C::kCount, true);
    const int64_t tiles = int64_t{plan.down.value()} * plan.across.value() * plan.slices.value();
    const Grid grid = {int64_t{params.geometry.batch} * pooled.count * tiles, plan.threads, size_t(plan.shared_bytes)};
    if constexpr (C::kWidth > 1 && (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>)) {
      if ((4) == 3) return Launch(stream, grid, PoolKernel<C, 3>, params, plan);
      if ((4) == 5) return Launch(stream, grid, PoolKernel<C, 5>, params, plan);
    }
    Launch(stream, grid, PoolKernel<C, 4>, params, plan);
  };
  if (IsPacked(map, params.map.data) && Pack<T, 16 / sizeof(T)>::IsAligned(params.pooled)) {
    if constexpr (std::is_same_v<T, float>) {
      if ((8) == 4) return launch(static_cast<Channels<T, 4, 4>*>(nullptr));
    }
    launch(static_cast<PackedChannels<T>*>(nullptr));
  } else {
    launch(static_cast<Channels<T, 4, 1>*>(nullptr));
  }
}

template <typename T>
void RoiEdges(CudaStream stream, const RoiEdgesParams<T>& params) {
  const auto launch = [&](auto* channels) {
    using C = std::remove_pointer_t<decltype(channels)>;
    const Plan plan = MakePlan<C>(params.geometry, false, false);
    const int64_t edges = int64_t{2} * params.geometry.batch * params.geometry.pooled.count;
    Launch(stream, {edges, kMaxThreads, size_t(plan.shared_bytes)}, EdgesKernel<C>, params, plan);
  };
  if (IsPacked(params.geometry.map, params.map.data) && IsPacked(params.geometry.pooled, params.pooled.data)) {
    launch(static_cast<PackedChannels<T>*>(nullptr));
  } else {
    launch(static_cast<Channels<T, 4, 1>*>(nullptr));
  }
}

JO_INSTANTIATE_FOR_FLOATS(RoiPool, CudaStream, RoiPoolParams);
JO_INSTANTIATE_FOR_FLOATS(RoiEdges, CudaStream, RoiEdgesParams);

}  // namespace jo
