// The gradient of roi_perspective_transform for its points, on the CPU.
// Strategy: each tap is read once, and its dot product with the point's cotangent serves both axes. That order of
//   summing does not let a weight of 0 hide a NaN, so a run whose gradient is not finite is sampled again for each
//   axis. So are maps that do not have a vector of channels side by side.
// Determinism: one thread sums each gradient, in a fixed order.
#include "csrc/common/transpose_cpu.h"
#include "csrc/sampling/perspective/point_run_cpu.h"

namespace jo {
namespace {

// The runs are the same points, differentiated along x and y. Returns whether all gradients are finite.
template <typename T, typename A = Wide<T>>
bool AlongBothAxes(const PointRun<A>& x, const PointRun<A>& y, const T* image, const T* cotangent, int64_t depth,
                   A* for_x, A* for_y) {
  bool finite = true;
  Vectorized([&](auto isa) {
    for (int n = 0; n < x.size(); ++n) {
      Prefetch(cotangent, (n + 8) * depth * sizeof(T), depth * sizeof(T));
      A along_x[kDotLanes] = {}, along_y[kDotLanes] = {};
      for (int tap = 0; tap < 4 && x.IsSampled(n); ++tap) {
        const A across = x.Weight(n, tap), down = y.Weight(n, tap);
        if (across == 0 && down == 0) continue;
        A dots[kDotLanes] = {};
        const T* const pixel = image + x.Pixel(n, tap) * depth;
        ForEachBlock(depth, [&](int64_t first, auto size) {
          AddProducts<size>(isa, pixel + first, cotangent + n * depth + first, dots);
        });
        AddScaled(dots, across, kDotLanes, along_x), AddScaled(dots, down, kDotLanes, along_y);
      }
      for_x[n] = SumByHalves<kDotLanes>(along_x), for_y[n] = SumByHalves<kDotLanes>(along_y);
      finite &= std::isfinite(for_x[n] + for_y[n]);
    }
  });
  return finite;
}

template <typename T, typename A = Wide<T>>
void AlongOneAxis(const PointRun<A>& run, const Planes& map, const T* image, const Planes& pooled, const T* cotangent,
                  A* gradients) {
  const int64_t step = pooled.pixel_stride(), stride = pooled.channel_stride();
  std::fill_n(gradients, run.size(), A(0));
  if (HasPlanes(map)) {
    return run.ReadPlanes(map, image, [&](int channel, const auto& sums) {
      A terms[kPointRun];
      WidenRun(cotangent + channel * stride, step, run.size(), terms);
#pragma omp simd
      for (int n = 0; n < run.size(); ++n) gradients[n] += Weigh(sums[n], terms[n]);
    });
  }
  const int64_t depth = pooled.channels;
  std::vector<T> transposed(stride == 1 ? 0 : run.size() * depth);
  if (stride != 1) Transpose(cotangent, stride, depth, run.size(), transposed.data(), depth);
  const T* const channels_last = stride == 1 ? cotangent : transposed.data();
  run.ReadPixels(map, image, [=](int point, int64_t channel, const auto& sums) {
    constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
    A terms[kSize];
    WidenRun(channels_last + point * depth + channel, 1, kSize, terms);
    for (int i = 0; i < kSize; ++i) terms[i] = Weigh(sums[i], terms[i]);
    gradients[point] += SumByHalves<kSize>(terms);
  });
}

}  // namespace

template <typename T>
void PerspectiveGradQuads(const CpuThreads& threads, const PerspectiveGradQuadsParams<T>& params) {
  using A = Wide<T>;
  const Planes &pooled = params.geometry.pooled, &map = params.geometry.maps[0];
  const bool in_one_pass = HaveChannelVectors(pooled, map) && params.gradients(Axis::kX) && params.gradients(Axis::kY);
  ForEachRun(threads, params.geometry, [&](int item, int quad, Range bins) {
    const QuadSampler<A> sampler = params.geometry.SamplerOf(item, quad);
    const T* const image = params.maps.Image(params.geometry, item, 0, sampler.image);
    const T* const cotangent = params.pooled[item] + pooled.Offset(quad) + bins.begin * pooled.pixel_stride();
    const auto run = [&](Axis axis) {
      QuadSampler<A> moving = sampler;
      moving.Differentiate(axis);
      return PointRun<A>(moving, {{0, pooled.height}, {0, pooled.width}}, bins);
    };
    const auto out = [&](Axis axis) {
      return params.gradients(axis) + (int64_t{item} * pooled.count + quad) * pooled.pixels() + bins.begin;
    };
    if (in_one_pass &&
        AlongBothAxes(run(Axis::kX), run(Axis::kY), image, cotangent, pooled.channels, out(Axis::kX), out(Axis::kY)))
      return;
    for (const Axis axis : {Axis::kX, Axis::kY}) {
      if (params.gradients(axis)) AlongOneAxis(run(axis), map, image, pooled, cotangent, out(axis));
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(PerspectiveGradQuads, const CpuThreads&, PerspectiveGradQuadsParams);

}  // namespace jo
