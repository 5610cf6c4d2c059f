// row_conv on the GPU.
// Strategy: a thread takes a run of steps of one or two channels, and slides a window of x through its registers, a few
//   taps at a time. Neighbouring threads take neighbouring channels, so loads coalesce. For the kernel's gradient a
//   thread takes many runs, with its sums in shared memory, and a second launch adds the threads' sums.
// Bound: memory. What two runs share comes from the cache. Prefetching the next run gains nothing.
// Determinism: every sum has a fixed order.
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/layers/row_conv.h"

namespace jo {
namespace {

constexpr int kThreads = 128;
constexpr int kSharedBytes = 32 << 10;

// A thread's work: `kSteps` steps of `kWidth` channels. With `kWithTaps`, it also sums the kernel's gradient.
template <typename T, int kWidth, int kSteps, bool kWithTaps>
class Run {
  using A = Wide<T>;
  using Values = Pack<T, kWidth>;
  // Taps at a time, and so loads in flight. The gradient's few threads need more of them when they are narrow.
  static constexpr int kChunk = kWithTaps && sizeof(Values) <= 4 ? 8 : 4;

 public:
  __device__ Run(const RowConvParams<T>& params, int item, int first, int channel)
      : params_(params), sequence_(params.SequenceOf(item)), item_(item), first_(first), channel_(channel) {
    stride_ = (sequence_.backwards ? -1 : 1) * params.channels * static_cast<int>(sizeof(T));
  }

  // For the taps from `tap` on. `sums` has this thread's sum for each tap and channel, `kThreads` apart.
  __device__ void Compute(int tap, int count, A* sums) const {
    const int left = sequence_.length - first_ - tap;
    left >= kSteps + count + kChunk ? Compute<false>(tap, count, left, sums) : Compute<true>(tap, count, left, sums);
  }

 private:
  template <typename V>
  __device__ V* Start(V* array, int step) const {
    return array + int64_t{sequence_.RowOf(step)} * params_.channels + channel_;
  }

  template <typename V>
  __device__ V* Step(V* start, int steps) const {
    V* address;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(steps), "r"(stride_), "l"(start));
    return address;
  }

  // Near the end, only `left` steps of the window exist. The rest are left out, as a zero could meet an infinity.
  template <bool kNearEnd>
  __device__ void Compute(int tap, int count, int left, A* sums) const {
    const auto load = [&](const T* start, int step, int limit, A(&to)[kWidth]) {
      const Values values = !kNearEnd || step < limit ? Values::Load(Step(start, step)) : Values{};
#pragma unroll
      for (int c = 0; c < kWidth; ++c) to[c] = values[c];
    };
    const T* x = Start(params_.x[item_], first_ + tap);
    A window[kSteps + kChunk][kWidth], other[kSteps][kWidth], totals[kSteps][kWidth] = {};
#pragma unroll
    for (int u = 0; u < kSteps; ++u) load(x, u, left, window[u]);
    if constexpr (kWithTaps) {
      const T* start = Start(params_.other[item_], first_);
#pragma unroll
      for (int u = 0; u < kSteps; ++u) load(start, u, left, other[u]);
    }

    const bool with_result = !kWithTaps || params_.result;
    const A* kernel = params_.kernel[item_] + channel_;
    if (kNearEnd) count = Min(count, left);
#pragma unroll 1
    for (; count > 0; count -= kChunk, left -= kChunk, sums += kChunk * kWidth * kThreads) {
      A weights[kChunk][kWidth] = {};
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        load(x, kSteps + k, left, window[kSteps + k]);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          if (with_result && k < count) weights[k][c] = __ldg(kernel + k * params_.channels + c);
        }
      }
#pragma unroll
      for (int i = 0; i < kChunk * kWidth; ++i) {
        const int k = i / kWidth, c = i % kWidth;
        if (k >= count) break;
        A sum = 0;
#pragma unroll
        for (int u = 0; u < kSteps; ++u) {
          if (kNearEnd && u + k >= left) continue;
          totals[u][c] = fma(window[u + k][c], weights[k][c], totals[u][c]);
          if constexpr (kWithTaps) sum = fma(window[u + k][c], other[u][c], sum);
        }
        if constexpr (kWithTaps) sums[i * kThreads] += sum;
      }
#pragma unroll
      for (int i = 0; i < kSteps * kWidth; ++i)
        window[i / kWidth][i % kWidth] = window[i / kWidth + kChunk][i % kWidth];
      x = Step(x, kChunk), kernel += kChunk * params_.channels;
    }

    if (!with_result) return;
    T *result = params_.ResultOf(item_), *start = Start(result, first_);
#pragma unroll
    for (int u = 0; u < kSteps; ++u) {
      Values values;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) values.values[c] = Narrow<T>(totals[u][c]);
      if (!kNearEnd || first_ + u < params_.rows) values.Store(kNearEnd ? Start(result, first_ + u) : Step(start, u));
    }
  }

  const RowConvParams<T>& params_;
  const Sequence sequence_;
  const int item_, first_, channel_;
  int stride_;  // of a step, in bytes
};

// Splits this thread's number into a pack of channels and the rest.
template <int kWidth>
__device__ int64_t TaskOfThread(int channels, int& channel) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const unsigned packs = channels / kWidth;
  channel = thread % packs * kWidth;
  return thread / packs;
}

template <typename T, int kWidth, int kSteps>
__global__ __launch_bounds__(kThreads, 4) void ResultKernel(const __grid_constant__ RowConvParams<T> params) {
  int channel;
  const int64_t task = TaskOfThread<kWidth>(params.channels, channel), runs = CeilDiv(params.rows, kSteps);
  if (task >= params.batch * runs) return;
  Run<T, kWidth, kSteps, false>(params, task / runs, task % runs * kSteps, channel)
      .Compute(0, params.num_taps, nullptr);
}

