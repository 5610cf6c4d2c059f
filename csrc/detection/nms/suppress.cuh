// Greedy suppression inside a running kernel, by a team of blocks.
// Strategy: the team works in rounds. Each takes the best candidates still alive, at most one a thread. The team fills
//   a bit mask of which would suppress which. Every block solves it for itself, which is cheaper than passing the
//   answer on. Then the team strikes out (marks as suppressed) every later candidate that the newly kept boxes
//   suppress. Labels are compared first, 32 at a time, so few IoUs are computed where there are many labels.
// Bound: the latency of a round, with its two barriers, while few boxes are kept; otherwise arithmetic,
//   candidates x kept boxes over the whole team. Memory is linear.
// Determinism: the only atomics set bits.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cuda/std/limits>

#include "csrc/common/team.cuh"
#include "csrc/detection/nms/suppress.h"

namespace jo {

// What a team shares in global memory.
struct SuppressionMemory {
  uint32_t* struck;  // a bit for each ranked candidate, set at the start if it takes no part
  void* work;        // room for the mask of `round_size` candidates, and for two T a candidate
  int round_size;    // a multiple of 32, at most one a thread
  int* rooms;        // a number for each candidate, if the rule is capped
};

__device__ inline void StrikeOut(uint32_t* struck, int position) {
  atomicOr(struck + position / kWarpSize, 1u << position % kWarpSize);
}

// `Source` has a `Shape`, `IndexAt(position)` for the candidates in rank order, `BoxAt(index)`, `LabelAt(index)` and
// `labelled()`.
template <typename T, int kThreads, typename Source>
class TeamSuppression {
  using Shape = typename Source::Shape;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kSlices = 8;
  static constexpr int kFewSuspects = 6;  // up to this many are quicker to test exactly than to rule out
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  // `boxes`, `bounds` and `labels` hold a round's candidates, and then those of them that were kept.
  struct Shared {
    Aligned<Shape> boxes[kThreads];
    alignas(16) T bounds[kThreads];
    int64_t labels[kThreads];
    alignas(16) uint32_t slices[kWarps][kSlices];  // for each group of slots, each bit of their labels' digests
    int positions[kThreads + kWarps];
    alignas(16) uint32_t votes[2][kWarps];
    typename Scan::TempStorage scan;
  };

  __device__ TeamSuppression(Team& team, Shared& shared, const Source& source, const SuppressionRule<T>& rule,
                             const SuppressionMemory& memory)
      : team_(team), shared_(shared), source_(source), rule_(rule), memory_(memory) {}

  struct Candidate {
    Shape box;
    T bound;
    int64_t label;
  };

  static constexpr int kGaveUp = -1;

  // Writes the indices of the kept candidates and returns their number. With `most_strikers`, it gives up if the first
  // round suggests that each candidate would meet more kept boxes than that.
  __device__ int Run(int count, int32_t* indices, int most_strikers = 0) {
    // Candidates far down the list are seldom needed, so those past `horizon` are left alone until it is reached.
    const int64_t likely = Max<int64_t>(4 * int64_t{rule_.max_output}, 4096);
    int horizon = !serial() && count > 2 * likely ? likely : count;
    int total = 0;
    for (int cursor = 0; total < rule_.max_output;) {
      const int room = rule_.max_output - total;
      const bool first_round = cursor == 0;
      const int size = Gather(cursor, horizon, Min(memory_.round_size, Min(room, kThreads) * 4 + 64));
      int strikers = 0;
      if (size > 0) {
        strikers = Settle(size, room, first_round, indices + total);
        total += strikers;
      }
      if (total == rule_.max_output || cursor == count) break;

      const bool catching_up = cursor == horizon;
      if (catching_up) horizon = count, strikers = total, team_.Sync();
      for (int first = 0; first < strikers; first += kThreads) {
        if (catching_up) Put(threadIdx.x, CandidateAt(indices[Min<int>(first + threadIdx.x, total - 1)]));
        StrikeShare(cursor, horizon, Min(strikers - first, kThreads), first_round);
      }
      team_.Sync();
      if (most_strikers > 0 && first_round) {
        const float share = static_cast<float>(cursor + CountStruck(horizon)) / horizon;  // that those boxes settled
        if (Min<float>(total / share, rule_.max_output) * horizon > static_cast<float>(most_strikers) * count)
          return kGaveUp;
      }
    }
    return total;
  }

  // A warp by itself can also test candidates against 32 others. This puts the one at `position` in the lane's slot,
  // and returns the slots whose candidates come before the position `own`.
  __device__ uint32_t StageInWarp(int position, int own) const {
    __syncwarp();
    Put(threadIdx.x, CandidateAt(source_.IndexAt(position)));
    Position(threadIdx.x) = position;
    SliceLabels();
    __syncwarp();
    uint32_t earlier = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if ((&Position(WarpNumber() * kWarpSize))[i] < own) earlier |= 1u << i;
    }
    return earlier;
  }

