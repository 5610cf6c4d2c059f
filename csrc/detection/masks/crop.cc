// crop_masks on the CPU.
// Strategy: a task takes a roi, and lists the taps of its columns of bins once. For each row of bins, it sums the
//   mask's rows a vector at a time, and then applies the list.
// Bound: reading the bytes under the rois.
#include "csrc/detection/masks/crop.h"

#include <algorithm>
#include <vector>

#include "csrc/common/simd.h"

namespace jo {
namespace {

struct ColumnTap {
  int column;  // counted from the first under the roi
  float weight;
};

void AddRow(const uint8_t* pixels, float weight, int count, float* __restrict sums) {
  for (int j = 0; j < count; ++j) sums[j] += CropParams::Weigh(weight, pixels[j]);
}

class Cropper {
 public:
  explicit Cropper(const CropParams& params) : params_(params), ends_(params.geometry.pooled.width) {}

  void Crop(int item, int roi) {
    const Planes& bins = params_.geometry.pooled;
    const RoiRegion<float> region = params_.geometry.RegionOf(item, roi);
    const Range columns = params_.ColumnsUnder(item, roi, region);
    if (columns.size() == 0) return std::fill(params_.Bins(item, roi, 0), params_.Bins(item, roi, bins.height), 0.0f);

    taps_.clear();
    for (int q = 0; q < bins.width; ++q) {
      region.x.ForEachTap(q, [&](int column, float weight) { taps_.push_back({column - columns.begin, weight}); });
      ends_[q] = taps_.size();
    }
    for (int p = 0; p < bins.height; ++p) {
      sums_.assign(columns.size(), 0);
      region.y.ForEachTap(p, [&](int row, float weight) {
        const uint8_t* const pixels = params_.Row(item, region.image, row) + columns.begin;
        Vectorized([&] { AddRow(pixels, weight, columns.size(), sums_.data()); });
      });
      float* const out = params_.Bins(item, roi, p);
      size_t tap = 0;
      for (int q = 0; q < bins.width; ++q) {
        float total = 0;
        for (; tap < ends_[q]; ++tap) total += taps_[tap].weight * sums_[taps_[tap].column];
        out[q] = total;
      }
    }
  }

 private:
  const CropParams& params_;
  std::vector<ColumnTap> taps_;
  std::vector<size_t> ends_;  // of each bin's taps
  std::vector<float> sums_;
};

}  // namespace

void CropMasks(const CpuThreads& threads, const CropParams& params) {
  const Planes& bins = params.geometry.pooled;
  threads.ParallelFor(int64_t{params.geometry.batch} * bins.count, 20.0 * bins.pixels(),
                      [&](int64_t begin, int64_t end) {
                        Cropper cropper(params);
                        for (int64_t i = begin; i < end; ++i) cropper.Crop(i / bins.count, i % bins.count);
                      });
}

}  // namespace jo
