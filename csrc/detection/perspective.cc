// roi_perspective_transform and its gradients on the CPU.
// Strategy: a task places a run of a quad's points, and then samples them. Channels last, the loop over a point's
//   channels vectorises; channels first, the loop over a plane's points does.
// Determinism: one thread sums each output, in a fixed order.
#include "csrc/detection/perspective.h"

#include "csrc/detection/point_run_cpu.h"
#include "csrc/detection/spread_cpu.h"
#include "csrc/detection/taps_cpu.h"

namespace jo {
namespace {

// Calls `body(isa, item, quad, bins)` in parallel, on runs that cover all bins.
template <typename A, typename F>
void ForEachRun(const CpuThreads& threads, const QuadGeometry<A>& geometry, F body) {
  const Planes& pooled = geometry.pooled;
  const int runs = CeilDiv(pooled.pixels(), kPointRun);
  const double cost = 100 + Min(pooled.pixels(), kPointRun) * (15.0 + pooled.channels);
  threads.ParallelFor(int64_t{geometry.batch} * pooled.count * runs, cost, [&](int64_t begin, int64_t end) {
    Vectorized([&](auto isa) {
      for (int64_t task = begin; task < end; ++task) {
        const int first = task % runs * kPointRun;
        body(isa, task / runs / pooled.count, task / runs % pooled.count,
             Range{first, first + Min(kPointRun, pooled.pixels() - first)});
      }
    });
  });
}

template <typename T>
struct PointAdder {
  using A = Wide<T>;

  void Add(Band<T>& band, const QuadRegion<A>& region, const T* bins, int width) const {
    const Bins near = region.BinsNear(band.rows(), {0, band.width()});
    if (near.rows.size() == 0 || near.columns.size() == 0) return;
    const int64_t depth = band.depth();
    const T* rows = band.Rows(bins, near.rows);
    const Range pixels = {band.rows().begin * band.width(), band.rows().end * band.width()};
    A* const sums = band.Row(band.rows().begin);
    for (int first = 0, count; (count = Min(kPointRun, near.count() - first)) > 0; first += count) {
      const PointRun<A> run(region.warp, near, {first, first + count});
      ForEachRowBlock(run.size(), depth, [&](int n, int64_t channel, auto size) {
        if (!run.MayTouch(n, pixels)) return;
        A values[size];
        WidenRun(rows + ((run.Row(n) - near.rows.begin) * width + run.Column(n)) * depth + channel, 1, size, values);
        run.ForEachTap(n, [&](int pixel, A weight) {
          if (pixel < pixels.begin || pixel >= pixels.end) return;
          AddScaled(values, weight, size, sums + (pixel - pixels.begin) * depth + channel);
        });
      });
    }
  }
};

}  // namespace

template <typename T>
void WarpQuads(const CpuThreads& threads, const WarpParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  const int64_t step = pooled.pixel_stride(), stride = pooled.channel_stride();
  if (pooled.channels_first != params.geometry.maps[0].channels_first)
    throw std::invalid_argument("the map and the result must have one layout");
  ForEachRun(threads, params.geometry, [&](auto isa, int item, int quad, Range bins) {
    const int64_t flat_quad = int64_t{item} * pooled.count + quad;
    const Warp<Wide<T>> warp = params.geometry.WarpOf(item, quad);
    const PointRun<Wide<T>> run(warp, {{0, pooled.height}, {0, pooled.width}}, bins);
    if (params.mask) {
      if (bins.begin == 0) params.Describe(flat_quad, warp);
      bool* mask = params.mask + flat_quad * pooled.pixels() + bins.begin;
      for (int n = 0; n < bins.size(); ++n) mask[n] = run.IsSampled(n);
    }
    T* out = params.pooled + pooled.Offset(flat_quad) + bins.begin * step;
    const Planes& map = params.geometry.maps[0];
    const T* image = params.maps.Image(params.geometry, item, 0, warp.image);
    if (HasPlanes(map)) {
      return run.ReadPlanes(
          map, image, [&](int channel, const auto& sums) { NarrowRun(sums, bins.size(), out + channel * stride); });
    }
    run.ReadPixels(isa, map, image, [&](int point, int64_t channel, const auto& sums) {
      T* to = out + point * step + channel * stride;
      if (stride == 1) return NarrowRun(sums, std::size(sums), to);
      for (size_t i = 0; i < std::size(sums); ++i) to[i * stride] = Narrow<T>(sums[i]);
    });
  });
}

template <typename T>
void WarpSlopes(const CpuThreads& threads, const WarpSlopeParams<T>& params) {
  using A = Wide<T>;
  const Planes& pooled = params.geometry.pooled;
  const int64_t step = pooled.pixel_stride(), stride = pooled.channel_stride();
  ForEachRun(threads, params.geometry, [&](auto isa, int item, int quad, Range bins) {
    Warp<A> warp = params.geometry.WarpOf(item, quad);
    warp.Differentiate(params.axis);
    const T* cotangent = params.pooled[item] + pooled.Offset(quad) + bins.begin * step;
    A* slopes = params.slopes + (int64_t{item} * pooled.count + quad) * pooled.pixels() + bins.begin;
    std::fill_n(slopes, bins.size(), A(0));
    const PointRun<A> run(warp, {{0, pooled.height}, {0, pooled.width}}, bins);
    const Planes& map = params.geometry.maps[0];
    const T* image = params.maps.Image(params.geometry, item, 0, warp.image);
    if (HasPlanes(map)) {
      return run.ReadPlanes(map, image, [&](int channel, const auto& sums) {
        A terms[kPointRun];
        WidenRun(cotangent + channel * stride, step, run.size(), terms);
#pragma omp simd
        for (int n = 0; n < run.size(); ++n) slopes[n] += Weigh(sums[n], terms[n]);
      });
    }
    run.ReadPixels(isa, map, image, [&](int point, int64_t channel, const auto& sums) {
      constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
      A terms[kSize];
      WidenRun(cotangent + point * step + channel * stride, stride, kSize, terms);
      for (int i = 0; i < kSize; ++i) terms[i] = Weigh(sums[i], terms[i]);
      slopes[point] += SumByHalves<kSize>(terms);
    });
  });
}

template <typename T>
void WarpSpread(const CpuThreads& threads, const WarpSpreadParams<T>& params) {
  SpreadByBands<PointAdder<T>>(threads, params);
}

JO_INSTANTIATE_FOR_FLOATS(WarpQuads, const CpuThreads&, WarpParams);
JO_INSTANTIATE_FOR_FLOATS(WarpSlopes, const CpuThreads&, WarpSlopeParams);
JO_INSTANTIATE_FOR_FLOATS(WarpSpread, const CpuThreads&, WarpSpreadParams);

}  // namespace jo
