// The transpose of roi_align on the CPU.
// Strategy: a task owns a band of the map's rows and walks the regions that touch it. The two passes of
//   pooling run backwards: a row of bins is spread along a line, and that line is added to the band's rows.
// Determinism: each pixel sums in order of region and then of bin, however the bands are cut.
#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/detection/roi_align.h"
#include "csrc/detection/roi_taps_cpu.h"

namespace jo {
namespace {

template <typename T>
class Band {
  using A = Wide<T>;

 public:
  Band(const Planes& map, const Planes& pooled) : map_(map), pooled_(pooled), depth_(map.channels) {}

  void Reset(Range rows) {
    band_ = rows;
    sums_.assign(rows.size() * (map_.width * depth_), 0);
    line_.resize(map_.width * depth_);
  }

  void Add(const Region<A>& region, const T* bins) {
    const Range touching = region.y.BinsNear(band_);
    if (touching.size() == 0) return;
    rows_.Build(region.y, touching);
    columns_.Build(region.x, {0, pooled_.width});
    columns_.FindRuns(runs_);

    for (int p = touching.begin; p < touching.end; ++p) {
      for (const Range run : runs_) std::fill_n(&line_[run.begin * depth_], run.size() * depth_, A(0));
      for (int q = 0; q < pooled_.width; ++q) {
        const T* bin = bins + int64_t{p * pooled_.width + q} * pooled_.pixel_stride();
        ForEachBlock(depth_, [&](int64_t first, auto size) {
          A values[size];
          WidenRun(bin + first * pooled_.channel_stride(), pooled_.channel_stride(), size, values);
          for (const auto [j, weight] : columns_[q]) AddScaled(values, weight, size, &line_[j * depth_ + first]);
        });
      }
      for (const auto [i, weight] : rows_[p]) {
        if (i < band_.begin || i >= band_.end) continue;
        A* row = &sums_[(i - band_.begin) * (map_.width * depth_)];
        for (const Range run : runs_) AddScaled(&line_[run.begin * depth_], weight, run.size() * depth_, row + run.begin * depth_);
      }
    }
  }

  void Store(T* image) const {
    const int64_t pixels = band_.size() * map_.width;
    T* out = image + int64_t{band_.begin * map_.width} * map_.pixel_stride();
    const A* sums = sums_.data();
    if (!map_.channels_first) {
#pragma omp simd
      for (int64_t i = 0; i < pixels * depth_; ++i) out[i] = Narrow<T>(sums[i]);
      return;
    }
    constexpr int64_t kPixels = 32;  // few enough to stay in the cache while all their channels are read
    for (int64_t first = 0; first < pixels; first += kPixels) {
      for (int64_t c = 0; c < depth_; ++c) {
        for (int64_t i = first; i < Min(first + kPixels, pixels); ++i) out[c * map_.pixels() + i] = Narrow<T>(sums[i * depth_ + c]);
      }
    }
  }

 private:
  static void AddScaled(const A* from, A weight, int64_t count, A* to) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] += weight * from[i];
  }

  const Planes map_, pooled_;
  const int64_t depth_;
  Range band_ = {};
  TapTable<A> rows_, columns_;
  std::vector<Range> runs_;
  std::vector<A> line_, sums_;  // both channels last
};

}  // namespace

template <typename T>
void RoiSpread(const CpuThreads& threads, const RoiSpreadParams<T>& params) {
  // A bin that straddles two bands is spread twice, so bands are as tall as the cache and the threads allow.
  constexpr int64_t kBandBytes = 1 << 19;
  const auto& geometry = params.geometry;
  const Planes &map = geometry.map, &pooled = geometry.pooled;
  const int64_t images = int64_t{params.groups.groups} * map.count, row_size = int64_t{map.width} * map.channels;
  const int64_t fits = Max<int64_t>(kBandBytes / (row_size * sizeof(Wide<T>)), 4);
  const int height = Clamp<int64_t>(images * map.height / (4 * threads.size()), 1, Min<int64_t>(fits, map.height));
  const int bands = CeilDiv(map.height, height);
  const double work = double(geometry.batch) * pooled.count * pooled.pixels() * (20.0 + pooled.channels);

  threads.ParallelFor(images * bands, work / (images * bands) + height * row_size, [&](int64_t begin, int64_t end) {
    Band<T> band(map, pooled);
    Vectorized([&] {
      for (int64_t task = begin; task < end; ++task) {
        const int group = task / bands / map.count, image = task / bands % map.count, top = task % bands * height;
        const Range rows = {top, top + Min(height, map.height - top)};
        band.Reset(rows);
        for (int member = 0; member < params.groups.members; ++member) {
          const int item = params.groups.Item(group, member);
          for (int roi = 0; roi < pooled.count; ++roi) {
            if (!geometry.MayTouch(item, roi, image, rows, {0, map.width})) continue;
            band.Add(geometry.RegionOf(item, roi), params.pooled[item] + pooled.Offset(roi));
          }
        }
        band.Store(params.map + map.Offset(task / bands));
      }
    });
  });
}

JO_INSTANTIATE_FOR_FLOATS(RoiSpread, const CpuThreads&, RoiSpreadParams);

}  // namespace jo
