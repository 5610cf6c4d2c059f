// A head's post-processing on the GPU, in two launches. The first reads all the scores and keeps the maximum of each
// chunk. In the second, a team of blocks for each batch item selects, sorts, decodes and suppresses. It does so in
// waves: each wave takes the best candidates that earlier waves left, until the result is full.
#include "csrc/detection/heads/chunk_maxima.h"
#include "csrc/detection/heads/class_limits.cuh"
#include "csrc/detection/heads/top_k.cuh"
#include "csrc/detection/nms/sort.cuh"
#include "csrc/detection/nms/suppress.cuh"
#include "csrc/detection/nms/team_shape.cuh"

namespace jo {
namespace {

// With 1,024 threads, registers spill, and every team barrier empties the cache that holds them. The largest boxes need
// fewer still, to fit in shared memory.
template <typename Shape>
constexpr int kLargeBlock = sizeof(Shape) > 32 ? 256 : 512;

// How many blocks must fit on a multiprocessor, which limits their registers.
template <typename Shape, int kThreads>
constexpr int kResident = kThreads == kSmallBlock ? 128 / sizeof(Shape) : 1;

// Decoded candidates in rank order. Suppression knows them by their position.
template <typename Shape_, typename T = typename Shape_::Real>
struct Decoded {
  using Shape = Shape_;

  const Head<T>& head;
  const RankKey<T>* ranked;
  const Aligned<Shape>* boxes;

  __device__ int IndexAt(int position) const { return position; }
  __device__ Shape BoxAt(int position) const { return Aligned<Shape>(boxes[position]); }
  __device__ int64_t LabelAt(int position) const { return head.GroupOf(ranked[position].index); }
  __device__ bool labelled() const { return head.options.labelled(); }
};

template <typename Shape, int kThreads>
class TeamDetection {
  using T = typename Shape::Real;
  using Key = RankKey<T>;
  using Selection = BlockSelection<T, kThreads>;
  using Sort = TeamSort<T, kThreads>;
  using Budget = BlockBudget<kThreads>;
  using Suppression = TeamSuppression<T, kThreads, Decoded<Shape>>;

 public:
  union Shared {
    typename Selection::Shared selection;
    struct {
      typename Sort::Shared sort;
      cub::Uninitialized<Selected<T>[kMaxLevels]> found;
    } sorting;
    typename Budget::Shared budget;
    typename Suppression::Shared suppression;
  };

  __device__ TeamDetection(Team& team, Shared& shared, const Head<T>& head, const HeadPlan<T>& plan, char* scratch)
      : team_(team), shared_(shared), head_(head), plan_(plan), scratch_(scratch) {}

  // Block 0 of the team gets the kept candidates' positions in the plan's `ranked` and `boxes`. Returns their number.
  __device__ int Run(int round_size, int32_t* positions) {
    const HeadOptions& options = head_.options;
    for (int i = team_.thread(); i < plan_.taken.size; i += team_.threads()) {
      plan_.taken.In(scratch_)[i] = plan_.fresh.In(scratch_)[i] = 0;
    }
    Wave<T> wave = {Key::BeforeAll(), plan_.first_wave, 0, 0, true};
    int kept = 0, budget = options.top_k;
    while (true) {
      wave.wanted = Min(Min(wave.reach, plan_.last_wave), budget);
      wave.slack = Min(wave.wanted / 8, plan_.last_wave - wave.wanted);
      Select(wave);
      const Key limit = shared_.sorting.found.Alias()[0].limit;
      const int count = ApplyClassLimits(kept, Rank(kept), budget);

      const Decoded<Shape> decoded = {head_, plan_.ranked.In(scratch_), plan_.template Boxes<Shape>(scratch_)};
      const SuppressionMemory memory = {plan_.struck.In(scratch_), plan_.work.In(scratch_), round_size,
                                        plan_.rooms.In(scratch_)};
      kept = Suppression(team_, shared_.suppression, decoded, head_.rule, memory).Run(count, positions);
      if (!options.in_waves() || limit.dropped() || kept == options.max_output || budget == 0) return kept;

      team_.Sync();
      if (team_.rank() == 0) MoveToFront(positions, kept);
      wave = {wave.from < limit ? limit : wave.from, Min(wave.reach, kNoLimit / 4) * 4, 0, 0, false};
    }
  }

