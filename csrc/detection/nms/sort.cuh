// Sorting by rank inside a running kernel, by a team of blocks. CUB's device-wide sorts need several
// launches, which together take longer than a whole small nms.
// Strategy: each block sorts runs of one key a thread with a bitonic network, which at one key a thread is faster than
//   CUB's block sorts. Up to 32 runs then merge in one pass: a key's place is the number of keys before it in each
//   run, found by binary searches whose loads overlap.
#pragma once

#include "csrc/common/team.cuh"
#include "csrc/detection/nms/sort.h"

namespace jo {

template <typename T, int kThreads>
class TeamSort {
  using Key = RankKey<T>;
  static constexpr int kFanIn = kThreads < 1024 ? 32 : 16;
  static constexpr int kStaged = kThreads * sizeof(Key) == 4096 ? 8 : 4;  // runs in shared memory, up to 32 KB

 public:
  struct Shared {
    Key runs[kStaged][kThreads];
  };

  // SortRuns, a barrier and MergeRuns leave `key_of(0) ... key_of(count - 1)` sorted in `keys`. `spare` is as large
  // as `keys`, and free afterwards. `key_of(i)` may read `keys[i]`. One thread calls `placed(position, key)` for each
  // key, before the last barrier.
  template <typename KeyOf, typename Placed>
  __device__ static void SortRuns(const Team& team, Shared& shared, const KeyOf& key_of, int count, Key* keys,
                                  Key* spare, const Placed& placed) {
    Key* runs = StartsInSpare(count) ? spare : keys;
    for (int first = team.rank() * kThreads; first < count; first += team.threads()) {
      const int i = first + threadIdx.x;
      const Key key = SortBlock(shared, i < count ? key_of(i) : Key::Dropped(i), count - first);
      if (i < count) runs[i] = key;
      if (i < count && count <= kThreads) placed(i, key);
      __syncthreads();
    }
  }

  template <typename Placed>
  __device__ static void MergeRuns(Team& team, Shared& shared, int count, Key* keys, Key* spare, const Placed& placed) {
    Key *from = keys, *to = spare;
    if (StartsInSpare(count)) Swap(from, to);
    for (int64_t run = kThreads; run < count; run *= kFanIn) {
      for (int first = 0; first + team.rank() * kWarpSize < count; first += team.threads()) {
        const int i = first + team.thread();
        const Key key = from[Min(i, count - 1)];
        int position = count <= kFanIn * kThreads ? PlaceAmongFew(shared, from, key, i < count, count) : 0;
        if (i >= count) continue;
        if (count > kFanIn * kThreads) position = PlaceOf(from, key, i, run, count);
        to[position] = key;
        if (run * kFanIn >= count) placed(position, key);
      }
      Swap(from, to);
      team.Sync();
    }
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

 private:
  __device__ static void Swap(Key*& a, Key*& b) {
    Key* const old = a;
    a = b, b = old;
  }

  // The key of this thread's rank. Those from `count` on are in order already. A stage merges sorted pairs of halves:
  // it compares each key with its mirror image, and then with those at half the distance, and so on.
  __device__ static Key SortBlock(Shared& shared, Key key, int count) {
    const auto keep = [&](Key other, int bit) {
      if ((other < key) != ((threadIdx.x & bit) != 0)) key = other;
    };
    const auto finish_in_warp = [&](int from) {
#pragma unroll
      for (int bit = from; bit > 0; bit /= 2) keep(ShuffleXor(key, bit), bit);
    };
#pragma unroll
    for (int half = 1; half < kWarpSize; half *= 2) keep(ShuffleXor(key, 2 * half - 1), half), finish_in_warp(half / 2);
    int side = 0;
#pragma unroll 1
    for (int half = kWarpSize; half < Min(count, kThreads); half *= 2) {
#pragma unroll 1
      for (int bit = half, partner = 2 * half - 1; bit >= kWarpSize; partner = bit /= 2, side ^= 1) {
        shared.runs[side][threadIdx.x] = key;
        __syncthreads();
        keep(shared.runs[side][threadIdx.x ^ partner], bit);
      }
      finish_in_warp(kWarpSize / 2);
    }
    if (count <= kWarpSize) __syncthreads();  // callers may overwrite what other warps have read
    return key;
  }

  // As PlaceOf, where there is only one pass. The whole block calls it, and copies the runs into shared memory, where a
  // probe takes a third of the instructions.
  __device__ static int PlaceAmongFew(Shared& shared, const Key* from, const Key key, bool present, int count) {
    int place = 0;
    for (int first = 0; first < count; first += kStaged * kThreads) {
#pragma unroll
      for (int r = 0; r < kStaged; ++r) {
        const int i = first + r * kThreads + threadIdx.x;
        shared.runs[r][threadIdx.x] = i < count ? from[i] : Key::Dropped(i);
      }
      __syncthreads();
      if (present) {
        const Key* ends[kStaged];  // of the keys known to come before ours
#pragma unroll
        for (int r = 0; r < kStaged; ++r) ends[r] = shared.runs[r];
#pragma unroll
        for (int step = kThreads / 2; step > 0; step /= 2) {
#pragma unroll
          for (int r = 0; r < kStaged; ++r) {
            if (ends[r][step - 1] < key) ends[r] += step;
          }
        }
#pragma unroll
        for (int r = 0; r < kStaged; ++r) place += ends[r] - shared.runs[r] + (*ends[r] < key);
      }
      __syncthreads();
    }
    return place;
  }

  // Passes alternate between the two arrays, and the last must write to `keys`.
  __device__ static bool StartsInSpare(int count) {
    bool odd = false;
    for (int64_t run = kThreads; run < count; run *= kFanIn) odd = !odd;
    return odd;
  }

  __device__ static int PlaceOf(const Key* from, const Key key, int i, int run, int count) {
    constexpr int kTogether = 8;  // searches in flight; all 16 would spill registers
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
    return place;
  }
};

}  // namespace jo
