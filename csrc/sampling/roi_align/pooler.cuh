// Pools one tile of a region's bins with a thread block. It first merges the samples of each row and column of bins
// into taps (a pixel and its total weight), in shared memory, so a bin reads each of its pixels once.
#pragma once

#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/sampling/roi_align/roi_align.h"

namespace jo::pooler {

inline constexpr int kMaxThreads = 256;
inline constexpr int kTableBytes = 7 << 10;  // for one axis
inline constexpr int kStageBytes = 26 << 10;

template <typename A>
struct alignas(2 * sizeof(A)) Tap {
  int pixel;  // for rows, the first pixel of the row
  A weight;
};

// A tile is whole rows of bins or part of one row, so its bins are consecutive in the result.
struct Plan {
  Divisor lanes, rows, columns, across, tiles, rois;
  Divisor parts;  // blocks among which a tile's slices of channels are divided
  int slices;
  int row_taps, column_taps;  // room in the tables
  int stage_at;               // where in shared memory a channels-first result is transposed
  int shared_bytes, threads;
};

// What the threads that build the tables tell the rest of the block.
template <typename A>
struct Header {
  RoiRegion<A> region;
  int row_room, column_room;  // taps set aside for each row and column of bins; -1 if they do not fit
};

// The pixels from a bin's first tap to its last.
template <typename A>
__device__ Range PixelsOfBin(const RoiAxis<A>& axis, int bin) {
  Range pixels = {axis.size(), 0};
  axis.ForEachTap(bin, [&](int pixel, A) { pixels = {Min(pixels.begin, pixel), pixel + 1}; });
  return pixels;
}

// The weights of consecutive pixels. They shift as they are read, since indexing would move them out of registers.
template <typename A>
struct WeightQueue {
  static constexpr int kSize = 4;
  A weights[kSize];

  __device__ A Pop() {
    const A first = weights[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) weights[i - 1] = weights[i];
    return first;
  }
};

template <typename A>
__device__ WeightQueue<A> WeightsFrom(const RoiAxis<A>& axis, int bin, int pixel) {
  WeightQueue<A> queue;
  axis.Weights(bin, pixel, queue.weights);
  return queue;
}

template <typename C>
class PlanePooler;

// Pools the bins of one tile of a region.
template <typename C>
class TilePooler {
  using T = typename C::Element;
  using A = Wide<T>;
  using Maps = MapOperands<T, RoiGeometry<A>>;

 public:
  // Builds the tables, with a barrier. `region_of()` is called only by the threads that need it.
  template <typename F>
  __device__ TilePooler(const Plan& plan, const RoiGeometry<A>& geometry, int tile, char* shared, F region_of)
      : plan_(plan) {
    __shared__ Header<A> header;
    first_column_ = plan.across.Take(tile) * plan.columns.value();
    first_row_ = tile * plan.rows.value();
    rows_ = Min(plan.rows.value(), geometry.pooled.height - first_row_);
    const int columns = columns_ = Min(plan.columns.value(), geometry.pooled.width - first_column_);
    first_bin_ = first_row_ * geometry.pooled.width + first_column_, bins_ = rows_ * columns;
    row_taps_ = reinterpret_cast<Tap<A>*>(shared), column_taps_ = row_taps_ + plan.row_taps;
    row_counts_ = reinterpret_cast<int*>(column_taps_ + plan.column_taps), column_counts_ = row_counts_ + rows_;

    if (threadIdx.x < rows_ + columns) {
      const RoiRegion<A> region = region_of();
      const int row_room = region.y.MaxTaps(), column_room = region.x.MaxTaps();
      const bool fits =
          int64_t{rows_} * row_room <= plan.row_taps && int64_t{columns} * column_room <= plan.column_taps;
      if (threadIdx.x == 0) header = {region, fits ? row_room : -1, column_room};
      for (int i = threadIdx.x; fits && i < rows_ + columns; i += blockDim.x) {
        const bool is_row = i < rows_;
        const RoiAxis<A> axis = is_row ? region.y : region.x;
        Tap<A>* taps = is_row ? row_taps_ + i * row_room : column_taps_ + (i - rows_) * column_room;
        int count = 0;
        axis.ForEachTap(is_row ? first_row_ + i : first_column_ + i - rows_, [&](int pixel, A weight) {
          taps[count++] = {is_row ? pixel * region.x.size() : pixel, weight};
        });
        row_counts_[i] = count;
      }
    }
    __syncthreads();
    region_ = &header.region, row_room_ = header.row_room, column_room_ = header.column_room;
  }

