// Soft NMS on the GPU.
// Strategy: a block takes an image, with its candidates in shared memory if they fit, and works in rounds. Each warp
//   shortlists its best candidates, one for each lane. Steps of one barrier each keep the best of those and decay the
//   others. Scores only fall, so that is exact until the best is behind one that was left out. Then each warp applies
//   the round's kept boxes to all its candidates, with no barrier.
// Bound: one multiprocessor. Its latency sets the time of a step, and its instructions that of the catching up.
// Determinism: a choice is the first of a total order, and a score meets its factors in the order of keeping.
#include <cub/warp/warp_scan.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/first_of_warp.cuh"
#include "csrc/detection/nms/soft_nms.h"

namespace jo {
namespace {

using namespace soft_nms;

// A longer shortlist makes fewer rounds, but doubles need more registers.
template <typename T>
constexpr int kWarps = sizeof(T) == 4 ? 32 : 16;
template <typename T>
constexpr int kThreads = kWarps<T> * kWarpSize;
constexpr int kMostSteps = 128;  // in a round
constexpr int kOwnSlots = 5;     // odd, so that lanes that fill theirs use different banks
constexpr int kSlots = kOwnSlots * kWarpSize;

// A warp's threads pass work to each other through these.
template <typename T>
union Slot {
  int number;
  T factor;
};

template <typename T>
struct Shared {
  AlignedBox<T> kept_boxes[kMostSteps];
  alignas(16) int32_t kept_labels[kMostSteps];
  RankKey<T> firsts[2][kWarps<T>];
  Slot<T> slots[kWarps<T>][kSlots];
  typename cub::WarpScan<int>::TempStorage scans[kWarps<T>];
};

// The two buffers take turns, so a call needs only one barrier.
template <typename T>
__device__ RankKey<T> FirstOfBlock(RankKey<T> key, int& turn, Shared<T>& shared) {
  RankKey<T>* const firsts = shared.firsts[turn ^= 1];
  key = FirstOfWarp(key);
  if (Lane() == 0) firsts[WarpNumber()] = key;
  __syncthreads();
  return FirstOfWarp(firsts[Lane() % kWarps<T>]);
}

// The warps own 32 candidates each in turn, and only the owner reads or changes a score. Each lists the places of those
// that are still open, in rising order.
template <typename T>
class OpenCandidates {
  using Key = RankKey<T>;

 public:
  __device__ OpenCandidates(const Image<T>& image, int num_boxes, Shared<T>& shared)
      : rule_(image.rule), all_(image.candidates), shared_(shared), slots_(shared.slots[WarpNumber()]) {
    int own = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < num_boxes; index += kThreads<T>, ++own) {
      image.Admit(index, index, image.InitialScore(index));
      all_.open[index] = index;
    }
    size_ = WarpSum(own);
    __syncwarp();
  }

  // Applies the first `steps` kept boxes, and strikes out the candidates that are then left with no score.
  __device__ void CatchUp(int steps) {
    int left = 0;
    for (int first = 0; first < size_; first += kWarpSize) {
      const bool present = first + Lane() < size_;
      const int place = Place(present ? first + Lane() : first);
      const Box<T> reach = rule_.Reach(all_.BoxAt(place));
      const int32_t label = all_.labels[place];
      T score = present ? all_.scores[place] : T(0);
      for (int step = 0; step < steps && __any_sync(kAllLanes, score > 0); step += 32) {
        score = Decayed(score, place, step, Near(reach, label, step, Min(steps - step, 32)));
      }
      const uint32_t open = __ballot_sync(kAllLanes, score > 0);
      __syncwarp();
      if (score > 0) all_.scores[place] = score, Place(left + LanesBelow(open)) = place;
      left += __popc(open);
    }
    size_ = left;
    __syncwarp();
  }

  // Gives each lane the place of a candidate, or -1. They include the warp's first. `rest` becomes the first of those
  // that this lane saw left out.
  __device__ int Shortlist(Key& rest) {
    const auto level = size_ <= kWarpSize ? Key::kDropped : Level();
    int count = 0;
    for (int first = 0; first < size_; first += kWarpSize) {
      const bool present = first + Lane() < size_;
      const Key key = present ? KeyAt(first + Lane()) : Key::AfterAll();
      const bool wanted = present && key.order <= level;
      const uint32_t lanes = __ballot_sync(kAllLanes, wanted);
      const int slot = count + LanesBelow(lanes);
      if (wanted && slot < kWarpSize) {
        slots_[slot].number = key.index;
      } else {
        rest = Earlier(rest, key);
      }
      count += __popc(lanes);
    }
    __syncwarp();
    return Lane() < count ? slots_[Lane()].number : -1;
  }

 private:
  __device__ int32_t& Place(unsigned i) const {
    return all_.open[i / kWarpSize * kThreads<T> + WarpNumber() * kWarpSize + i % kWarpSize];
  }
  __device__ Key KeyAt(int i) const { return Key::Of(all_.scores[Place(i)], Place(i)); }

  // An order that nearly 32 candidates reach, and no more unless they tie for the first place.
  __device__ typename Key::Bits Level() const {
    auto own = Key::kDropped;
#pragma unroll 4
    for (int i = Lane(); i < size_; i += kWarpSize) own = Min(own, KeyAt(i).order);
    auto level = WarpMin(own), crowded = ~WarpMin(~own);
    for (int tries = 0; tries < 8 && level < crowded; ++tries) {
      const auto middle = crowded - (crowded - level) / 2;
      int count = 0;
#pragma unroll 4
      for (int i = Lane(); i < size_; i += kWarpSize) count += KeyAt(i).order <= middle;
      count = WarpSum(count);
      count > kWarpSize ? crowded = middle - 1 : level = middle;
      if (count > kWarpSize - 4 && count <= kWarpSize) break;
    }
    return level;
  }

