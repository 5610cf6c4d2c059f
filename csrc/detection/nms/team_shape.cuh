// How many blocks, and how large, sort and suppress each batch item's candidates.
#pragma once

#include "csrc/common/cooperative.cuh"
#include "csrc/detection/nms/suppress.h"

namespace jo {

inline constexpr int kSmallBlock = 128, kLargestTeam = 256;

struct TeamShape {
  int threads, size;
  int round_size;  // for SuppressionMemory

  Grid grid(int batch) const { return {int64_t{batch} * size, threads, 0, size > 1}; }
};

// `mask_bytes` is the room that each team has for its mask, at least one tile. Without `cooperative`, a team is one
// block. With it, there is at most one block for each multiprocessor, so all are resident at once on any GPU.
inline TeamShape ShapeTeams(bool cooperative, int large_block, int batch, int candidates, int64_t mask_bytes) {
  // On an H100, halving this gains nothing, and doubling it slows nms of 1,000 boxes by almost half.
  constexpr int kCandidatesPerBlock = 64;
  constexpr int kTilesPerBlock = MaskTiles(8);  // so a lone block takes rounds of 256

  const int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount),
            per_item = Min(processors / batch, kLargestTeam);
  // Several small blocks share a multiprocessor, which pays when there are many short lists.
  const bool small = candidates <= kSmallBlock || (candidates <= 8 * kSmallBlock && batch > 2 * processors);
  const bool teams = !small && per_item > 1 && cooperative;
  const int threads = small ? kSmallBlock : large_block;
  const int size = teams ? Min(per_item, CeilDiv(candidates, kCandidatesPerBlock)) : 1;

  // A larger round saves barriers but tests pairs that striking would have removed: each block gets a few
  // dozen tiles of the mask, as far as the scratch allows.
  const int64_t tiles = Min<int64_t>(mask_bytes / kMaskTileBytes, kTilesPerBlock * size);
  int groups = threads / kWarpSize;
  while (MaskTiles(groups) > tiles) --groups;
  return {threads, size, groups * kWarpSize};
}

}  // namespace jo
