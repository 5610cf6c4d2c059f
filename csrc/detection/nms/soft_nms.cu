// Soft NMS on the GPU.
// Strategy: a block takes an image, with its candidates in shared memory if they fit. A step is one pass that decays
//   scores and finds the next best, with one barrier. Few candidates are near the kept box, so each warp queues its
//   own and takes their exponentials with all its lanes at once.
// Bound: one multiprocessor, since each step needs the box that the last one chose.
// Determinism: a choice is the first of a total order, and a score changes at most once in a step.
#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/first_of_warp.cuh"
#include "csrc/detection/nms/soft_nms.h"

namespace jo {
namespace {

using namespace soft_nms;

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
constexpr int kSweep = 32 * kThreads;  // candidates of which each thread can mark its own in one word

// What is written in turn to one of two buffers needs only one barrier.
template <typename T>
struct Shared {
  RankKey<T> bests[2][kWarps];
  int counts[2][kWarps];
  int queues[kWarps][2 * kWarpSize];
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

// Applies the candidate at `kept` to the others, and gives the best that this thread saw. Thread `t` owns the places
// `t`, `t + kThreads` and so on, and only its warp touches their scores.
template <typename T>
__device__ RankKey<T> Step(const Rule<T>& rule, const Candidates<T>& all, int size, bool labelled, int kept,
                           int* queue) {
  const Box<T> box = all.BoxAt(kept), reach = rule.Reach(box);
  const int32_t label = all.labels[kept];
  if (kept % kThreads == threadIdx.x) all.scores[kept] = 0;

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
    const int own = first + threadIdx.x, end = Min(first + kSweep, size);
    uint32_t near = 0, bit = 1;
#pragma unroll 4
    for (int place = own; place < end; place += kThreads, bit <<= 1) {
      const T score = all.scores[place];
      const bool alike = !labelled || all.labels[place] == label;
      const bool is_near = (score > 0) & alike & !Apart(all.BoxAt(place), reach);
      near |= is_near ? bit : 0;
      untouched.Consider(is_near ? T(0) : score, place);
    }
    while (const uint32_t lanes = __ballot_sync(kAllLanes, near != 0)) {
      if (near) queue[queued + LanesBelow(lanes)] = own + (__ffs(near) - 1) * kThreads;
      near &= near - 1;
      queued += __popc(lanes);
      if (queued >= kWarpSize) drain(kWarpSize);
    }
  }
  if (queued > 0) drain(queued);
  return Earlier(decayed, untouched.key());
}

template <typename T, bool kInSharedMemory>
__global__ void __launch_bounds__(kThreads) SoftNmsKernel(SoftNmsParams<T> params) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Shared<T> shared;
  const int item = blockIdx.x;
  const Image<T> image(params, item, kInSharedMemory ? memory : params.CandidateMemory(item));
  const int size = AdmitAll(image, params.num_boxes, shared);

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
    own = Step(image.rule, image.candidates, size, static_cast<bool>(params.labels), best.index,
               shared.queues[WarpNumber()]);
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