  // The region's level, its image there, and a reader of that.
  __device__ const Planes& Map(const RoiGeometry<A>& geometry) const { return geometry.maps[region_->level]; }
  __device__ const T* Image(const RoiGeometry<A>& geometry, const Maps& maps, int item) const {
    return maps.Image(geometry, item, region_->level, region_->image);
  }
  __device__ typename C::Reader ReaderOf(const C& channels, const RoiGeometry<A>& geometry, const Maps& maps,
                                         int item) const {
    return {channels, Image(geometry, maps, item), Map(geometry).strides()};
  }

  __device__ int first_bin() const { return first_bin_; }
  __device__ int bins() const { return bins_; }

  // Calls `use(bin, sums)` for this thread's share of the tile's bins, which count from `first_bin()`.
  // Going down the columns gives the bins that share a warp the same strips, so they branch alike.
  template <bool kByColumn, typename F>
  __device__ void ForEachBin(const typename C::Reader& map, F use) const {
    const int step = plan_.lanes.Quotient(blockDim.x), first = plan_.lanes.Quotient(threadIdx.x);
    if (first >= step) return;
    const auto each = [&](auto pool) {
      for (int i = first; i < (kByColumn ? plan_.rows.value() * plan_.columns.value() : bins_); i += step) {
        int row = i, column = i;
        kByColumn ? row = plan_.rows.Take(column) : column = plan_.columns.Take(row);
        const int bin = kByColumn ? row * plan_.columns.value() + column : i;
        if (kByColumn && bin >= bins_) continue;
        A sums[C::kCount] = {};
        pool(row, column, sums);
        use(bin, sums);
      }
    };
    if (row_room_ >= 0) {
      each([&](int row, int column, auto& sums) { PoolFromTables(map, row, column, sums); });
    } else {
      each([&](int row, int column, auto& sums) { PoolDirectly(map, row, column, sums); });
    }
  }

 private:
  friend class PlanePooler<C>;

  __device__ static void Add(const typename C::Values& values, A weight, A (&sums)[C::kCount]) {
#pragma unroll
    for (int c = 0; c < C::kCount; ++c) sums[c] = fma(weight, values[c], sums[c]);
  }

  __device__ void PoolFromTables(const typename C::Reader& map, int row, int column, A (&sums)[C::kCount]) const {
    constexpr int kWidest = 4;
    const Tap<A>*rows = row_taps_ + row * row_room_, *columns = column_taps_ + column * column_room_;
    const int height = row_counts_[row];
    int width = column_counts_[column];
    for (; width >= kWidest; width -= kWidest, columns += kWidest) AddStrip<kWidest>(map, rows, height, columns, sums);
    if (width == 1) {
      AddStrip<1>(map, rows, height, columns, sums);
    } else if (width == 2) {
      AddStrip<2>(map, rows, height, columns, sums);
    } else if (width == 3) {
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
    for (const Tap<A>* end = rows + height; rows != end; ++rows) {
      const Tap<A> row = *rows;
      typename C::Values values[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) values[j] = map.At(row.pixel + across[j].pixel);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) Add(values[j], row.weight * across[j].weight, sums);
    }
  }

  // For a region so much larger than the map that its taps might not fit the tables. It adds the same taps in the same
  // order. Nesting ForEachTap would be shorter, but inlines the loads 36 times and doubles the time to compile.
  __device__ void PoolDirectly(const typename C::Reader& map, int row, int column, A (&sums)[C::kCount]) const {
    const Range rows = PixelsOfBin(region_->y, first_row_ + row);
    const Range columns = PixelsOfBin(region_->x, first_column_ + column);
#pragma unroll 1
    for (int i = rows.begin; i < rows.end; ++i) {
      const A row_weight = WeightsFrom(region_->y, first_row_ + row, i).Pop();
      WeightQueue<A> weights;
#pragma unroll 1
      for (int j = columns.begin; row_weight != 0 && j < columns.end; ++j) {
        if ((j - columns.begin) % weights.kSize == 0) weights = WeightsFrom(region_->x, first_column_ + column, j);
        const A weight = weights.Pop();
        if (weight != 0) Add(map.At(i * region_->x.size() + j), row_weight * weight, sums);
      }
    }
  }

