// A run of a quad's points on the CPU: placed a vector at a time, and then read from a map.
#pragma once

#include <cstring>

#include "csrc/sampling/lanes_cpu.h"
#include "csrc/sampling/perspective/perspective.h"

namespace jo {

inline constexpr int kPointRun = 512;

// Calls `body(item, quad, bins)` in parallel, on runs that cover all bins.
template <typename A, typename F>
void ForEachRun(const CpuThreads& threads, const QuadGeometry<A>& geometry, F body) {
  const Planes& pooled = geometry.pooled;
  const int runs = CeilDiv(pooled.pixels(), kPointRun);
  const double cost = 100 + Min(pooled.pixels(), kPointRun) * (15.0 + pooled.channels);
  threads.ParallelFor(int64_t{geometry.batch} * pooled.count * runs, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int first = task % runs * kPointRun;
      body(task / runs / pooled.count, task / runs % pooled.count,
           Range{first, first + Min(kPointRun, pooled.pixels() - first)});
    }
  });
}

// Whether a map is read a plane at a time. Any other has its channels last, or at most one pixel to read.
inline bool HasPlanes(const Planes& map) {
  return (map.channels_first || map.channels == 1) && map.count > 0 && map.pixels() > 1;
}

template <typename A>
class PointRun {
  using Flag = std::make_signed_t<Bits<sizeof(A)>>;  // as wide as A, so that setting one vectorises

 public:
  // Up to kPointRun of the bins in `area`, by their numbers in its row-major order.
  JO_OUT_OF_LINE PointRun(const QuadSampler<A>& sampler, Bins area, Range numbers)
      : count_(numbers.size()), map_width_(sampler.map_width) {
    Vectorized([&] { Number(area, numbers), Place(sampler); });
  }

  int size() const { return count_; }
  int Row(int n) const { return rows_[n]; }
  int Column(int n) const { return columns_[n]; }
  bool IsSampled(int n) const { return sampled_[n]; }
  int Pixel(int n, int tap) const { return pixels_[n] + tap / 2 * map_width_ + tap % 2; }
  A Weight(int n, int tap) const { return weights_[tap][n]; }

  // False only if the point gives no weight to these whole rows of pixels.
  bool MayTouch(int n, Range pixels) const {
    return sampled_[n] && pixels_[n] + map_width_ >= pixels.begin && pixels_[n] < pixels.end;
  }

