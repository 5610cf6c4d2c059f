// nms on the GPU: one launch, in which a team of blocks for each batch item sorts and then suppresses.
#include "csrc/detection/nms/box_tree.cuh"
#include "csrc/detection/nms/nms.h"
#include "csrc/detection/nms/sort.cuh"
#include "csrc/detection/nms/suppress.cuh"
#include "csrc/detection/nms/team_shape.cuh"

namespace jo {
namespace {

struct Plan {
  TeamShape shape;
  int64_t keys_at, work_at, tree_at;  // offsets in an item's scratch, which starts with the barrier and the struck bits
};

constexpr int kBarrierBytes = 128;  // a cache line to itself

// The tree takes about as long as testing each candidate against half this many kept boxes.
constexpr int kMostStrikers = 8192;

// The most threads whose boxes static shared memory holds.
template <typename Shape>
constexpr int kLargeBlock = (kIsRotated<Shape> ? 2048 : 4096) / sizeof(typename Shape::Real);

template <typename Shape>
struct RankedCandidates : NmsCandidates<Shape> {
  const RankKey<typename Shape::Real>* ranked;

  __device__ int IndexAt(int position) const { return ranked[position].index; }
};

template <typename Shape, int kThreads, bool kHasTree, typename T = typename Shape::Real>
__global__ __launch_bounds__(kThreads,
                             kLargeBlock<Shape> / kThreads) void NmsKernel(const __grid_constant__ NmsParams<T> params,
                                                                           const Plan plan) {
  using Sort = TeamSort<T, kThreads>;
  using Suppression = TeamSuppression<T, kThreads, RankedCandidates<Shape>>;
  __shared__ union {
    typename Sort::Shared sort;
    typename Suppression::Shared suppression;
  } shared;

  const int item = blockIdx.x / plan.shape.size, n = params.num_boxes;
  char* scratch = params.scratch.data + item * params.scratch.bytes;
  Team team(plan.shape.size, reinterpret_cast<unsigned*>(scratch));
  int kept = 0;
  int32_t* indices = params.indices + int64_t{item} * params.max_output;

  if (n > 0) {
    auto* struck = reinterpret_cast<uint32_t*>(scratch + kBarrierBytes);
    auto* keys = reinterpret_cast<RankKey<T>*>(scratch + plan.keys_at);
    auto* work = reinterpret_cast<RankKey<T>*>(scratch + plan.work_at);
    for (int i = team.thread(); i < CeilDiv(n, kWarpSize); i += team.threads()) struck[i] = 0;

    const RankedCandidates<Shape> candidates = {{params, item}, keys};
    const auto key_of = [&](int index) { return candidates.KeyAt(index); };
    const auto placed = [](int, const RankKey<T>&) {};
    Sort::SortRuns(team, shared.sort, key_of, n, keys, work, placed);
    team.FirstSync();
    Sort::MergeRuns(team, shared.sort, n, keys, work, placed);
    const SuppressionRule<T> rule = RuleOf(params, item);
    Suppression rounds(team, shared.suppression, candidates, rule, {struck, work, plan.shape.round_size});
    const int count = Sort::CountCandidates(keys, n);
    kept = rounds.Run(count, indices, kHasTree && rule.threshold >= 0 && !rule.adaptive() ? kMostStrikers : 0);
    if constexpr (kHasTree) {
      if (kept == Suppression::kGaveUp) {
        const TreeMemory<T> memory(scratch + plan.tree_at, n);
        const auto order = TreeOrder<T>::template Of<kThreads>(candidates, count, rule.offset);
        const auto place_of = [&](int i) { return order.KeyOf(candidates.BoxAt(keys[i].index), i, rule.offset); };
        Sort::SortRuns(team, shared.sort, place_of, count, memory.keys, work, placed);
        team.Sync();
        Sort::MergeRuns(team, shared.sort, count, memory.keys, work, placed);
        TeamTree<T, kThreads, RankedCandidates<Shape>> tree(team, candidates, rule, memory, count);
        tree.Settle(rounds, struck);
        kept = tree.List(indices, rounds.Run(count, indices), shared.suppression);
      }
    }
  }
  for (int64_t i = kept + team.thread(); i < params.max_output; i += team.threads()) indices[i] = -1;
  if (team.thread() == 0) params.counts[item] = kept;
}

}  // namespace

template <typename T>
void Nms(CudaStream stream, const NmsParams<T>& params) {
  const int64_t n = params.num_boxes, key_bytes = CeilDiv<int64_t>(n * sizeof(RankKey<T>), 16) * 16;
  Plan plan;
  plan.keys_at = kBarrierBytes + CeilDiv(n, 128) * 16;
  plan.work_at = plan.keys_at + key_bytes;
  plan.tree_at = plan.work_at + key_bytes;
  const bool may_keep_many = n > 2 * kMostStrikers && params.max_output > kMostStrikers;
  params.scratch.Require(may_keep_many ? plan.tree_at + TreeMemory<T>::Bytes(n)
                                       : plan.work_at + Max<int64_t>(key_bytes, kMaskTileBytes));
  WithShape(params, [&](auto box) {
    using Shape = decltype(box);
    constexpr int kLarge = kLargeBlock<Shape>;
    CooperateIfAllowed(stream, [&](bool cooperative) {
      plan.shape = ShapeTeams(cooperative, kLarge, params.batch, n, params.scratch.bytes - plan.work_at);
      auto kernel = plan.shape.threads == kSmallBlock ? NmsKernel<Shape, kSmallBlock, false> : NmsKernel<Shape, kLarge, false>;
      if (may_keep_many) kernel = NmsKernel<Shape, kLarge, kIsUpright<Shape> || kIsRotated<Shape>>;
      Launch(stream, plan.shape.grid(params.batch), kernel, params, plan);
    });
  });
}

template void Nms(CudaStream, const NmsParams<float>&);
template void Nms(CudaStream, const NmsParams<double>&);

}  // namespace jo
