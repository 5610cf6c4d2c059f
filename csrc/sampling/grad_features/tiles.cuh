// Tiles of the maps, and the search for the regions that touch one. The GPU's gradients for the maps are built on
// these, as gathers: a block owns a tile and writes it once, which needs no atomics and no zero fill.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/sampling/regions.h"

namespace jo {

struct TileShape {
  int rows, columns;
  int lanes;  // threads that share a pixel's slice of channels
};

// Blocks run through the levels from last to first, since the coarsest has the most crowded tiles.
template <int kMaxLevels>
struct TilePlan {
  struct Level {
    int first_block;
    Divisor across, down;
  };

  int rows, columns;
  Divisor lanes, slices, images, regions;
  Level levels[kMaxLevels];
  int64_t blocks;
  uint16_t* order;  // optional: each level's tiles, in the order to take them
};

template <typename Params>
using PlanOf = TilePlan<Params::Geometry::kMaxLevels>;

// The part of the result that a block owns. It may reach past the map.
struct Tile : Window {
  int group, slice;

  template <int kMaxLevels>
  __device__ Tile(const TilePlan<kMaxLevels>& plan, int block) {
    level = 0;
    while (kMaxLevels > 1 && block < plan.levels[level].first_block) ++level;
    group = block - plan.levels[level].first_block;
    slice = plan.slices.Take(group);
    if (plan.order) group = plan.order[plan.slices.Quotient(block)];
    columns.begin = plan.levels[level].across.Take(group) * plan.columns, columns.end = columns.begin + plan.columns;
    rows.begin = plan.levels[level].down.Take(group) * plan.rows, rows.end = rows.begin + plan.rows;
    image = plan.images.Take(group);
  }

  template <typename Params>
  __device__ auto* Image(const Params& params) const {
    const Planes& map = params.geometry.maps[level];
    return params.maps[level] + map.Offset(int64_t{group} * map.count + image);
  }
};

template <typename Params>
struct OverlappingRegion {
  typename Params::Geometry::Region region;
  int64_t offset;  // of its bins in the pooled operand
};

// Finds the regions that may touch a window, in order, and hands them over `kBatch` at a time. All threads of the
// block make every call.
template <typename Params, int kThreads>
class RegionSearch {
  static constexpr int kPerThread = 4;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  static constexpr int kBatch = 64;

  struct Shared {
    OverlappingRegion<Params> overlapping[kBatch];
    int found[kThreads * kPerThread + kBatch];
    typename Scan::TempStorage scan;
  };

  __device__ RegionSearch(const Params& params, const PlanOf<Params>& plan, const Tile& tile, Shared& shared)
      : params_(params), plan_(plan), tile_(tile), shared_(shared) {}

  __device__ bool done() const { return tested_ >= total() && handed_ >= found_; }
  __device__ void Restart() { tested_ = found_ = handed_ = 0; }

  // Fills `shared.overlapping` with the next regions that may touch these rows of the tile, between two barriers.
  // Returns how many, which may be none.
  __device__ int Next(Range rows) {
    __syncthreads();
    if (handed_ >= found_) {
      found_ = handed_ = 0;
      for (; tested_ < total() && found_ < kBatch; tested_ += kThreads * kPerThread)
        Test({tile_.level, tile_.image, rows, tile_.columns});
    }
    const int count = Min(kBatch, found_ - handed_);
    if (count == 0) return 0;
    if (threadIdx.x < count) {
      int region;
      const int item = Locate(shared_.found[handed_ + threadIdx.x], region);
      shared_.overlapping[threadIdx.x] = {params_.geometry.RegionOf(item, region),
                                          params_.pooled.offset(item) + params_.geometry.pooled.Offset(region)};
      shared_.overlapping[threadIdx.x].region.Focus(rows, tile_.columns);
    }
    handed_ += count;
    __syncthreads();
    return count;
  }

  // Calls `visit(count)` on each batch of the regions that may touch the tile.
  template <typename F>
  __device__ void ForEachBatch(F visit) {
    while (!done()) {
      if (const int count = Next(tile_.rows)) visit(count);
    }
  }

