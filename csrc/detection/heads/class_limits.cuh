// Applies the top-k of each class and the overall top-k to a wave's sorted candidates, with a team of blocks.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csrc/common/team.cuh"
#include "csrc/detection/heads/head_plan.h"

namespace jo {

// Strikes out the candidates at positions from `first` to `end` whose class has had its top-k, and adds the plan's
// `fresh` counts to `taken`. A warp takes a class, and looks at the candidates only if that class has too many.
template <typename T>
__device__ void StrikeOverLimit(const Team& team, const Head<T>& head, const HeadPlan<T>& plan, char* scratch,
                                int first, int end) {
  const int lane = threadIdx.x % kWarpSize, limit = head.options.top_k_per_class;
  const RankKey<T>* ranked = plan.ranked.In(scratch);
  for (int label = team.warp(); label < head.classes(); label += team.warps()) {
    int &taken = plan.taken.In(scratch)[label], &fresh = plan.fresh.In(scratch)[label];
    int seen = taken;
    const int total = seen + fresh;
    __syncwarp();
    if (lane == 0) taken = total, fresh = 0;
    if (total <= limit || total == seen) continue;
#pragma unroll 4
    for (int start = first / kWarpSize * kWarpSize; start < end; start += kWarpSize) {
      const int position = start + lane;
      int index = ranked[Min(position, end - 1)].index;
      const bool mine = head.options.classes.Take(index) == label && position >= first && position < end;
      const uint32_t members = __ballot_sync(kAllLanes, mine);
      const uint32_t over = __ballot_sync(kAllLanes, mine && seen + LanesBelow(members) >= limit);
      if (over && lane == 0) atomicOr(plan.struck.In(scratch) + start / kWarpSize, over);
      seen += __popc(members);
    }
  }
}

template <int kThreads>
class BlockBudget {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    typename Scan::TempStorage scan;
    int end;
  };

  // Takes the candidates before position `end` that are not struck, until `budget` are taken. Subtracts them from it
  // and returns the position after them.
  __device__ static int Spend(Shared& shared, const uint32_t* struck, int end, int& budget) {
    for (int first = 0; first < end; first += kThreads * kWarpSize) {
      const int base = first + threadIdx.x * kWarpSize;
      uint32_t alive = LowBits(end - base);
      if (alive) alive &= ~__ldcg(struck + base / kWarpSize);
      int before, total;
      Scan(shared.scan).ExclusiveSum(__popc(alive), before, total);
      if (before < budget && budget <= before + __popc(alive)) shared.end = base + __fns(alive, 0, budget - before) + 1;
      __syncthreads();
      if (total >= budget) {
        end = shared.end, budget = 0;
        break;
      }
      budget -= total;
    }
    __syncthreads();
    return end;
  }
};

}  // namespace jo