  const Plan& plan_;
  const RoiRegion<A>* region_;
  int rows_, columns_, first_row_, first_column_, first_bin_, bins_, row_room_, column_room_;
  Tap<A>*row_taps_, *column_taps_;
  int *row_counts_, *column_counts_;
};

template <typename C>
__device__ C ChannelsOfThread(const Plan& plan, int slice, int channels) {
  int thread = threadIdx.x;
  return C(slice, plan.lanes.Take(thread), plan.lanes.value(), channels);
}

// With `staged`, results pass through shared memory. `split` cuts regions into more tiles when there are too few
// to fill the GPU. Unless `slice_lanes` is 0, each slice of channels has at most that many lanes and its own blocks.
template <typename C, typename A>
Plan MakePlan(const RoiGeometry<A>& geometry, bool staged, bool split, int slice_lanes = 0) {
  constexpr int kMaxBins = 2048, kTableTaps = kTableBytes / sizeof(Tap<A>);
  constexpr int kBytes = C::kCount * sizeof(typename C::Element);
  const Planes& pooled = geometry.pooled;
  Planes map = geometry.maps[0];  // as large as any level
  for (int level = 1; level < geometry.levels; ++level)
    map.height = Max(map.height, geometry.maps[level].height), map.width = Max(map.width, geometry.maps[level].width);
  const int groups = CeilDiv(Max(map.channels, 1), C::kCount);
  const int slices = CeilDiv(groups, slice_lanes ? slice_lanes : staged ? Min(kWarpSize, 512 / kBytes) : kWarpSize);
  const int lanes = C::kWholeWarp ? kWarpSize : Min(CeilDiv(CeilDiv(groups, slices), 8) * 8, groups);

  int bins = staged ? kStageBytes / (lanes * kBytes) - 1 : kMaxBins;
  if (split) {
    const int64_t all = int64_t{geometry.batch} * pooled.count * pooled.pixels();
    const int64_t each = all / (8 * DeviceAttribute(cudaDevAttrMultiProcessorCount));
    bins = Min<int64_t>(bins, Max<int64_t>(each, kMaxThreads / lanes));
  }

  // The tables have room for any region up to twice the map's size.
  const auto taps_per_bin = [&](int size, int count) {
    const int64_t taps = Min<int64_t>(int64_t{2} * size / count + 4, Clamp(size, 1, kTableTaps));
    return static_cast<int>(geometry.sampling_ratio > 0 ? Min<int64_t>(taps, 2 * geometry.sampling_ratio) : taps);
  };
  const int row_room = taps_per_bin(map.height, pooled.height), column_room = taps_per_bin(map.width, pooled.width);
  const int across = CeilDiv(pooled.width, Min(bins, kTableTaps / column_room)),
            columns = CeilDiv(pooled.width, across);
  const int down = CeilDiv(pooled.height, across > 1 ? 1 : Min(bins / columns, kTableTaps / row_room));
  const int rows = CeilDiv(pooled.height, down);

  Plan plan = {Divisor(lanes),  Divisor(rows),          Divisor(columns),
               Divisor(across), Divisor(across * down), Divisor(pooled.count)};
  plan.slices = CeilDiv(map.channels, lanes * C::kCount);
  plan.parts = Divisor(slice_lanes ? plan.slices : 1);
  plan.row_taps = rows * row_room, plan.column_taps = columns * column_room;
  plan.shared_bytes = (plan.row_taps + plan.column_taps) * sizeof(Tap<A>) + (rows + columns) * sizeof(int);
  if (staged) {
    plan.stage_at = CeilDiv(plan.shared_bytes, 16) * 16;
    plan.shared_bytes = plan.stage_at + (rows * columns | 1) * lanes * kBytes;
  }

  // As few passes over the tile as the block allows, and no more threads than those need. Where instructions
  // are the limit, smaller blocks leave fewer warps idle while the tables are built (H100, 7 x 7 x 256: 79 us
  // against 89 in bfloat16). Where the cache is, larger ones win (108 us against 116 in float32).
  const int threads =
      slice_lanes != kWarpSize && (kBytes <= 16 || C::kWholeWarp) && lanes > 1 ? kMaxThreads / 2 : kMaxThreads;
  const int passes = CeilDiv(rows * columns, threads / lanes);
  plan.threads = slice_lanes ? threads : CeilDiv(CeilDiv(rows * columns, passes) * lanes, kWarpSize) * kWarpSize;
  return plan;
}

}  // namespace jo::pooler