  __device__ bool IsSuppressedInWarp(const Candidate& candidate, uint32_t suspects) const {
    return Suppressors<true>(candidate, WarpNumber(), suspects) != 0;
  }

  __device__ Candidate CandidateInPosition(int position) const { return CandidateAt(source_.IndexAt(position)); }

 private:
  __device__ int CountStruck(int end) const {
    int own = 0, before, total;
    for (int i = threadIdx.x; i < end / kWarpSize; i += kThreads) own += __popc(__ldcg(memory_.struck + i));
    Scan(shared_.scan).ExclusiveSum(own, before, total);
    __syncthreads();
    return total;
  }

  // Whether each kept box changes the rule for later ones. The mask then does not apply: boxes are kept one at a time.
  __device__ bool serial() const { return rule_.adaptive() || rule_.capped(); }

  // In that case: a candidate's largest IoU with a kept box of its label, that label's threshold, and how many more
  // boxes it may keep. Each moves only one way, so a candidate that has lost stays lost.
  struct Standing {
    T overlap, threshold;
    int room;
    __device__ bool lost() const { return overlap > threshold || room == 0; }
  };

  // Padded, since Gather's threads write up to 32 slots apart.
  __device__ int& Position(int slot) const { return shared_.positions[slot + slot / kWarpSize]; }

  __device__ void Put(int slot, const Candidate& candidate) const {
    shared_.boxes[slot] = {candidate.box}, shared_.bounds[slot] = candidate.bound,
    shared_.labels[slot] = candidate.label;
  }
  __device__ Candidate Get(int slot) const { return {shared_.boxes[slot], shared_.bounds[slot], shared_.labels[slot]}; }

  // A hash of a label, of which the low `kSlices` bits are used.
  __device__ static uint32_t Digest(int64_t label) {
    const uint32_t half = label ^ label >> 16;
    return half ^ half >> kSlices;
  }

  // Transposes the digests into bit slices, so that a label is compared with 32 others in a few instructions.
  __device__ void SliceLabels() const {
    if (!source_.labelled()) return;
    const uint32_t digest = Digest(shared_.labels[threadIdx.x]);
#pragma unroll
    for (int bit = 0; bit < kSlices; ++bit) {
      const uint32_t slice = __ballot_sync(kAllLanes, digest >> bit & 1);
      if (Lane() == bit) shared_.slices[WarpNumber()][bit] = slice;
    }
  }

  // The slots of a group that may have this label.
  __device__ uint32_t LikeLabelled(int64_t label, int group) const {
    const uint32_t digest = Digest(label);
    uint32_t differ = 0;
#pragma unroll
    for (int bit = 0; bit < kSlices; ++bit) differ |= shared_.slices[group][bit] ^ -(digest >> bit & 1);
    return ~differ;
  }

  // IoU > t means shared area > t / (1 + t) * (area a + area b). An upright box's bound is its part of the right side,
  // made a little smaller than any rounding could, so that pairs are ruled out with no division. A NaN rules nothing
  // out.
  __device__ Candidate CandidateAt(int32_t index) const {
    using Limits = cuda::std::numeric_limits<T>;
    const Shape box = source_.BoxAt(index);
    const T t = rule_.threshold;
    const T bound = box.Area(rule_.offset) * (t / (1 + t) * T(0.9999));
    const bool exact = t > Limits::min() * 4 && bound > Limits::min();  // subnormals round too coarsely
    return {box, t < 0 ? Limits::quiet_NaN() : exact ? bound : T(0), source_.LabelAt(index)};
  }

  __device__ T IouWith(const Shape& box, int slot) const {
    const Aligned<Shape> kept = shared_.boxes[slot];
    return Iou<T>(kept, kept.Area(rule_.offset), box, box.Area(rule_.offset), rule_.offset);
  }

  __device__ bool MaySuppress(const Candidate& candidate, int slot) const {
    const Aligned<Shape> other = shared_.boxes[slot];
    if constexpr (kIsUpright<Shape>) {
      const Box<T> shared = Intersect<T>(candidate.box, other);
      const T area = Max(shared.Width(rule_.offset), T(0)) * shared.Height(rule_.offset);
      return !(area <= candidate.bound + shared_.bounds[slot]);
    } else if constexpr (kIsRotated<Shape>) {
      return MayExceed<T>(other, candidate.box, rule_.threshold);
    } else {
      return IouWith(candidate.box, slot) > rule_.threshold;
    }
  }

