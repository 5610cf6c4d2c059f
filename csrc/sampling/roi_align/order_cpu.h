// The order in which the CPU takes rois. They crowd on objects, so taking neighbours one after another leaves in the
// cache what the next will read. The order changes no result.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "csrc/sampling/roi_align/rotated.h"

namespace jo {

// By image, by level, and then along a Z-shaped curve through cells of 4 x 4 pixels.
template <typename A>
uint64_t PlaceOf(int image, int level, A x, A y) {
  constexpr int kBits = 12;
  const auto cell = [](A at) { return static_cast<int>(Clamp(at / 4, A(0), A((1 << kBits) - 1))); };
  const int row = cell(y), column = cell(x);
  uint64_t place = uint64_t{static_cast<uint32_t>(image)} * RoiGeometry<A>::kMaxLevels + level;
  for (int bit = kBits - 1; bit >= 0; --bit) place = place << 2 | (row >> bit & 1) << 1 | (column >> bit & 1);
  return place;
}

template <typename A>
uint64_t PlaceOf(const RoiList<A>& list, int roi) {
  const Box<A> given = Box<A>::At(list.rois, roi);
  const int level = list.LevelOf(given);
  const Box<A> box = list.Scaled(given, level);
  return IsUsable(box) ? PlaceOf(list.ImageOf(roi), level, (box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2) : 0;
}

template <typename A>
uint64_t PlaceOf(const RotatedRoiList<A>& list, int roi) {
  const auto placed = list[roi];
  return placed.usable ? PlaceOf(list.ImageOf(roi), placed.level, placed.x, placed.y) : 0;
}

// The numbers of all rois, which count on from one batch item to the next.
template <typename Geometry>
std::vector<int64_t> OrderByPlace(const Geometry& geometry) {
  constexpr int kWorthSorting = 2048;  // values of one roi's result
  const int count = geometry.pooled.count;
  std::vector<int64_t> order(int64_t{geometry.batch} * count);
  std::iota(order.begin(), order.end(), int64_t{0});
  if (geometry.pooled.Offset(1) < kWorthSorting) return order;

  std::vector<uint64_t> places(count);
  for (int item = 0; item < geometry.batch; ++item) {
    const int64_t first = int64_t{item} * count;
    for (int roi = 0; roi < count; ++roi) places[roi] = PlaceOf(geometry.ListOf(item), roi);
    std::sort(order.begin() + first, order.begin() + first + count,
              [&](int64_t a, int64_t b) { return places[a - first] < places[b - first]; });
  }
  return order;
}

}  // namespace jo
