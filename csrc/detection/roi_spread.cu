// The transpose of roi_align on the GPU, as a gather: a block owns a tile of the map, finds the regions that
// touch it, and writes it once. That needs no atomics, no zero fill and no scratch.
// Strategy, for many channels: the bins that touch a small tile are listed in shared memory with their
//   weights, and dealt out to workers, each with the whole tile in registers. So a bin is read once a tile,
//   and a crowded tile is shared by the whole block. For large maps with few channels, a thread takes a pixel.
// Bound: instructions and cache latency.
// Determinism: regions are listed in order of index, and workers are summed in a fixed order.
#include <cub/block/block_scan.cuh>

#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.cuh"
#include "csrc/common/launch.cuh"
#include "csrc/detection/roi_align.h"

namespace jo {
namespace {

struct Plan {
  Divisor lanes, slices, across, down, images, rois;
  int prefetch;
};

// The part of the result that a block owns.
struct Tile {
  int group, image, slice;
  Range rows, columns;

  __device__ Tile(const Plan& plan, int height, int width) {
    group = blockIdx.x;
    slice = plan.slices.Take(group);
    columns.begin = plan.across.Take(group) * width, columns.end = columns.begin + width;
    rows.begin = plan.down.Take(group) * height, rows.end = rows.begin + height;
    image = plan.images.Take(group);
  }

  // Null outside the map.
  template <typename T>
  __device__ T* Pixel(const RoiSpreadParams<T>& params, int row, int column) const {
    const Planes& map = params.geometry.map;
    if (row >= map.height || column >= map.width) return nullptr;
    return params.map + map.Offset(int64_t{group} * map.count + image) + int64_t{row * map.width + column} * map.pixel_stride();
  }
};

template <typename A>
struct Visitor {
  Region<A> region;
  int64_t offset;  // of its bins in the pooled operand
};

// Finds the regions that may touch a tile, in order, and hands them over `kBatch` at a time.
template <typename T, int kThreads>
class VisitorSearch {
  static constexpr int kPerThread = 4;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  static constexpr int kBatch = 64;

  struct Shared {
    Visitor<Wide<T>> visitors[kBatch];
    int found[kThreads * kPerThread + kBatch];
    typename Scan::TempStorage scan;
  };

