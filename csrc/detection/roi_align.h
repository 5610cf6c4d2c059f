// roi_align and its derivatives. With weights Wy and Wx from roi_axis.h, all are faces of one sum,
//
//   sum over r, p, q, i, j, c of  pooled[r, p, q, c] * Wy[r, p, i] * Wx[r, q, j] * map[image(r), i, j, c]
//
// in which an axis that is given a tangent has its weights differentiated along it. The sum is linear in the
// map, the pooled array and each tangent, and each kernel is its gradient for one of them.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/common/planes.h"
#include "csrc/detection/box.h"
#include "csrc/detection/roi_axis.h"

namespace jo {

enum class Axis { kX, kY };

template <typename A>
struct Region {
  RoiAxis<A> y, x;  // without samples if the region is void
  int image;

  JO_HOST_DEVICE void Differentiate(Axis axis, A low_rate, A high_rate) {
    axis == Axis::kX ? x.Differentiate(low_rate, high_rate) : y.Differentiate(low_rate, high_rate);
  }
};

// The rois of one batch item.
template <typename A>
struct RoiList {
  const A* rois;
  const int32_t* image_index;
  A scale;
  bool aligned;

  JO_HOST_DEVICE int ImageOf(int roi) const { return image_index ? image_index[roi] : 0; }

  JO_HOST_DEVICE Box<A> Scaled(int roi) const {
    const Box<A> box = Box<A>::At(rois, roi);
    return {box.x1 * scale, box.y1 * scale, box.x2 * scale, box.y2 * scale};
  }

  // A cheap test that is never false for a region with weight on these pixels.
  JO_HOST_DEVICE bool MayTouch(int roi, int image, Range rows, Range columns) const {
    if (ImageOf(roi) != image) return false;
    const Box<A> box = Scaled(roi);
    const A shift = aligned ? A(0.5) : A(0), least = aligned ? A(0) : A(1);
    const auto near = [&](A a, A b, Range pixels) {
      const A rounding = (std::fabs(a) + std::fabs(b) + 1) * A(1e-6);
      return (Max(a + least, b) + rounding >= pixels.begin - 1 + shift) & (Min(a, b) - rounding <= pixels.end + shift);
    };
    return near(box.x1, box.x2, columns) & near(box.y1, box.y2, rows);
  }
};

template <typename A>
struct RoiGeometry {
  int batch;
  Planes map, pooled;  // `pooled.count` is the number of rois
  int sampling_ratio;
  bool aligned;
  Operand<A> rois, scale;           // [rois, 4], []
  Operand<int32_t> image_index;     // [rois]; without it, all rois are on image 0
  Operand<A> x_tangent, y_tangent;  // optional [rois, 2]: the rates of the two edges, in pixels of the map

  JO_HOST_DEVICE RoiList<A> ListOf(int item) const { return {rois[item], image_index[item], *scale[item], aligned}; }

  JO_HOST_DEVICE Region<A> RegionOf(int item, int roi) const {
    const RoiList<A> list = ListOf(item);
    const Box<A> box = list.Scaled(roi);
    const int image = list.ImageOf(roi);
    const auto usable = [](A coordinate) { return std::fabs(coordinate) <= A(1 << 20); };
    if (!(usable(box.x1) && usable(box.y1) && usable(box.x2) && usable(box.y2))) return {};
    if (image < 0 || image >= map.count || map.pixels() == 0) return {};

    Region<A> region = {{box.y1, box.y2, pooled.height, map.height, sampling_ratio, aligned},
                        {box.x1, box.x2, pooled.width, map.width, sampling_ratio, aligned},
                        image};
    const int64_t pair = int64_t{2} * roi;
    if (x_tangent) region.x.Differentiate(x_tangent[item][pair], x_tangent[item][pair + 1]);
    if (y_tangent) region.y.Differentiate(y_tangent[item][pair], y_tangent[item][pair + 1]);
    return region;
  }
};

// roi_align itself: from the map to the pooled array.
template <typename T>
struct RoiPoolParams {
  RoiGeometry<Wide<T>> geometry;
  Operand<T> map;
  T* pooled;
};

// Its transpose: from the pooled array to the map. The members of a group add into one map.
template <typename T>
struct RoiSpreadParams {
  RoiGeometry<Wide<T>> geometry;
  BatchGroups groups;
  Operand<T> pooled;
  T* map;
};

// The gradient for the two edges of each roi on one axis, which must have no tangent.
template <typename T>
struct RoiEdgesParams {
  RoiGeometry<Wide<T>> geometry;
  Axis axis;
  Operand<T> map, pooled;
  Wide<T>* edges;  // [batch, rois, 2]
};

template <typename T>
void RoiPool(const CpuThreads& threads, const RoiPoolParams<T>& params);
template <typename T>
void RoiPool(CudaStream stream, const RoiPoolParams<T>& params);
template <typename T>
void RoiSpread(const CpuThreads& threads, const RoiSpreadParams<T>& params);
template <typename T>
void RoiSpread(CudaStream stream, const RoiSpreadParams<T>& params);
template <typename T>
void RoiEdges(const CpuThreads& threads, const RoiEdgesParams<T>& params);
template <typename T>
void RoiEdges(CudaStream stream, const RoiEdgesParams<T>& params);

}  // namespace jo
