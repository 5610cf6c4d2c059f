// Boxes and their overlap. Compiled without multiply-add fusion: a last-bit difference between the
// platforms at a threshold would change which boxes survive.
#pragma once

#include "csrc/common/floats.h"

namespace jo {

// Every function takes `offset`, which is 1 with `pixel_offset` and 0 without.
template <typename T>
struct Box {
  T x1, y1, x2, y2;

  template <typename Stored>
  JO_HOST_DEVICE static Box At(const Stored* boxes, int64_t index) {
    const Stored* corners = boxes + 4 * index;
    return {Widen(corners[0]), Widen(corners[1]), Widen(corners[2]), Widen(corners[3])};
  }

  JO_HOST_DEVICE T Width(T offset) const { return x2 - x1 + offset; }
  JO_HOST_DEVICE T Height(T offset) const { return y2 - y1 + offset; }
  JO_HOST_DEVICE T Area(T offset) const { return Width(offset) * Height(offset); }
};

// The format is tested once, so that the four loads overlap.
template <typename T>
JO_HOST_DEVICE Box<T> ReadBox(const Floats<T>& boxes, int64_t index) {
  return boxes.Visit([index](const auto* stored) { return Box<T>::At(stored, index); });
}

// For shared memory, where a box is then one load.
template <typename T>
struct alignas(16) AlignedBox : Box<T> {};

// Inverted where the two are apart.
template <typename T>
JO_HOST_DEVICE Box<T> Intersect(const Box<T>& a, const Box<T>& b) {
  return {Max(a.x1, b.x1), Max(a.y1, b.y1), Min(a.x2, b.x2), Min(a.y2, b.y2)};
}

template <typename T>
JO_HOST_DEVICE T SharedArea(const Box<T>& a, const Box<T>& b, T offset) {
  const Box<T> shared = Intersect(a, b);
  return Max(shared.Width(offset), T(0)) * Max(shared.Height(offset), T(0));
}

// The one IoU of the library. It is 0 for an empty, inverted, NaN or infinite box: whatever Min and Max
// made of a NaN, it is also in that box's area.
template <typename T>
JO_HOST_DEVICE T Iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b, T offset) {
  const T shared = SharedArea(a, b, offset);
#ifdef __CUDA_ARCH__
  if (shared == 0) return 0;  // the GPU's division takes its slow path on a zero
#endif
  const T ratio = shared / ((area_a + area_b) - shared);
  return ratio > 0 ? ratio : T(0);
}

}  // namespace jo
