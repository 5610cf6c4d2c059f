// roi_align of rotated rois (cx, cy, w, h, t). A roi's samples are one even grid about its centre, of which each bin
// averages a part. jax_ops/sampling/roi_align/rotated_plain.py takes the same steps.
//
// The tangent of an axis is [rois, 3], in pixels of the roi's own level: the rate of its centre, and what that gains
// along its whole width and its whole height.
#pragma once

#include "csrc/common/sin_cos.h"
#include "csrc/sampling/roi_align/roi_align.h"

namespace jo {

// Bins times a fixed sampling ratio, along a side. It lets the gradient count the samples of 32 rois in 32 bits.
inline constexpr int kMostRotatedSamples = 4096;

JO_HOST_DEVICE Range Intersect(Range a, Range b) {
  const int begin = Max(a.begin, b.begin);
  return {begin, Max(Min(a.end, b.end), begin)};
}

// The samples along a roi's width or height.
template <typename A>
struct SampleLine {
  int per_bin, count;
  A step;

  JO_HOST_DEVICE static SampleLine Of(A length, int bins, int sampling_ratio) {
    const int per_bin = sampling_ratio > 0 ? sampling_ratio : Max(static_cast<int>(std::ceil(length / bins)), 0);
    return {per_bin, per_bin * bins, length / Max(per_bin * bins, 1)};
  }

  JO_HOST_DEVICE Range OfBin(int bin) const { return {bin * per_bin, (bin + 1) * per_bin}; }
  JO_HOST_DEVICE A StepsFromCentre(int k) const { return k - A(count - 1) / 2; }
  JO_HOST_DEVICE A Fraction(int k) const { return StepsFromCentre(k) / count; }

  // Those whose distance from the centre, times `factor`, is from `low` to `high`.
  JO_HOST_DEVICE Range Between(A low, A high, A factor = 1) const {
    const A pitch = step * factor, middle = A(count - 1) / 2;
    if (pitch == 0) return {0, low <= 0 && high >= 0 ? count : 0};
    const A a = Clamp(low / pitch + middle, A(-1), A(count)), b = Clamp(high / pitch + middle, A(-1), A(count));
    return Intersect({static_cast<int>(std::ceil(Min(a, b))), static_cast<int>(std::floor(Max(a, b))) + 1}, {0, count});
  }
};

// `RotatedRegion{}` is void. Row p and column q count samples, not bins.
template <typename A>
struct RotatedRegion {
  struct Point {
    A x, y;
  };

  struct Motion {
    bool moves;
    A centre, per_column, per_row;

    JO_HOST_DEVICE Sample<A> At(A x, int size, A share, A columns, A rows) const {
      if (!moves) return Sample<A>::At(x, size, share);
      return Sample<A>::Moving(x, size, (centre + (columns * per_column + rows * per_row)) * share);
    }
  };

  A x, y;
  Direction<A> direction;
  SampleLine<A> down, across;
  A share;  // of a sample in its bin
  A slack;  // more than any rounding of a position
  Motion x_motion, y_motion;
  Range rows_on_map;  // other rows of samples miss the map
  int level, image, map_height, map_width;

  JO_HOST_DEVICE void Differentiate(Axis axis) { (axis == Axis::kX ? x_motion : y_motion) = {true, 1, 0, 0}; }

  JO_HOST_DEVICE Point Position(int p, int q) const {
    const A u = across.StepsFromCentre(q) * across.step, v = down.StepsFromCentre(p) * down.step;
    return {x + (u * direction.cos - v * direction.sin), y + (u * direction.sin + v * direction.cos)};
  }

  JO_HOST_DEVICE bool IsOnMap(Point at) const {
    return (at.x >= -1) & (at.x <= map_width) & (at.y >= -1) & (at.y <= map_height);
  }

  JO_HOST_DEVICE BilinearPoint<A> At(int p, int q) const {
    const Point at = Position(p, q);
    if (!IsOnMap(at)) return {};
    const A columns = across.StepsFromCentre(q), rows = down.StepsFromCentre(p);
    return {true, y_motion.At(at.y, map_height, share, columns, rows), x_motion.At(at.x, map_width, 1, columns, rows)};
  }

