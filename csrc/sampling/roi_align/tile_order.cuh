// Puts the tiles of roi_align's gradient in order of their likely cost, the highest first. Rois crowd on objects, so
// one tile can take as long as the rest of the launch, and must not start late. The order changes no result.
// Strategy: a block for each map marks the corners of each roi's rectangle of tiles, takes prefix sums along both axes
//   to get the costs, and does a counting sort. The maps' tiles are then interleaved.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csrc/sampling/grad_features/tiles.cuh"
#include "csrc/sampling/roi_align/roi_align.h"

namespace jo::tile_order {

inline constexpr int kThreads = 512;
inline constexpr int kMaxTiles = 8192;  // over all maps; with more than this, no single tile sets the time

// The tiles along an axis that a roi's edges enclose.
template <typename A>
__device__ Range Covered(A a, A b, int side, int tiles) {
  const auto tile = [&](A x) { return static_cast<int>(Clamp(x / side, A(0), A(tiles - 1))); };
  return {tile(Min(a, b) - 1), tile(Max(a, b)) + 1};
}

template <typename T>
__global__ __launch_bounds__(kThreads) void OrderKernel(const __grid_constant__ RoiGradFeaturesParams<T> params,
                                                        const __grid_constant__ PlanOf<RoiGradFeaturesParams<T>> plan,
                                                        const int level) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ uint32_t costs[kMaxTiles];  // they may wrap around
  __shared__ int starts[kThreads];
  __shared__ typename Scan::TempStorage scan;
  const Planes& pooled = params.geometry.pooled;
  const int across = plan.levels[level].across.value(), down = plan.levels[level].down.value(), tiles = across * down;
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) costs[tile] = 0;
  starts[threadIdx.x] = 0;
  __syncthreads();

  int group = blockIdx.x;
  const int image = plan.images.Take(group);
  const BatchGroups& groups = params.groups[level];
  for (int64_t number = threadIdx.x; number < int64_t{groups.members} * pooled.count; number += kThreads) {
    int member = number;
    const int roi = plan.regions.Take(member);
    const auto list = params.geometry.ListOf(groups.Item(group, member));
    if (!list.MayTouch(roi, {level, image, {0, down * plan.rows}, {0, across * plan.columns}})) continue;
    const auto box = list.Scaled(Box<Wide<T>>::At(list.rois, roi), level);
    if (!IsUsable(box)) continue;
    const Range rows = Covered(box.y1, box.y2, plan.rows, down);
    const Range columns = Covered(box.x1, box.x2, plan.columns, across);
    const uint32_t bins = (pooled.height / rows.size() + 1u) * (pooled.width / columns.size() + 1u);
    const auto corner = [&](int i, int j, uint32_t step) {
      if (i < down && j < across) atomicAdd(&costs[i * across + j], step);
    };
    corner(rows.begin, columns.begin, bins), corner(rows.begin, columns.end, -bins);
    corner(rows.end, columns.begin, -bins), corner(rows.end, columns.end, bins);
  }
  const auto accumulate = [&](int lines, int line_step, int length, int step) {
    __syncthreads();
    for (int line = threadIdx.x; line < lines; line += kThreads) {
      uint32_t sum = 0;
      for (int i = 0; i < length; ++i) sum = costs[line * line_step + i * step] += sum;
    }
  };
  accumulate(down, across, across, 1), accumulate(across, 1, down, across);
  __syncthreads();

  // Two ranks for each doubling of the cost, from the leading bits of it as a float.
  const auto rank = [&](int tile) { return (BitCast<int>(0x1p33f) - BitCast<int>(costs[tile] + 1.0f)) >> 22; };
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads) atomicAdd(&starts[rank(tile)], 1);
  __syncthreads();
  int start = starts[threadIdx.x];
  Scan(scan).ExclusiveSum(start, start);
  starts[threadIdx.x] = start;
  __syncthreads();
  uint16_t* order = plan.order + plan.slices.Quotient(plan.levels[level].first_block);
  for (int tile = threadIdx.x; tile < tiles; tile += kThreads)
    order[atomicAdd(&starts[rank(tile)], 1) * gridDim.x + blockIdx.x] = blockIdx.x * tiles + tile;
}

// Gives the plan an order, if that pays and the scratch has room.
template <typename T>
void Arrange(CudaStream stream, const RoiGradFeaturesParams<T>& params, int blocks_per_processor,
             PlanOf<RoiGradFeaturesParams<T>>& plan) {
  const int64_t tiles = plan.blocks / plan.slices.value();
  if (plan.blocks <= blocks_per_processor * DeviceAttribute(cudaDevAttrMultiProcessorCount)) return;
  if (tiles > Min<int64_t>(kMaxTiles, params.scratch.bytes / sizeof(uint16_t))) return;
  plan.order = reinterpret_cast<uint16_t*>(params.scratch.data);
  for (int level = 0; level < params.geometry.levels; ++level) {
    const Planes& map = params.geometry.maps[level];
    if (map.pixels() > 0)
      Launch(stream, {params.groups[level].groups * map.count, kThreads}, OrderKernel<T>, params, plan, level);
  }
}

}  // namespace jo::tile_order