 private:
  __device__ const BatchGroups& groups() const { return params_.groups[tile_.level]; }
  __device__ int total() const { return groups().members * params_.geometry.pooled.count; }

  __device__ int Locate(int number, int& region) const {
    region = plan_.regions.Take(number);
    return groups().members == 1 ? tile_.group : groups().Item(tile_.group, number);
  }

  __device__ void Test(const Window& window) {
    const int each = Min(CeilDiv(total() - tested_, kThreads), kPerThread), mine = tested_ + threadIdx.x * each;
    uint32_t touches = 0;
    if (groups().members == 1) {  // the usual case, in which the loads can overlap
      const auto list = params_.geometry.ListOf(tile_.group);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i < each) touches |= (list.MayTouch(Min(mine + i, total() - 1), window) && mine + i < total()) << i;
      }
    } else {
#pragma unroll 1
      for (int i = 0, region; i < each && mine + i < total(); ++i) {
        const int item = Locate(mine + i, region);
        touches |= params_.geometry.ListOf(item).MayTouch(region, window) << i;
      }
    }
    if (!__syncthreads_or(touches)) return;
    int slot, more;
    Scan(shared_.scan).ExclusiveSum(__popc(touches), slot, more);
    for (slot += found_; touches; touches &= touches - 1) shared_.found[slot++] = mine + __ffs(touches) - 1;
    found_ += more;
    __syncthreads();
  }

  const Params& params_;
  const PlanOf<Params>& plan_;
  const Tile& tile_;
  Shared& shared_;
  int tested_ = 0, found_ = 0, handed_ = 0;
};

template <typename Kernel, typename Params>
__global__ __launch_bounds__(Kernel::kThreads,
                             Kernel::kBlocksPerProcessor) void TileKernel(const __grid_constant__ Params params,
                                                                          const __grid_constant__ PlanOf<Params> plan) {
  __shared__ typename Kernel::Shared shared;
  Kernel(params, plan, Tile(plan, blockIdx.x), shared).Run();
}

// The pixels of all maps that are written.
template <typename Params>
int64_t CountPixels(const Params& params) {
  int64_t pixels = 0;
  for (int level = 0; level < params.geometry.levels; ++level)
    pixels +=
        int64_t{params.groups[level].groups} * params.geometry.maps[level].count * params.geometry.maps[level].pixels();
  return pixels;
}

// Whether PackedChannels can serve.
template <typename Params>
bool IsPacked(const Params& params) {
  for (int level = 0; level < params.geometry.levels; ++level) {
    const Planes& map = params.geometry.maps[level];
    if (!map.channels_first && !map.IsPacked(params.maps[level])) return false;
  }
  return params.geometry.pooled.IsPacked(params.pooled.data);
}

// A block for each tile and slice of channels.
template <typename Kernel, typename Params>
PlanOf<Params> PlanTiles(const Params& params, TileShape shape) {
  const auto& geometry = params.geometry;
  const int slices = CeilDiv(geometry.channels(), shape.lanes * Kernel::kChannels), images = geometry.maps[0].count;
  PlanOf<Params> plan = {shape.rows,      shape.columns,   Divisor(shape.lanes),
                         Divisor(slices), Divisor(images), Divisor(Max(geometry.pooled.count, 1))};
  for (int level = geometry.levels - 1; level >= 0; --level) {
    const Planes& map = geometry.maps[level];
    const int across = CeilDiv(map.width, shape.columns), down = CeilDiv(map.height, shape.rows);
    plan.levels[level] = {static_cast<int>(plan.blocks), Divisor(Max(across, 1)), Divisor(Max(down, 1))};
    plan.blocks += int64_t{params.groups[level].groups} * images * down * across * slices;
  }
  return plan;
}

template <typename Kernel, typename Params>
void LaunchTiles(CudaStream stream, const Params& params, const PlanOf<Params>& plan, size_t shared_bytes = 0) {
  if (sizeof(typename Kernel::Shared) + shared_bytes > kDefaultSharedBytes)
    CheckCuda(
        cudaFuncSetAttribute(TileKernel<Kernel, Params>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  Launch(stream, {plan.blocks, Kernel::kThreads, shared_bytes}, TileKernel<Kernel, Params>, params, plan);
}

}  // namespace jo
