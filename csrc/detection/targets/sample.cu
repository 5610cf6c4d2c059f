// Sampling on the GPU.
// Strategy: a block takes an image. Each round makes as many draws as there are ranks still to flip, so it never
//   overshoots. A thread then takes a row of the result, and finds its rank and then its box by counting bits.
// Bound: latency. No step reads more than a bit a box.
// Determinism: the ranks flipped are a set, whichever thread gets to one first.
#include <cub/block/block_scan.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/detection/targets/sample.h"

namespace jo {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxSharedWords = 10 << 10;
constexpr int kPackWords = 8;  // that a warp packs at a time
constexpr int kPackedByOneBlock = 2 * kPackWords * kThreads / kWarpSize;

// Counts and finds the set bits of an array. Each thread counts a stretch of it once.
class BitIndex {
 public:
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    int starts[kThreads];
    Scan::TempStorage scan;
  };

  // `count` is a multiple of 4. Ends with a barrier.
  __device__ BitIndex(Shared& shared, const uint32_t* words, int count)
      : starts_(shared.starts), packs_(reinterpret_cast<const uint4*>(words)), stretch_(count / 4 / kThreads + 1) {
    const int first = threadIdx.x * stretch_;
    Scan(shared.scan).ExclusiveSum(CountPacks(first, Min(first + stretch_, count / 4)), starts_[threadIdx.x], total_);
    __syncthreads();
  }

  __device__ int total() const { return total_; }

  __device__ int CountBefore(int word) const {
    const int thread = word / 4 / stretch_;
    return starts_[thread] + CountPacks(thread * stretch_, word / 4);
  }

  // The place of set bit number `n`, which is below `total()`.
  __device__ int64_t Find(int n) const {
    int thread = 0;
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2) thread += starts_[thread + step] <= n ? step : 0;
    n -= starts_[thread];
    int pack = thread * stretch_;
    for (int count; n >= (count = Count(packs_[pack])); ++pack) n -= count;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(packs_);
    int word = 4 * pack;
    for (int count; n >= (count = __popc(words[word])); ++word) n -= count;
    return int64_t{32} * word + NthSetBit(words[word], n);
  }

 private:
  __device__ static int Count(uint4 pack) { return __popc(pack.x) + __popc(pack.y) + __popc(pack.z) + __popc(pack.w); }

  __device__ int CountPacks(int begin, int end) const {
    int count = 0;
#pragma unroll 4
    for (int pack = begin; pack < end; ++pack) count += Count(packs_[pack]);
    return count;
  }

  int* starts_;
  const uint4* packs_;
  int stretch_, total_;
};

// One warp packs statuses into the `kPackWords` words of bits from `first` on.
__device__ void PackStatus(const SampleParams& params, int item, int first) {
  const int32_t* all = params.status[item];
  const int lane = threadIdx.x % kWarpSize;
  int status[kPackWords];
#pragma unroll
  for (int i = 0; i < kPackWords; ++i) {
    const int box = (first + i) * kWarpSize + lane;
    status[i] = box < params.num_boxes ? all[box] : kIgnored;
  }
  uint32_t positives = 0, negatives = 0;
#pragma unroll
  for (int i = 0; i < kPackWords; ++i) {
    const uint32_t ones = __ballot_sync(kAllLanes, status[i] == kPositive);
    const uint32_t zeros = __ballot_sync(kAllLanes, status[i] == kNegative);
    if (lane == i) positives = ones, negatives = zeros;
  }
  if (lane < kPackWords && first + lane < params.bits.words) {
    params.bits.Positives(item)[first + lane] = positives, params.bits.Negatives(item)[first + lane] = negatives;
  }
}

__global__ __launch_bounds__(kThreads) void PackKernel(const __grid_constant__ SampleParams params, int blocks) {
  const int warp = (blockIdx.x % blocks * kThreads + threadIdx.x) / kWarpSize;
  PackStatus(params, blockIdx.x / blocks, warp * kPackWords);
}

// Starts after a barrier, and ends with one.
__device__ void Flip(const Stratum& stratum, RandomKey key, uint32_t* ranks) {
  for (int number = 0, left = stratum.flips; left > 0;) {
    const int draws = Min(left, kThreads);
    bool flipped = false;
    if (threadIdx.x < draws) {
      const int rank = stratum.Draw(key, number + threadIdx.x);
      const uint32_t bit = 1u << rank % 32;
      flipped = (stratum.preset > 0 ? atomicAnd(ranks + rank / 32, ~bit) : ~atomicOr(ranks + rank / 32, bit)) & bit;
    }
    number += draws, left -= __syncthreads_count(flipped);
  }
}

__global__ __launch_bounds__(kThreads) void SampleKernel(const __grid_constant__ SampleParams params) {
  extern __shared__ __align__(16) uint32_t shared_ranks[];
  __shared__ BitIndex::Shared of_boxes, of_ranks;
  const int item = blockIdx.x, words = params.bits.words;
  if (params.status && words <= kPackedByOneBlock) {
    for (int first = threadIdx.x / kWarpSize * kPackWords; first < words; first += kThreads / kWarpSize * kPackWords)
      PackStatus(params, item, first);
    __syncthreads();
  }
  const RandomKey key = params.KeyOf(item);
  const BitIndex boxes(of_boxes, params.bits.Positives(item), 2 * words);
  const int positives = boxes.CountBefore(words);
  const Strata strata = params.StrataOf(item, positives, boxes.total() - positives);

  uint32_t* ranks = words <= kMaxSharedWords ? shared_ranks : params.bits.Ranks(item);
  for (int word = threadIdx.x; word < words; word += kThreads) ranks[word] = strata.PresetWord(word);
  __syncthreads();
  Flip(strata.positives, key, ranks);
  Flip(strata.negatives, key, ranks);

  const BitIndex chosen(of_ranks, ranks, words);
  for (int slot = threadIdx.x; slot < params.num_samples; slot += kThreads)
    params.Store(item, slot, slot < strata.count() ? boxes.Find(chosen.Find(slot)) : -1);
  if (threadIdx.x == 0) params.counts[item] = strata.count();
}

}  // namespace

void SampleMatches(CudaStream stream, const SampleParams& params) {
  const int words = params.bits.words;
  if (params.status && words > kPackedByOneBlock) {
    const int blocks = CeilDiv(words, kThreads / kWarpSize * kPackWords);
    Launch(stream, {int64_t{params.batch} * blocks, kThreads}, PackKernel, params, blocks);
  }
  Launch(stream, {params.batch, kThreads, words <= kMaxSharedWords ? sizeof(uint32_t) * words : 0}, SampleKernel,
         params);
}

}  // namespace jo
