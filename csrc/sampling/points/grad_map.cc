// GradMap on the CPU. A task owns a band of rows of one head and level, goes through all of that level's points, and
// adds the taps that fall in its band.
// Determinism: each pixel is summed in the order of the points, whatever the number of bands.
#include <vector>

#include "csrc/sampling/points/blocks_cpu.h"

namespace jo::points {
namespace {

// The sums of the pixels from `begin` up to `end`.
template <typename A>
struct Band {
  int begin, end;
  A* sums;
  int stride;
};

template <typename T, typename A = Wide<T>>
void AddRun(const Points<A>& points, const Run<A>& run, const T* samples, const Band<A> band) {
  const int64_t stride = points.samples().pixel_stride();
  const int columns = run.columns;
  const TapOffsets taps(run, band.stride);
  Vectorized([&](auto isa) {
    ForEachChannelBlock(isa, points, run.rows, [&](int row, int64_t channel, const auto& block) {
      const auto sample = block.Load(samples + row * stride + channel);
      for (int i = row * columns; i < (row + 1) * columns; ++i) {
        const int64_t first = int64_t{run.pixel[i] - band.begin} * band.stride + channel;
        taps.ForEachKept(run, i, [&](int, int64_t offset, A weight) {
          auto total = block.Load(band.sums + (first + offset));
          total.AddScaled(sample, weight);
          total.Store(band.sums + (first + offset));
        });
      }
    });
  });
}

template <typename T>
void SumBand(const GradMapParams<T>& params, int group, int head, const Level& level, int top, int bottom) {
  using A = Wide<T>;
  const Points<A>& points = params.points;
  const int begin = level.first_pixel + top * level.width, pixels = (bottom - top) * level.width;
  const int channels = points.channels, stride = points.map().pixel_stride();
  if (pixels == 0) return;
  T* result = params.map + points.map().Offset(group) + int64_t{begin} * stride + head * channels;

  // One head's pixels lie far apart in the result, where they would compete for a few sets of the cache.
  const bool in_place = std::is_same_v<T, A> && points.heads == 1;
  std::vector<A> buffer(in_place ? 0 : int64_t{pixels} * channels);
  if (in_place) memset(result, 0, int64_t{pixels} * channels * sizeof(T));
  const Band<A> band = {begin, begin + pixels, in_place ? reinterpret_cast<A*>(result) : buffer.data(), channels};

  Run<A> run;
  for (int member = 0; member < params.groups.members; ++member) {
    const int item = params.groups.Item(group, member);
    const T* samples = params.samples[item] + head * channels;
    run.ForEach(points, {item, head, 0, points.queries}, level, [&] {
      if (pixels < level.height * level.width && !run.KeepOnly(band.begin, band.end)) return;
      AddRun(points, run, samples + int64_t{run.first_query} * stride, band);
    });
  }
  if (in_place) return;
  Vectorized([&](auto isa) {
    ForEachChannelBlock(isa, points, pixels, [&](int64_t pixel, int64_t channel, const auto& block) {
      block.Load(band.sums + pixel * channels + channel).Store(result + pixel * stride + channel);
    });
  });
}

}  // namespace

template <typename T>
void GradMap(const CpuThreads& threads, const GradMapParams<T>& params) {
  const Points<Wide<T>>& points = params.points;
  const int64_t planes = int64_t{params.groups.groups} * points.heads * points.level_count;
  // Each band places every point again, so there are no more of them than it takes to occupy the threads.
  const int bands = CeilDiv<int64_t>(threads.size(), planes);
  const double cost =
      double(params.groups.members) * points.queries * CostOfQuery(points) + 0.1 * points.pixels * points.channels;
  threads.ParallelFor(planes * bands, cost / points.level_count / bands, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t band = task % bands, plane = task / bands / points.level_count;
      const Level& level = points.levels[task / bands % points.level_count];
      SumBand(params, plane / points.heads, plane % points.heads, level, level.height * band / bands,
              level.height * (band + 1) / bands);
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(GradMap, const CpuThreads&, GradMapParams);

}  // namespace jo::points