 private:
  // Leaves what was selected from each segment in shared memory. If the parts of a segment together found too few,
  // a second pass searches that segment as a whole.
  __device__ void Select(const Wave<T>& wave) {
    Selected<T>*selected = plan_.selected.In(scratch_), *found = shared_.sorting.found.Alias();
    const auto fell_short = [&](const Selected<T>& x) {
      return !head_.options.in_waves() && x.keys.size < wave.wanted && !x.limit.dropped();
    };
    for (int i = team_.thread(); i < plan_.struck.size; i += team_.threads()) plan_.struck.In(scratch_)[i] = 0;
    for (bool again = false;; again = true) {
      if (again) team_.Sync();
      for (int part = team_.rank(), s = 0; part < plan_.parts; part += team_.size()) {
        while (part >= plan_.segment[s].first_part + plan_.segment[s].parts) ++s;
        const int number = part - plan_.segment[s].first_part, parts = again ? 1 : plan_.segment[s].parts;
        if (again && (number > 0 || !fell_short(selected[s]))) continue;
        const Selected<T> mine = Selection(shared_.selection, head_, plan_, scratch_, s, wave).Search(number, parts);
        if (threadIdx.x == 0) selected[parts == 1 ? s : plan_.segments + part] = mine;
      }
      wave.first && !again ? team_.FirstSync() : team_.Sync();
      if (plan_.parts > plan_.segments && !again) {
        if (const int s = team_.rank(); s < plan_.segments && plan_.segment[s].parts > 1) {
          const Selection selection(shared_.selection, head_, plan_, scratch_, s, wave);
          const Selected<T> all = selection.Combine(selected + plan_.segments + plan_.segment[s].first_part);
          if (threadIdx.x == 0) selected[s] = all;
        }
        team_.Sync();
      }
      if (threadIdx.x < plan_.segments) found[threadIdx.x] = selected[threadIdx.x];
      if (!__syncthreads_or(threadIdx.x < plan_.segments && fell_short(found[threadIdx.x]))) return;
    }
  }

  // Sorts the selected keys after the `kept` ones, and decodes their boxes. Returns their number, with the kept ones.
  __device__ int Rank(int kept) {
    const Selected<T>* found = shared_.sorting.found.Alias();
    int count = kept;
    for (int segment = 0; segment < plan_.segments; ++segment) count += found[segment].keys.size;

    Key *ranked = plan_.ranked.In(scratch_), *spare = reinterpret_cast<Key*>(plan_.work.In(scratch_));
    const auto key_of = [&](int i) {
      if (i < kept) return ranked[i];
      int segment = 0;
      for (i -= kept; i >= found[segment].keys.size; ++segment) i -= found[segment].keys.size;
      Key key = found[segment].keys.In(scratch_)[i];
      if (head_.options.best_class_only)
        key.index = key.index * head_.classes() + plan_.best_labels.In(scratch_)[key.index];
      return key;
    };
    const auto placed = [&](int position, const Key& key) {
      Decode(head_, plan_, scratch_, position, key.index, position >= kept);
    };
    Sort::SortRuns(team_, shared_.sorting.sort, key_of, count, ranked, spare, placed);
    team_.Sync();
    Sort::MergeRuns(team_, shared_.sorting.sort, count, ranked, spare, placed);
    return count;
  }

  __device__ __noinline__ static void Decode(const Head<T>& head, const HeadPlan<T>& plan, char* scratch, int position,
                                             int index, bool fresh) {
    const Shape box = head.template BoxOf<Shape>(index);
    plan.template Boxes<Shape>(scratch)[position] = {box};
    if (!head.LargeEnough(box)) StrikeOut(plan.struck.In(scratch), position);
    if (fresh && plan.fresh.size > 0) atomicAdd(plan.fresh.In(scratch) + head.options.classes.Take(index), 1);
  }

  // Returns the position after the last candidate that `budget` allows, and subtracts those that are new from it.
  __device__ int ApplyClassLimits(int kept, int count, int& budget) {
    if (plan_.taken.size > 0) {
      StrikeOverLimit(team_, head_, plan_, scratch_, kept, count);
      team_.Sync();
    }
    if (head_.options.top_k == kNoLimit) return count;
    budget += kept;
    return Budget::Spend(shared_.budget, plan_.struck.In(scratch_), count, budget);
  }

