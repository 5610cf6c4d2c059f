// roi_perspective_transform and its gradient for the features, on the CPU.
// Strategy: a task places a run of a quad's points, and then samples them. Channels last, the loop over a point's
//   channels vectorises; channels first, the loop over a plane's points does.
// Determinism: one thread sums each output, in a fixed order.
#include "csrc/sampling/perspective/perspective.h"

#include "csrc/sampling/grad_features/bands_cpu.h"
#include "csrc/sampling/lanes_cpu.h"
#include "csrc/sampling/perspective/point_run_cpu.h"

namespace jo {
namespace {

// Vectorized for the sake of its `fma` calls.
template <typename A>
JO_OUT_OF_LINE Bins BinsNear(const QuadRegion<A>& region, Range rows, Range columns) {
  Bins near;
  Vectorized([&] { near = region.BinsNear(rows, columns); });
  return near;
}

template <typename T>
struct PointAdder {
  using A = Wide<T>;

  void Add(Band<T>& band, const QuadRegion<A>& region, const T* bins, int width) const {
    const Bins near = BinsNear(region, band.rows(), {0, band.width()});
    if (near.rows.size() == 0 || near.columns.size() == 0) return;
    const T* rows = band.Rows(bins, near.rows);
    const Range pixels = {band.rows().begin * band.width(), band.rows().end * band.width()};
    for (int first = 0, count; (count = Min(kPointRun, near.count() - first)) > 0; first += count) {
      const PointRun<A> run(region.sampler, near, {first, first + count});
      Vectorized(
          [&] { Scatter(run, rows, near.rows.begin, width, band.depth(), pixels, band.Row(band.rows().begin)); });
    }
  }

  // `rows` holds the bins from row `first_row` on, and `sums` the band's `pixels`.
  static void Scatter(const PointRun<A>& run, const T* rows, int first_row, int width, int64_t depth, Range pixels,
                      A* sums) {
    const auto add = [&](int n, int64_t channel, auto size) {
      A values[size];
      WidenRun(rows + ((run.Row(n) - first_row) * width + run.Column(n)) * depth + channel, 1, size, values);
      run.ForEachTap(n, [&](int pixel, A weight) {
        if (pixel < pixels.begin || pixel >= pixels.end) return;
        AddScaled(values, weight, size, sums + (pixel - pixels.begin) * depth + channel);
      });
    };
    if (depth < 16) {
      return ForEachShortBlock(depth, [&](int64_t channel, auto size) {
        for (int n = 0; n < run.size(); ++n) {
          if (run.MayTouch(n, pixels)) add(n, channel, size);
        }
      });
    }
    for (int n = 0; n < run.size(); ++n) {
      if (run.MayTouch(n, pixels)) ForEachBlock(depth, [&](int64_t channel, auto size) { add(n, channel, size); });
    }
  }
};

}  // namespace

template <typename T>
void Perspective(const CpuThreads& threads, const PerspectiveParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  const int64_t step = pooled.pixel_stride(), stride = pooled.channel_stride();
  if (pooled.channels_first != params.geometry.maps[0].channels_first)
    throw std::invalid_argument("the map and the result must have one layout");
  ForEachRun(threads, params.geometry, [&](int item, int quad, Range bins) {
    const int64_t flat_quad = int64_t{item} * pooled.count + quad;
    const QuadSampler<Wide<T>> sampler = params.geometry.SamplerOf(item, quad);
    const PointRun<Wide<T>> run(sampler, {{0, pooled.height}, {0, pooled.width}}, bins);
    if (params.mask) {
      if (bins.begin == 0) params.Describe(flat_quad, sampler);
      bool* mask = params.mask + flat_quad * pooled.pixels() + bins.begin;
      for (int n = 0; n < bins.size(); ++n) mask[n] = run.IsSampled(n);
    }
    T* out = params.pooled + pooled.Offset(flat_quad) + bins.begin * step;
    const Planes& map = params.geometry.maps[0];
    const T* image = params.maps.Image(params.geometry, item, 0, sampler.image);
    if (HasPlanes(map)) {
      return run.ReadPlanes(
          map, image, [&](int channel, const auto& sums) { NarrowRun(sums, bins.size(), out + channel * stride); });
    }
    // A map without planes has its channels last, unless it has at most one pixel. Then the result is transposed
    // afterwards.
    const int64_t depth = pooled.channels;
    std::vector<T> untransposed(stride == 1 ? 0 : bins.size() * depth);
    T* const channels_last = stride == 1 ? out : untransposed.data();
    run.ReadPixels(map, image, [=](int point, int64_t channel, const auto& sums) {
      NarrowRun(sums, std::size(sums), channels_last + point * depth + channel);
    });
    if (stride != 1) Transpose(channels_last, depth, bins.size(), depth, out, stride);
  });
}

template <typename T>
void PerspectiveGradFeatures(const CpuThreads& threads, const PerspectiveGradFeaturesParams<T>& params) {
  GatherByBands<PointAdder<T>>(threads, params);
}

JO_INSTANTIATE_FOR_FLOATS(Perspective, const CpuThreads&, PerspectiveParams);
JO_INSTANTIATE_FOR_FLOATS(PerspectiveGradFeatures, const CpuThreads&, PerspectiveGradFeaturesParams);

}  // namespace jo