  // Calls `visit(count)` with `shared.visitors[t]` written by thread t, and no barrier since.
  template <typename F>
  __device__ static void Run(const RoiSpreadParams<T>& params, const Plan& plan, const Tile& tile, Shared& shared, F visit) {
    const auto& geometry = params.geometry;
    const int total = params.groups.members * geometry.pooled.count;
    const auto locate = [&](int member, int& item, int& roi) {
      roi = plan.rois.Take(member);
      item = params.groups.Item(tile.group, member);
    };
    int count = 0, item, roi;
    for (int first = 0; first < total; first += kThreads * kPerThread) {
      const int each = Min(CeilDiv(total - first, kThreads), kPerThread), mine = first + threadIdx.x * each;
      uint32_t touches = 0;
      for (int i = 0; i < each && mine + i < total; ++i) {
        locate(mine + i, item, roi);
        touches |= geometry.MayTouch(item, roi, tile.image, tile.rows, tile.columns) << i;
      }
      int slot, more;
      Scan(shared.scan).ExclusiveSum(__popc(touches), slot, more);
      for (slot += count; touches; touches &= touches - 1) shared.found[slot++] = mine + __ffs(touches) - 1;
      count += more;
      __syncthreads();
      if (count < kBatch && total - first > kThreads * kPerThread) continue;

      for (int next = 0; next < count; next += kBatch) {
        const int size = Min(kBatch, count - next);
        if (threadIdx.x < size) {
          locate(shared.found[next + threadIdx.x], item, roi);
          shared.visitors[threadIdx.x] = {geometry.RegionOf(item, roi), params.pooled.offset(item) + geometry.pooled.Offset(roi)};
        }
        visit(size);
        __syncthreads();
      }
      count = 0;
    }
  }
};

// A bin that touches the tile.
template <typename A, int kRows, int kColumns>
struct alignas(16) Entry {
  A rows[kRows], columns[kColumns];
  int64_t byte;  // of the bin in the pooled operand
};

template <typename C, int kRows, int kColumns, int kThreads, int kInFlight, int kMin, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, kMin) void SpreadByBinKernel(const __grid_constant__ RoiSpreadParams<T> params,
                                                              const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Search = VisitorSearch<T, kThreads>;
  using Bin = Entry<A, kRows, kColumns>;
  constexpr int kRowSums = kColumns * C::kCount;
  struct Lists {
    typename Search::Shared search;
    Range rows[Search::kBatch], columns[Search::kBatch];  // the bins of each visitor that touch the tile
    int starts[Search::kBatch + 1];                       // and where they start in the list of all
    Bin bins[kThreads];
  };
  __shared__ union {
    Lists lists;
    A partial[kRowSums][kThreads];
  } shared;
  Lists& lists = shared.lists;

  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  const Tile tile(plan, kRows, kColumns);
  const int lanes = plan.lanes.value(), workers = plan.lanes.Quotient(kThreads);
  int worker = threadIdx.x;
  const int lane = plan.lanes.Take(worker);
  const C channels(tile.slice, lane, lanes, map.channels);
  A sums[kRows][kColumns][C::kCount] = {};
  bool visited = false;

  // A zero weight is skipped rather than multiplied, so a NaN reaches only the pixels that its bin reads.
  const auto add = [&](const Bin& entry, const typename C::Values& values) {
    const Bin bin = entry;
    A wide[C::kCount];
#pragma unroll
    for (int c = 0; c < C::kCount; ++c) wide[c] = values[c];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (bin.rows[i] == 0) continue;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const A weight = bin.rows[i] * bin.columns[j];
#pragma unroll
        for (int c = 0; c < C::kCount; ++c) {
          if (bin.columns[j] != 0) sums[i][j][c] = fma(weight, wide[c], sums[i][j][c]);
        }
      }
    }
  };

  Search::Run(params, plan, tile, lists.search, [&](int visitors) {
    visited = true;
    if (threadIdx.x < visitors) {
      const Region<A>& region = lists.search.visitors[threadIdx.x].region;
      lists.rows[threadIdx.x] = region.y.BinsNear(tile.rows);
      lists.columns[threadIdx.x] = region.x.BinsNear(tile.columns);
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      static_assert(Search::kBatch == 2 * kWarpSize);
      const auto size = [&](int v) { return v < visitors ? lists.rows[v].size() * lists.columns[v].size() : 0; };
      const int second = size(2 * threadIdx.x + 1);
      int end = size(2 * threadIdx.x) + second;
      for (int d = 1; d < kWarpSize; d *= 2) {
        const int before = __shfl_up_sync(kAllLanes, end, d);
        if (threadIdx.x >= d) end += before;
      }
      lists.starts[0] = 0, lists.starts[2 * threadIdx.x + 1] = end - second, lists.starts[2 * threadIdx.x + 2] = end;
    }
    __syncthreads();

    const int total = lists.starts[Search::kBatch];
    for (int first = 0; first < total; first += kThreads) {
      const int count = Min(kThreads, total - first);
      if (first > 0) __syncthreads();
      if (threadIdx.x < count) {
        int v = 0;
#pragma unroll
        for (int step = Search::kBatch / 2; step > 0; step /= 2) v += lists.starts[v + step] <= first + threadIdx.x ? step : 0;
        const unsigned local = first + threadIdx.x - lists.starts[v], width = lists.columns[v].size();
        const int p = lists.rows[v].begin + local / width, q = lists.columns[v].begin + local % width;
        const Visitor<A>& visitor = lists.search.visitors[v];
        Bin bin;
        bin.byte = (visitor.offset + int64_t{p * pooled.width + q} * pooled.pixel_stride()) * sizeof(T);
        if (plan.prefetch) {
          const int begin = tile.slice * lanes * C::kCount, end = Min(begin + lanes * C::kCount, map.channels);
          for (int c = begin; c < end; c += 128 / sizeof(T)) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const char*>(params.pooled.data + c) + bin.byte));
          }
        }
        visitor.region.y.Weights(p, tile.rows.begin, bin.rows);
        visitor.region.x.Weights(q, tile.columns.begin, bin.columns);
        lists.bins[threadIdx.x] = bin;
      }
      __syncthreads();

      const typename C::Reader reader(channels, params.pooled.data, pooled.pixel_stride(), pooled.channel_stride());
      for (int next = worker; next < count; next += kInFlight * workers) {
        typename C::Values values[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) values[k] = reader.AtByte(lists.bins[Min(next + k * workers, count - 1)].byte);
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (next + k * workers < count) add(lists.bins[next + k * workers], values[k]);
        }
      }
    }
  });

  // A row of the tile at a time, the workers' sums meet in shared memory; worker j then finishes column j.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (visited) {
      if (i > 0) __syncthreads();
#pragma unroll
      for (int k = 0; k < kRowSums; ++k) shared.partial[k][threadIdx.x] = sums[i][k / C::kCount][k % C::kCount];
      __syncthreads();
    }
    for (int j = worker; j < kColumns; j += workers) {
      A total[C::kCount] = {};
      for (int thread = lane; visited && thread < kThreads; thread += lanes) {
#pragma unroll
        for (int c = 0; c < C::kCount; ++c) total[c] += shared.partial[j * C::kCount + c][thread];
      }
      if (T* pixel = tile.Pixel(params, tile.rows.begin + i, tile.columns.begin + j)) {
        channels.Store(total, pixel, map.channel_stride());
      }
    }
  }
}

