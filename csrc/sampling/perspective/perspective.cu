// roi_perspective_transform on the GPU, and the gradient for its points, which samples with differentiated weights.
// Strategy: a block takes a run of points. A thread places each, and groups of lanes then take the channels of one
//   point after another. Channels first, a group is one lane, so neighbours read along a row.
// Bound: memory, as long as the chain of instructions before a block's first load stays short. More loads in flight,
//   thinner threads, bulk stores and other orders of the points gain nothing. Prefetching each point's pixels costs a
//   seventh, and loads marked as streaming a tenth. An early (programmatic) launch has no effect under XLA.
// Determinism: one thread sums each value, and a point's gradient is summed in a fixed order.
#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/sampling/perspective/perspective.h"

namespace jo {
namespace {

constexpr int kThreads = 128;

struct Plan {
  Divisor lanes, quads, columns;
  LongDivisor bins;
  int64_t all;  // points, of every quad and batch item
  int points;   // a block
  int slices;

  __device__ int64_t Number(int point) const { return int64_t{blockIdx.x} * points + point; }
  __device__ int RealPoints() const { return Min<int64_t>(points, all - Number(0)); }
};

// The point that a thread places. Past the last, it is the last again.
struct Place {
  int item, quad, flat_quad, bin, row, column;

  __device__ explicit Place(const Plan& plan) {
    int64_t number = Min(plan.Number(threadIdx.x), plan.all - 1);
    bin = plan.bins.Take(number);
    item = flat_quad = number, quad = plan.quads.Take(item);
    row = bin, column = plan.columns.Take(row);
  }
};

// A block's points, in shared memory. Each has `kSets` sets of weights on the same four pixels.
template <typename C, int kSets>
class Run {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  // `pooled` is the offset of the quad's bins in that array.
  template <typename Params>
  __device__ void Put(const Params& params, const Place& place, int image, const BilinearPoint<A> (&sets)[kSets],
                      int64_t pooled) {
    const Planes& map = params.geometry.maps[0];
    const int64_t pixel = sets[0].y.pixel * map.width + sets[0].x.pixel;
    const T* first = params.maps.Image(params.geometry, place.item, 0, image) + pixel * map.pixel_stride();
    Weights weights;
#pragma unroll
    for (int i = 0; i < 4 * kSets; ++i) weights.of[i / 4][i % 4] = sets[i / 4].Weight(i % 4);
    weights_[threadIdx.x] = weights;
    offsets_[threadIdx.x] = {first, pooled + int64_t{place.bin} * params.geometry.pooled.pixel_stride()};
  }

  // After a barrier, calls `use(channels, point, offset, sample)` on all threads together, each with its share of the
  // points and channels. `sample(sums)` reads the map, and `offset` is the point's in the pooled array.
  template <typename Params, typename F>
  __device__ void ForEachPoint(const Params& params, const Plan& plan, F use) const {
    const Planes& map = params.geometry.maps[0];
    int group = threadIdx.x;
    const int lane = plan.lanes.Take(group), groups = plan.lanes.Quotient(kThreads);
    __syncthreads();
    for (int slice = 0; slice < plan.slices; ++slice) {
      const C channels(slice, lane, plan.lanes.value(), map.channels);
#pragma unroll 1
      for (int point = group; point < plan.points; point += groups) {
        const Offsets offsets = offsets_[point];
        use(channels, point, offsets.pooled, [&](A(&sums)[kSets][C::kCount]) {
          const Weights weights = weights_[point];
          const typename C::Reader reader(channels, offsets.pixel, map.strides());
          typename C::Values values[4] = {};
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            if (weights.of[0][k] != 0 || weights.of[kSets - 1][k] != 0)
              values[k] = reader.At(k / 2 * map.width + k % 2);
          }
#pragma unroll
          for (int i = 0; i < 4 * kSets; ++i) {
            const A weight = weights.of[i / 4][i % 4];
            if (kSets > 1 && weight == 0) continue;
#pragma unroll
            for (int c = 0; c < C::kCount; ++c) sums[i / 4][c] = fma(weight, values[i % 4][c], sums[i / 4][c]);
          }
        });
      }
    }
  }

 private:
  struct alignas(16) Weights {
    A of[kSets][4];
  };
  struct alignas(16) Offsets {
    const T* pixel;  // the first of its four
    int64_t pooled;
  };