  // A bit for each of `count` kept boxes that may decay a candidate, from the highest bit down.
  __device__ uint32_t Near(const Box<T>& reach, int32_t label, int step, int count) const {
    uint32_t near = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (i % 8 == 0 && i >= count) break;
      const AlignedBox<T> kept = shared_.kept_boxes[step + i];
      if (!Apart(kept, reach) & (shared_.kept_labels[step + i] == label)) near |= 1u << (31 - i);
    }
    return near & ~0u << (32 - count);
  }

  // Few pairs are near, and some lanes have many more than others. So the warp shares out the pairs' factors, and each
  // lane then multiplies its own.
  __device__ T Decayed(T score, int place, int step, uint32_t near) const {
    for (int count, total; (total = WarpSum(count = score > 0 ? __popc(near) : 0)) > 0;) {
      if (total > kSlots) count = Min(count, kOwnSlots);
      int own;
      cub::WarpScan<int>(shared_.scans[WarpNumber()]).ExclusiveSum(count, own, total);
#pragma unroll 1
      for (int i = own; i < own + count; ++i) {
        const int kept = __clz(near);
        slots_[i].number = Lane() * 32 + kept, near ^= 0x80000000 >> kept;
      }
      __syncwarp();
#pragma unroll 1
      for (int i = Lane(); i - Lane() < total; i += kWarpSize) {
        const unsigned pair = i < total ? slots_[i].number : 0;
        const Box<T> box = all_.BoxAt(__shfl_sync(kAllLanes, place, pair / 32));
        if (i < total) slots_[i].factor = rule_.Factor(box, AlignedBox<T>(shared_.kept_boxes[step + pair % 32]));
      }
      __syncwarp();
#pragma unroll 2
      for (int i = own; i < own + count; ++i) score = rule_.Decayed(score, slots_[i].factor);
      __syncwarp();
    }
    return score;
  }

  const Rule<T>& rule_;
  const Candidates<T>& all_;
  Shared<T>& shared_;
  Slot<T>* const slots_;
  int size_;
};

// Keeps up to `most` boxes from a shortlist, in the rows from `row` on, and gives their number. That is 0 only if no
// candidate is open. Of the stored scores it only clears the kept ones, and `CatchUp` decays the rest.
template <typename T>
__device__ int KeepFromShortlist(const Image<T>& image, OpenCandidates<T>& open, int row, int most, Shared<T>& shared) {
  using Key = RankKey<T>;
  const Candidates<T>& all = image.candidates;
  Key rest = Key::Of(0, 0);
  const int place = open.Shortlist(rest);
  int turn = 0, step = 0;
  rest = FirstOfBlock(rest, turn, shared);

  const Box<T> box = place < 0 ? Box<T>{} : all.BoxAt(place), reach = image.rule.Reach(box);
  const int32_t label = place < 0 ? 0 : all.labels[place];
  for (T score = place < 0 ? T(0) : all.scores[place]; step < most; ++step) {
    const Key best = FirstOfBlock(Key::Of(score, place), turn, shared);
    if (!(best < rest)) break;
    const Box<T> kept = all.BoxAt(best.index);
    const int32_t kept_label = all.labels[best.index];
    if (best.index == place) {
      shared.kept_boxes[step] = {box}, shared.kept_labels[step] = label;
      image.Keep(row + step, place, score);
      score = all.scores[place] = 0;
    }
    if ((score > 0) & (kept_label == label) & !Apart(kept, reach)) {
      score = image.rule.Decayed(score, image.rule.Factor(box, kept));
    }
  }
  __syncthreads();
  return step;
}

template <typename T, bool kInSharedMemory>
__global__ void __launch_bounds__(kThreads<T>, 1) SoftNmsKernel(const __grid_constant__ SoftNmsParams<T> params) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Shared<T> shared;
  const int item = blockIdx.x;
  const Image<T> image(params, item, kInSharedMemory ? memory : params.CandidateMemory(item));
  OpenCandidates<T> open(image, params.num_boxes, shared);

  int count = 0, steps = 0;
  while (count < params.max_output) {
    open.CatchUp(steps);
    steps = KeepFromShortlist(image, open, count, Min(params.max_output - count, kMostSteps), shared);
    if (steps == 0) break;
    count += steps;
  }
  for (int row = threadIdx.x; row < params.max_output; row += kThreads<T>) image.Finish(row, count);
  if (threadIdx.x == 0) params.counts[item] = count;
}

}  // namespace

template <typename T>
void SoftNms(CudaStream stream, const SoftNmsParams<T>& params) {
  params.RequireScratch();
  const int most_bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - sizeof(Shared<T>);
  const bool fits = params.candidate_bytes() <= most_bytes;
  const size_t bytes = fits ? params.candidate_bytes() : 0;
  const auto kernel = fits ? SoftNmsKernel<T, true> : SoftNmsKernel<T, false>;
  // Every call asks for the most, so that one cannot lower the limit under another thread's launch.
  if (bytes + sizeof(Shared<T>) > kDefaultSharedBytes)
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
  Launch(stream, {params.batch, kThreads<T>, bytes}, kernel, params);
}

template void SoftNms(CudaStream, const SoftNmsParams<float>&);
template void SoftNms(CudaStream, const SoftNmsParams<double>&);

}  // namespace jo
