// roi_align on the CPU, and the gradient for the rois' edges, which pools with differentiated weights.
// Strategy: two passes for each row of bins. The first blends the map's rows into one line; it runs along
//   pixels and channels alike, so three-channel images vectorise too. The second blends that line into bins.
//   The line has its channels last, whatever the map has.
// Determinism: one thread sums each output, in order of pixel.
#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
#include "csrc/sampling/roi_align/order_cpu.h"
#include "csrc/sampling/roi_align/roi_align.h"
#include "csrc/sampling/taps_cpu.h"

namespace jo {
namespace {

template <typename T>
class Pooler {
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

double CostOfRow(const Planes& pooled) { return pooled.width * (20.0 + pooled.channels); }

}  // namespace

template <typename T>
void RoiAlign(const CpuThreads& threads, const RoiAlignParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  const int64_t rows = int64_t{params.geometry.batch} * pooled.count * pooled.height;
  const bool transposes = pooled.channels_first && pooled.channels > 1;
  const std::vector<int64_t> order = OrderByPlace(params.geometry);
  threads.ParallelFor(rows, CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    Pooler<T> pooler;
    std::vector<Sampled<T>> untransposed;
    for (int64_t n = begin / pooled.height; n * pooled.height < end; ++n) {
      const int64_t index = order[n], top = n * pooled.height;
      const int item = index / pooled.count, roi = index % pooled.count;
      const Range mine = {int(Max(begin, top) - top), int(Min(end, top + pooled.height) - top)};
      const int64_t first_bin = mine.begin * pooled.width, bins = mine.size() * pooled.width, depth = pooled.channels;
      Sampled<T>* const out = params.pooled + pooled.Offset(index) + first_bin * pooled.pixel_stride();
      if (transposes) untransposed.resize(bins * depth);
      Sampled<T>* const channels_last = transposes ? untransposed.data() : out;
      const int64_t next_row = pooled.width * depth * sizeof(*out);  // in bytes
      const RoiRegion<Wide<T>> region = params.geometry.RegionOf(item, roi);
      pooler.Run(params.geometry, region, params.maps.Image(params.geometry, item, region.level, region.image), mine,
                 [=](int64_t bin, int64_t channel, const auto& sums) {
                   Sampled<T>* const to = channels_last + (bin - first_bin) * depth + channel;
                   if constexpr (sizeof(sums) >= 64) Prefetch(to, next_row, std::size(sums) * sizeof(*to));
                   NarrowRun(sums, std::size(sums), to);
                 });
      if (transposes) Transpose(channels_last, depth, bins, depth, out, pooled.pixels());
    }
  });
}

template <typename T>
void RoiAlignGradRois(const CpuThreads& threads, const RoiGradRoisParams<T>& params) {
  using A = Wide<T>;
  const Planes& pooled = params.geometry.pooled;
  const int64_t edges = int64_t{4} * params.geometry.batch * pooled.count, stride = pooled.channel_stride();
  const std::vector<int64_t> order = OrderByPlace(params.geometry);
  threads.ParallelFor(edges, pooled.height * CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    Pooler<T> pooler;
    for (int64_t n = begin; n < end; ++n) {
      const Axis axis = n % 4 < 2 ? Axis::kX : Axis::kY;
      if (!params.gradients(axis)) continue;
      const int64_t index = 2 * order[n / 4] + n % 2;
      const int item = index / 2 / pooled.count, roi = index / 2 % pooled.count;
      RoiRegion<A> region = params.geometry.RegionOf(item, roi);
      region.Differentiate(axis, index % 2 == 0, index % 2 == 1);
      const T* const cotangent = params.pooled[item] + pooled.Offset(roi);
      const int64_t step = pooled.pixel_stride();
      alignas(64) A totals[kLargestBlock] = {};
      pooler.Run(params.geometry, region, params.maps.Image(params.geometry, item, region.level, region.image),
                 {0, pooled.height}, [=, &totals](int64_t bin, int64_t channel, const auto& sums) {
                   constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
                   A values[kSize];
                   WidenRun(cotangent + bin * step + channel * stride, stride, kSize, values);
#pragma omp simd
                   for (int i = 0; i < kSize; ++i) totals[i] += Weigh(sums[i], values[i]);
                 });
      params.gradients(axis)[index] = SumByHalves<kLargestBlock>(totals);
    }
  });
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, const CpuThreads&, RoiAlignParams);
template void RoiAlign(const CpuThreads&, const RoiAlignParams<uint8_t>&);
JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradRois, const CpuThreads&, RoiGradRoisParams);

}  // namespace jo
