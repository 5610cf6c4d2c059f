// nms on the GPU: a team of blocks for each batch item sorts and then suppresses, in one launch. A second follows if
// the lists are long enough to need the tree.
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
  bool has_tree;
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

// A team's work on one batch item.
template <typename Shape, int kThreads, typename T = typename Shape::Real>
struct Item {
  using Sort = TeamSort<T, kThreads>;
  using Suppression = TeamSuppression<T, kThreads, RankedCandidates<Shape>>;

  union Shared {
    typename Sort::Shared sort;
    typename Suppression::Shared suppression;
  };

  __device__ Item(const NmsParams<T>& params, const Plan& plan)
      : number(blockIdx.x / plan.shape.size),
        scratch(params.scratch.data + number * params.scratch.bytes),
        team(plan.shape.size, reinterpret_cast<unsigned*>(scratch)),
        struck(reinterpret_cast<uint32_t*>(scratch + kBarrierBytes)),
        keys(reinterpret_cast<RankKey<T>*>(scratch + plan.keys_at)),
        work(reinterpret_cast<RankKey<T>*>(scratch + plan.work_at)),
        indices(params.indices + int64_t{number} * params.max_output) {}

  __device__ unsigned* second_barrier() const { return reinterpret_cast<unsigned*>(scratch) + 1; }  // the tree's

  __device__ void Finish(const NmsParams<T>& params, int kept) const {
    for (int64_t i = Max(kept, 0) + team.thread(); i < params.max_output; i += team.threads()) indices[i] = -1;
    if (team.thread() == 0) params.counts[number] = kept;
  }

  int number;
  char* scratch;
  Team team;
  uint32_t* struck;
  RankKey<T>*keys, *work;
  int32_t* indices;
};

template <typename Shape, int kThreads, typename T = typename Shape::Real>
__global__ __launch_bounds__(kThreads,
                             kLargeBlock<Shape> / kThreads) void NmsKernel(const __grid_constant__ NmsParams<T> params,
                                                                           const Plan plan) {
  using Work = Item<Shape, kThreads>;
  __shared__ typename Work::Shared shared;
  Work item(params, plan);
  Team& team = item.team;
  const int n = params.num_boxes;
  if (n == 0) return item.Finish(params, 0);
  if (team.thread() == 0) *item.second_barrier() = 0;
  for (int i = team.thread(); i < CeilDiv(n, kWarpSize); i += team.threads()) item.struck[i] = 0;

  const RankedCandidates<Shape> candidates = {{params, item.number}, item.keys};
  const auto key_of = [&](int index) { return candidates.KeyAt(index); };
  const auto placed = [](int, const RankKey<T>&) {};
  Work::Sort::SortRuns(team, shared.sort, key_of, n, item.keys, item.work, placed);
  team.FirstSync();
  Work::Sort::MergeRuns(team, shared.sort, n, item.keys, item.work, placed);
  const SuppressionRule<T> rule = RuleOf(params, item.number);
  typename Work::Suppression rounds(team, shared.suppression, candidates, rule,
                                    {item.struck, item.work, plan.shape.round_size});
  const bool may_give_up = kThreads > kSmallBlock && plan.has_tree && rule.threshold >= 0 && !rule.adaptive();
  item.Finish(params,
              rounds.Run(Work::Sort::CountCandidates(item.keys, n), item.indices, may_give_up ? kMostStrikers : 0));
}

// Takes over the items whose rounds gave up. In one kernel with them, it would slow them by a tenth.
template <typename Shape, typename T = typename Shape::Real>
__global__ __launch_bounds__(kLargeBlock<Shape>, 1) void TreeKernel(const __grid_constant__ NmsParams<T> params,
                                                                    const Plan plan) {
  constexpr int kThreads = kLargeBlock<Shape>;
  using Work = Item<Shape, kThreads>;
  __shared__ typename Work::Shared shared;
  Work item(params, plan);
  if (params.counts[item.number] != Work::Suppression::kGaveUp) return;
  Team& team = item.team = Team(plan.shape.size, item.second_barrier());

  const RankedCandidates<Shape> candidates = {{params, item.number}, item.keys};
  const SuppressionRule<T> rule = RuleOf(params, item.number);
  const int count = Work::Sort::CountCandidates(item.keys, params.num_boxes);
  const TreeMemory<T> memory(item.scratch + plan.tree_at, params.num_boxes);
  const auto order = TreeOrder<T>::template Of<kThreads>(candidates, count, rule.offset);
  const auto key_of = [&](int i) { return order.KeyOf(candidates.BoxAt(candidates.IndexAt(i)), i, rule.offset); };
  const auto placed = [](int, const RankKey<T>&) {};
  Work::Sort::SortRuns(team, shared.sort, key_of, count, memory.keys, item.work, placed);
  team.Sync();
  Work::Sort::MergeRuns(team, shared.sort, count, memory.keys, item.work, placed);

  typename Work::Suppression rounds(team, shared.suppression, candidates, rule,
                                    {item.struck, item.work, plan.shape.round_size});
  TeamTree<T, kThreads, RankedCandidates<Shape>> tree(team, candidates, rule, memory, count);
  tree.Settle(rounds, item.struck);
  item.Finish(params, tree.List(item.indices, rounds.Run(count, item.indices), shared.suppression));
}

}  // namespace

template <typename T>
void Nms(CudaStream stream, const NmsParams<T>& params) {
  const int64_t n = params.num_boxes, key_bytes = CeilDiv<int64_t>(n * sizeof(RankKey<T>), 16) * 16;
  Plan plan;
  plan.keys_at = kBarrierBytes + CeilDiv(n, 128) * 16;
  plan.work_at = plan.keys_at + key_bytes;
  plan.tree_at = plan.work_at + key_bytes;
  plan.has_tree = params.overlaps != Overlaps::kGiven && n > 2 * kMostStrikers && params.max_output > kMostStrikers;
  params.scratch.Require(plan.has_tree ? plan.tree_at + TreeMemory<T>::Bytes(n)
                                       : plan.work_at + Max<int64_t>(key_bytes, kMaskTileBytes));
  WithShape(params, [&](auto box) {
    using Shape = decltype(box);
    constexpr int kLarge = kLargeBlock<Shape>;
    CooperateIfAllowed(stream, [&](bool cooperative) {
      plan.shape = ShapeTeams(cooperative, kLarge, params.batch, n, params.scratch.bytes - plan.work_at);
      const auto kernel = plan.shape.threads == kSmallBlock ? NmsKernel<Shape, kSmallBlock> : NmsKernel<Shape, kLarge>;
      Launch(stream, plan.shape.grid(params.batch), kernel, params, plan);
      if constexpr (kIsUpright<Shape> || kIsRotated<Shape>) {
        if (plan.has_tree) Launch(stream, plan.shape.grid(params.batch), TreeKernel<Shape>, params, plan);
      }
    });
  });
}

template void Nms(CudaStream, const NmsParams<float>&);
template void Nms(CudaStream, const NmsParams<double>&);

}  // namespace jo
