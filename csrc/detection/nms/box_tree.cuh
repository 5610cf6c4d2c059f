// Suppression by position, for a long list of which most boxes are kept. There suppress.cuh's rounds are quadratic.
// Strategy: the candidates are sorted by size and then along a Hilbert curve. Each 32 make a leaf, and each 32 nodes a
//   node of the next level. In a sweep, a warp takes a leaf and tests its open candidates against the leaves near them.
//   One is struck out if a kept box suppresses it, and kept once no open one could. A few sweeps settle nearly all.
//   Long chains of boxes that each wait for the one before are left to the rounds.
// Bound: latency, since a leaf's boxes are three dependent loads away.
// Determinism: when a candidate is settled depends on timing, but how it is settled does not.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "csrc/detection/nms/sort.h"
#include "csrc/detection/nms/suppress.cuh"
#include "csrc/detection/nms/team_shape.cuh"

namespace jo {

// The bounds and the range of areas of some boxes.
template <typename T>
struct TreeNode {
  Box<T> bounds;
  T least, most;

  __device__ static TreeNode Empty() { return {Box<T>::Nowhere(), T(HUGE_VAL), 0}; }

  template <typename Shape>
  __device__ static TreeNode Of(const Shape& box, T offset) {
    return CanOverlap(box, offset) ? TreeNode{box.Bounds(), box.Area(offset), box.Area(offset)} : Empty();
  }

  __device__ TreeNode OverWarp() const {
    TreeNode all = *this;
#pragma unroll 1
    for (int step = 1; step < kWarpSize; step *= 2) {
      const auto other = [step](T x) { return __shfl_xor_sync(kAllLanes, x, step); };
      const Box<T>& box = all.bounds;
      all = {Hull(box, {other(box.x1), other(box.y1), other(box.x2), other(box.y2)}), Min(all.least, other(all.least)),
             Max(all.most, other(all.most))};
    }
    return all;
  }

  // False only if no box of one has an IoU above the threshold with a box of the other.
  __device__ bool MayMeet(const TreeNode& other, const SuppressionRule<T>& rule) const {
    const Box<T> shared = Intersect(bounds, other.bounds);
    return (shared.Width(rule.offset) >= 0) & (shared.Height(rule.offset) >= 0) &
           (most * T(1.001) >= rule.threshold * other.least) & (other.most * T(1.001) >= rule.threshold * least);
  }
};

// What a team shares in global memory, for up to `n` candidates.
template <typename T>
struct TreeMemory {
  static constexpr int kMostSweeps = 64;

  JO_HOST_DEVICE static int64_t Nodes(int64_t n) { return n / (kWarpSize - 1) + 8; }
  JO_HOST_DEVICE static int64_t Bytes(int64_t n) {
    return n * (sizeof(RankKey<T>) + 1) + Nodes(n) * (sizeof(TreeNode<T>) + 8) +
           (kMostSweeps + kLargestTeam) * sizeof(int);
  }

  __device__ TreeMemory(char* data, int n)
      : keys(reinterpret_cast<RankKey<T>*>(data)),
        nodes(reinterpret_cast<TreeNode<T>*>(keys + n)),
        states(reinterpret_cast<uint64_t*>(nodes + Nodes(n))),
        open_counts(reinterpret_cast<int*>(states + Nodes(n))),
        kept_counts(open_counts + kMostSweeps),
        kept(reinterpret_cast<bool*>(kept_counts + kLargestTeam)) {}

  RankKey<T>* keys;    // in the tree's order; a key's index is a position in the order of rank
  TreeNode<T>* nodes;  // level by level, from the leaves up
  uint64_t* states;    // for each leaf, which of its candidates are open, and in the high half which are kept
  int *open_counts, *kept_counts;  // after each sweep, and in each block's share
  bool* kept;                      // by index
};

// Gives the keys whose order is the tree's. Positions are measured within the hull of a sample of the centres, which a
// few stray boxes are unlikely to stretch.
template <typename T>
struct TreeOrder {
  static constexpr int kBits = 14;

  Box<T> extent;

  // The whole block calls it.
  template <int kThreads, typename Source>
  __device__ static TreeOrder Of(const Source& source, int count, T offset) {
    using Reduce = cub::BlockReduce<Box<T>, kThreads>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ Box<T> extent;
    const auto box = source.BoxAt(source.IndexAt(int64_t{count} * threadIdx.x / kThreads));
    const Box<T> own = CanOverlap(box, offset) ? Centre(box.Bounds()) : Box<T>::Nowhere();
    const Box<T> all = Reduce(storage).Reduce(own, [](Box<T> a, Box<T> b) { return Hull(a, b); });
    if (threadIdx.x == 0) extent = all;
    __syncthreads();
    return {extent};
  }

