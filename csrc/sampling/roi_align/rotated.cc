// roi_align of rotated rois and its gradients, on the CPU.
// Strategy: a task lists a bin's taps, with those on one pixel merged, and then runs along the channels.
// Determinism: one thread sums each output, in a fixed order.
#include "csrc/sampling/roi_align/rotated.h"

#include <utility>

#include "csrc/sampling/grad_features/bands_cpu.h"
#include "csrc/sampling/roi_align/order_cpu.h"
#include "csrc/sampling/roi_align/taps_cpu.h"

namespace jo {
namespace {

constexpr int64_t kBinsAhead = 4;

// Some taps of one bin. Those on one pixel meet in a table of 8 x 8 slots, by their row and column.
template <typename A>
class TapList {
 public:
  using Tap = typename TapTable<A>::Tap;
  using Taps = typename TapTable<A>::Taps;

  bool full() const { return size_ + 4 + kSlots > kMost; }

  // Whether a pixel is new cannot be predicted, so that takes no branch. A slot is seldom wanted by two pixels.
  void Add(const RotatedRegion<A>& region, const BilinearPoint<A> point) {
    uint64_t used = used_;
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      const A weight = point.Weight(k);
      if (weight == 0) continue;
      const int pixel = region.Pixel(point, k);
      const int slot = ((point.y.pixel + k / 2) & 7) * 8 + ((point.x.pixel + k % 2) & 7);
      if (__builtin_expect((pixels_[slot] ^ pixel) & -static_cast<int>(used >> slot & 1), 0)) Evict(slot);
      pixels_[slot] = pixel, weights_[slot] += weight, used |= uint64_t{1} << slot;
    }
    used_ = used;
  }

  // Empties the list. The taps last until the next `Add`.
  Taps Take() {
    for (uint64_t left = std::exchange(used_, 0); left; left &= left - 1) Evict(__builtin_ctzll(left));
    return {taps_, taps_ + std::exchange(size_, 0)};
  }

 private:
  static constexpr int kSlots = 64, kMost = 128;

  void Evict(int slot) { taps_[size_++] = {pixels_[slot], std::exchange(weights_[slot], A(0))}; }

  Tap taps_[kMost];
  int pixels_[kSlots] = {};
  A weights_[kSlots] = {};
  uint64_t used_ = 0;
  int64_t size_ = 0;
};

// Adds the taps' pixels to `sums`, which has an entry for each channel.
template <typename T, typename A = Wide<T>>
JO_OUT_OF_LINE void AddTaps(typename TapTable<A>::Taps taps, const Planes& map, const T* image, A* sums) {
  if (map.channels_first) {
    for (int c = 0; c < map.channels; ++c) {
      for (const auto tap : taps) sums[c] += tap.weight * Widen(image[c * map.channel_stride() + tap.pixel]);
    }
    return;
  }
  Vectorized([=, depth = map.channels](auto isa) {
    Blend<A>(isa, taps, image, 0, depth, depth,
             [=](int64_t first, const auto& block) { AddScaled(block, A(1), std::size(block), sums + first); });
  });
}

// The taps of some bins that have at most 2 x 2 samples each. A bin has a lane, in which they are placed and merged.
template <typename A>
class FewSamples {
 public:
  static constexpr int kBins = 16;

  static bool Serve(const RotatedRegion<A>& region) {
    return Max(region.down.per_bin, region.across.per_bin) <= 2 && !region.x_motion.moves && !region.y_motion.moves;
  }

  // The bins from number `first` on, in rows of `width`. Some may lie past the last row.
  JO_OUT_OF_LINE FewSamples(const RotatedRegion<A>& given, int first, int width) {
    int rows[kBins], columns[kBins];
    for (int n = 0, row = first / width, column = first % width; n < kBins; ++n) {
      rows[n] = row, columns[n] = column;
      if (++column == width) ++row, column = 0;
    }
    Vectorized([&, region = given] {
      for (int sample = 0; sample < 4; ++sample) Place(region, sample, rows, columns);
      for (int tap = 4; tap < kTaps; ++tap) Merge(tap);
    });
  }

  // They last until the next call.
  typename TapTable<A>::Taps TapsOf(int n) {
    int64_t size = 0;
#pragma GCC unroll 16
    for (int tap = 0; tap < kTaps; ++tap)
      taps_[size] = {pixels_[tap][n], weights_[tap][n]}, size += weights_[tap][n] != 0;
    return {taps_, taps_ + size};
  }

 private:
  static constexpr int kTaps = 16;

