// Sorting by rank inside a running kernel, by a team of blocks. CUB's device-wide sorts need several
// launches, which together take longer than a whole small nms.
// Strategy: each block sorts runs of one key a thread. Up to 16 runs then merge in one pass: a key's place is
//   the number of keys before it in each run, found by binary searches whose loads overlap.
#pragma once

#include <cub/block/block_merge_sort.cuh>

#include "csrc/common/team.cuh"
#include "csrc/detection/rank.h"

namespace jo {

template <typename T, int kThreads>
class TeamSort {
  using Key = RankKey<T>;
  using BlockSort = cub::BlockMergeSort<Key, kThreads, 1>;
  static constexpr int kFanIn = 16;

 public:
  using Shared = typename BlockSort::TempStorage;

  // Leaves `key_of(0) ... key_of(count - 1)` sorted in `keys`, and returns how many are not dropped.
  // Includes the team's first barrier. `spare` is as large as `keys`, and free afterwards.
  template <typename KeyOf>
  __device__ static int Run(Team& team, Shared& shared, KeyOf key_of, int count, Key* keys, Key* spare) {
    Key *from = keys, *to = spare;
    for (int64_t run = kThreads; run < count; run *= kFanIn) Swap(from, to);  // so that the last pass ends in `keys`

    for (int first = team.rank() * kThreads; first < count; first += team.threads()) {
      const int i = first + threadIdx.x;
      Key key[1] = {i < count ? key_of(i) : Key::Dropped(i)};
      BlockSort(shared).Sort(key, [](const Key& a, const Key& b) { return a < b; });
      if (i < count) from[i] = key[0];
      __syncthreads();
    }
    team.FirstSync();

    for (int64_t run = kThreads; run < count; run *= kFanIn) {
      for (int i = team.thread(); i < count; i += team.threads()) Place(from, to, i, run, count);
      Swap(from, to);
      team.Sync();
    }
    return CountCandidates(keys, count);
  }

 private:
  __device__ static void Swap(Key*& a, Key*& b) {
    Key* const old = a;
    a = b, b = old;
  }

  __device__ static void Place(const Key* from, Key* to, int i, int run, int count) {
    constexpr int kTogether = 8;  // searches in flight; all 16 would spill registers
    const Key key = from[i];
    const int first = i & ~(int64_t{run} * kFanIn - 1);
    const int length = Min<int64_t>(int64_t{run} * kFanIn, count - first);
    int place = first;
    for (int64_t start = 0; start < length; start += int64_t{run} * kTogether) {
      int before[kTogether];  // the end of the keys known to come before ours, in each run
#pragma unroll
      for (int r = 0; r < kTogether; ++r) place -= before[r] = Min<int64_t>(start + int64_t{r} * run, length);
      const auto advance = [&](int step) {
        Key probes[kTogether];
#pragma unroll
        for (int r = 0; r < kTogether; ++r) probes[r] = from[first + Min(before[r] + step, length) - 1];
#pragma unroll
        for (int r = 0; r < kTogether; ++r) before[r] += before[r] + step <= length && probes[r] < key ? step : 0;
      };
      for (int step = run / 2; step > 0; step /= 2) advance(step);
      advance(1);  // the halving steps add up to one less than a whole run
#pragma unroll
      for (int r = 0; r < kTogether; ++r) place += before[r];
    }
    to[place] = key;
  }

  // Dropped keys sort last. The block finds the first of them by a search with one probe a thread.
  __device__ static int CountCandidates(const Key* keys, int count) {
    if (!keys[count - 1].dropped()) return count;
    int low = 0;
    for (int step = count; step > 1;) {
      step = CeilDiv(step, kThreads);
      const int64_t probe = low + int64_t{step} * (threadIdx.x + 1) - 1;
      low += step * __syncthreads_count(probe < count && !keys[probe].dropped());
    }
    return low;
  }
};

}  // namespace jo
