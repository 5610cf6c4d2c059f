// The rule of greedy suppression, shared by both platforms.
#pragma once

#include "csrc/detection/boxes/box.h"

namespace jo {

// A candidate is dropped when its IoU with a kept box of its label exceeds that label's threshold.
template <typename T>
struct SuppressionRule {
  T threshold;  // where every label starts
  T eta;
  T offset;
  int max_output;

  JO_HOST_DEVICE bool adaptive() const { return eta < 1 && threshold > T(0.5); }

  // A label's threshold once it has kept one more box. It never rises.
  JO_HOST_DEVICE T Decay(T current) const { return eta < 1 && current > T(0.5) ? current * eta : current; }
};

// The GPU's mask of which candidate suppresses which is a triangle of tiles, each 32 candidates by 32 earlier ones.
JO_HOST_DEVICE constexpr int MaskTiles(int groups) { return groups * (groups + 1) / 2; }
inline constexpr int kMaskTileBytes = 32 * sizeof(uint32_t);

}  // namespace jo
