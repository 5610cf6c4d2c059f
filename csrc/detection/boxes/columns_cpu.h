// Some boxes with an array for each of their numbers, so that a loop over them vectorises.
#pragma once

#include "csrc/detection/boxes/rotated_box.h"

namespace jo {

template <typename Shape, int kCount>
struct Columns;

template <typename T, int kCount>
struct Columns<Box<T>, kCount> {
  alignas(64) T x1[kCount], y1[kCount], x2[kCount], y2[kCount];

  void Set(int i, const Box<T>& box) { x1[i] = box.x1, y1[i] = box.y1, x2[i] = box.x2, y2[i] = box.y2; }
  Box<T> operator[](int i) const { return {x1[i], y1[i], x2[i], y2[i]}; }
};

template <typename T, int kCount>
struct Columns<RotatedBox<T>, kCount> {
  alignas(64) T x[kCount], y[kCount], radius[kCount], angle[kCount];
  alignas(64) T half_width[kCount], half_height[kCount], cos[kCount], sin[kCount];

  void Set(int i, const RotatedBox<T>& box) {
    x[i] = box.x, y[i] = box.y, radius[i] = box.radius, angle[i] = box.angle;
    half_width[i] = box.half_width, half_height[i] = box.half_height;
    cos[i] = box.direction.cos, sin[i] = box.direction.sin;
  }

  RotatedBox<T> operator[](int i) const {
    return {x[i], y[i], radius[i], angle[i], half_width[i], half_height[i], {cos[i], sin[i]}};
  }
};

}  // namespace jo
