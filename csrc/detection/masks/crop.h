// crop_masks: roi_align of one-channel maps of bytes, which are read in place.
//
// The weights split by axis. For a row of bins, each column's pixels are first summed with their y weights, top to
// bottom. A bin then sums those with its x weights, left to right. Every platform keeps this order, because users
// compare the result with a threshold and exact halves are common.
#pragma once

#include "csrc/sampling/roi_align/roi_align.h"

namespace jo {

// The geometry is roi_align's, with a mask for an image.
struct CropParams {
  RoiGeometry<float> geometry;
  Operand<uint8_t> masks;
  float* result;

  // What a pixel adds to its column's sum. This is all that the kernels know of the meaning of a byte.
  JO_HOST_DEVICE static float Weigh(float weight, uint8_t pixel) { return pixel != 0 ? weight : 0.0f; }

  JO_HOST_DEVICE const uint8_t* Row(int item, int mask, int row) const {
    const Planes& map = geometry.maps[0];
    return masks[item] + (int64_t{mask} * map.height + row) * map.width;
  }

  JO_HOST_DEVICE float* Bins(int item, int roi, int row) const {
    const Planes& bins = geometry.pooled;
    return result + ((int64_t{item} * bins.count + roi) * bins.height + row) * bins.width;
  }

  // A roi reads no other columns. The margin covers the shift of `aligned`, the widening to one pixel, a sample's
  // second pixel, and rounding at coordinates up to 2^20.
  JO_HOST_DEVICE Range ColumnsUnder(int item, int roi, const RoiRegion<float>& region) const {
    if (region.x.MaxTaps() == 0 || region.y.MaxTaps() == 0) return {0, 0};
    const RoiList<float> list = geometry.ListOf(item);
    const Box<float> box = list.Scaled(Box<float>::At(list.rois, roi), 0);
    const int low = static_cast<int>(Min(box.x1, box.x2)), high = static_cast<int>(Max(box.x1, box.x2));
    return {Clamp(low - 2, 0, region.x.size()), Clamp(high + 4, 0, region.x.size())};
  }
};

// The result must not be empty.
void CropMasks(const CpuThreads& threads, const CropParams& params);
void CropMasks(CudaStream stream, const CropParams& params);

}  // namespace jo
