// Tiles of the map, and the search for the regions that touch one. The GPU's gradient kernels are built on these.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/roi_align.h"

namespace jo {

struct TilePlan {
  Divisor lanes, slices, across, down, images, rois;
};

// The part of the result that a block owns.
struct Tile {
  int group, image, slice;
  Range rows, columns;

  __device__ Tile(const TilePlan& plan, int height, int width) {
    group = blockIdx.x;
    slice = plan.slices.Take(group);
    columns.begin = plan.across.Take(group) * width, columns.end = columns.begin + width;
    rows.begin = plan.down.Take(group) * height, rows.end = rows.begin + height;
    image = plan.images.Take(group);
  }

  template <typename T>
  __device__ T* Image(const RoiSpreadParams<T>& params) const {
    return params.map + params.geometry.map.Offset(int64_t{group} * params.geometry.map.count + image);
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
  __device__ static void Run(const RoiSpreadParams<T>& params, const TilePlan& plan, const Tile& tile, Shared& shared,
                             F visit) {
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
      if (params.groups.members == 1) {  // the usual case, in which the loads can overlap
        const RoiList<Wide<T>> list = geometry.ListOf(tile.group);
#pragma unroll
        for (int i = 0; i < kPerThread; ++i) {
          const bool near = list.MayTouch(Min(mine + i, total - 1), tile.image, tile.rows, tile.columns);
          touches |= (near && i < each && mine + i < total) << i;
        }
      } else {
        for (int i = 0; i < each && mine + i < total; ++i) {
          locate(mine + i, item, roi);
          touches |= geometry.ListOf(item).MayTouch(roi, tile.image, tile.rows, tile.columns) << i;
        }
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
          shared.visitors[threadIdx.x] = {geometry.RegionOf(item, roi),
                                          params.pooled.offset(item) + geometry.pooled.Offset(roi)};
        }
        visit(size);
        __syncthreads();
      }
      count = 0;
    }
  }
};

// Launches `Kernel::Run` with a block for each tile and slice of channels.
template <typename Kernel, typename T>
__global__ __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerProcessor) void TileKernel(
    const __grid_constant__ RoiSpreadParams<T> params, const __grid_constant__ TilePlan plan) {
  __shared__ typename Kernel::Shared shared;
  Kernel(params, plan, Tile(plan, Kernel::kRows, Kernel::kColumns), shared).Run();
}

template <typename Kernel, typename T>
void LaunchTiles(CudaStream stream, const RoiSpreadParams<T>& params, int lanes) {
  const Planes &map = params.geometry.map, &pooled = params.geometry.pooled;
  const int slices = CeilDiv(map.channels, lanes * Kernel::kChannels);
  const int across = CeilDiv(map.width, Kernel::kColumns), down = CeilDiv(map.height, Kernel::kRows);
  const TilePlan plan = {Divisor(lanes), Divisor(slices),    Divisor(across),
                         Divisor(down),  Divisor(map.count), Divisor(Max(pooled.count, 1))};
  const Grid grid = {int64_t{params.groups.groups} * map.count * down * across * slices, Kernel::kThreads};
  Launch(stream, grid, TileKernel<Kernel, T>, params, plan);
}

}  // namespace jo
