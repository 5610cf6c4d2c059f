// paste_masks and assemble_masks: a small map is resized bilinearly into an image, and compared with a threshold.
//
// The params of each op give `Instance(item, n)`, one detection, which has:
//   y, x            its axes, with `Before(pixel)`, `After(pixel)` and `SampleAt(pixel)`
//   IsVoid()        whether it sets no pixel
//   Cell(i, j)      a value of its map
//   Passes(value)   whether a pixel with this sample is set
//
// jax_ops/detection/masks/paste_plain.py makes the same roundings in the same order.
#pragma once

#include "csrc/sampling/bilinear.h"
#include "csrc/sampling/regions.h"

#ifdef __CUDACC__
#include "csrc/common/pack.cuh"
#endif

namespace jo {

// Samples a line, whose second value is not used where its weight is 0.
template <typename A>
JO_HOST_DEVICE A Blend(const Sample<A>& sample, A first, A second) {
  return sample.near * first + sample.far * (sample.far != 0 ? second : A(0));
}

// The cell that has the `far` weight, or the sample's own where that is 0. So it is always on the map.
template <typename A>
JO_HOST_DEVICE int NextCell(const Sample<A>& sample) {
  return sample.pixel + (sample.far != 0);
}

// Those of some pixels that an axis covers. Its tests are monotonic even after rounding, so bisection is exact.
template <typename Axis>
JO_HOST_DEVICE Range Covered(const Axis& axis, Range pixels) {
  if (axis.Before(pixels.end - 1) || axis.After(pixels.begin)) return {0, 0};
  const auto first_where = [end = pixels.end](int low, auto test) {
    for (int high = end; low < high;) {
      const int middle = (low + high) / 2;
      test(middle) ? high = middle : low = middle + 1;
    }
    return low;
  };
  const auto reached = [&](int pixel) { return !axis.Before(pixel); };
  const auto passed = [&](int pixel) { return axis.After(pixel); };
  const int begin = reached(pixels.begin) ? pixels.begin : first_where(pixels.begin, reached);
  return {begin, passed(pixels.end - 1) ? first_where(begin, passed) : pixels.end};
}

// The cells that some covered pixels read.
template <typename Axis>
JO_HOST_DEVICE Range CellsUnder(const Axis& axis, Range pixels) {
  return {axis.SampleAt(pixels.begin).pixel, NextCell(axis.SampleAt(pixels.end - 1)) + 1};
}

// A mask of `cells` cells that spans a box. Its map has a border of zeros, so the mask starts at cell 1.
template <typename A>
struct PastedAxis {
  A low, length;
  int cells;

  JO_HOST_DEVICE bool IsVoid() const { return !(length > 0 && length < A(INFINITY)); }
  JO_HOST_DEVICE A Position(int pixel) const { return (pixel + A(0.5) - low) / length * cells + A(0.5); }
  JO_HOST_DEVICE bool Before(int pixel) const { return Position(pixel) <= 0; }
  JO_HOST_DEVICE bool After(int pixel) const { return Position(pixel) >= cells + 1; }
  JO_HOST_DEVICE Sample<A> SampleAt(int pixel) const { return Sample<A>::At(Position(pixel), cells + 2, 1); }
};

template <typename A>
struct PastedMask {
  PastedAxis<A> y, x;
  Floats<A> masks;
  int64_t first;
  A threshold;

  JO_HOST_DEVICE bool IsVoid() const { return y.IsVoid() || x.IsVoid(); }
  JO_HOST_DEVICE bool Passes(A value) const { return value >= threshold; }

  JO_HOST_DEVICE A Cell(int i, int j) const {
    const bool on_mask = i >= 1 && i <= y.cells && j >= 1 && j <= x.cells;
    return on_mask ? masks[first + int64_t{i - 1} * x.cells + (j - 1)] : A(0);
  }
};

// A map of `cells` cells that spans the image's `pixels`, and is cropped to a box.
template <typename A>
struct CroppedAxis {
  A low, high;
  int cells, pixels;

