// Soft NMS on the GPU.
// Strategy: a block takes an image, with its candidates in shared memory if they fit. A step decays scores and
//   finds the next best, with one barrier. Few candidates are near the kept box. Coarse outlines of one
//   word each find them, and each warp queues its own and takes their exponentials with all its lanes at once.
// Bound: the instructions of one multiprocessor, since each step needs the box that the last one chose.
//   Blocks of 256 to 1,024 threads are within a tenth of each other.
// Determinism: a choice is the first of a total order, and a score changes at most once in a step.
#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "csrc/common/launch.cuh"
#include "csrc/detection/nms/first_of_warp.cuh"
#include "csrc/detection/nms/soft_nms.h"

namespace jo {
namespace {

using namespace soft_nms;

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;
constexpr int kTogether = 4;  // neighbouring candidates that a thread loads at once
constexpr int kTurn = kTogether * kThreads, kTurns = 3;
constexpr int kSweep = kTurns * kTurn;  // candidates that are tested before those near the kept box are decayed

// What is written in turn to one of two buffers needs only one barrier.
template <typename T>
struct Shared {
  RankKey<T> bests[2][kWarps];
  int counts[2][kWarps];
  uint16_t queues[kWarps][kSweep / kWarps];
  typename cub::WarpScan<int>::TempStorage scans[kWarps];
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

// A box on a grid of 127 x 127 cells, as four bytes: its first column and row, and how many follow its last ones.
struct Outline {
  static constexpr uint32_t kLast = 0x7f7f7f7f, kGuards = ~kLast;
  static constexpr uint32_t kNowhere = kLast;  // it meets no box

  // Rounding keeps the order of coordinates, so boxes that meet have outlines that meet.
  template <typename T>
  __device__ static uint32_t Of(const Box<T>& box, const Box<T>& extent) {
    const auto cell = [](T x, T low, T high) -> uint32_t {
      return Clamp((x - low) * (127 / std::fabs(high - low)), T(0), T(126));
    };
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
  extent =
      cub::BlockReduce<Box<T>, kThreads>(shared.reduce).Reduce(extent, [](Box<T> a, Box<T> b) { return Hull(a, b); });
  if (threadIdx.x == 0) shared.extent = extent;
  __syncthreads();
  for (int place = threadIdx.x; place < CeilDiv(size, kTogether) * kTogether; place += kThreads) {
    all.outlines[place] = place < size ? Outline::Of(rule.Reach(all.BoxAt(place)), shared.extent) : Outline::kNowhere;
    if (place >= size) all.scores[place] = 0, all.labels[place] = 0;
  }
  __syncthreads();
}

template <typename T>
struct alignas(16) Together {
  T values[kTogether];

  __device__ static Together At(const T* array, int place) { return *reinterpret_cast<const Together*>(array + place); }
};

// The threads own `kTogether` places each in turn, and only an owner's warp changes a candidate.

template <typename T>
__device__ RankKey<T> OwnBest(const T* scores, int size) {
  T best = 0;
  int found = 0;
#pragma unroll 1
  for (int first = threadIdx.x * kTogether; first < size; first += kSweep) {
    Together<T> loaded[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (first + turn * kTurn < size) loaded[turn] = Together<T>::At(scores, first + turn * kTurn);
    }
#pragma unroll
    for (int i = 0; i < kTurns * kTogether; ++i) {
      const T score = loaded[i / kTogether].values[i % kTogether];
      found = score > best ? first + i / kTogether * kTurn + i % kTogether : found, best = Max(best, score);
    }
  }
  return RankKey<T>::Of(best, found);
}

// A bit for each of the thread's candidates in a sweep, from `test(place)(i)`.
template <typename F>
__device__ uint32_t Marked(int first, int size, const F& test) {
  uint32_t marks = 0;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int place = first + turn * kTurn + threadIdx.x * kTogether;
    if (place >= size) break;
    const auto passes = test(place);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (passes(i)) marks |= 1u << (turn * kTogether + i);
    }
  }
  return marks;
}

// Applies the candidate at `kept` to the others.
template <typename T>
__device__ void Apply(const Rule<T>& rule, const Candidates<T>& all, int size, bool labelled, int kept,
                      Shared<T>& shared) {
  const Box<T> box = all.BoxAt(kept);
  const Outline outline(all.outlines[kept]);
  if (static_cast<unsigned>(kept) / kTogether % kThreads == threadIdx.x) all.scores[kept] = 0;
  uint16_t* const queue = shared.queues[WarpNumber()];

  for (int first = 0; first < size; first += kSweep) {
    const auto meets = [&](int place) {
      return
          [&, others = Together<uint32_t>::At(all.outlines, place)](int i) { return outline.Meets(others.values[i]); };
    };
    const auto meets_alike = [&, label = labelled ? all.labels[kept] : 0](int place) {
      return [=, near = meets(place), labels = Together<int32_t>::At(all.labels, place)](int i) {
        return near(i) & (labels.values[i] == label);
      };
    };
    uint32_t near = labelled ? Marked(first, size, meets_alike) : Marked(first, size, meets);
    if (!__any_sync(kAllLanes, near)) continue;
    int slot, count;
    cub::WarpScan<int>(shared.scans[WarpNumber()]).ExclusiveSum(__popc(near), slot, count);
    while (near) {
      const unsigned bit = 31 - __clz(near);
      queue[slot++] = bit / kTogether * kTurn + threadIdx.x * kTogether + bit % kTogether, near ^= 1u << bit;
    }
    __syncwarp();
#pragma unroll 1
    for (int i = Lane(); i < count; i += kWarpSize) {
      const int place = first + queue[i];
      const T score = all.scores[place] = rule.Decayed(all.scores[place], all.BoxAt(place), box);
      if (score == 0 && place != kept) all.outlines[place] = Outline::kNowhere;  // other warps may yet read `kept`
    }
    __syncwarp();
  }
}

template <typename T, bool kInSharedMemory>
__global__ void __launch_bounds__(kThreads, 1) SoftNmsKernel(const __grid_constant__ SoftNmsParams<T> params) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Shared<T> shared;
  const int item = blockIdx.x;
  const Image<T> image(params, item, kInSharedMemory ? memory : params.CandidateMemory(item));
  const int size = AdmitAll(image, params.num_boxes, shared);
  DrawOutlines(image.rule, image.candidates, size, shared);

  int count = 0;
  while (count < params.max_output) {
    RankKey<T>* const bests = shared.bests[count % 2];
    const RankKey<T> of_warp = FirstOfWarp(OwnBest(image.candidates.scores, size));
    if (Lane() == 0) bests[WarpNumber()] = of_warp;
    __syncthreads();
    const RankKey<T> best = FirstOfWarp(bests[Lane() % kWarps]);
    const T score = RankKey<T>::ScoreOf(best.order);
    if (score == 0) break;
    if (threadIdx.x == 0) image.Keep(count, best.index, score);
    ++count;
    Apply(image.rule, image.candidates, size, static_cast<bool>(params.labels), best.index, shared);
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
