// roi_align on the CPU.
// Strategy: a task pools some rows of bins, and neighbouring rois follow each other.
// Determinism: one thread sums each output, in order of pixel.
#include "csrc/sampling/roi_align/order_cpu.h"
#include "csrc/sampling/roi_align/pooler_cpu.h"

namespace jo {

template <typename T>
void RoiAlign(const CpuThreads& threads, const RoiAlignParams<T>& params) {
  const Planes& pooled = params.geometry.pooled;
  const int64_t rows = int64_t{params.geometry.batch} * pooled.count * pooled.height;
  const bool transposes = pooled.channels_first && pooled.channels > 1;
  const std::vector<int64_t> order = OrderByPlace(params.geometry);
  threads.ParallelFor(rows, CostOfRow(pooled), [&](int64_t begin, int64_t end) {
    LinePooler<T> pooler;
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

JO_INSTANTIATE_FOR_FLOATS(RoiAlign, const CpuThreads&, RoiAlignParams);
template void RoiAlign(const CpuThreads&, const RoiAlignParams<uint8_t>&);

}  // namespace jo