  JO_HOST_DEVICE bool IsVoid() const { return !(low < high && low > -A(INFINITY) && high < A(INFINITY)); }
  JO_HOST_DEVICE bool Before(int pixel) const { return pixel + A(0.5) < low; }
  JO_HOST_DEVICE bool After(int pixel) const { return pixel + A(0.5) >= high; }

  JO_HOST_DEVICE Sample<A> SampleAt(int pixel) const {
    return Sample<A>::At((pixel + A(0.5)) * cells / pixels - A(0.5), cells, 1);
  }
};

template <typename A>
struct AssembledMask {
  CroppedAxis<A> y, x;
  Floats<A> prototypes;
  const A* coefficients;
  int channels;

  JO_HOST_DEVICE bool IsVoid() const { return y.IsVoid() || x.IsVoid(); }
  JO_HOST_DEVICE bool Passes(A value) const { return value > 0; }

  JO_HOST_DEVICE A Cell(int i, int j) const {
    const int64_t first = (int64_t{i} * x.cells + j) * channels;
    return prototypes.Visit([&](const auto* values) { return Dot(values + first); });
  }

  // Sums in the order of the channels.
  template <typename T>
  JO_HOST_DEVICE A Dot(const T* values) const {
    A sum = 0;
    int p = 0;
#ifdef __CUDA_ARCH__
    // Neighbouring threads read different cache lines, so a load costs as much for one value as for a pack.
    constexpr int kWidth = 16 / sizeof(T);
    for (; Pack<T>::IsAligned(values) && p + kWidth <= channels; p += kWidth) {
      const Pack<T> pack = Pack<T>::Load(values + p);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) sum += pack[k] * coefficients[p + k];
    }
#pragma unroll 1
#endif
    for (; p < channels; ++p) sum += Widen(values[p]) * coefficients[p];
    return sum;
  }
};

// Each batch item has `count` detections, with maps of `map_height` x `map_width` and images of `height` x `width`.
template <typename A>
struct CanvasParams {
  using Real = A;

  int batch, count, map_height, map_width, height, width;
  Operand<A> boxes;
  bool* result;

  JO_HOST_DEVICE bool* Row(int item, int n, int row) const {
    return result + ((int64_t{item} * count + n) * height + row) * width;
  }
  JO_HOST_DEVICE bool HasMap() const { return map_height > 0 && map_width > 0; }
};

template <typename A>
struct PasteParams : CanvasParams<A> {
  FloatOperand<A> masks;
  Operand<A> threshold;

  JO_HOST_DEVICE PastedMask<A> Instance(int item, int n) const {
    const Box<A> box = Box<A>::At(this->boxes[item], n);
    return {{box.y1, box.Height(0), this->map_height},
            {box.x1, box.Width(0), this->map_width},
            masks[item],
            int64_t{n} * this->map_height * this->map_width,
            *threshold[item]};
  }
};

template <typename A>
struct AssembleParams : CanvasParams<A> {
  int channels;
  FloatOperand<A> prototypes;
  Operand<A> coefficients;

  JO_HOST_DEVICE AssembledMask<A> Instance(int item, int n) const {
    const Box<A> box = Box<A>::At(this->boxes[item], n);
    return {{box.y1, box.y2, this->map_height, this->height},
            {box.x1, box.x2, this->map_width, this->width},
            prototypes[item],
            coefficients[item] + int64_t{n} * channels,
            channels};
  }
};

// The result must not be empty.
template <typename Params>
void DrawMasks(const CpuThreads& threads, const Params& params);
template <typename Params>
void DrawMasks(CudaStream stream, const Params& params);

#define JO_INSTANTIATE_DRAW_MASKS(Device)                        \
  template void DrawMasks(Device, const PasteParams<float>&);    \
  template void DrawMasks(Device, const PasteParams<double>&);   \
  template void DrawMasks(Device, const AssembleParams<float>&); \
  template void DrawMasks(Device, const AssembleParams<double>&)

}  // namespace jo