  Weights weights_[kThreads];
  Offsets offsets_[kThreads];
};

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, sizeof(T) < 8 ? 8 : 4) void PerspectiveKernel(
    const __grid_constant__ PerspectiveParams<T> params, const __grid_constant__ Plan plan) {
  __shared__ Run<C, 1> run;
  const Planes& pooled = params.geometry.pooled;
  const int real = plan.RealPoints();
  if (threadIdx.x < plan.points) {
    const Place place(plan);
    const auto sampler = params.geometry.SamplerOf(place.item, place.quad);
    const auto point = sampler.At(place.row, place.column);
    run.Put(params, place, sampler.image, {point}, pooled.Offset(place.flat_quad));
    if (params.mask && threadIdx.x < real) {
      params.mask[plan.Number(threadIdx.x)] = point.sampled;
      if (place.bin == 0) params.Describe(place.flat_quad, sampler);
    }
  }
  run.ForEachPoint(params, plan, [&](const C& channels, int point, int64_t offset, auto sample) {
    Wide<T> sums[1][C::kCount] = {};
    sample(sums);
    if (point < real) channels.Store(sums[0], params.pooled + offset, 0, pooled.strides());
  });
}

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads) void GradQuadsKernel(
    const __grid_constant__ PerspectiveGradQuadsParams<T> params, const __grid_constant__ Plan plan) {
  using A = Wide<T>;
  __shared__ Run<C, 2> run;
  __shared__ A gradients[2][kThreads];
  const Planes& pooled = params.geometry.pooled;
  if (threadIdx.x < plan.points) {
    const Place place(plan);
    const QuadSampler<A> sampler = params.geometry.SamplerOf(place.item, place.quad);
    const auto along = [&](Axis axis) {
      QuadSampler<A> moving = sampler;
      moving.Differentiate(axis);
      return moving.At(place.row, place.column);
    };
    const int64_t bins = params.pooled.offset(place.item) + pooled.Offset(place.quad);
    run.Put(params, place, sampler.image, {along(Axis::kX), along(Axis::kY)}, bins);
    gradients[0][threadIdx.x] = gradients[1][threadIdx.x] = 0;
  }
  const int lanes = plan.lanes.value();
  run.ForEachPoint(params, plan, [&](const C& channels, int point, int64_t offset, auto sample) {
    const auto values = typename C::Reader(channels, params.pooled.data + offset, pooled.strides()).AtByte(0);
    A sums[2][C::kCount] = {};
    sample(sums);
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      A total = 0;
#pragma unroll
      for (int c = 0; c < C::kCount; ++c)
        total = channels.Has(c) && sums[axis][c] != 0 ? fma(sums[axis][c], values[c], total) : total;
      for (int distance = 1; distance < lanes; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
      if ((threadIdx.x & (lanes - 1)) == 0) gradients[axis][point] += total;
    }
  });
  __syncthreads();
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    A* const result = params.results[axis];
    if (result && threadIdx.x < plan.RealPoints()) result[plan.Number(threadIdx.x)] = gradients[axis][threadIdx.x];
  }
}

template <typename C, typename Params>
void LaunchRuns(CudaStream stream, void (*kernel)(Params, Plan), const Params& params) {
  const Planes& pooled = params.geometry.pooled;
  const int lanes = params.geometry.maps[0].channels_first || pooled.channels_first ? 1 : LanesFor<C>(pooled.channels);
  const int64_t quads = int64_t{params.geometry.batch} * pooled.count, all = quads * pooled.pixels();
  if (quads > INT32_MAX) throw std::invalid_argument("the batch holds 2^31 quads or more: split it");

  // Placing points takes a warp as long for one as for 32, so blocks take fewer only to fill the card.
  const int64_t enough = int64_t{32} * DeviceAttribute(cudaDevAttrMultiProcessorCount);
  int points = kThreads;
  while (points * lanes > kThreads && all < enough * points) points /= 2;
  const Plan plan = {Divisor(lanes),
                     Divisor(Max(pooled.count, 1)),
                     Divisor(pooled.width),
                     LongDivisor(pooled.pixels()),
                     all,
                     points,
                     CeilDiv(pooled.channels, lanes * C::kCount)};
  Launch(stream, {CeilDiv<int64_t>(all, points), kThreads}, kernel, params, plan);
}

}  // namespace

template <typename T>
void Perspective(CudaStream stream, const PerspectiveParams<T>& params) {
  if (params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled))
    return LaunchRuns<PackedChannels<T>>(stream, PerspectiveKernel<PackedChannels<T>>, params);
  LaunchRuns<FewChannels<T>>(stream, PerspectiveKernel<FewChannels<T>>, params);
}

template <typename T>
void PerspectiveGradQuads(CudaStream stream, const PerspectiveGradQuadsParams<T>& params) {
  if (params.maps.IsPacked(params.geometry) && params.geometry.pooled.IsPacked(params.pooled.data))
    return LaunchRuns<PackedChannels<T>>(stream, GradQuadsKernel<PackedChannels<T>>, params);
  LaunchRuns<FewChannels<T>>(stream, GradQuadsKernel<FewChannels<T>>, params);
}

JO_INSTANTIATE_FOR_FLOATS(Perspective, CudaStream, PerspectiveParams);
JO_INSTANTIATE_FOR_FLOATS(PerspectiveGradQuads, CudaStream, PerspectiveGradQuadsParams);

}  // namespace jo
