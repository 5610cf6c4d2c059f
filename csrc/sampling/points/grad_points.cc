// GradPoints on the CPU. A task takes one head of some queries. One dot product for each tap serves all three
// gradients.
#include "csrc/sampling/points/blocks_cpu.h"

namespace jo::points {
namespace {

template <typename T, typename A = Wide<T>>
void DotProducts(const Points<A>& points, const Run<A>& run, const T* map, const T* samples, Dots<A>& dots) {
  const Strides from = points.map().strides(), to = points.samples().strides();
  const int columns = run.columns, ahead = run.rows;
  const TapsOfRun<A> taps(run, from.pixel);
  for (auto& each : dots) memset(each, 0, run.size() * sizeof(each[0]));
  ForEachSlice<T>(points, run.rows, [=, &dots](int row, auto slice) {
    const auto sample = slice.Load(samples + int64_t{row} * to.pixel, to.channel);
    slice.Prefetch(samples, int64_t{row + ahead} * to.pixel);
    for (int i = row * columns; i < (row + 1) * columns; ++i) {
      slice.Prefetch(map, taps.Under(i));
      taps.ForEach(
          i, [&](int tap, int64_t offset, A) { sample.AddDot(slice.Load(map + offset, from.channel), dots[tap][i]); });
    }
  });
}

// A point's first square sets its gradients, and the others add to them.
template <typename A>
void Write(const Run<A>& run, const A (&gradient)[3][kRunLength], int64_t stride, A* coordinates, A* weights) {
  const bool whole = stride == run.columns;
  const int rows = whole ? 1 : run.rows, columns = whole ? run.size() : run.columns;
  const auto write = [&](const auto& put) {
    for (int row = 0; row < rows; ++row) {
      const int first = row * columns;
      A* pairs = coordinates + 2 * row * stride;
      for (int i = 0; i < columns; ++i)
        put(pairs[2 * i], gradient[0][first + i]), put(pairs[2 * i + 1], gradient[1][first + i]);
      for (int i = 0; weights && i < columns; ++i) put(weights[row * stride + i], gradient[2][first + i]);
    }
  };
  run.square == 0 ? write([](A& to, A x) { to = x; }) : write([](A& to, A x) { to += x; });
}

}  // namespace

template <typename T>
void GradPoints(const CpuThreads& threads, const GradPointsParams<T>& params) {
  using A = Wide<T>;
  const Points<A>& points = params.points;
  const QueryTasks tasks(points);
  threads.ParallelFor(tasks.count(), tasks.cost(), [&](int64_t begin, int64_t end) {
    Run<A> run(points, 0, points.per_query);
    alignas(64) Dots<A> dots;
    alignas(64) A gradient[3][kRunLength];
    for (int64_t number = begin; number < end; ++number) {
      const QueryTask task = tasks[number];
      const T* map = params.map[task.item] + points.HeadOffset(points.map(), task.head);
      const T* samples = params.samples[task.item] + points.HeadOffset(points.samples(), task.head);
      run.ForEach(task, [&] {
        DotProducts(points, run, map, samples + int64_t{run.first_query} * points.samples().pixel_stride(), dots);
        run.Differentiate(dots, gradient);
        const int64_t first = task.item * points.per_item() + points.Index(run.first_query, task.head, run.first_point);
        Write(run, gradient, points.Index(1, 0, 0), params.grad_coordinates + 2 * first,
              params.grad_weights ? params.grad_weights + first : nullptr);
      });
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(GradPoints, const CpuThreads&, GradPointsParams);

}  // namespace jo::points