  // Calls `use(pixel, weight)` for each of a point's weights that is not 0.
  template <typename F>
  void ForEachTap(int n, F use) const {
    if (!sampled_[n]) return;
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      if (weights_[k][n] != 0) use(Pixel(n, k), weights_[k][n]);
    }
  }

  // For a map without planes. Calls `use(point, first_channel, sums)` for all channels of all points.
  template <typename T, typename F>
  void ReadPixels(const Planes& map, const T* image, F use) const {
    Vectorized([&](auto isa) { ReadPixels(isa, map.channels, image, use); });
  }

  // For a map with planes. Calls `use(channel, sums)` with the sums of all points.
  template <typename T, typename F>
  void ReadPlanes(const Planes& map, const T* image, F use) const {
    Pairs pairs;
    FindPairs(map.pixels() - 1, pairs);
    for (int channel = 0; channel < map.channels; ++channel) {
      const T* plane = image + channel * map.channel_stride();
      // Two planes ahead. Neighbouring points share cache lines.
      for (int n = 0; n < count_ && channel + 2 < map.channels; n += 4)
        Prefetch(plane, (2 * map.channel_stride() + pairs.starts[n / 4 % 2][n]) * sizeof(T), 1);
      alignas(64) A sums[kPointRun];
      ReadPlane(pairs, plane, sums);
      Vectorized([&] { use(channel, sums); });
    }
  }

 private:
  // In a plane, a point reads a pair of pixels from each of two rows.
  struct alignas(64) Pairs {
    int starts[2][kPointRun];
    A lefts[2][kPointRun], rights[2][kPointRun];
  };

  template <typename Isa, typename T, typename F>
  void ReadPixels(Isa isa, int64_t depth, const T* image, F use) const {
    ForEachRowBlock(count_, depth, [&](int n, int64_t first, auto size) {
      A sums[size] = {};
      ForEachTap(n, [&](int pixel, A weight) { AddWidened(isa, image + pixel * depth + first, weight, sums); });
      use(n, first, sums);
    });
  }

  // A point without weight in a row reads the plane's first pair. The plane's `last` pixel is the second of a pair.
  JO_OUT_OF_LINE void FindPairs(int last_pixel, Pairs& pairs) const {
    Vectorized([&] {
      const int count = count_, width = map_width_, last = last_pixel;
      for (int row = 0; row < 2; ++row) {
#pragma omp simd
        for (int n = 0; n < count; ++n) {
          const A left = weights_[2 * row][n], right = weights_[2 * row + 1][n];
          const int pixel = pixels_[n], start = ((left != 0) | (right != 0)) ? pixel + row * width : 0;
          pairs.starts[row][n] = start - (start == last);
          pairs.lefts[row][n] = start == last ? A(0) : left, pairs.rights[row][n] = start == last ? left : right;
        }
      }
    });
  }

  template <typename T>
  JO_OUT_OF_LINE void ReadPlane(const Pairs& pairs, const T* plane, A* sums) const {
    Vectorized([=, &pairs, count = count_] {
      T values[2][2 * kPointRun];
      for (int n = 0; n < count; ++n) {
        for (int row = 0; row < 2; ++row) std::memcpy(values[row] + 2 * n, plane + pairs.starts[row][n], 2 * sizeof(T));
      }
#pragma omp simd
      for (int n = 0; n < count; ++n) {
        sums[n] = A(0) + Weigh(pairs.lefts[0][n], values[0][2 * n]) + Weigh(pairs.rights[0][n], values[0][2 * n + 1]) +
                  Weigh(pairs.lefts[1][n], values[1][2 * n]) + Weigh(pairs.rights[1][n], values[1][2 * n + 1]);
      }
    });
  }

  struct Samples {
    int pixel[kPointRun];
    A near[kPointRun], far[kPointRun];

    void Put(int n, Sample<A> sample) { pixel[n] = sample.pixel, near[n] = sample.near, far[n] = sample.far; }
    Sample<A> operator[](int n) const { return {pixel[n], near[n], far[n]}; }
  };

  // Fills in the row and the column of each point.
  void Number(Bins area, Range numbers) {
    for (int n = 0, count = count_; n < count;) {
      const int p = area.rows.begin + (numbers.begin + n) / area.columns.size();
      const int q = area.columns.begin + (numbers.begin + n) % area.columns.size();
      const int length = Min(area.columns.end - q, count - n);
      for (int i = 0; i < length; ++i) rows_[n + i] = p, columns_[n + i] = q + i;
      n += length;
    }
  }

  // What `QuadSampler::At` gives, in steps without branches.
  void Place(const QuadSampler<A> sampler) {
    const int count = count_;
    A xs[kPointRun], ys[kPointRun];
    for (int n = 0; n < count; ++n) {
      const Vector2<A> at = sampler.homography(rows_[n], columns_[n]);
      const bool sampled = (columns_[n] < sampler.columns) & IsWithin(at, sampler.bounds);
      sampled_[n] = sampled, xs[n] = sampled ? at.x : 0, ys[n] = sampled ? at.y : 0;
    }
    Samples y, x;
    PlaceAxis(sampler.y_motion, ys, sampler.map_height, sampler.bins_across, y);
    PlaceAxis(sampler.x_motion, xs, sampler.map_width, sampler.bins_across, x);
    for (int n = 0; n < count; ++n) {
      const typename QuadSampler<A>::Point point = {bool(sampled_[n]), y[n], x[n]};
      pixels_[n] = point.y.pixel * sampler.map_width + point.x.pixel;
      for (int k = 0; k < 4; ++k) weights_[k][n] = point.Weight(k);
    }
  }

  void PlaceAxis(const typename QuadSampler<A>::Motion motion, const A* at, int size, int bins_across,
                 Samples& to) const {
    const int count = count_;
    if (!motion.moves) {
      for (int n = 0; n < count; ++n) to.Put(n, Sample<A>::At(at[n], size, sampled_[n]));
      return;
    }
    A rates[kPointRun];
    for (int n = 0; n < count; ++n) rates[n] = motion.rates ? motion.rates[rows_[n] * bins_across + columns_[n]] : A(1);
    for (int n = 0; n < count; ++n) to.Put(n, Sample<A>::Moving(at[n], size, sampled_[n] ? rates[n] : A(0)));
  }

  const int count_, map_width_;
  alignas(64) int rows_[kPointRun], columns_[kPointRun];
  int pixels_[kPointRun];  // the top left of each point's four
  A weights_[4][kPointRun];
  Flag sampled_[kPointRun];
};

}  // namespace jo