  // Boxes whose areas are within a factor of 16 mostly share the first four bits.
  template <typename Shape>
  __device__ RankKey<T> KeyOf(const Shape& box, int position, T offset) const {
    constexpr uint32_t kLast = (1 << kBits) - 1;
    const Box<T> centre = Centre(box.Bounds());
    const T scale = kLast / Max(extent.Width(0), extent.Height(0));
    const auto cell = [&](T x, T low) -> uint32_t { return Clamp((x - low) * scale, T(0), T(kLast)); };
    uint32_t x = cell(centre.x1, extent.x1), y = cell(centre.y1, extent.y1);
    uint32_t order = BitCast<uint32_t>(static_cast<float>(box.Area(offset))) >> 25;
#pragma unroll 1
    for (int bit = kBits - 1; bit >= 0; --bit) {
      const uint32_t right = x >> bit & 1, up = y >> bit & 1;
      order = order << 2 | (3 * right ^ up);
      const uint32_t swapped = up ? 0 : x ^ y ^ -right;  // the first and the last quarter are turned over
      x ^= swapped, y ^= swapped;
    }
    return {static_cast<uint32_t>(position), order};
  }

 private:
  __device__ static Box<T> Centre(const Box<T>& box) {
    const T x = box.x1 / 2 + box.x2 / 2, y = box.y1 / 2 + box.y2 / 2;
    return {x, y, x, y};
  }
};

template <typename T, int kThreads, typename Source>
class TeamTree {
  static_assert(kThreads >= kLargestTeam);
  using Node = TreeNode<T>;
  using Suppression = TeamSuppression<T, kThreads, Source>;

 public:
  // The rule must not be serial, and its threshold not negative.
  __device__ TeamTree(Team& team, const Source& source, const SuppressionRule<T>& rule, const TreeMemory<T>& memory,
                      int count)
      : team_(team), source_(source), rule_(rule), memory_(memory), count_(count) {}

  // From the sorted keys, marks the boxes that it can show to be kept, and strikes out every candidate but those that
  // are still open. No kept box suppresses one of those. What is struck out already must have lost.
  __device__ void Settle(const Suppression& suppression, uint32_t* struck) {
    Build(struck);
    int earlier = INT32_MAX, last = INT32_MAX;  // the numbers of open candidates after the two sweeps before
    for (int sweep = 0, final = false;; ++sweep) {
      int open = 0;
      for (int leaf = team_.warp(); leaf < leaves(); leaf += team_.warps()) open += Sweep(suppression, leaf, !final);
      if (open > 0 && Lane() == 0) atomicAdd(memory_.open_counts + sweep, open);
      team_.Sync();
      open = __ldcg(memory_.open_counts + sweep);
      if (open == 0 || final) break;
      final = open <= kThreads || open > earlier - earlier / 8 || sweep + 2 == TreeMemory<T>::kMostSweeps;
      earlier = last, last = open;
    }
    for (int i = team_.thread(); i < count_; i += team_.threads()) {
      const uint2 state = StateOf(i / kWarpSize);
      memory_.kept[source_.IndexAt(PositionAt(i))] = state.y >> Lane() & 1;
      if (!(state.x >> Lane() & 1)) StrikeOut(struck, PositionAt(i));
    }
    team_.Sync();
  }

  // `indices` has `more` further kept boxes. Replaces them with all that are kept, by rank, and returns their number.
  __device__ int List(int32_t* indices, int more, typename Suppression::Shared& shared) {
    using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    const auto scan = [&](int own, int& total) {
      int before;
      __syncthreads();
      Scan(shared.scan).ExclusiveSum(own, before, total);
      return before;
    };
    team_.Sync();
    for (int i = team_.thread(); i < more; i += team_.threads()) memory_.kept[indices[i]] = true;
    team_.Sync();

    const int share = CeilDiv(count_, team_.size()), begin = Min<int64_t>(int64_t{share} * team_.rank(), count_);
    const int size = Min(share, count_ - begin);
    int own = 0, total, listed;
    for (int i = threadIdx.x; i < size; i += kThreads) own += memory_.kept[source_.IndexAt(begin + i)];
    scan(own, total);
    if (threadIdx.x == 0) memory_.kept_counts[team_.rank()] = total;
    team_.Sync();

    const int of_block = threadIdx.x < team_.size() ? memory_.kept_counts[threadIdx.x] : 0;
    scan(threadIdx.x < team_.rank() ? of_block : 0, listed);
    for (int first = 0; first < size; first += kThreads, listed += total) {
      const int index = source_.IndexAt(begin + Min<int>(first + threadIdx.x, size - 1));
      const bool kept = first + threadIdx.x < size && memory_.kept[index];
      const int row = listed + scan(kept, total);
      if (kept && row < rule_.max_output) indices[row] = index;
    }
    scan(of_block, total);
    return Min(total, rule_.max_output);
  }

 private:
  __device__ int leaves() const { return CeilDiv(count_, kWarpSize); }
  __device__ int PositionAt(int i) const { return memory_.keys[Min(i, count_ - 1)].index; }