constexpr int kPixelRows = 8, kPixelColumns = kWarpSize;

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kPixelRows* kPixelColumns) void SpreadByPixelKernel(
    const __grid_constant__ RoiSpreadParams<T> params, const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  using Search = VisitorSearch<T, kPixelRows * kPixelColumns>;
  __shared__ typename Search::Shared search;

  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  const Tile tile(plan, kPixelRows, kPixelColumns);
  const int i = tile.rows.begin + threadIdx.x / kPixelColumns, j = tile.columns.begin + threadIdx.x % kPixelColumns;
  T* pixel = tile.Pixel(params, i, j);
  const C channels(tile.slice, 0, 1, map.channels);
  A sums[C::kCount] = {};

  Search::Run(params, plan, tile, search, [&](int visitors) {
    __syncthreads();
    for (int v = 0; pixel && v < visitors; ++v) {
      const Region<A> region = search.visitors[v].region;
      const Range rows = region.y.BinsNear({i, i + 1});
      if (rows.size() == 0) continue;
      const Range columns = region.x.BinsNear({j, j + 1});
      const typename C::Reader reader(channels, params.pooled.data + search.visitors[v].offset, pooled.pixel_stride(),
                                      pooled.channel_stride());
      for (int p = rows.begin; p < rows.end; ++p) {
        A down[1], across[1];
        region.y.Weights(p, i, down);
        for (int q = columns.begin; down[0] != 0 && q < columns.end; ++q) {
          region.x.Weights(q, j, across);
          if (across[0] == 0) continue;
          const typename C::Values values = reader.At(p * pooled.width + q);
#pragma unroll
          for (int c = 0; c < C::kCount; ++c) sums[c] = fma(down[0] * across[0], values[c], sums[c]);
        }
      }
    }
  });
  if (pixel) channels.Store(sums, pixel, map.channel_stride());
}

template <typename C, typename T>
void LaunchTiles(CudaStream stream, const RoiSpreadParams<T>& params, void (*kernel)(RoiSpreadParams<T>, Plan), int threads,
                 int rows, int columns, int lanes) {
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  const int slices = CeilDiv(map.channels, lanes * C::kCount);
  const int across = CeilDiv(map.width, columns), down = CeilDiv(map.height, rows);
  const Plan plan = {Divisor(lanes), Divisor(slices),    Divisor(across),
                     Divisor(down),  Divisor(map.count), Divisor(Max(pooled.count, 1)), !pooled.channels_first && (1)};
  Launch(stream, {int64_t{params.groups.groups} * map.count * down * across * slices, threads}, kernel, params, plan);
}

template <typename C, int kRows, int kColumns, int kThreads, int kInFlight, int kMin, typename T>
void SpreadByBin(CudaStream stream, const RoiSpreadParams<T>& params) {
  int lanes = 1;
  while (lanes < (256 / C::kCount) && lanes * C::kCount < params.geometry.map.channels) lanes *= 2;
  LaunchTiles<C>(stream, params, SpreadByBinKernel<C, kRows, kColumns, kThreads, kInFlight, kMin>, kThreads, kRows, kColumns, lanes);
}

}  // namespace

template <typename T>
void RoiSpread(CudaStream stream, const RoiSpreadParams<T>& params) {
  constexpr int kCount = sizeof(T) == 8 ? 2 : 4;
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  if (map.channels <= 16 && map.pixels() >= 128 * 128) {
    using C = Channels<T, 4, 1>;
    return LaunchTiles<C>(stream, params, SpreadByPixelKernel<C>, kPixelRows * kPixelColumns, kPixelRows, kPixelColumns, 1);
  }
  using Packed = Pack<T, kCount>;
  if (!pooled.channels_first && map.channels % kCount == 0 && Packed::IsAligned(params.pooled.data) && Packed::IsAligned(params.map)) {
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
      using C4 = Channels<T, 4, 4>;
      using C8 = Channels<T, 8, 16 / sizeof(T)>;
      switch ((0)) {
        case 1: return SpreadByBin<C8, 4, 2, 128, 8 / sizeof(T), 4>(stream, params);
        case 2: return SpreadByBin<C8, 2, 2, 128, 8 / sizeof(T), 6>(stream, params);
        case 3: return SpreadByBin<C4, 4, 2, 256, 4, 3>(stream, params);
        case 4: return SpreadByBin<C4, 4, 4, 128, 4, 4>(stream, params);
        case 5: return SpreadByBin<C8, 4, 2, 256, 8 / sizeof(T), 2>(stream, params);
      }
    }
    SpreadByBin<Channels<T, kCount, kCount>, 4, 4, 256, 4, 2>(stream, params);
  } else {
    SpreadByBin<Channels<T, kCount, 1>, 4, 4, 256, 4, 2>(stream, params);
  }
}

JO_INSTANTIATE_FOR_FLOATS(RoiSpread, CudaStream, RoiSpreadParams);

}  // namespace jo