  // What `RotatedRegion::At` gives, in steps without branches.
  void Place(const RotatedRegion<A>& region, int sample, const int* rows, const int* columns) {
    const int i = sample / 2, j = sample % 2;
    const A share = i < region.down.per_bin && j < region.across.per_bin ? region.share : 0;
    A xs[kBins], ys[kBins], shares[kBins];
#pragma omp simd
    for (int n = 0; n < kBins; ++n) {
      const auto [x, y] = region.Position(rows[n] * region.down.per_bin + i, columns[n] * region.across.per_bin + j);
      xs[n] = x, ys[n] = y, shares[n] = region.IsOnMap({x, y}) ? share : 0;
    }
#pragma GCC unroll 0
    for (int n = 0; n < kBins; ++n) {
      const Sample<A> y = Sample<A>::At(ys[n], region.map_height, shares[n]),
                      x = Sample<A>::At(xs[n], region.map_width, 1);
      const BilinearPoint<A> point = {true, y, x};
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k)
        pixels_[4 * sample + k][n] = region.Pixel(point, k), weights_[4 * sample + k][n] = point.Weight(k);
    }
  }

  // Gives a tap's weight to the first one on its pixel.
  void Merge(int tap) {
    for (int earlier = 0; earlier < (tap & -4); ++earlier) {
#pragma omp simd
      for (int n = 0; n < kBins; ++n) {
        const A weight = weights_[tap][n], moved = pixels_[earlier][n] == pixels_[tap][n] ? weight : 0;
        weights_[earlier][n] += moved, weights_[tap][n] = weight - moved;
      }
    }
  }

  alignas(64) int pixels_[kTaps][kBins];
  alignas(64) A weights_[kTaps][kBins];
  typename TapTable<A>::Tap taps_[kTaps];
};

// Both have their channels last.
template <typename T, typename A = Wide<T>>
JO_OUT_OF_LINE void WriteBin(typename TapTable<A>::Taps taps, const T* image, int64_t depth, Sampled<T>* bin) {
  // Stores that missed the cache would hold up those that list the next bin's taps.
  Prefetch(bin, kBinsAhead * depth * sizeof(*bin), depth * sizeof(*bin));
  Vectorized([=](auto isa) {
    Blend<A>(isa, taps, image, 0, depth, depth,
             [=](int64_t first, const auto& block) { NarrowRun(block, std::size(block), bin + first); });
  });
}

template <typename T, typename A = Wide<T>>
void PoolRow(const RotatedRegion<A> region, const Planes& map, const T* image, const Planes& pooled, int row,
             TapList<A>& list, A* sums, Sampled<T>* out) {
  for (int column = 0; column < pooled.width; ++column) {
    bool flushed = false;
    const auto flush = [&] {
      if (!std::exchange(flushed, true)) std::fill_n(sums, pooled.channels, A(0));
      AddTaps(list.Take(), map, image, sums);
    };
    region.ForEachSample(row, column, [&](int, int, const BilinearPoint<A>& point) {
      list.Add(region, point);
      if (list.full()) flush();
    });
    Sampled<T>* bin = out + (int64_t{row} * pooled.width + column) * pooled.pixel_stride();
    if (flushed || map.channels_first || pooled.channels_first) {
      flush();
      for (int c = 0; c < pooled.channels; ++c) bin[c * pooled.channel_stride()] = Narrow<Sampled<T>>(sums[c]);
      continue;
    }
    WriteBin(list.Take(), image, map.channels, bin);
  }
}

template <typename T, typename A = Wide<T>>
void PoolRows(const RotatedRegion<A>& region, const Planes& map, const T* image, const Planes& pooled, Range rows,
              TapList<A>& list, A* sums, Sampled<T>* out) {
  if (!FewSamples<A>::Serve(region) || map.channels_first || pooled.channels_first) {
    for (int row = rows.begin; row < rows.end; ++row) PoolRow(region, map, image, pooled, row, list, sums, out);
    return;
  }
  for (int bin = rows.begin * pooled.width, end = rows.end * pooled.width; bin < end;) {
    FewSamples<A> few(region, bin, pooled.width);
    for (int n = 0; n < few.kBins && bin < end; ++n, ++bin)
      WriteBin(few.TapsOf(n), image, map.channels, out + int64_t{bin} * pooled.channels);
  }
}

// A sample of 0 hides any cotangent.
template <typename A>
JO_OUT_OF_LINE A Dot(const A* samples, const A* cotangent, int count) {
  A totals[16] = {};
  Vectorized([&] {
    for (int first = 0; first < count; first += 16) {
      for (int i = 0; i < Min(count - first, 16); ++i) totals[i] += Weigh(samples[first + i], cotangent[first + i]);
    }
  });
  return SumByHalves<16>(totals);
}

template <typename T>
struct SampleAdder {
  using A = Wide<T>;

