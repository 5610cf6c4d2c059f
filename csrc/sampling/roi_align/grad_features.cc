// The transpose of roi_align on the CPU. The two passes of pooling run backwards: a row of bins is scattered along
// a line, and that line is added to the band's rows.
#include "csrc/sampling/grad_features/bands_cpu.h"
#include "csrc/sampling/roi_align/roi_align.h"
#include "csrc/sampling/roi_align/taps_cpu.h"

namespace jo {
namespace {

template <typename T>
class RoiAdder {
  using A = Wide<T>;

 public:
  void Add(Band<T>& band, const RoiRegion<A>& region, const T* bins, int width) {
    const Range touching = region.y.BinsNear(band.rows());
    if (touching.size() == 0) return;
    rows_.Build(region.y, touching);
    columns_.Build(region.x, {0, width});
    columns_.FindRuns(runs_, 0);
    line_.resize(band.width() * band.depth());
    const T* first = band.Rows(bins, touching);
    Vectorized([&] { Scatter(band, touching, first, width); });
  }

 private:
  void Scatter(const Band<T>& band, Range touching, const T* bin, int width) {
    const int64_t depth = band.depth();
    for (int p = touching.begin; p < touching.end; ++p, bin += width * depth) {
      for (const Range run : runs_) std::fill_n(&line_[run.begin * depth], run.size() * depth, A(0));
      ForEachRowBlock(width, depth, [&](int q, int64_t first, auto size) {
        A values[size];
        WidenRun(bin + q * depth + first, 1, size, values);
        for (const auto [j, weight] : columns_[q]) AddScaled(values, weight, size, &line_[j * depth + first]);
      });
      for (const auto [i, weight] : rows_[p]) {
        if (i < band.rows().begin || i >= band.rows().end) continue;
        for (const Range run : runs_)
          AddScaled(&line_[run.begin * depth], weight, run.size() * depth, band.Row(i) + run.begin * depth);
      }
    }
  }

  TapTable<A> rows_, columns_;
  std::vector<Range> runs_;
  std::vector<A> line_;  // channels last
};

}  // namespace

template <typename T>
void RoiAlignGradFeatures(const CpuThreads& threads, const RoiGradFeaturesParams<T>& params) {
  GatherByBands<RoiAdder<T>>(threads, params);
}

JO_INSTANTIATE_FOR_FLOATS(RoiAlignGradFeatures, const CpuThreads&, RoiGradFeaturesParams);

}  // namespace jo
