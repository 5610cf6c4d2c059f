// What the region ops share. Each fills a grid of bins for each region, with a weighted sum of one map's pixels:
//
//   sum over r, p, q, i, j, c of  pooled[r, p, q, c] * Wy[r, p, q, i] * Wx[r, p, q, j] * map(r)[i, j, c]
//
// An axis that is given a tangent has its weights differentiated along it. The sum is linear in the maps, the pooled
// array and each tangent, and each of an op's three kernels is its gradient for one of them.
//
// The gradient for the maps is written once, for any geometry that derives from RegionGeometry and has:
//   ListOf(item).MayTouch(region, window)   cheap, and never false for a region with weight in the window
//   RegionOf(item, region)                  a `Region`, with
//     .Focus(rows, columns)                 promises that only those pixels will be asked about
//     .BinsNear(rows, columns)              bins outside these give those pixels no weight
//     .Weights(p, q, i, j, down, across)    Wy and Wx of a bin, from row i and column j on
// A region whose weights split by axis only sample by sample gives its samples as bins, and overloads PooledBin.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/common/planes.h"
#include "csrc/detection/boxes/box.h"

namespace jo {

enum class Axis { kX, kY };

struct Range {
  int begin, end;

  JO_HOST_DEVICE int size() const { return end - begin; }
};

// Some pixels of one map.
struct Window {
  int level, image;
  Range rows, columns;
};

struct Bins {
  Range rows, columns;

  JO_HOST_DEVICE int count() const { return rows.size() * columns.size(); }
};

// Where in its region's part of the pooled array a bin is.
template <typename Region>
JO_HOST_DEVICE int PooledBin(const Region&, int p, int q, int width) {
  return p * width + q;
}

// The points that give weight to some pixels are in this box.
template <typename A>
JO_HOST_DEVICE Box<A> Around(Range rows, Range columns) {
  return {A(columns.begin - 1), A(rows.begin - 1), A(columns.end), A(rows.end)};
}

// A region with any other coordinate is void: it has no weights.
template <typename A>
JO_HOST_DEVICE bool IsUsable(A coordinate) {
  return std::fabs(coordinate) <= A(1 << 20);
}

template <typename A>
JO_HOST_DEVICE bool IsUsable(const Box<A>& box) {
  return IsUsable(box.x1) && IsUsable(box.y1) && IsUsable(box.x2) && IsUsable(box.y2);
}

template <typename A, int kMaxLevels_>
struct RegionGeometry {
  using Real = A;
  static constexpr int kMaxLevels = kMaxLevels_;

  int batch, levels;
  Planes maps[kMaxLevels];  // they differ only in height and width
  Planes pooled;            // `pooled.count` is the number of regions
  Operand<A> regions, scale;
  Operand<int32_t> image_index;     // [regions]; without it, all are on image 0
  Operand<A> x_tangent, y_tangent;  // optional, in pixels of the first level

  JO_HOST_DEVICE int channels() const { return pooled.channels; }
  JO_HOST_DEVICE bool HasImage(int image) const { return image >= 0 && image < maps[0].count; }
};

template <typename T, typename Geometry>
struct MapOperands {
  Operand<T> levels[Geometry::kMaxLevels];

  JO_HOST_DEVICE const T* Image(const Geometry& geometry, int item, int level, int image) const {
    return levels[level][item] + geometry.maps[level].Offset(image);
  }

  bool IsPacked(const Geometry& geometry) const {
    for (int level = 0; level < geometry.levels; ++level) {
      if (!geometry.maps[level].IsPacked(levels[level].data)) return false;
    }
    return true;
  }
};

// The op itself: from the maps to the pooled array.
template <typename T, typename Geometry>
struct PoolParams {
  Geometry geometry;
  MapOperands<T, Geometry> maps;
  Sampled<T>* pooled;
};

// Its transpose: from the pooled array to the maps. The members of a group add into one map.
template <typename T, typename Geometry_>
struct GradFeaturesParams {
  using Element = T;
  using Geometry = Geometry_;

  Geometry geometry;
  Operand<T> pooled;
  BatchGroups groups[Geometry::kMaxLevels];
  T* maps[Geometry::kMaxLevels];
  Scratch scratch;  // for the whole call; any amount will do
};

// The gradients for the tangents of one axis or of both, which must not be given.
template <typename T, typename Geometry>
struct GradRegionsParams {
  Geometry geometry;
  MapOperands<T, Geometry> maps;
  Operand<T> pooled;
  Wide<T>* results[2];

  JO_HOST_DEVICE Wide<T>* gradients(Axis axis) const { return results[axis == Axis::kY]; }  // null if not wanted
};

}  // namespace jo