  // The other samples of a row give these pixels no weight.
  JO_HOST_DEVICE Range ColumnsNear(int p, Range rows, Range columns) const {
    const Box<A> box = Around<A>(rows, columns);
    const A v = down.StepsFromCentre(p) * down.step, x0 = x - v * direction.sin, y0 = y + v * direction.cos;
    return Intersect(across.Between(box.x1 - x0 - slack, box.x2 - x0 + slack, direction.cos),
                     across.Between(box.y1 - y0 - slack, box.y2 - y0 + slack, direction.sin));
  }

  // Calls `visit(p, q, point)` for a bin's samples on the map. A huge roi costs only what lands there.
  template <typename F>
  JO_HOST_DEVICE void ForEachSample(int bin_row, int bin_column, const F& visit) const {
    constexpr int kFewSamples = 8;  // testing each of these is cheaper than finding those on the map
    const Range rows = Intersect(down.OfBin(bin_row), rows_on_map);
    for (int p = rows.begin; p < rows.end; ++p) {
      Range columns = across.OfBin(bin_column);
      if (across.per_bin > kFewSamples) columns = Intersect(columns, ColumnsNear(p, {0, map_height}, {0, map_width}));
      for (int q = columns.begin; q < columns.end; ++q) {
        if (const BilinearPoint<A> point = At(p, q); point.sampled) visit(p, q, point);
      }
    }
  }

  // The pixel that has `point.Weight(k)`.
  JO_HOST_DEVICE int Pixel(const BilinearPoint<A>& point, int k) const {
    return (point.y.pixel + k / 2) * map_width + point.x.pixel + k % 2;
  }

  JO_HOST_DEVICE void Focus(Range, Range) {}

  JO_HOST_DEVICE Bins BinsNear(Range rows, Range columns) const {
    const Box<A> box = Around<A>(rows, columns);
    const A w = box.Width(0) * A(0.500001), h = box.Height(0) * A(0.500001);
    const A dx = (box.x1 + box.x2) / 2 - x, dy = (box.y1 + box.y2) / 2 - y;
    const A c = std::fabs(direction.cos), s = std::fabs(direction.sin);
    const A u = direction.Along(dx, dy), du = w * c + h * s + slack;
    const A v = direction.Across(dx, dy), dv = w * s + h * c + slack;
    return {down.Between(v - dv, v + dv), across.Between(u - du, u + du)};
  }

  template <int kRows, int kColumns>
  JO_HOST_DEVICE void Weights(int p, int q, int i, int j, A (&of_rows)[kRows], A (&of_columns)[kColumns]) const {
    At(p, q).WeightsFrom(i, j, of_rows, of_columns);
  }
};

template <typename A>
JO_HOST_DEVICE int PooledBin(const RotatedRegion<A>& region, int p, int q, int width) {
  return p / region.down.per_bin * width + q / region.across.per_bin;
}

// The rois of one batch item.
template <typename A>
struct RotatedRoiList {
  // In pixels of its level, with their centres at whole numbers.
  struct Placed {
    bool usable;
    int level;
    A x, y, width, height, angle;

    JO_HOST_DEVICE A slack() const {
      return (std::fabs(x) + std::fabs(y) + std::fabs(width) + std::fabs(height) + 2) * A(2e-6);
    }
  };

  const A* rois;
  const int32_t* image_index;
  A scale, second_level_area;
  int levels;
  bool aligned;

  JO_HOST_DEVICE int ImageOf(int roi) const { return image_index ? image_index[roi] : 0; }

