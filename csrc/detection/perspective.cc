// roi_perspective_transform and its gradients on the CPU.
// Strategy: a task places a run of a quad's points, and then samples them. Channels last, the loop over a point's
//   channels vectorises; channels first, a few planes at a time serve the whole run.
// Determinism: one thread sums each output, in a fixed order.
#include "csrc/detection/perspective.h"

#include "csrc/detection/spread_cpu.h"
#include "csrc/detection/taps_cpu.h"

namespace jo {
namespace {

constexpr int kRun = 256;  // points

// Some consecutive bins of one quad.
template <typename T>
class PointRun {
  using A = Wide<T>;
  using Tap = typename TapTable<A>::Tap;

 public:
  PointRun(const Warp<A>& warp, Range bins) : count_(bins.size()) {
    for (int n = 0, p = bins.begin / Max(warp.bins_across, 1), q = bins.begin - p * warp.bins_across; n < count_; ++n) {
      const typename Warp<A>::Point point = warp.At(p, q);
      const int pixel = point.y.pixel * warp.map_width + point.x.pixel;
      int taps = 0;
      for (int k = 0; k < 4; ++k) {
        taps_[n][taps] = {pixel + k / 2 * warp.map_width + k % 2, point.Weight(k)};
        taps += point.Weight(k) != 0;
      }
      counts_[n] = taps, sampled_[n] = point.sampled;
      if (++q == warp.bins_across) q = 0, ++p;
    }
  }

  const bool* sampled() const { return sampled_; }

  // Calls `use(point, first_channel, sums)` for all channels of all points.
  template <typename Isa, typename F>
  void Sample(Isa isa, const Planes& map, const T* image, F use) const {
    if (map.channels_first) {
      const int64_t stride = map.channel_stride();
      return ForEachBlock<8>(map.channels, [&](int64_t channel, auto planes) {
        for (int n = 0; n < count_; ++n) {
          A sums[planes] = {};
          for (int k = 0; k < counts_[n]; ++k) {
            const T* from = image + channel * stride + taps_[n][k].pixel;
            for (int i = 0; i < planes; ++i) sums[i] += taps_[n][k].weight * Widen(from[i * stride]);
          }
          use(n, channel, sums);
        }
      });
    }
    for (int n = 0; n < count_; ++n) {
      Blend<A>(isa, {taps_[n], taps_[n] + counts_[n]}, image, 0, map.channels, map.channels,
               [&](int64_t first, const auto& sums) { use(n, first, sums); });
    }
  }

 private:
  int count_;
  Tap taps_[kRun][4];
  uint8_t counts_[kRun];
  bool sampled_[kRun];
};

// Calls `body(isa, item, quad, bins)` in parallel, on runs that cover all bins.
template <typename A, typename F>
void ForEachRun(const CpuThreads& threads, const QuadGeometry<A>& geometry, F body) {
  const Planes& pooled = geometry.pooled;
  const int runs = CeilDiv(pooled.pixels(), kRun);
  const double cost = 100 + Min(pooled.pixels(), kRun) * (15.0 + pooled.channels);
  threads.ParallelFor(int64_t{geometry.batch} * pooled.count * runs, cost, [&](int64_t begin, int64_t end) {
    Vectorized([&](auto isa) {
      for (int64_t task = begin; task < end; ++task) {
        const int first = task % runs * kRun;
        body(isa, task / runs / pooled.count, task / runs % pooled.count,
             Range{first, Min(first + kRun, pooled.pixels())});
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
    const T* row = band.Rows(bins, near.rows);
    for (int p = near.rows.begin; p < near.rows.end; ++p, row += width * depth) {
      for (int q = near.columns.begin; q < near.columns.end; ++q) {
        const typename Warp<A>::Point point = region.warp.At(p, q);
        if (!point.sampled || point.y.pixel + 1 < band.rows().begin || point.y.pixel >= band.rows().end) continue;
        ForEachBlock(depth, [&](int64_t first, auto size) {
          A values[size];
          WidenRun(row + q * depth + first, 1, size, values);
          for (int k = 0; k < 4; ++k) {
            const int i = point.y.pixel + k / 2, j = point.x.pixel + k % 2;
            if (point.Weight(k) == 0 || i < band.rows().begin || i >= band.rows().end) continue;
            AddScaled(values, point.Weight(k), size, band.Row(i) + j * depth + first);
          }
        });
      }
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
    const PointRun<T> run(warp, bins);
    if (params.mask) {
      if (bins.begin == 0) params.Describe(flat_quad, warp);
      std::copy_n(run.sampled(), bins.size(), params.mask + flat_quad * pooled.pixels() + bins.begin);
    }
    T* out = params.pooled + pooled.Offset(flat_quad) + bins.begin * step;
    run.Sample(isa, params.geometry.maps[0], params.maps.Image(params.geometry, item, 0, warp.image),
               [&](int point, int64_t channel, const auto& sums) {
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
    PointRun<T>(warp, bins)
        .Sample(isa, params.geometry.maps[0], params.maps.Image(params.geometry, item, 0, warp.image),
                [&](int point, int64_t channel, const auto& sums) {
                  constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
                  A terms[kSize];
                  WidenRun(cotangent + point * step + channel * stride, stride, kSize, terms);
                  for (int i = 0; i < kSize; ++i) terms[i] = sums[i] != 0 ? sums[i] * terms[i] : A(0);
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
