// The CPU's kernels place a run of points at a time, in vectors, and then go through their channels.
#pragma once

#include "csrc/sampling/points/points.h"

namespace jo::points {

inline constexpr int kRunLength = 256;

// One head of the queries from `begin` up to `end`.
struct QueryTask {
  int item, head, begin, end;
};

// A guess at the nanoseconds that one head of a query takes.
template <typename A>
double CostOfQuery(const Points<A>& points) {
  return double(points.per_query) * points.sampler.squares() * (4 + 0.25 * points.channels);
}

// Cuts a call into such tasks, each with few enough queries that their sums stay in the cache.
class QueryTasks {
 public:
  template <typename A>
  explicit QueryTasks(const Points<A>& points)
      : total_(points.queries),
        heads_(points.heads),
        queries_(Min(Clamp((1 << 15) / Max(points.channels, 1), 1, kRunLength), total_)),
        tiles_(CeilDiv(total_, queries_)),
        count_(int64_t{points.batch} * tiles_ * heads_),
        cost_(queries_ * CostOfQuery(points)) {}

  int64_t count() const { return count_; }
  double cost() const { return cost_; }
  int queries() const { return queries_; }

  QueryTask operator[](int64_t number) const {
    const int item = number / heads_ / tiles_, head = number % heads_, begin = number / heads_ % tiles_ * queries_;
    return {item, head, begin, Min(begin + queries_, total_)};
  }

 private:
  int total_, heads_, queries_, tiles_;
  int64_t count_;
  double cost_;
};

// For each tap of each entry of a run, a dot product in four parts that are yet to be added.
template <typename A>
using Dots = A[4][kRunLength][4];

// One square of each of some points of one head. Entry `row * columns + column` is point `first_point + column` of
// query `first_query + row`.
template <typename A>
class Run {
 public:
  // It takes the points of each query from `begin` up to `end`.
  Run(const Points<A>& points, int begin, int end) : points_(points), begin_(begin), end_(end) {}

  // Calls `body()` with this set to each run of a task.
  template <typename F>
  void ForEach(const QueryTask& task, const F& body) {
    for (first_point = begin_; first_point < end_; first_point += columns) {
      columns = Min(end_ - first_point, kRunLength);
      FindLevels();
      for (first_query = task.begin; first_query < task.end; first_query += rows) {
        rows = Min(task.end - first_query, kRunLength / columns);
        Load(task.item, task.head);
        for (square = 0; square < points_.sampler.squares(); ++square) Place(), body();
      }
    }
  }

  int size() const { return rows * columns; }

  // Skips the taps outside some whole rows of pixels, and says whether any is left.
  bool KeepOnly(int begin, int end);

  // Sets `gradient` to each entry's `Square::Differentiate`: for x, for y, and for the weight.
  void Differentiate(const Dots<A>& dots, A (&gradient)[3][kRunLength]) const;

  int first_query, rows, first_point, columns, square;
  alignas(64) int top[kRunLength], bottom[kRunLength];  // the pixels of taps 0 and 2
  alignas(64) int kept[kRunLength];                     // a bit for each tap that is not skipped
  alignas(64) A weight[4][kRunLength];

 private:
  struct AxisRun {
    AxisTaps<A> operator[](int i) const {
      return {pixel[i], count[i], {weight[0][i], weight[1][i]}, {slope[0][i], slope[1][i]}};
    }
    alignas(64) int size[kRunLength], pixel[kRunLength], count[kRunLength];
    alignas(64) A coordinate[kRunLength] = {}, weight[2][kRunLength], slope[2][kRunLength];
  };

  void FindLevels();
  void Load(int item, int head);
  void Place();

  const Points<A>& points_;
  int begin_, end_;
  int levels_found_from_ = -1;
  alignas(64) int first_pixels_[kRunLength];
  alignas(64) A factors_[kRunLength] = {};
  AxisRun axes_[2];
};

}  // namespace jo::points