  JO_HOST_DEVICE Placed operator[](int roi) const {
    const A* given = rois + int64_t{5} * roi;
    const int level = LevelOfArea(given[2] * given[3], second_level_area, levels);
    const A factor = scale * ScaleOfLevel<A>(level), shift = aligned ? A(0.5) : A(0),
            least = aligned ? A(-HUGE_VAL) : 1;
    const A x = given[0] * factor, y = given[1] * factor, width = given[2] * factor, height = given[3] * factor;
    const bool usable = IsUsable(Box<A>{x, y, width, height}) && std::fabs(given[4]) < A(HUGE_VAL);
    return {usable, level, x - shift, y - shift, Max(width, least), Max(height, least), given[4]};
  }

  // By the circle around it.
  JO_HOST_DEVICE bool MayTouch(int roi, const Window& window) const {
    if (ImageOf(roi) != window.image) return false;
    const Placed r = (*this)[roi];
    const Box<A> box = Around<A>(window.rows, window.columns);
    const A dx = Max(Max(box.x1 - r.x, r.x - box.x2) - r.slack(), A(0));
    const A dy = Max(Max(box.y1 - r.y, r.y - box.y2) - r.slack(), A(0));
    return r.usable & (r.level == window.level) & (4 * (dx * dx + dy * dy) <= r.width * r.width + r.height * r.height);
  }
};

template <typename A>
struct RotatedRoiGeometry : PyramidGeometry<A> {
  using Region = RotatedRegion<A>;

  JO_HOST_DEVICE RotatedRoiList<A> ListOf(int item) const {
    const A area = this->second_level_area ? *this->second_level_area[item] : A(0);
    return {this->regions[item], this->image_index[item], *this->scale[item], area, this->levels, this->aligned};
  }

  JO_HOST_DEVICE Region RegionOf(int item, int roi) const {
    const RotatedRoiList<A> list = ListOf(item);
    const auto placed = list[roi];
    const Planes& map = this->maps[placed.level];
    if (!placed.usable || !this->HasImage(list.ImageOf(roi)) || map.pixels() == 0) return {};
    const auto down = SampleLine<A>::Of(placed.height, this->pooled.height, this->sampling_ratio);
    const auto across = SampleLine<A>::Of(placed.width, this->pooled.width, this->sampling_ratio);
    if (down.count == 0 || across.count == 0) return {};

    const auto motion = [&](const Operand<A>& tangent) -> typename Region::Motion {
      if (!tangent) return {};
      const A* rates = tangent[item] + int64_t{3} * roi;
      return {true, rates[0], rates[1] / across.count, rates[2] / down.count};
    };
    Region region = {placed.x, placed.y, Direction<A>::Of(WrapAngle(placed.angle)), down, across};
    region.share = 1 / (A(down.per_bin) * A(across.per_bin)), region.slack = placed.slack();
    region.x_motion = motion(this->x_tangent), region.y_motion = motion(this->y_tangent);
    region.level = placed.level, region.image = list.ImageOf(roi);
    region.map_height = map.height, region.map_width = map.width;
    region.rows_on_map = region.BinsNear({0, map.height}, {0, map.width}).rows;
    return region;
  }
};

template <typename T>
using RotatedRoiParams = PoolParams<T, RotatedRoiGeometry<Wide<T>>>;
template <typename T>
using RotatedGradFeaturesParams = GradFeaturesParams<T, RotatedRoiGeometry<Wide<T>>>;
template <typename T>
using RotatedGradRoisParams = GradRegionsParams<T, RotatedRoiGeometry<Wide<T>>>;

template <typename T>
void RoiAlign(const CpuThreads& threads, const RotatedRoiParams<T>& params);
template <typename T>
void RoiAlign(CudaStream stream, const RotatedRoiParams<T>& params);
template <typename T>
void RoiAlignGradFeatures(const CpuThreads& threads, const RotatedGradFeaturesParams<T>& params);
template <typename T>
void RoiAlignGradFeatures(CudaStream stream, const RotatedGradFeaturesParams<T>& params);
template <typename T>
void RoiAlignGradRois(const CpuThreads& threads, const RotatedGradRoisParams<T>& params);
template <typename T>
void RoiAlignGradRois(CudaStream stream, const RotatedGradRoisParams<T>& params);

}  // namespace jo
