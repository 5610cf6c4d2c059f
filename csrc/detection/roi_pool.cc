// roi_align on the CPU, and the gradient for the rois' edges, which pools with differentiated weights.
// Strategy: two passes for each row of bins. The first blends the map's rows into one line; it runs along
//   pixels and channels alike, so three-channel images vectorise too. The second blends that line into bins.
// Determinism: one thread sums each output, in order of pixel.
#include <numeric>

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
#include "csrc/detection/roi_align.h"
#include "csrc/detection/roi_taps_cpu.h"

namespace jo {
namespace {

// Calls `use(first, sums)` on blocks of the sum over taps of `weight * data[(pixel - origin) * stride + i]`.
template <typename A, typename Isa, typename T, typename F>
void Blend(Isa isa, typename TapTable<A>::Taps taps, const T* data, int origin, int64_t stride, int64_t count, F use) {
  ForEachBlock(count, [&](int64_t first, auto size) {
    A sums[size] = {};
    for (const auto tap : taps) {
      const T* from = data + (tap.pixel - origin) * stride + first;
      const auto add = [&](const auto* values) {
#pragma omp simd
        for (int i = 0; i < size; ++i) sums[i] += tap.weight * Widen(values[i]);
      };
      if constexpr (std::is_same_v<T, Float16>) {
        float widened[size];
        WidenBlock(isa, from, widened);
        add(widened);
      } else {
        add(from);
      }
    }
    use(first, sums);
  });
}

template <typename T>
class Pooler {
  using A = Wide<T>;

 public:
  // Calls `use(bin, first_channel, sums)` for all channels of the bins in `rows`.
  template <typename Isa, typename F>
  void Run(Isa isa, const RoiGeometry<A>& geometry, const Region<A>& region, const T* images, Range rows, F use) {
    const Planes& map = geometry.map;
    const int width = geometry.pooled.width;
    rows_.Build(region.y, rows);
    columns_.Build(region.x, {0, width});
    const int64_t depth = map.pixel_stride();
    if (map.channels == 0) return;
    const Range span = columns_.FindRuns(runs_, 32 / depth);  // blending a short gap costs less than skipping it
    if (line_.size() < static_cast<size_t>(span.size() * depth)) line_.resize(span.size() * depth);

    for (int channel = 0; channel < map.channels; channel += depth) {  // once, or once a plane
      const T* plane = images + map.Offset(region.image) + channel * map.channel_stride();
      for (int p = rows.begin; p < rows.end; ++p) {
        for (const Range run : runs_) {
          A* line = line_.data() + (run.begin - span.begin) * depth;
          Blend<A>(isa, rows_[p], plane + run.begin * depth, 0, map.width * depth, run.size() * depth,
                   [&](int64_t first, const auto& sums) { std::memcpy(line + first, sums, sizeof(sums)); });
        }
        for (int q = 0; q < width; ++q) {
          Blend<A>(isa, columns_[q], line_.data(), span.begin, depth, depth,
                   [&](int64_t first, const auto& sums) { use(p * width + q, channel + first, sums); });
        }
      }
    }
  }

 private:
  TapTable<A> rows_, columns_;
  std::vector<Range> runs_;
  std::vector<A> line_;
};

double CostOfRow(const Planes& pooled) { return pooled.width * (20.0 + pooled.channels); }

}  // namespace

template <typename T>
void RoiPool(const CpuThreads& threads, const RoiPoolParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  const int64_t rows = int64_t{params.geometry.batch} * pooled.count * pooled.height;
  const bool turn = pooled.channels_first && pooled.channels > 1;
  threads.ParallelFor(rows, CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    Pooler<T> pooler;
    std::vector<T> unturned;
    Vectorized([&](auto isa) {
      for (int64_t index = begin / pooled.height; index * pooled.height < end; ++index) {
        const int item = index / pooled.count, roi = index % pooled.count;
        const int64_t top = index * pooled.height;
        const Range mine = {int(Max(begin, top) - top), int(Min(end, top + pooled.height) - top)};
        const int64_t first_bin = mine.begin * pooled.width, bins = mine.size() * pooled.width, depth = pooled.channels;
        T* const out = params.pooled + pooled.Offset(index) + first_bin * pooled.pixel_stride();
        if (turn) unturned.resize(bins * depth);
        T* const channels_last = turn ? unturned.data() : out;
        pooler.Run(isa, params.geometry, params.geometry.RegionOf(item, roi), params.map[item], mine,
                   [&](int64_t bin, int64_t channel, const auto& sums) {
                     NarrowRun(sums, std::size(sums), channels_last + (bin - first_bin) * depth + channel);
                   });
        if (turn) Transpose(channels_last, depth, bins, depth, out, pooled.pixels());
      }
    });
  });
}

template <typename T>
void RoiEdges(const CpuThreads& threads, const RoiEdgesParams<T>& params) {
  using A = Wide<T>;
  const Planes& pooled = params.geometry.pooled;
  const int64_t edges = int64_t{2} * params.geometry.batch * pooled.count, stride = pooled.channel_stride();
  threads.ParallelFor(edges, pooled.height * CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    Pooler<T> pooler;
    Vectorized([&](auto isa) {
      for (int64_t index = begin; index < end; ++index) {
        const int item = index / 2 / pooled.count, roi = index / 2 % pooled.count;
        Region<A> region = params.geometry.RegionOf(item, roi);
        region.Differentiate(params.axis, index % 2 == 0, index % 2 == 1);
        const T* const cotangent = params.pooled[item] + pooled.Offset(roi);
        A totals[kLargestBlock] = {};
        pooler.Run(isa, params.geometry, region, params.map[item], {0, pooled.height},
                   [&](int64_t bin, int64_t channel, const auto& sums) {
                     constexpr int kSize = sizeof(sums) / sizeof(sums[0]);
                     A values[kSize];
                     WidenRun(cotangent + bin * pooled.pixel_stride() + channel * stride, stride, kSize, values);
#pragma omp simd
                     for (int i = 0; i < kSize; ++i) totals[i] += sums[i] != 0 ? sums[i] * values[i] : A(0);
                   });
        params.edges[index] = std::accumulate(totals, totals + kLargestBlock, A(0));
      }
    });
  });
}

JO_INSTANTIATE_FOR_FLOATS(RoiPool, const CpuThreads&, RoiPoolParams);
JO_INSTANTIATE_FOR_FLOATS(RoiEdges, const CpuThreads&, RoiEdgesParams);

}  // namespace jo
