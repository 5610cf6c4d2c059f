// The order in which the CPU takes rois. They crowd on objects, so taking neighbours one after another leaves in the
// cache what the next will read. The order changes no result.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "csrc/sampling/roi_align/roi_align.h"

namespace jo {

// By image, by level, and then along a Z-shaped curve through cells of 4 x 4 pixels.
template <typename A>
uint64_t PlaceOf(const RoiList<A>& list, int roi) {
  constexpr int kBits = 12;
  const Box<A> given = Box<A>::At(list.rois, roi);
  const int level = list.LevelOf(given);
  const Box<A> box = list.Scaled(given, level);
  if (!IsUsable(box)) return 0;
  const auto cell = [](A low, A high) { return static_cast<int>(Clamp((low + high) / 8, A(0), A((1 << kBits) - 1))); };
  const int y = cell(box.y1, box.y2), x = cell(box.x1, box.x2);
  uint64_t place = uint64_t{static_cast<uint32_t>(list.ImageOf(roi))} * RoiGeometry<A>::kMaxLevels + level;
  for (int bit = kBits - 1; bit >= 0; --bit) place = place << 2 | (y >> bit & 1) << 1 | (x >> bit & 1);
  return place;
}

// The numbers of all rois, which count on from one batch item to the next.
template <typename A>
std::vector<int64_t> OrderByPlace(const RoiGeometry<A>& geometry) {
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