  __device__ void MoveToFront(const int32_t* positions, int kept) const {
    Key* ranked = plan_.ranked.In(scratch_);
    for (int first = 0; first < kept; first += kThreads) {
      const int i = first + threadIdx.x;
      const Key key = ranked[positions[Min(i, kept - 1)]];
      __syncthreads();
      if (i < kept) ranked[i] = key;
    }
  }

  Team& team_;
  Shared& shared_;
  const Head<T>& head_;
  const HeadPlan<T>& plan_;
  char* scratch_;
};

template <typename Shape, int kThreads, typename T = typename Shape::Real>
__global__ __launch_bounds__(kThreads,
                             kResident<Shape, kThreads>) void DetectKernel(const __grid_constant__ HeadParams<T> params,
                                                                           const __grid_constant__ HeadPlan<T> given,
                                                                           const TeamShape shape) {
  using Detection = TeamDetection<Shape, kThreads>;
  __shared__ typename Detection::Shared shared;
  __shared__ cub::Uninitialized<Head<T>> head_storage;
  __shared__ cub::Uninitialized<HeadPlan<T>> plan_storage;
  Head<T>& head = head_storage.Alias();
  const HeadPlan<T>& plan = plan_storage.Alias();

  const int item = blockIdx.x / shape.size;
  // The plan is copied to shared memory by many threads, so that its cache misses overlap.
  const uint64_t* words = reinterpret_cast<const uint64_t*>(&given);
  for (int i = kThreads - 1 - threadIdx.x; i < sizeof(given) / 8; i += kThreads) {
    reinterpret_cast<uint64_t*>(&plan_storage)[i] = words[i];
  }
  if (threadIdx.x < params.options.num_levels) head.SetUpLevel(params, item, threadIdx.x);
  if (threadIdx.x == kWarpSize) head.SetUp(params, item);
  if (threadIdx.x == 2 * kWarpSize) head.SetUpDecoding(params, item);
  __syncthreads();

  char* scratch = params.scratch.data + item * params.scratch.bytes;
  Team team(shape.size, plan.barrier.In(scratch));
  const int64_t rows = int64_t{item} * params.options.max_output;
  int32_t* positions = params.indices + rows;
  const int kept =
      plan.last_wave > 0 ? Detection(team, shared, head, plan, scratch).Run(shape.round_size, positions) : 0;

  __syncthreads();
  for (int i = threadIdx.x; team.rank() == 0 && i < kept; i += kThreads) {
    const int position = positions[i];
    const Shape box = plan.template Boxes<Shape>(scratch)[position];
    head.Write(params, rows + i, plan.ranked.In(scratch)[position].index, box);
  }
  for (int64_t i = kept + team.thread(); i < params.options.max_output; i += team.threads())
    Head<T>::template Pad<Shape>(params, rows + i);
  if (team.thread() == 0) params.counts[item] = kept;
}

template <typename Shape, typename T>
void LaunchTeams(CudaStream stream, const HeadParams<T>& params, const HeadPlan<T>& unshared) {
  constexpr int kLarge = kLargeBlock<Shape>;
  CooperateIfAllowed(stream, [&](bool cooperative) {
    HeadPlan<T> plan = unshared;
    // A small block would be slow to read many scores, however few candidates it finds.
    const TeamShape shape =
        ShapeTeams(cooperative, kLarge, params.batch, Max(plan.ranked.size, params.Pairs() / 64), plan.work_bytes);
    plan.Share(shape.size);
    const auto kernel = shape.threads == kSmallBlock ? DetectKernel<Shape, kSmallBlock> : DetectKernel<Shape, kLarge>;
    Launch(stream, shape.grid(params.batch), kernel, params, plan, shape);
  });
}

}  // namespace

template <typename T>
void Detect(CudaStream stream, const HeadParams<T>& params) {
  const HeadPlan<T> plan(params);
  if (plan.last_wave > 0) FindChunkMaxima(stream, params, plan);
  params.options.rotated ? LaunchTeams<RotatedBox<T>>(stream, params, plan) : LaunchTeams<Box<T>>(stream, params, plan);
}

template void Detect(CudaStream, const HeadParams<float>&);
template void Detect(CudaStream, const HeadParams<double>&);

}  // namespace jo
