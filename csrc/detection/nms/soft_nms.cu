// Soft NMS on the GPU.
// Strategy: a block takes an image, with its candidates in shared memory if they fit. A step is one pass that decays
//   scores and finds the next best, with one barrier. Few candidates are near the kept box. Coarse outlines of one
//   word each find them, and each warp queues its own and takes their exponentials with all its lanes at once.
// Bound: one multiprocessor, since each step needs the box that the last one chose.
// Determinism: a choice is the first of a total order, and a score changes at most once in a step.
#include <cub/block/block_reduce.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/first_of_warp.cuh"
#include "csrc/detection/nms/soft_nms.h"

namespace jo {
namespace {

using namespace soft_nms;

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
constexpr int kTogether = 4;           // neighbouring candidates that a thread loads at once
constexpr int kSweep = 32 * kThreads;  // candidates of which each thread can mark its own in one word

// What is written in turn to one of two buffers needs only one barrier.
template <typename T>
struct Shared {
  RankKey<T> bests[2][kWarps];
  int counts[2][kWarps];
  int queues[kWarps][2 * kWarpSize];
  Box<T> extent;
  typename cub::BlockReduce<Box<T>, kThreads>::TempStorage reduce;
};

__device__ int LanesBelow(uint32_t lanes) { return __popc(lanes & ((1u << Lane()) - 1)); }

// Lists the candidates in order of index, and gives their number. Ends with a barrier.
template <typename T>
__device__ int AdmitAll(const Image<T>& image, int num_boxes, Shared<T>& shared) {
  int size = 0;
  for (int first = 0, turn = 0; first < num_boxes; first += kThreads, turn ^= 1) {
    const int index = first + threadIdx.x;
    const T score = index < num_boxes ? image.InitialScore(index) : T(0);
    const uint32_t admitted = __ballot_sync(kAllLanes, score > 0);
    if (Lane() == 0) shared.counts[turn][WarpNumber()] = __popc(admitted);
    __syncthreads();
    int place = size + LanesBelow(admitted);
    for (int warp = 0; warp < kWarps; ++warp) {
      size += shared.counts[turn][warp];
      if (warp < WarpNumber()) place += shared.counts[turn][warp];
    }
    if (score > 0) image.Admit(place, index, score);
  }
  __syncthreads();
  return size;
}

// A box on a grid of 128 x 128 cells, as four bytes: its first column and row, and how many follow its last ones.
struct Outline {
  static constexpr uint32_t kLast = 0x7f7f7f7f, kGuards = ~kLast;

  // Rounding keeps the order of coordinates, so boxes that meet have outlines that meet.
  template <typename T>
  __device__ static uint32_t Of(const Box<T>& box, const Box<T>& extent) {
    const auto cell = [](T x, T low, T high) -> uint32_t { return Clamp((x - low) * (128 / std::fabs(high - low)), T(0), T(127)); };
    const auto corner = [&](T x, T y) { return cell(x, extent.x1, extent.x2) | cell(y, extent.y1, extent.y2) << 8; };
    return corner(box.x1, box.y1) | (corner(box.x2, box.y2) ^ kLast) << 16;
  }

  __device__ explicit Outline(uint32_t word) : limits_(~__funnelshift_l(word, word, 16)) {}

  // One subtraction compares all four bytes, each under its guard bit.
  __device__ bool Meets(uint32_t other) const { return (~(limits_ - other) & kGuards) == 0; }

 private:
  uint32_t limits_;
};

// Also pads the scores to a whole number of loads. Ends with a barrier.
template <typename T>
__device__ void DrawOutlines(const Rule<T>& rule, const Candidates<T>& all, int size, Shared<T>& shared) {
  Box<T> extent = Box<T>::Nowhere();
  for (int place = threadIdx.x; place < size; place += kThreads) {
    const Box<T> box = all.BoxAt(place);
    if (std::fabs(box.Area(rule.offset)) < T(HUGE_VAL)) extent = Hull(extent, box);
  }
  extent = cub::BlockReduce<Box<T>, kThreads>(shared.reduce).Reduce(extent, [](Box<T> a, Box<T> b) { return Hull(a, b); });
  if (threadIdx.x == 0) shared.extent = extent;
  __syncthreads();
  for (int place = threadIdx.x; place < CeilDiv(size, kTogether) * kTogether; place += kThreads) {
    all.outlines[place] = place < size ? Outline::Of(rule.Reach(all.BoxAt(place)), shared.extent) : 0;
    if (place >= size) all.scores[place] = 0, all.labels[place] = 0;
  }
  __syncthreads();
}

template <typename T>
struct alignas(16) Together {
  T values[kTogether];

