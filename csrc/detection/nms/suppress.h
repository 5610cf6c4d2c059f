// The rule of greedy suppression, shared by both platforms.
#pragma once

#include "csrc/detection/boxes/rotated_box.h"

namespace jo {

inline constexpr int kNoLimit = INT32_MAX;

// A candidate is dropped when its IoU with a kept box of its label exceeds that label's threshold.
template <typename T>
struct SuppressionRule {
  T threshold;  // where every label starts
  T eta;
  T offset;
  int max_output;
  int max_per_label = kNoLimit;  // a candidate is also dropped once its label has this many kept boxes; at least 1
  bool across_labels = false;    // whether labels count only for that, so that all share one threshold

  JO_HOST_DEVICE bool capped() const { return max_per_label != kNoLimit; }
  JO_HOST_DEVICE bool adaptive() const { return eta < 1 && threshold > T(0.5); }

  // A label's threshold once it has kept one more box. It never rises.
  JO_HOST_DEVICE T Decay(T current) const { return eta < 1 && current > T(0.5) ? current * eta : current; }
};

// False only for a box whose IoU is 0 with every other.
template <typename Shape, typename T>
JO_HOST_DEVICE bool CanOverlap(const Shape& box, T offset) {
  const Box<T> bounds = box.Bounds();
  return bounds.Width(offset) >= 0 && bounds.Height(offset) >= 0 && box.Area(offset) < T(HUGE_VAL);
}

// False only if the IoU is not above the threshold: the boxes are apart, or one is too much smaller than the other.
template <typename T>
JO_HOST_DEVICE bool MayExceed(const RotatedBox<T>& a, const RotatedBox<T>& b, T threshold) {
  const T small = Min(a.Area(), b.Area()), large = Max(a.Area(), b.Area());
  return (a.IsNear(b) & (small * T(1.001) >= threshold * large)) | (threshold < 0);
}

// The GPU's mask of which candidate suppresses which is a triangle of tiles, each 32 candidates by 32 earlier ones.
JO_HOST_DEVICE constexpr int MaskTiles(int groups) { return groups * (groups + 1) / 2; }
inline constexpr int kMaskTileBytes = 32 * sizeof(uint32_t);

}  // namespace jo
