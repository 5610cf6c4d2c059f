// A region op's gradient for the maps, on the CPU.
// Strategy: a task owns a band of a map's rows, and walks the regions that touch it.
// Determinism: each pixel sums in order of region and then of bin, however the bands are cut.
#pragma once

#include <algorithm>
#include <vector>

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
#include "csrc/sampling/lanes_cpu.h"
#include "csrc/sampling/regions.h"

namespace jo {

// The sums of some rows of an image, channels last.
template <typename T>
class Band {
  using A = Wide<T>;

 public:
  Band(const Planes& map, const Planes& pooled) : map_(map), pooled_(pooled) {}

  Range rows() const { return rows_; }
  int width() const { return map_.width; }
  int64_t depth() const { return map_.channels; }
  A* Row(int i) const { return sums_ + (i - rows_.begin) * (width() * depth()); }

  void Start(T* image, Range rows) {
    rows_ = rows;
    out_ = image + int64_t{rows.begin * width()} * map_.pixel_stride();
    const int64_t size = rows.size() * (width() * depth());
    if (!IsInPlace()) own_.resize(size);
    sums_ = IsInPlace() ? reinterpret_cast<A*>(out_) : own_.data();
    std::fill_n(sums_, size, A(0));
  }

  // Some rows of a region's bins, channels last.
  JO_OUT_OF_LINE const T* Rows(const T* bins, Range rows) {
    const T* first = bins + int64_t{rows.begin * pooled_.width} * pooled_.pixel_stride();
    if (!pooled_.channels_first) return first;
    const int count = rows.size() * pooled_.width;
    T* const to = Spare(count);
    Vectorized([&] { Transpose(first, pooled_.pixels(), depth(), count, to, depth()); });
    return to;
  }

  void Finish() {
    if (IsInPlace()) return;
    const int64_t pixels = rows_.size() * width();
    if (!map_.channels_first) return NarrowSums(pixels, out_);
    if constexpr (std::is_same_v<T, A>) {
      WritePlanes(sums_, pixels);
    } else {
      NarrowSums(pixels, Spare(pixels));
      WritePlanes(spare_.data(), pixels);
    }
  }

 private:
  bool IsInPlace() const { return std::is_same_v<T, A> && !map_.channels_first; }

  JO_OUT_OF_LINE void NarrowSums(int64_t pixels, T* to) const {
    Vectorized([&] { NarrowRun(sums_, pixels * depth(), to); });
  }

  // A few planes at a time, as the processor prefetches for only so many streams.
  JO_OUT_OF_LINE void WritePlanes(const T* from, int64_t pixels) const {
    constexpr int64_t kPlanes = 16;
    Vectorized([&] {
      for (int64_t c = 0; c < depth(); c += kPlanes)
        Transpose(from + c, depth(), pixels, Min(kPlanes, depth() - c), out_ + c * map_.pixels(), map_.pixels());
    });
  }

  // Room for this many pixels on their way from one layout to the other.
  T* Spare(int64_t pixels) {
    if (spare_.size() < static_cast<size_t>(pixels * depth())) spare_.resize(pixels * depth());
    return spare_.data();
  }

  const Planes map_, pooled_;
  Range rows_ = {};
  T* out_ = nullptr;
  A* sums_ = nullptr;
  std::vector<A> own_;
  std::vector<T> spare_;
};

// Vectorized, because the baseline instruction set calls the C library for `fma` and for rounding.
template <typename Geometry>
JO_OUT_OF_LINE typename Geometry::Region RegionOf(const Geometry& geometry, int item, int number) {
  typename Geometry::Region region;
  Vectorized([&] { region = geometry.RegionOf(item, number); });
  return region;
}

// `Adder().Add(band, region, bins, pooled.width)` adds one region's share, and has its own `Vectorized`.
template <typename Adder, typename T, typename Geometry>
void GatherByBands(const CpuThreads& threads, const GradFeaturesParams<T, Geometry>& params) {
  // A bin that straddles two bands is scattered twice, so bands are as tall as the cache and the threads allow.
  constexpr int64_t kBandBytes = 1 << 19;
  const Geometry& geometry = params.geometry;
  const Planes& pooled = geometry.pooled;
  const double work = double(geometry.batch) * pooled.count * pooled.pixels() * (20.0 + pooled.channels);
  for (int level = 0; level < geometry.levels; ++level) {
    const Planes& map = geometry.maps[level];
    const BatchGroups& groups = params.groups[level];
    const int64_t images = int64_t{groups.groups} * map.count, row_size = int64_t{map.width} * map.channels;
    if (images == 0 || map.pixels() == 0) continue;
    const int64_t fits = Max<int64_t>(kBandBytes / (row_size * sizeof(Wide<T>)), 4);
    const int height = Clamp<int64_t>(images * map.height / (4 * threads.size()), 1, Min<int64_t>(fits, map.height));
    const int bands = CeilDiv(map.height, height);

    threads.ParallelFor(images * bands, work / (images * bands) + height * row_size, [&](int64_t begin, int64_t end) {
      Band<T> band(map, pooled);
      Adder adder;
      for (int64_t task = begin; task < end; ++task) {
        const int group = task / bands / map.count, image = task / bands % map.count, top = task % bands * height;
        const Window window = {level, image, {top, top + Min(height, map.height - top)}, {0, map.width}};
        band.Start(params.maps[level] + map.Offset(task / bands), window.rows);
        for (int member = 0; member < groups.members; ++member) {
          const int item = groups.Item(group, member);
          const auto list = geometry.ListOf(item);
          for (int region = 0; region < pooled.count; ++region) {
            if (!list.MayTouch(region, window)) continue;
            adder.Add(band, RegionOf(geometry, item, region), params.pooled[item] + pooled.Offset(region),
                      pooled.width);
          }
        }
        band.Finish();
      }
    });
  }
}

}  // namespace jo
