// The best keys of a stream, kept by one block.
// Strategy: keys that come before a limit are appended in any order. When the list is full, a radix select finds a
//   tighter limit and the list is compacted. Keys are distinct, so ties cost two more passes and no special case.
// Determinism: the limits depend on the order of arrival, but the list is always all that came before its limit.
#pragma once

#include <cooperative_groups/reduce.h>

#include <cub/block/block_scan.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/sort.h"

namespace jo {

// All threads of the block make every call, except those that add keys.
template <typename T, int kThreads>
class BlockTopK {
  using Key = RankKey<T>;
  using Bits = typename Key::Bits;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr int kWarps = kThreads / kWarpSize, kBins = 2 * kThreads;

 public:
  // Lists may share all but the counter.
  struct Shared {
    int2 bins[kThreads];
    Bits lows[kWarps], highs[kWarps];
    int bin, before, within;
    typename Scan::TempStorage scan;
  };

  // Keeps the best `wanted`, at least 1. There must be room for a quarter more and one, or for all that is offered.
  __device__ BlockTopK(Shared& shared, int& counter, Key* keys, int room, int wanted)
      : shared_(&shared), counter_(&counter), keys_(keys), room_(room), wanted_(wanted) {
    if (threadIdx.x == 0) counter = 0;
    __syncthreads();
  }

  __device__ Key limit() const { return limit_; }
  __device__ int size() const { return size_; }
  __device__ Key operator[](int i) const { return keys_[i]; }

  // Returns the first of `count` slots, of which all below `room()` must be filled. For the keys that are left over,
  // call MakeRoom, and offer them again if they are still before the limit.
  __device__ int Reserve(int count) const { return count > 0 ? atomicAdd(counter_, count) : 0; }
  __device__ int room() const { return room_; }
  __device__ void Put(int slot, Key key) const { keys_[slot] = key; }

  // False if the key is left over.
  __device__ bool Add(Key key) const {
    const int slot = Reserve(1);
    if (slot < room_) Put(slot, key);
    return slot < room_;
  }

  // After a barrier that follows the last key added, as for Prune.
  __device__ void MakeRoom() { Prune(wanted_ / 4); }

  // Leaves at most `slack` more than are wanted.
  __device__ void Prune(int slack) {
    size_ = Min(*counter_, room_);
    __syncthreads();
    if (size_ - slack > wanted_) Tighten(FindLimit(*shared_, keys_, size_, wanted_, slack));
  }

  // Not between adding a key and the next Prune.
  __device__ void Tighten(Key limit) {
    if (!(limit < limit_)) return;
    limit_ = limit;
    if (size_ > 0) size_ = Compact(*counter_, keys_, size_, limit);
  }

 private:
  // A limit with from `rank` to `rank + slack` keys before it. Narrows down a range of orders, and then, if the keys
  // that are left all tie, a range of indices.
  __device__ __noinline__ static Key FindLimit(Shared& shared, const Key* keys, int size, int rank, int slack) {
    namespace cg = cooperative_groups;
    const auto warp = cg::tiled_partition<kWarpSize>(cg::this_thread_block());
    bool tied = false;
    Bits order = 0, low = 0, high = ~Bits{0};
    const auto each_in_range = [&](const auto& use) {
#pragma unroll 2
      for (int i = threadIdx.x; i < size; i += kThreads) {
        const Key key = keys[i];
        const Bits value = tied ? key.index : key.order;
        if ((!tied || key.order == order) && value >= low && value <= high) use(value);
      }
    };
    while (true) {
      Bits least = ~Bits{0}, most = 0;
      each_in_range([&](Bits value) { least = Min(least, value), most = Max(most, value); });
      least = cg::reduce(warp, least, cg::less<Bits>()), most = cg::reduce(warp, most, cg::greater<Bits>());
      if (warp.thread_rank() == 0)
        shared.lows[threadIdx.x / kWarpSize] = least, shared.highs[threadIdx.x / kWarpSize] = most;
      shared.bins[threadIdx.x] = {0, 0};
      __syncthreads();
      low = cg::reduce(warp, shared.lows[threadIdx.x % kWarps], cg::less<Bits>());
      high = cg::reduce(warp, shared.highs[threadIdx.x % kWarps], cg::greater<Bits>());
      if (low == high && !tied) {
        tied = true, order = low, low = 0, high = ~Bits{0};
        __syncthreads();
        continue;
      }

      const int shift = 64 - __clzll((high - low) / kBins);
      each_in_range([&](Bits value) { atomicAdd(&shared.bins[0].x + ((value - low) >> shift), 1); });
      __syncthreads();
      const int2 mine = shared.bins[threadIdx.x];
      int before;
      Scan(shared.scan).ExclusiveSum(mine.x + mine.y, before);
      if (before < rank && rank <= before + mine.x + mine.y) {
        const bool second = rank > before + mine.x;
        shared.bin = 2 * threadIdx.x + second;
        shared.before = before + (second ? mine.x : 0), shared.within = second ? mine.y : mine.x;
      }
      __syncthreads();
      rank -= shared.before;
      low += static_cast<Bits>(shared.bin) << shift;
      high = low + Min<Bits>(high - low, (Bits{1} << shift) - 1);
      if (shared.within - rank <= slack) return tied ? Key{static_cast<uint32_t>(high + 1), order} : Key{0, high + 1};
    }
  }

  // In place: a batch of keys is read before any of them is written back, and never to a later slot.
  __device__ __noinline__ static int Compact(int& counter, Key* keys, int size, Key limit) {
    constexpr int kBatch = 2;
    if (threadIdx.x == 0) counter = 0;
    for (int first = 0; first < size; first += kBatch * kThreads) {
      Key mine[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int i = first + j * kThreads + threadIdx.x;
        mine[j] = i < size ? keys[i] : Key::AfterAll();
      }
      __syncthreads();
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (mine[j] < limit) keys[atomicAdd(&counter, 1)] = mine[j];
      }
    }
    __syncthreads();
    const int left = counter;
    __syncthreads();
    return left;
  }

  Shared* shared_;
  int* counter_;
  Key* keys_;
  int room_, wanted_, size_ = 0;
  Key limit_ = Key::AfterAll();
};

}  // namespace jo