  __device__ static Together At(const T* array, int place) { return *reinterpret_cast<const Together*>(array + place); }
};

// The best of the candidates that a thread sees in rising order.
template <typename T>
struct Best {
  T score = 0;
  int place = 0;

  __device__ void Consider(T other, int other_place) {
    if (other > score) score = other, place = other_place;
  }
  __device__ RankKey<T> key() const { return RankKey<T>::Of(score, place); }
};

// Applies the candidate at `kept` to the others, and gives the best that this thread saw. The threads own
// `kTogether` places each in turn, and only an owner's warp touches a score.
template <bool kLabelled, typename T>
__device__ RankKey<T> Step(const Rule<T>& rule, const Candidates<T>& all, int size, int kept, int* queue) {
  const Box<T> box = all.BoxAt(kept);
  const Outline outline(all.outlines[kept]);
  const int32_t label = all.labels[kept];
  if (kept / kTogether % kThreads == threadIdx.x) all.scores[kept] = 0;

  Best<T> untouched;
  RankKey<T> decayed = RankKey<T>::AfterAll();
  int queued = 0;
  const auto drain = [&](int count) {
    __syncwarp();
    queued -= count;
    if (Lane() < count) {
      const int place = queue[queued + Lane()];
      const T score = all.scores[place] = rule.Decayed(all.scores[place], all.BoxAt(place), box);
      decayed = Earlier(decayed, RankKey<T>::Of(score, place));
    }
    __syncwarp();
  };

  for (int first = 0; first < size; first += kSweep) {
    const int own = first + threadIdx.x * kTogether;
    uint32_t near = 0;
#pragma unroll
    for (int turn = 0; turn < kSweep / kThreads; turn += kTogether) {
      const int place = own + turn * kThreads;
      if (place >= size) break;
      const auto scores = Together<T>::At(all.scores, place);
      const auto outlines = Together<uint32_t>::At(all.outlines, place);
      const auto labels = kLabelled ? Together<int32_t>::At(all.labels, place) : Together<int32_t>{};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const bool meets = outline.Meets(outlines.values[i]) & (!kLabelled || labels.values[i] == label);
        if (meets & (scores.values[i] > 0)) near |= 1u << (turn + i);
        if (!meets) untouched.Consider(scores.values[i], place + i);
      }
    }
    while (const uint32_t lanes = __ballot_sync(kAllLanes, near != 0)) {
      const unsigned bit = __ffs(near) - 1;
      if (near) queue[queued + LanesBelow(lanes)] = own + bit / kTogether * kTogether * kThreads + bit % kTogether;
      near &= near - 1;
      queued += __popc(lanes);
      if (queued >= kWarpSize) drain(kWarpSize);
    }
  }
  if (queued > 0) drain(queued);
  return Earlier(decayed, untouched.key());
}

template <typename T, bool kInSharedMemory>
__global__ void __launch_bounds__(kThreads, 1) SoftNmsKernel(SoftNmsParams<T> params) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Shared<T> shared;
  const int item = blockIdx.x;
  const Image<T> image(params, item, kInSharedMemory ? memory : params.CandidateMemory(item));
  const int size = AdmitAll(image, params.num_boxes, shared);
  DrawOutlines(image.rule, image.candidates, size, shared);

  Best<T> initial;
  for (int place = threadIdx.x; place < size; place += kThreads)
    initial.Consider(image.candidates.scores[place], place);
  RankKey<T> own = initial.key();
  int count = 0;
  while (count < params.max_output) {
    RankKey<T>* const bests = shared.bests[count % 2];
    const RankKey<T> of_warp = FirstOfWarp(own);
    if (Lane() == 0) bests[WarpNumber()] = of_warp;
    __syncthreads();
    const RankKey<T> best = FirstOfWarp(bests[Lane() % kWarps]);
    const T score = RankKey<T>::ScoreOf(best.order);
    if (score == 0) break;
    if (threadIdx.x == 0) image.Keep(count, best.index, score);
    ++count;
    int* const queue = shared.queues[WarpNumber()];
    own = params.labels ? Step<true>(image.rule, image.candidates, size, best.index, queue)
                        : Step<false>(image.rule, image.candidates, size, best.index, queue);
  }
  __syncthreads();
  for (int row = threadIdx.x; row < params.max_output; row += kThreads) image.Finish(row, count);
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
  Launch(stream, {params.batch, kThreads, bytes}, kernel, params);
}

template void SoftNms(CudaStream, const SoftNmsParams<float>&);
template void SoftNms(CudaStream, const SoftNmsParams<double>&);

}  // namespace jo
