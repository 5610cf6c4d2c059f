// GradMap on the CPU. A task owns one head of a map, and adds its points' taps in turn. Where that would leave threads
// idle, it owns only a band of rows of one level, goes through all of that level's points, and skips the other taps.
// Determinism: each pixel is summed in the order of the points, whatever the number of bands.
#include "csrc/sampling/points/blocks_cpu.h"

namespace jo::points {
namespace {

// `sums` has the channels of each pixel from `first_pixel` on.
template <typename T, typename A = Wide<T>>
void AddRun(const Points<A>& points, const Run<A>& run, const T* samples, int first_pixel, A* sums) {
  const int64_t stride = points.samples().pixel_stride();
  const int columns = run.columns, ahead = run.rows;
  const TapsOfRun<A> taps(run, points.channels, first_pixel);
  Vectorized([&](auto isa) {
    ForEachSlice<false, T>(isa, points.channels, run.rows, [=](int row, auto slice) {
      const auto sample = slice.Load(samples + row * stride);
      slice.Prefetch(samples, (row + ahead) * stride);
      for (int i = row * columns; i < (row + 1) * columns; ++i) {
        slice.Prefetch(sums, taps.Under(i));
        taps.ForEach(i, [&](int, int64_t offset, A weight) {
          auto total = slice.Load(sums + offset);
          total.AddScaled(sample, weight);
          slice.Store(total, sums + offset);
        });
      }
    });
  });
}

// Some whole rows of pixels, and the points of each query that can reach them.
struct Band {
  int first_pixel, pixels, first_point, end_point;
  bool partial;  // whether those points can reach other pixels too
};

Band BandOf(const Level& level, int64_t number, int count) {
  const int top = level.height * number / count, bottom = level.height * (number + 1) / count;
  return {level.first_pixel + top * level.width, (bottom - top) * level.width, level.first_point, level.end_point,
          count > 1};
}

template <typename T>
void SumBand(const GradMapParams<T>& params, int group, int head, const Band& band) {
  using A = Wide<T>;
  const Points<A>& points = params.points;
  const int begin = band.first_pixel, pixels = band.pixels;
  const int channels = points.channels, stride = points.map().pixel_stride();
  if (pixels == 0) return;
  T* result = params.map + points.map().Offset(group) + int64_t{begin} * stride + head * channels;

  // One head's pixels lie far apart in the result, where they would compete for a few sets of the cache.
  const bool in_place = std::is_same_v<T, A> && points.heads == 1;
  Sums<A> buffer(in_place ? 0 : int64_t{pixels} * channels);
  A* sums = in_place ? reinterpret_cast<A*>(result) : buffer.data();
  memset(sums, 0, int64_t{pixels} * channels * sizeof(A));

  Run<A> run(points, band.first_point, band.end_point);
  for (int member = 0; member < params.groups.members; ++member) {
    const int item = params.groups.Item(group, member);
    const T* samples = params.samples[item] + head * channels;
    run.ForEach({item, head, 0, points.queries}, [&] {
      if (band.partial && !run.KeepOnly(begin, begin + pixels)) return;
      AddRun(points, run, samples + int64_t{run.first_query} * stride, begin, sums);
    });
  }
  if (in_place) return;
  Vectorized([&](auto isa) {
    ForEachSlice<false, T>(isa, channels, pixels, [=](int64_t pixel, auto slice) {
      slice.Store(slice.Load(sums + pixel * channels), result + pixel * stride);
    });
  });
}

}  // namespace

template <typename T>
void GradMap(const CpuThreads& threads, const GradMapParams<T>& params) {
  const Points<Wide<T>>& points = params.points;
  const int64_t planes = int64_t{params.groups.groups} * points.heads;
  const bool whole = planes % threads.size() == 0 || planes >= 4 * threads.size();
  // Each band places its level's points again, so there are no more bands than it takes to occupy the threads.
  const int bands = CeilDiv<int64_t>(threads.size(), planes * points.level_count);
  const int parts = whole ? 1 : points.level_count * bands;
  const double cost =
      CostOfQuery(points) * params.groups.members * points.queries + 0.1 * points.pixels * points.channels;
  threads.ParallelFor(planes * parts, cost / parts, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t plane = task / parts, part = task % parts;
      SumBand(params, plane / points.heads, plane % points.heads,
              whole ? Band{0, points.pixels, 0, points.per_query, false}
                    : BandOf(points.levels[part / bands], part % bands, bands));
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(GradMap, const CpuThreads&, GradMapParams);

}  // namespace jo::points
