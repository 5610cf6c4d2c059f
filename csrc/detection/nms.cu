// nms on the GPU: one launch, in which a team of blocks for each batch item sorts and then suppresses.
#include "csrc/detection/nms.h"
#include "csrc/detection/rank.cuh"
#include "csrc/detection/suppress.cuh"

namespace jo {
namespace {

struct Plan {
  int team_size, round_size;
  int64_t keys_at, work_at;  // offsets in an item's scratch, which starts with the barrier and the struck bits
};

constexpr int kBarrierBytes = 128;  // a cache line to itself

// On an H100, the kernel takes 31, 107 and 274 us for 1,000, 12,000 and 100,000 clustered boxes. Halving
// kBoxesPerBlock gains nothing; doubling it takes 1,000 boxes to 45 us.
constexpr int kBoxesPerBlock = 64;
constexpr int kTilesPerBlock = MaskTiles(8);  // so a lone block takes rounds of 256

template <typename T, int kThreads>
__global__ __launch_bounds__(kThreads, 1024 / kThreads /
                                           (sizeof(T) / 4)) void NmsKernel(const __grid_constant__ NmsParams<T> params,
                                                                           const Plan plan) {
  using Sort = TeamSort<T, kThreads>;
  using Suppression = TeamSuppression<T, kThreads, NmsCandidates<T>>;
  __shared__ union {
    typename Sort::Shared sort;
    typename Suppression::Shared suppression;
  } shared;

  const int item = blockIdx.x / plan.team_size;
  char* scratch = params.scratch.data + item * params.scratch.bytes;
  Team team(plan.team_size, reinterpret_cast<unsigned*>(scratch));
  int kept = 0;
  int32_t* indices = params.indices + int64_t{item} * params.max_output;

  if (params.num_boxes > 0) {
    auto* struck = reinterpret_cast<uint32_t*>(scratch + kBarrierBytes);
    auto* keys = reinterpret_cast<RankKey<T>*>(scratch + plan.keys_at);
    auto* work = reinterpret_cast<RankKey<T>*>(scratch + plan.work_at);
    for (int i = team.thread(); i < CeilDiv(params.num_boxes, kWarpSize); i += team.threads()) struck[i] = 0;

    const NmsCandidates<T> candidates(params, item);
    const auto key_of = [&](int index) { return candidates.KeyAt(index); };
    const int count = Sort::Run(team, shared.sort, key_of, params.num_boxes, keys, work);
    kept =
        Suppression(team, shared.suppression, candidates, RuleOf(params, item), {keys, struck, work, plan.round_size})
            .Run(count, indices);
  }
  for (int64_t i = kept + team.thread(); i < params.max_output; i += team.threads()) indices[i] = -1;
  if (team.thread() == 0) params.counts[item] = kept;
}

template <typename T, int kThreads>
void LaunchNms(CudaStream stream, const NmsParams<T>& params, int team_size) {
  const int64_t n = params.num_boxes, key_bytes = CeilDiv<int64_t>(n * sizeof(RankKey<T>), 16) * 16;
  Plan plan = {team_size};
  plan.keys_at = kBarrierBytes + CeilDiv(n, 128) * 16;
  plan.work_at = plan.keys_at + key_bytes;
  params.scratch.Require(plan.work_at + Max<int64_t>(key_bytes, kMaskTileBytes));

  // A larger round saves barriers but tests pairs that striking would have removed: each block gets a few
  // dozen tiles of the mask, as far as the scratch allows.
  const int64_t tiles =
      Min<int64_t>((params.scratch.bytes - plan.work_at) / kMaskTileBytes, kTilesPerBlock * team_size);
  int groups = kThreads / kWarpSize;
  while (MaskTiles(groups) > tiles) --groups;
  plan.round_size = groups * kWarpSize;

  const Grid grid = {int64_t{params.batch} * team_size, kThreads, 0, team_size > 1};
  Launch(stream, grid, NmsKernel<T, kThreads>, params, plan);
}

}  // namespace

template <typename T>
void Nms(CudaStream stream, const NmsParams<T>& params) {
  constexpr int kSmallBlock = 128, kLargeBlock = 4096 / sizeof(T);  // the most that static shared memory holds
  const int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount);
  const int per_item = processors / params.batch;
  // Several small blocks share a multiprocessor, which pays when there are many short lists.
  if (params.num_boxes <= kSmallBlock || (params.num_boxes <= 8 * kSmallBlock && params.batch > 2 * processors)) {
    return LaunchNms<T, kSmallBlock>(stream, params, 1);
  }
  const bool teams = per_item > 1 && DeviceAttribute(cudaDevAttrCooperativeLaunch);
  LaunchNms<T, kLargeBlock>(stream, params, teams ? Min(per_item, CeilDiv(params.num_boxes, kBoxesPerBlock)) : 1);
}

template void Nms(CudaStream, const NmsParams<float>&);
template void Nms(CudaStream, const NmsParams<double>&);

}  // namespace jo