  // Another warp may change it at any time.
  using State = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;
  __device__ uint2 StateOf(int leaf) const {
    return BitCast<uint2>(State(memory_.states[leaf]).load(cuda::memory_order_relaxed));
  }

  // Lane `i` of each warp keeps where level `i` starts among the nodes.
  __device__ void Build(const uint32_t* struck) {
    if (team_.rank() == 0 && threadIdx.x < TreeMemory<T>::kMostSweeps) memory_.open_counts[threadIdx.x] = 0;
    for (int leaf = team_.warp(); leaf < leaves(); leaf += team_.warps()) {
      const int i = leaf * kWarpSize + Lane(), position = PositionAt(i);
      const bool open = i < count_ && !(__ldcg(struck + position / kWarpSize) >> position % kWarpSize & 1);
      const Node node =
          (open ? Node::Of(source_.BoxAt(source_.IndexAt(position)), rule_.offset) : Node::Empty()).OverWarp();
      const uint32_t lanes = __ballot_sync(kAllLanes, open);
      if (Lane() == 0) memory_.nodes[leaf] = node, memory_.states[leaf] = lanes;
    }
    for (int first = 0, size = leaves();; first += size, size = CeilDiv(size, kWarpSize), ++top_) {
      team_.Sync();
      if (Lane() > top_) start_ = first + size;
      if (size <= kWarpSize) break;
      for (int parent = team_.warp(); parent * kWarpSize < size; parent += team_.warps()) {
        const int child = parent * kWarpSize + Lane();
        const Node node = (child < size ? memory_.nodes[first + child] : Node::Empty()).OverWarp();
        if (Lane() == 0) memory_.nodes[first + size + parent] = node;
      }
    }
  }

  // Calls `visit(leaf, near)` for the leaves that may meet a box of the warp, with whether that is the lane's own.
  // `all` covers the boxes. A lane stops asking once `asks` is false.
  template <typename F>
  __device__ void ForEachNear(const Node& all, const Node& own, const bool& asks, const F& visit) const {
    const auto start = [&](int level) { return __shfl_sync(kAllLanes, start_, level); };
    int level = top_, first = 0;
    uint32_t waiting = 0, saved = 0;  // children that are still to be visited; lane `i` saves those of level `i`
    for (bool entering = true;;) {
      if (entering) {
        const int child = start(level) + first + Lane(), end = start(level + 1);
        waiting = __ballot_sync(kAllLanes, child < end && all.MayMeet(memory_.nodes[child], rule_));
        entering = false;
      }
      if (waiting == 0) {
        if (level == top_) return;
        waiting = __shfl_sync(kAllLanes, saved, ++level), first = first / kWarpSize & -kWarpSize;
        continue;
      }
      const int child = first + __ffs(waiting) - 1;
      waiting &= waiting - 1;
      const bool near = own.MayMeet(memory_.nodes[start(level) + child], rule_) & asks;
      if (!__any_sync(kAllLanes, near)) continue;
      if (level == 0) {
        visit(child, near);
      } else {
        if (Lane() == level) saved = waiting;
        --level, first = child * kWarpSize, entering = true;
      }
    }
  }

  // Returns how many of the leaf's candidates stay open. Unless it `keeps`, it only strikes.
  __device__ int Sweep(const Suppression& suppression, int leaf, bool keeps) const {
    uint2 state = StateOf(leaf);
    if (state.x == 0) return 0;
    const int position = PositionAt(leaf * kWarpSize + Lane());
    const auto candidate = suppression.CandidateInPosition(position);
    bool alive = state.x >> Lane() & 1, waits = !keeps;
    ForEachNear(memory_.nodes[leaf], Node::Of(candidate.box, rule_.offset), alive, [&](int other, bool near) {
      const uint2 seen = StateOf(other);
      const uint32_t suspects = near ? seen.y | (waits ? 0 : seen.x) : 0;
      if (!__any_sync(kAllLanes, suspects)) return;
      const uint32_t earlier = suspects & suppression.StageInWarp(PositionAt(other * kWarpSize + Lane()), position);
#pragma unroll 1
      for (int kept = 1; kept >= 0; --kept) {
        const bool hit = suppression.IsSuppressedInWarp(candidate, alive ? earlier & (kept ? seen.y : seen.x) : 0);
        alive &= !(hit && kept), waits |= hit;
      }
    });
    state = {__ballot_sync(kAllLanes, alive && waits), state.y | __ballot_sync(kAllLanes, alive && !waits)};
    if (Lane() == 0) State(memory_.states[leaf]).store(BitCast<uint64_t>(state), cuda::memory_order_relaxed);
    return __popc(state.x);
  }

  Team& team_;
  const Source source_;
  const SuppressionRule<T> rule_;
  const TreeMemory<T> memory_;
  int count_, top_ = 0, start_ = 0;
};

}  // namespace jo