struct TapsPlan {
  int slices, passes, taps_a_pass;
};

template <typename T, int kWidth, int kSteps>
__global__ __launch_bounds__(kThreads, 4) void TapsKernel(const __grid_constant__ RowConvParams<T> params,
                                                          const TapsPlan plan) {
  extern __shared__ __align__(8) char shared[];
  Wide<T>* sums = reinterpret_cast<Wide<T>*>(shared) + threadIdx.x;
  int channel;
  const int64_t task = TaskOfThread<kWidth>(params.channels, channel);
  if (task >= int64_t{params.groups.groups} * plan.slices * plan.passes) return;
  const int tap = task % plan.passes * plan.taps_a_pass, count = Min(plan.taps_a_pass, params.num_taps - tap);
  const int slice = task / plan.passes % plan.slices, group = task / plan.passes / plan.slices;
  for (int i = 0; i < count * kWidth; ++i) sums[i * kThreads] = 0;

  const int runs = Max(CeilDiv(params.rows, kSteps), 1);
  const int64_t work = int64_t{params.groups.members} * runs, each = CeilDiv(work, plan.slices);
  int member = slice * each / runs, run = slice * each % runs;
  for (int64_t left = Min(each, work - slice * each); left > 0; --left) {
    Run<T, kWidth, kSteps, true>(params, params.groups.Item(group, member), run * kSteps, channel)
        .Compute(tap, count, sums);
    if (++run == runs) run = 0, ++member;
  }
  Wide<T>* to = params.SumsOf(group, slice, plan.slices) + int64_t{tap} * params.channels + channel;
  for (int i = 0; i < count * kWidth; ++i) to[int64_t{i / kWidth} * params.channels + i % kWidth] = sums[i * kThreads];
}

// A block takes 32 of a group's sums, and its warps share the slices.
constexpr int kSumWarps = 16;

template <typename A>
__global__ __launch_bounds__(kSumWarps* kWarpSize) void SumSlicesKernel(const A* sums, A* totals, int64_t size,
                                                                        int slices) {
  __shared__ A of_warps[kSumWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t blocks = CeilDiv(size, kWarpSize), group = blockIdx.x / blocks,
                i = blockIdx.x % blocks * kWarpSize + lane;
  A total = 0;
#pragma unroll 8
  for (int slice = warp; slice < slices; slice += kSumWarps)
    total += sums[(group * slices + slice) * size + Min(i, size - 1)];
  of_warps[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || i >= size) return;
  for (int other = 1; other < kSumWarps; ++other) total += of_warps[other][lane];
  totals[group * size + i] = total;
}

template <typename T, int kWidth, int kSteps>
void LaunchResult(CudaStream stream, const RowConvParams<T>& params) {
  const int64_t threads = int64_t{params.batch} * CeilDiv(params.rows, kSteps) * (params.channels / kWidth);
  Launch(stream, {CeilDiv(threads, kThreads), kThreads}, ResultKernel<T, kWidth, kSteps>, params);
}

template <typename T, int kWidth, int kSteps>
void LaunchTaps(CudaStream stream, const RowConvParams<T>& params, int passes) {
  using A = Wide<T>;
  const int64_t work = int64_t{params.groups.members} * CeilDiv(params.rows, kSteps), size = params.taps_size();
  const int64_t threads = int64_t{params.groups.groups} * passes * (params.channels / kWidth);
  const int64_t resident = int64_t{4} * kThreads * DeviceAttribute(cudaDevAttrMultiProcessorCount);
  const TapsPlan plan = {params.CountSlices(Min(work, resident / threads)), passes, CeilDiv(params.num_taps, passes)};
  const Grid grid = {CeilDiv(threads * plan.slices, kThreads), kThreads,
                     plan.taps_a_pass * kWidth * kThreads * sizeof(A)};
  Launch(stream, grid, TapsKernel<T, kWidth, kSteps>, params, plan);
  if (plan.slices == 1) return;
  Launch(stream, {params.groups.groups * CeilDiv(size, kWarpSize), kSumWarps * kWarpSize}, SumSlicesKernel<A>,
         static_cast<const A*>(params.SumsOf(0, 0, plan.slices)), params.taps, size, plan.slices);
}

template <typename T, int kWidth>
void LaunchAll(CudaStream stream, RowConvParams<T> params) {
  constexpr int kBytes = kWidth * sizeof(Wide<T>);
  const int passes = params.taps ? CeilDiv(params.num_taps, kSharedBytes / kThreads / kBytes) : 0;
  if (params.result && passes != 1) {
    LaunchResult<T, kWidth, 128 / kBytes>(stream, params);
    params.result = nullptr;
  }
  if (passes > 0) LaunchTaps<T, kWidth, 96 / kBytes>(stream, params, passes);
}

}  // namespace

template <typename T>
void RowConv(CudaStream stream, const RowConvParams<T>& params) {
  if constexpr (sizeof(T) <= 4) {
    using Pair = Pack<T, 2>;
    const bool aligned =
        Pair::IsAligned(params.x.data) && Pair::IsAligned(params.other.data) && Pair::IsAligned(params.result);
    if (aligned && params.channels % 2 == 0) return LaunchAll<T, 2>(stream, params);
  }
  LaunchAll<T, 1>(stream, params);
}

JO_INSTANTIATE_FOR_FLOATS(RowConv, CudaStream, RowConvParams);

}  // namespace jo
