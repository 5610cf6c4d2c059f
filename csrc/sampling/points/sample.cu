// Sample on the GPU, in one launch.
// Strategy: each thread of a team places one square and leaves it in shared memory. The team then reads those squares'
//   taps one after another, so that a point is placed once for all its channels.
// Bound: the L1 cache where points outnumber pixels, since each point reads four of them. Otherwise memory.
// Determinism: one thread sums each result, in the order of the points.
#include "csrc/sampling/points/teams.cuh"

namespace jo::points {
namespace {

// The most blocks whose registers do not spill.
template <typename C, typename T = typename C::Element>
constexpr int kResident = sizeof(T) == 8                     ? 2
                          : std::is_same_v<C, Alone<float>>  ? 6
                          : kIsAlone<C> || kIsPackedFloat<C> ? 5
                                                             : 4;

template <typename C, typename T = typename C::Element>
__global__ __launch_bounds__(kThreads, ResidentBlocks(kThreads, kResident<C>)) void SampleKernel(
    const __grid_constant__ SampleParams<T> params, const __grid_constant__ QueryPlan<C> plan) {
  using A = Wide<T>;
  // Floats are bound by L1, so they load no tap that is skipped, and pass on only each row's first pixel. That gains a
  // tenth. In 16 bits its instructions would cost as much.
  constexpr bool kSkips = kIsPackedFloat<C>;
  __shared__ TapWeights<A> all_weights[kThreads];
  __shared__ TapPixels all_pixels[kThreads];
  __shared__ int2 all_rows[kThreads];
  const Points<A>& points = params.points;
  const TeamShape<C>& shape = plan.shape;
  const auto work = plan.work();
  const PointReader<A> stored(points, work.item);
  const int total = plan.entries_of_team(), square_bits = points.sampler.squares() / 2;

  typename PointReader<A>::Fetched next;
  TapWeights<A> weights;
  TapPixels pixels;
  const auto fetch = [&](int first) { next = plan.Fetch(points, stored, work, first + shape.lane(), square_bits); };
  const auto place = [&](int first) {
    const Point<A> point = stored.Decode(next);
    if (first + shape.lanes() < total) fetch(first + shape.lanes());
    const Placed<A> placed = point.Place(points, (first + shape.lane()) & (points.sampler.squares() - 1));
    weights = placed.weights(), pixels = placed.pixels;
    if (kIsAlone<C>) return;
    __syncwarp();
    all_weights[shape.Slot(shape.lane())] = weights;
    if constexpr (kSkips) {
      all_rows[shape.Slot(shape.lane())] = {pixels.values[0], pixels.values[2]};
    } else {
      all_pixels[shape.Slot(shape.lane())] = pixels;
    }
    __syncwarp();
  };

  const T* map = params.map[work.item] + points.HeadOffset(points.map(), work.head);
  auto* samples = params.samples + points.samples().Offset(work.item) + points.HeadOffset(points.samples(), work.head);
  for (int slice = 0; slice < shape.slices(); ++slice) {
    const C channels = shape.Slice(slice, points.channels);
    const typename C::Reader reader(channels, map, points.map().strides());
    A sums[C::kCount] = {};
    int query = work.first_query, left = plan.entries.value();
    const bool places = slice == 0 || total > shape.lanes();
    if (places) fetch(0);
    for (int first = 0; first < total; first += shape.lanes()) {
      if (places) place(first);
      typename C::Values values[4] = {};
#pragma unroll 1
      for (int lane = 0; lane < Min(shape.lanes(), total - first); ++lane) {
        if (!kIsAlone<C>) weights = all_weights[shape.Slot(lane)];
        if constexpr (kSkips) {
          const int2 rows = all_rows[shape.Slot(lane)];
#pragma unroll
          for (int tap = 0; tap < 4; ++tap)
            reader.LoadIf(IsKept(weights.values[tap]), (tap / 2 ? rows.y : rows.x) + tap % 2, values[tap]);
        } else {
          LoadTaps<C>(reader, kIsAlone<C> ? pixels : all_pixels[shape.Slot(lane)], values);
        }
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) AddIfKept(values[tap], weights.values[tap], sums);
        if (--left > 0) continue;
        if (query < points.queries) channels.Store(sums, samples, query, points.samples().strides());
        query += work.step, left = plan.entries.value();
#pragma unroll
        for (A& sum : sums) sum = 0;
      }
    }
  }
}

template <typename T, typename C>
void LaunchSample(CudaStream stream, const SampleParams<T>& params, TeamShape<C> shape) {
  const QueryPlan<C> plan(params.points, shape, params.points.per_query * params.points.sampler.squares());
  Launch(stream, plan.grid, SampleKernel<C>, params, plan);
}

}  // namespace

template <typename T>
void Sample(CudaStream stream, const SampleParams<T>& params) {
  const auto& points = params.points;
  if (points.per_query == 0 || points.pixels == 0) {
    return Clear(stream, params.samples, points.samples().Offset(points.batch));
  }
  WithTeamShape<T>(points, params.map.data, params.samples, [&](auto shape) { LaunchSample(stream, params, shape); });
}

JO_INSTANTIATE_FOR_FLOATS(Sample, CudaStream, SampleParams);
template void Sample(CudaStream, const SampleParams<uint8_t>&);

}  // namespace jo::points