  void Add(Band<T>& band, const RotatedRegion<A>& region, const T* bins, int width) const {
    const Range rows = band.rows(), columns = {0, band.width()}, near = region.BinsNear(rows, columns).rows;
    if (near.size() == 0) return;
    const int first_row = near.begin / region.down.per_bin;
    const T* values = band.Rows(bins, {first_row, (near.end - 1) / region.down.per_bin + 1});
    const int64_t depth = band.depth();
    Vectorized([&] {
      for (int p = near.begin; p < near.end; ++p) {
        const Range run = region.ColumnsNear(p, rows, columns);
        for (int q = run.begin; q < run.end; ++q) {
          const BilinearPoint<A> point = region.At(p, q);
          const T* bin = values + (PooledBin(region, p, q, width) - first_row * width) * depth;
          for (int k = 0; k < 4; ++k) {
            const int i = point.y.pixel + k / 2, j = point.x.pixel + k % 2;
            const A weight = point.Weight(k);
            if (weight != 0 && i >= rows.begin && i < rows.end) AddScaled(bin, weight, depth, band.Row(i) + j * depth);
          }
        }
      }
    });
  }
};

}  // namespace

template <typename T>
void RoiAlign(const CpuThreads& threads, const RotatedRoiParams<T>& params) {
  const auto& geometry = params.geometry;
  const Planes& pooled = geometry.pooled;
  const int64_t rows = int64_t{geometry.batch} * pooled.count * pooled.height;
  const std::vector<int64_t> order = OrderByPlace(geometry);
  threads.ParallelFor(rows, pooled.width * (60.0 + pooled.channels), [&](int64_t begin, int64_t end) {
    std::vector<Wide<T>> sums(pooled.channels);
    TapList<Wide<T>> list;
    for (int64_t n = begin / pooled.height; n * pooled.height < end; ++n) {
      const int64_t roi = order[n], top = n * pooled.height;
      const int item = roi / pooled.count;
      const auto region = RegionOf(geometry, item, roi % pooled.count);
      const T* image = params.maps.Image(geometry, item, region.level, region.image);
      const Range mine = {int(Max(begin, top) - top), int(Min(end, top + pooled.height) - top)};
      PoolRows(region, geometry.maps[region.level], image, pooled, mine, list, sums.data(),
               params.pooled + pooled.Offset(roi));
    }
  });
}

template <typename T>
void RoiAlignGradRois(const CpuThreads& threads, const RotatedGradRoisParams<T>& params) {
  using A = Wide<T>;
  const auto& geometry = params.geometry;
  const Planes& pooled = geometry.pooled;
  const double cost = 100 + pooled.pixels() * (100.0 + 2 * pooled.channels);
  threads.ParallelFor(int64_t{2} * geometry.batch * pooled.count, cost, [&](int64_t begin, int64_t end) {
    std::vector<A> samples(pooled.channels), cotangent(pooled.channels);
    TapList<A> list;
    for (int64_t task = begin; task < end; ++task) {
      const Axis axis = task % 2 ? Axis::kY : Axis::kX;
      if (!params.gradients(axis)) continue;
      const int64_t number = task / 2;
      const int item = number / pooled.count, roi = number % pooled.count;
      RotatedRegion<A> region = RegionOf(geometry, item, roi);
      region.Differentiate(axis);
      const T* image = params.maps.Image(geometry, item, region.level, region.image);
      A totals[3] = {};
      for (int bin = 0; bin < pooled.pixels(); ++bin) {
        const T* given = params.pooled[item] + pooled.Offset(roi) + int64_t{bin} * pooled.pixel_stride();
        WidenRun(given, pooled.channel_stride(), pooled.channels, cotangent.data());
        region.ForEachSample(bin / pooled.width, bin % pooled.width, [&](int p, int q, const BilinearPoint<A>& point) {
          std::fill(samples.begin(), samples.end(), A(0));
          list.Add(region, point);
          AddTaps(list.Take(), geometry.maps[region.level], image, samples.data());
          const A dot = Dot(samples.data(), cotangent.data(), pooled.channels);
          totals[0] += dot, totals[1] += dot * region.across.Fraction(q), totals[2] += dot * region.down.Fraction(p);
        });
      }
      std::copy_n(totals, 3, params.gradients(axis) + 3 * number);
    }
  });
}

template <typename T>
void RoiAlignGradFeatures(const CpuThreads& threads, const RotatedGradFeaturesParams<T>& params) {
  GatherByBands<SampleAdder<T>>(threads, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, const CpuThreads&, RotatedRoiParams);
template void RoiAlign(const CpuThreads&, const RotatedRoiParams<uint8_t>&);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, const CpuThreads&, RotatedGradRoisParams);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradFeatures, const CpuThreads&, RotatedGradFeaturesParams);

}  // namespace jo
