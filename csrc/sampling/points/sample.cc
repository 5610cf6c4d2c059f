// Sample on the CPU. A task takes one head of some queries, and adds up their points run by run.
#include "csrc/sampling/points/blocks_cpu.h"

namespace jo::points {
namespace {

// Adds a run's taps to `sums`, which has a row for each of its queries. The first run of a query starts from 0, and
// the last writes to `samples` instead.
template <typename T, typename A = Wide<T>>
void AddRun(const Points<A>& points, const Run<A>& run, const T* map, A* sums, Sampled<T>* samples) {
  const bool first = run.first_point == 0 && run.square == 0;
  const bool last = run.first_point + run.columns == points.per_query && run.square == points.sampler.squares() - 1;
  const Strides from = points.map().strides(), to = points.samples().strides();
  const int64_t channels = points.channels, columns = run.columns, ahead = run.rows;
  const TapsOfRun<A> taps(run, from.pixel);
  const auto add = [=](int i, const auto& slice, auto& total) {
    slice.Prefetch(map, taps.Under(i));
    taps.ForEach(
        i, [&](int, int64_t offset, A weight) { total.AddScaled(slice.Load(map + offset, from.channel), weight); });
  };
  if (std::is_same_v<Sampled<T>, float> && first && last && columns == 1) {  // most grids, where these tests would show
    return ForEachSlice<T>(points, run.rows, [=](int64_t row, auto slice) {
      typename decltype(slice)::Values total = {};
      slice.Prefetch(samples, (row + 16) * to.pixel);
      add(row, slice, total);
      slice.Store(total, samples + row * to.pixel, to.channel);
    });
  }
  ForEachSlice<T>(points, run.rows, [=](int64_t row, auto slice) {
    typename decltype(slice)::Values total = {};
    slice.Prefetch(samples, (row + ahead) * to.pixel);
    if (!first) total = slice.Load(sums + row * channels);
    for (int i = row * columns; i < (row + 1) * columns; ++i) add(i, slice, total);
    last ? slice.Store(total, samples + row * to.pixel, to.channel) : slice.Store(total, sums + row * channels);
  });
}

}  // namespace

template <typename T>
void Sample(const CpuThreads& threads, const SampleParams<T>& params) {
  using A = Wide<T>;
  const Points<A>& points = params.points;
  const Planes samples = points.samples();
  if (points.per_query == 0) return void(memset(params.samples, 0, samples.Offset(points.batch) * sizeof(Sampled<T>)));

  const QueryTasks tasks(points);
  threads.ParallelFor(tasks.count(), tasks.cost(), [&](int64_t begin, int64_t end) {
    Run<A> run(points, 0, points.per_query);
    Sums<A> sums(int64_t{tasks.queries()} * points.channels);
    for (int64_t number = begin; number < end; ++number) {
      const QueryTask task = tasks[number];
      const T* map = params.map[task.item] + points.HeadOffset(points.map(), task.head);
      Sampled<T>* result = params.samples + samples.Offset(task.item) + points.HeadOffset(samples, task.head);
      run.ForEach(task, [&] {
        AddRun(points, run, map, sums.data() + int64_t{run.first_query - task.begin} * points.channels,
               result + int64_t{run.first_query} * samples.pixel_stride());
      });
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(Sample, const CpuThreads&, SampleParams);
template void Sample(const CpuThreads&, const SampleParams<uint8_t>&);

}  // namespace jo::points
