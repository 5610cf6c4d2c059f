// GradPoints on the GPU, in one launch.
// Strategy: as in sample.cu, each thread of a team places a point and the team reads their taps in turn. It takes each
//   tap's dot product with the query's sample, and hands the four back to the thread that placed the point. That thread
//   makes all three gradients from them.
// Bound: as for Sample, and the shuffles that add up the dot products.
// Determinism: the lanes of a team are summed in a fixed tree, and its slices in order.
#include "csrc/sampling/points/teams.cuh"

namespace jo::points {
namespace {

// Adds each of four values, summed over a team, to `totals`. In a team of four or more, the first two steps also deal
// the values out, one to a lane, so that each later step is one shuffle and not four.
template <typename A>
__device__ void AddOverTeam(const A (&values)[4], int lane, int lanes, TapWeights<A>& totals) {
  if (lanes < 4) {
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const A sum = lanes == 1 ? values[tap] : values[tap] + __shfl_xor_sync(kAllLanes, values[tap], 1);
      if (lane == 0) totals.values[tap] += sum;
    }
    return;
  }
  const auto deal = [lane](A even, A odd, int bit) {
    return (lane & bit ? odd : even) + __shfl_xor_sync(kAllLanes, lane & bit ? even : odd, bit);
  };
  const A top = deal(values[0], values[1], 1), bottom = deal(values[2], values[3], 1);
  A sum = deal(top, bottom, 2);
#pragma unroll 1
  for (int bit = 4; bit < lanes; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  if (lane < 4) totals.values[lane] += sum;
}

// The most blocks whose registers do not spill.
template <typename C>
constexpr int kResident = sizeof(typename C::Element) == 8 ? 2
                          : kIsAlone<C>                    ? 5
                          : C::kWidth == 4                 ? 4
                                                           : 3;

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, ResidentBlocks(kThreads, kResident<C>)) void GradPointsKernel(
    const __grid_constant__ GradPointsParams<T> params, const __grid_constant__ QueryPlan<C> plan) {
  using A = Wide<T>;
  __shared__ TapPixels all_pixels[kThreads];
  __shared__ int all_queries[kThreads];
  __shared__ TapWeights<A> all_dots[kThreads];
  const Points<A>& points = params.points;
  const TeamShape<C>& shape = plan.shape;
  const auto work = plan.work();
  const PointReader<A> stored(points, work.item);
  const int total = plan.entries_of_team(), own_slot = shape.Slot(shape.lane());
  const T* map = params.map[work.item] + points.HeadOffset(points.map(), work.head);
  const T* samples = params.samples[work.item] + points.HeadOffset(points.samples(), work.head);

  const auto dot_products = [&](int count) {
    for (int slice = 0; slice < shape.slices(); ++slice) {
      const C channels = shape.Slice(slice, points.channels);
      const typename C::Reader map_reader(channels, map, points.map().strides());
      const typename C::Reader sample_reader(channels, samples, points.samples().strides());
      typename C::Values sample = {}, values[4];
#pragma unroll 1
      for (int lane = 0, query = -1; lane < count; ++lane) {
        LoadTaps<C>(map_reader, all_pixels[shape.Slot(lane)], values);
        if (const int next = all_queries[shape.Slot(lane)]; next != query) sample = sample_reader.At(query = next);
        A dots[4] = {};
#pragma unroll
        for (int i = 0; i < C::kCount; ++i) {
#pragma unroll
          for (int tap = 0; tap < 4; ++tap) {
            if (channels.Has(i)) dots[tap] = fma(sample[i], values[tap][i], dots[tap]);
          }
        }
        AddOverTeam(dots, shape.lane(), shape.lanes(), all_dots[shape.Slot(lane)]);
      }
    }
  };

  for (int first = 0; first < total; first += shape.lanes()) {
    int turn = first + shape.lane();
    const int number = plan.entries.Take(turn), query = work.first_query + turn * work.step;
    const auto fetched = plan.Fetch(points, stored, work, first + shape.lane(), 0);
    const Point<A> point = stored.Decode(fetched);
    A x = 0, y = 0, factor = 0;
    for (int square = 0; square < points.sampler.squares(); ++square) {
      const Placed<A> placed = point.Place(points, square);
      all_pixels[own_slot] = placed.pixels, all_queries[own_slot] = Min(query, points.queries - 1);
      all_dots[own_slot] = {};
      if (!kIsAlone<C>) __syncwarp();
      dot_products(Min(shape.lanes(), total - first));
      if (!kIsAlone<C>) __syncwarp();
      TapWeights<A> dots = all_dots[own_slot];
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) dots.values[tap] = placed.square.Has(tap) ? dots.values[tap] : 0;
      const auto gradient = placed.square.Differentiate(dots.values, placed.factor);
      x += gradient.x, y += gradient.y, factor += gradient.factor;
    }
    if (fetched.number < 0) continue;
    const int64_t index = work.item * points.per_item() + points.Index(query, work.head, number);
    params.grad_coordinates[2 * index] = x, params.grad_coordinates[2 * index + 1] = y;
    if (params.grad_weights) params.grad_weights[index] = factor;
  }
}

template <typename T, typename C>
void LaunchGradPoints(CudaStream stream, const GradPointsParams<T>& params, TeamShape<C> shape) {
  const QueryPlan<C> plan(params.points, shape, params.points.per_query);
  Launch(stream, plan.grid, GradPointsKernel<C>, params, plan);
}

}  // namespace

template <typename T>
void GradPoints(CudaStream stream, const GradPointsParams<T>& params) {
  if (params.points.pixels == 0) {
    const int64_t count = params.points.batch * params.points.per_item();
    if (params.grad_weights) Clear(stream, params.grad_weights, count);
    return Clear(stream, params.grad_coordinates, 2 * count);
  }
  WithTeamShape<T>(params.points, params.map.data, params.samples.data,
                   [&](auto shape) { LaunchGradPoints(stream, params, shape); });
}

JO_INSTANTIATE_FOR_FLOATS(GradPoints, CudaStream, GradPointsParams);

}  // namespace jo::points
