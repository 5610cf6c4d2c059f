// Boxes and their overlap. Compiled without multiply-add fusion: a last-bit difference between the
// platforms at a threshold would change which boxes survive.
#pragma once

#include "csrc/common/floats.h"

namespace jo {

// Every function takes `offset`, which is 1 with `pixel_offset` and 0 without.
template <typename T>
struct Box {
  using Real = T;
  static constexpr int kStored = 4;  // numbers in an array's row

  T x1, y1, x2, y2;

  template <typename Stored>
  JO_HOST_DEVICE static Box At(const Stored* boxes, int64_t index) {
    const Stored* corners = boxes + 4 * index;
    return {Widen(corners[0]), Widen(corners[1]), Widen(corners[2]), Widen(corners[3])};
  }

  JO_HOST_DEVICE T Width(T offset) const { return x2 - x1 + offset; }
  JO_HOST_DEVICE T Height(T offset) const { return y2 - y1 + offset; }
  JO_HOST_DEVICE T Area(T offset) const { return Width(offset) * Height(offset); }
  JO_HOST_DEVICE const Box& Bounds() const { return *this; }

  // It overlaps nothing, and leaves any hull as it is.
  JO_HOST_DEVICE static Box Nowhere() { return {T(HUGE_VAL), T(HUGE_VAL), T(-HUGE_VAL), T(-HUGE_VAL)}; }
};

// Code that serves several kinds of box calls the kind a `Shape`.
template <typename Shape>
inline constexpr bool kIsUpright = std::is_same_v<Shape, Box<typename Shape::Real>>;

// The format is tested once, so that the loads overlap.
template <typename Shape>
JO_HOST_DEVICE Shape ReadShape(const Floats<typename Shape::Real>& boxes, int64_t index) {
  return boxes.Visit([index](const auto* stored) { return Shape::At(stored, index); });
}

template <typename T>
JO_HOST_DEVICE Box<T> ReadBox(const Floats<T>& boxes, int64_t index) {
  return ReadShape<Box<T>>(boxes, index);
}

// For shared memory, where a box is then one load.
template <typename Shape>
struct alignas(16) Aligned : Shape {};
template <typename T>
using AlignedBox = Aligned<Box<T>>;

template <typename T>
JO_HOST_DEVICE Box<T> Hull(const Box<T>& a, const Box<T>& b) {
  return {Min(a.x1, b.x1), Min(a.y1, b.y1), Max(a.x2, b.x2), Max(a.y2, b.y2)};
}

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

// The quotient if that is above 0, and otherwise 0.
template <typename T>
JO_HOST_DEVICE T ShareOf(T shared, T whole) {
#ifdef __CUDA_ARCH__
  if (shared == 0) return 0;  // the GPU's division takes its slow path on a zero
#endif
  const T ratio = shared / whole;
  return ratio > 0 ? ratio : T(0);
}

// The one IoU of upright boxes. It is 0 for an empty, inverted, NaN or infinite box: whatever Min and Max
// made of a NaN, it is also in that box's area.
template <typename T>
JO_HOST_DEVICE T Iou(const Box<T>& a, T area_a, const Box<T>& b, T area_b, T offset) {
  const T shared = SharedArea(a, b, offset);
  return ShareOf(shared, (area_a + area_b) - shared);
}

}  // namespace jo
