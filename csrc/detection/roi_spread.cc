// The transpose of roi_align on the CPU.
// Strategy: a task owns a band of the map's rows and walks the regions that touch it. The two passes of
//   pooling run backwards: a row of bins is spread along a line, and that line is added to the band's rows.
// Determinism: each pixel sums in order of region and then of bin, however the bands are cut.
#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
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
    columns_.FindRuns(runs_, 0);
    const T* bin = bins + int64_t{touching.begin * pooled_.width} * pooled_.pixel_stride();
    if (pooled_.channels_first) {
      const int count = touching.size() * pooled_.width;
      Transpose(bin, pooled_.pixels(), depth_, count, Spare(count), depth_);
      bin = spare_.data();
    }

    for (int p = touching.begin; p < touching.end; ++p) {
      for (const Range run : runs_) std::fill_n(&line_[run.begin * depth_], run.size() * depth_, A(0));
      for (int q = 0; q < pooled_.width; ++q, bin += depth_) {
        ForEachBlock(depth_, [&](int64_t first, auto size) {
          A values[size];
          WidenRun(bin + first, 1, size, values);
          for (const auto [j, weight] : columns_[q]) AddScaled(values, weight, size, &line_[j * depth_ + first]);
        });
      }
      for (const auto [i, weight] : rows_[p]) {
        if (i < band_.begin || i >= band_.end) continue;
        A* row = &sums_[(i - band_.begin) * (map_.width * depth_)];
        for (const Range run : runs_)
          AddScaled(&line_[run.begin * depth_], weight, run.size() * depth_, row + run.begin * depth_);
      }
    }
  }

  void Store(T* image) {
    const int64_t pixels = band_.size() * map_.width;
    T* out = image + int64_t{band_.begin * map_.width} * map_.pixel_stride();
    NarrowRun(sums_.data(), pixels * depth_, map_.channels_first ? Spare(pixels) : out);
    if (map_.channels_first) Transpose(spare_.data(), depth_, pixels, depth_, out, map_.pixels());
  }

 private:
  // Room for this many pixels on their way from one layout to the other.
  T* Spare(int64_t pixels) {
    if (spare_.size() < static_cast<size_t>(pixels * depth_)) spare_.resize(pixels * depth_);
    return spare_.data();
  }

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
  std::vector<T> spare_;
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
          const auto list = geometry.ListOf(item);
          for (int roi = 0; roi < pooled.count; ++roi) {
            if (!list.MayTouch(roi, image, rows, {0, map.width})) continue;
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
