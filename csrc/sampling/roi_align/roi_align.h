// roi_align, on one map or on a pyramid in which each roi reads the level that suits its size. Its weights are in
// axis.h. The tangent of an axis is [rois, 2]: the rates of each roi's two edges.
#pragma once

#include "csrc/detection/boxes/box.h"
#include "csrc/sampling/regions.h"
#include "csrc/sampling/roi_align/axis.h"

namespace jo {

// Each level has half the scale of the one before.
template <typename A>
JO_HOST_DEVICE A ScaleOfLevel(int level) {
  return BitCast<float>((127 - level) << 23);
}

template <typename A>
JO_HOST_DEVICE int LevelOfArea(A area, A second_level_area, int levels) {
  int level = 0;
  for (A least = second_level_area; level + 1 < levels && area >= least && area > 0; least *= 4) ++level;
  return level;
}

template <typename A>
struct RoiRegion {
  RoiAxis<A> y, x;  // without samples if the region is void
  int level, image;

  JO_HOST_DEVICE void Differentiate(Axis axis, A low_rate, A high_rate) {
    low_rate *= ScaleOfLevel<A>(level), high_rate *= ScaleOfLevel<A>(level);
    axis == Axis::kX ? x.Differentiate(low_rate, high_rate) : y.Differentiate(low_rate, high_rate);
  }

  JO_HOST_DEVICE void Focus(Range, Range) {}

  JO_HOST_DEVICE Bins BinsNear(Range rows, Range columns) const {
    return {RoiAxis<A>(y).BinsNear(rows), RoiAxis<A>(x).BinsNear(columns)};
  }

  template <int kRows, int kColumns>
  JO_HOST_DEVICE void Weights(int p, int q, int i, int j, A (&down)[kRows], A (&across)[kColumns]) const {
    RoiAxis<A>(y).Weights(p, i, down);
    RoiAxis<A>(x).Weights(q, j, across);
  }
};

// The rois of one batch item.
template <typename A>
struct RoiList {
  const A* rois;
  const int32_t* image_index;
  A scale, second_level_area;
  int levels;
  bool aligned;

  JO_HOST_DEVICE int ImageOf(int roi) const { return image_index ? image_index[roi] : 0; }

  JO_HOST_DEVICE int LevelOf(const Box<A>& box) const { return LevelOfArea(box.Area(0), second_level_area, levels); }

  JO_HOST_DEVICE Box<A> Scaled(const Box<A>& box, int level) const {
    const A factor = scale * ScaleOfLevel<A>(level);
    return {box.x1 * factor, box.y1 * factor, box.x2 * factor, box.y2 * factor};
  }

  JO_HOST_DEVICE bool MayTouch(int roi, const Window& window) const {
    if (ImageOf(roi) != window.image) return false;
    const Box<A> given = Box<A>::At(rois, roi), box = Scaled(given, window.level);
    const A shift = aligned ? A(0.5) : A(0), least = aligned ? A(0) : A(1);
    const auto near = [&](A a, A b, Range pixels) {
      const A rounding = (std::fabs(a) + std::fabs(b) + 1) * A(1e-6);
      return (Max(a + least, b) + rounding >= pixels.begin - 1 + shift) & (Min(a, b) - rounding <= pixels.end + shift);
    };
    const bool overlaps = near(box.x1, box.x2, window.columns) & near(box.y1, box.y2, window.rows);
    return overlaps && LevelOf(given) == window.level;
  }
};

// The number of levels is MAX_PYRAMID_LEVELS in jax_ops/sampling/roi_align/geometry.py.
template <typename A>
struct PyramidGeometry : RegionGeometry<A, 8> {
  int sampling_ratio;
  bool aligned;
  Operand<A> second_level_area;  // [], with several levels: the least there, unscaled. Each next level's is 4 times it
};

template <typename A>
struct RoiGeometry : PyramidGeometry<A> {
  using Region = RoiRegion<A>;

  JO_HOST_DEVICE RoiList<A> ListOf(int item) const {
    const A area = this->second_level_area ? *this->second_level_area[item] : A(0);
    return {this->regions[item], this->image_index[item], *this->scale[item], area, this->levels, this->aligned};
  }

  JO_HOST_DEVICE Region RegionOf(int item, int roi) const {
    const RoiList<A> list = ListOf(item);
    const Box<A> given = Box<A>::At(list.rois, roi);
    const int level = list.LevelOf(given), image = list.ImageOf(roi);
    const Box<A> box = list.Scaled(given, level);
    const Planes &map = this->maps[level], &bins = this->pooled;
    if (!IsUsable(box) || !this->HasImage(image) || map.pixels() == 0) return {};

    Region region = {{box.y1, box.y2, bins.height, map.height, this->sampling_ratio, this->aligned},
                     {box.x1, box.x2, bins.width, map.width, this->sampling_ratio, this->aligned},
                     level,
                     image};
    const auto move = [&](Axis axis, const Operand<A>& tangent) {
      if (tangent) region.Differentiate(axis, tangent[item][int64_t{2} * roi], tangent[item][int64_t{2} * roi + 1]);
    };
    move(Axis::kX, this->x_tangent), move(Axis::kY, this->y_tangent);
    return region;
  }
};

template <typename T>
using RoiAlignParams = PoolParams<T, RoiGeometry<Wide<T>>>;
template <typename T>
using RoiGradFeaturesParams = GradFeaturesParams<T, RoiGeometry<Wide<T>>>;
template <typename T>
using RoiGradRoisParams = GradRegionsParams<T, RoiGeometry<Wide<T>>>;

template <typename T>
void RoiAlign(const CpuThreads& threads, const RoiAlignParams<T>& params);
template <typename T>
void RoiAlign(CudaStream stream, const RoiAlignParams<T>& params);
template <typename T>
void RoiAlignGradFeatures(const CpuThreads& threads, const RoiGradFeaturesParams<T>& params);
template <typename T>
void RoiAlignGradFeatures(CudaStream stream, const RoiGradFeaturesParams<T>& params);
template <typename T>
void RoiAlignGradRois(const CpuThreads& threads, const RoiGradRoisParams<T>& params);
template <typename T>
void RoiAlignGradRois(CudaStream stream, const RoiGradRoisParams<T>& params);

}  // namespace jo