  // The slots of a group whose box overlaps `candidate` so much that it may suppress it.
  __device__ uint32_t Overlapping(const Candidate& candidate, int group) const {
    uint32_t slots = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      if (MaySuppress(candidate, group * kWarpSize + i)) slots |= 1u << i;
    }
    return slots;
  }

  // Of the slots `suspects` in a group of 32, those whose box would suppress `candidate`. The whole warp calls it.
  template <bool kAnyWillDo>
  __device__ uint32_t Suppressors(const Candidate& candidate, int group, uint32_t suspects) const {
    const int first = group * kWarpSize;
    if (source_.labelled()) suspects &= LikeLabelled(candidate.label, group);
    if (__any_sync(kAllLanes, __popc(suspects) > kFewSuspects)) suspects &= Overlapping(candidate, group);
    uint32_t found = 0;
    for (; suspects && !(kAnyWillDo && found); suspects &= suspects - 1) {
      const int i = __ffs(suspects) - 1;
      if (shared_.labels[first + i] == candidate.label && IouWith(candidate.box, first + i) > rule_.threshold) {
        found |= 1u << i;
      }
    }
    return found;
  }

  // Lists the first `limit` candidates of [begin, end) that are alive, moves `begin` past them and returns
  // their number.
  __device__ int Gather(int& begin, int end, int limit) const {
    // A thread lists its candidates one by one, so it takes as few as will cover the range.
    const int width = 1 << (32 - __clz(Min<unsigned>(end - begin + kWarpSize, kThreads * kWarpSize - 1) / kThreads));
    int found = 0;
    for (int first = begin & -width; first < end && found < limit; first += kThreads * width) {
      const int base = first + threadIdx.x * width;
      uint32_t alive = LowBits(Min(end - base, width)) & ~LowBits(begin - base);
      if (alive) alive &= ~__ldcg(memory_.struck + base / kWarpSize) >> base % kWarpSize;
      int slot, more;
      Scan(shared_.scan).ExclusiveSum(__popc(alive), slot, more);
      for (slot += found; alive && slot < limit; alive &= alive - 1) Position(slot++) = base + __ffs(alive) - 1;
      found += more;
      __syncthreads();
    }
    begin = found >= limit ? Position(limit - 1) + 1 : end;
    return Min(found, limit);
  }

  // Decides among the `size` candidates that Gather listed. Writes the indices of the first `room` that are kept, puts
  // their boxes in the first slots, and returns their number.
  __device__ int Settle(int size, int room, bool first_round, int32_t* indices) const {
    const bool present = threadIdx.x < size;
    const int position = present ? Position(threadIdx.x) : 0;
    const int32_t index = source_.IndexAt(position);
    Put(threadIdx.x, CandidateAt(index));
    SliceLabels();
    __syncthreads();
    if (!serial()) FillMask(size);
    team_.Sync();
    const bool kept = serial() ? SolveSerially(present, StandingAt(position, first_round), room) : SolveMask(present);

    const Candidate mine = Get(threadIdx.x);
    int slot, count;
    Scan(shared_.scan).ExclusiveSum(kept, slot, count);
    if (kept && slot < room && team_.rank() == 0) indices[slot] = index;
    __syncthreads();
    if (kept) Put(slot, mine);
    return Min(count, room);
  }

  // Strikes out what the boxes in the first `kept` slots suppress, in this block's share of [from, to).
  __device__ void StrikeShare(int from, int to, int kept, bool first_round) const {
    const int share = CeilDiv(to - from, team_.size());
    int begin = Min<int64_t>(from + int64_t{share} * team_.rank(), to);
    const int end = begin + Min(share, to - begin);
    __syncthreads();
    SliceLabels();
    while (begin < end) {
      const int targets = Gather(begin, end, kThreads);
      serial() ? StrikeSerially(targets, kept, first_round) : Strike(targets, kept);
      __syncthreads();
    }
  }

  __device__ uint32_t& MaskWord(int tile) const {
    return static_cast<uint32_t*>(memory_.work)[tile * kWarpSize + Lane()];
  }

  __device__ void FillMask(int size) const {
    for (int tile = team_.warp(); tile < MaskTiles(CeilDiv(size, kWarpSize)); tile += team_.warps()) {
      const int row = (sqrtf(8 * tile + 2) - 1) / 2, column = tile - MaskTiles(row);
      const int slot = row * kWarpSize + Lane();
      const uint32_t earlier = slot < size ? LowBits(slot - column * kWarpSize) : 0;
      MaskWord(tile) = Suppressors<false>(Get(slot), column, earlier);
    }
  }

  // Whether this thread's candidate is kept. Repeats "kept unless a kept one suppresses it" until nothing
  // changes. Each sweep settles at least one more warp, and a handful usually settle all.
  __device__ bool SolveMask(bool present) const {
    const uint32_t* row = &MaskWord(MaskTiles(WarpNumber()));
    const int earlier = present ? WarpNumber() : 0;
    const uint32_t in_warp = present ? __ldcg(row + WarpNumber() * kWarpSize) : 0;
    uint32_t suppressors[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) suppressors[w] = w < earlier ? __ldcg(row + w * kWarpSize) : 0;

    uint32_t kept = 0;
    bool free = present;
    for (int side = 0;; side ^= 1) {
      const uint32_t before = kept;
      for (uint32_t last = ~kept; last != kept;) {
        last = kept;
        kept = __ballot_sync(kAllLanes, free && !(in_warp & last));
      }
      if (Lane() == 0) shared_.votes[side][WarpNumber()] = kept;
      if (!__syncthreads_or(kept != before)) return kept >> Lane() & 1;
      uint32_t hits = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        if (w % 8 == 0 && w >= earlier) break;
        hits |= suppressors[w] & shared_.votes[side][w];
      }
      free = present && !hits;
    }
  }

  // A warp takes 32 targets. When they are few, several warps split the kept boxes between them.
  __device__ void Strike(int targets, int kept) const {
    if (targets == 0) return;
    const int groups = CeilDiv(targets, kWarpSize), splits = kWarps / groups, split = WarpNumber() / groups;
    if (split >= splits || split * kWarpSize >= kept) return;
    const int slot = WarpNumber() % groups * kWarpSize + Lane();
    const int position = Position(Min(slot, targets - 1));
    const Candidate target = CandidateAt(source_.IndexAt(position));
    bool lost = false;
    for (int group = split; group * kWarpSize < kept && !__all_sync(kAllLanes, lost); group += splits) {
      lost |= Suppressors<true>(target, group, lost ? 0 : LowBits(kept - group * kWarpSize)) != 0;
    }
    if (lost && slot < targets) StrikeOut(memory_.struck, position);
  }

  __device__ T* StoredStanding(int position) const { return static_cast<T*>(memory_.work) + int64_t{2} * position; }

  __device__ Standing StandingAt(int position, bool first_round) const {
    if (first_round) return {T(-HUGE_VAL), rule_.threshold, rule_.max_per_label};
    const T* stored = StoredStanding(position);
    return {stored[0], stored[1], rule_.capped() ? memory_.rooms[position] : kNoLimit};
  }

  // Updates a candidate's standing for the kept box in `slot`.
  __device__ void CompareWithKept(const Candidate& candidate, Standing& standing, int slot) const {
    const bool alike = shared_.labels[slot] == candidate.label;
    if (!alike && !rule_.across_labels) return;
    const int room = standing.room - (alike && rule_.capped());
    standing = {Max(standing.overlap, IouWith(candidate.box, slot)), rule_.Decay(standing.threshold), room};
  }

  __device__ bool SolveSerially(bool present, Standing standing, int room) const {
    const Candidate mine = Get(threadIdx.x);
    bool kept = false;
    for (int step = 0; step < room; ++step) {
      const bool waiting = present && !kept && !standing.lost();
      uint32_t* votes = shared_.votes[step % 2];
      const uint32_t vote = __ballot_sync(kAllLanes, waiting);
      if (Lane() == 0) votes[WarpNumber()] = vote;
      __syncthreads();
      const int warp = __ffs(__ballot_sync(kAllLanes, Lane() < kWarps && votes[Lane() % kWarps])) - 1;
      if (warp < 0) break;
      const int best = warp * kWarpSize + __ffs(votes[warp]) - 1;
      kept |= best == threadIdx.x;
      if (waiting && !kept) CompareWithKept(mine, standing, best);
    }
    return kept;
  }

  __device__ void StrikeSerially(int targets, int kept, bool first_round) const {
    if (threadIdx.x >= targets) return;
    const int position = Position(threadIdx.x);
    const Candidate target = CandidateAt(source_.IndexAt(position));
    Standing standing = StandingAt(position, first_round);
    for (int slot = 0; slot < kept && !standing.lost(); ++slot) CompareWithKept(target, standing, slot);
    StoredStanding(position)[0] = standing.overlap, StoredStanding(position)[1] = standing.threshold;
    if (rule_.capped()) memory_.rooms[position] = standing.room;
    if (standing.lost()) StrikeOut(memory_.struck, position);
  }

  Team& team_;
  Shared& shared_;
  const Source source_;
  const SuppressionRule<T> rule_;
  const SuppressionMemory memory_;
};

}  // namespace jo
