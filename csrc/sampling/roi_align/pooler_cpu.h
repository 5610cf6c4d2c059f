// Pools an upright roi on the CPU, in two passes for each row of bins. The first blends the map's rows into one line;
// it runs along pixels and channels alike, so three-channel images vectorise too. The second blends that line into
// bins. The line has its channels last, whatever the map has.
#pragma once

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
#include "csrc/sampling/roi_align/roi_align.h"
#include "csrc/sampling/roi_align/taps_cpu.h"

namespace jo {

template <typename T>
class LinePooler {
  using A = Wide<T>;

 public:
  // Calls `use(bin, first_channel, sums)` for all channels of the bins in `rows`.
  template <typename F>
  void Run(const RoiGeometry<A>& geometry, const RoiRegion<A>& region, const T* image, Range rows, F use) {
    const Planes& map = geometry.maps[region.level];
    const int width = geometry.pooled.width;
    rows_.Build(region.y, rows);
    columns_.Build(region.x, {0, width});
    const int64_t depth = map.channels;
    if (depth == 0) return;
    // Blending a short gap costs less than skipping it.
    const Range span = columns_.FindRuns(runs_, 32 / map.pixel_stride());
    if (line_.size() < static_cast<size_t>(span.size() * depth)) line_.resize(span.size() * depth);

    for (int p = rows.begin; p < rows.end; ++p) {
      BlendLine(rows_[p], map, image, span.begin);
      Vectorized([&](auto isa) { BlendColumns(isa, p * width, width, span.begin, depth, use); });
    }
  }

 private:
  using Taps = typename TapTable<A>::Taps;

  // The first pass. The line starts at column `origin` of the map.
  JO_OUT_OF_LINE void BlendLine(Taps rows, const Planes& map, const T* image, int origin) {
    const int64_t depth = map.channels;
    for (const Range run : runs_) {
      A* line = line_.data() + (run.begin - origin) * depth;
      if (map.channels_first && depth > 1) {
        BlendPlanes(rows, map, image, run, line);
      } else {
        BlendAnyRows(rows, image + run.begin * depth, map.width * depth, run.size() * depth, line);
      }
    }
  }

  // The second pass.
  template <typename Isa, typename F>
  void BlendColumns(Isa isa, int first_bin, int width, int origin, int64_t depth, F use) const {
    const auto use_in = [&](int q) {
      return [&, q](int64_t first, const auto& sums) { use(first_bin + q, first, sums); };
    };
    if (depth <= 4) {  // a pixel is one block, so its size is chosen once for all bins
      return ForEachShortBlock(depth, [&](int64_t, auto size) {
        for (int q = 0; q < width; ++q) BlendBlock<A, size>(isa, columns_[q], line_.data(), origin, size, 0, use_in(q));
      });
    }
    for (int q = 0; q < width; ++q) Blend<A>(isa, columns_[q], line_.data(), origin, depth, depth, use_in(q));
  }

  JO_OUT_OF_LINE static void BlendAnyRows(Taps rows, const T* from, int64_t stride, int64_t count, A* to) {
    Vectorized([&](auto isa) { BlendRows(isa, rows, from, stride, count, to); });
  }

  template <typename Isa>
  static void BlendRows(Isa isa, Taps rows, const T* from, int64_t stride, int64_t count, A* to) {
    Blend<A>(isa, rows, from, 0, stride, count,
             [&](int64_t first, const auto& sums) { std::memcpy(to + first, sums, sizeof(sums)); });
  }

  // Blends a few planes at a time, in pieces of one size, and transposes them to channels last.
  static void BlendPlanes(Taps rows, const Planes& map, const T* image, Range run, A* line) {
    constexpr int kPlanes = 16, kPiece = 16;
    const int64_t stride = map.channel_stride();
    A blended[kPlanes][kPiece];
    for (int channel = 0; channel < map.channels; channel += kPlanes) {
      const int planes = Min(kPlanes, map.channels - channel);
      for (int x = run.begin; x < run.end; x += kPiece) {
        const int left = Max(Min(x, map.width - kPiece), 0);  // so that the piece stays within its row
        const T* from = image + channel * stride + left;
        if (map.width >= kPiece) {
          Vectorized([=, &blended, width = map.width](auto isa) {
            for (int i = 0; i < planes; ++i) BlendRows(isa, rows, from + i * stride, width, kPiece, blended[i]);
          });
        } else {
          for (int i = 0; i < planes; ++i) BlendAnyRows(rows, from + i * stride, map.width, map.width, blended[i]);
        }
        Transpose(blended[0] + (x - left), kPiece, planes, Min(kPiece, run.end - x),
                  line + int64_t{x - run.begin} * map.channels + channel, map.channels);
      }
    }
  }

  TapTable<A> rows_, columns_;
  std::vector<Range> runs_;
  std::vector<A> line_;  // channels last
};

inline double CostOfRow(const Planes& pooled) { return pooled.width * (20.0 + pooled.channels); }

}  // namespace jo
