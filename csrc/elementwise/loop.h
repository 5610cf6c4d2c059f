// The one loop under casts, arithmetic and strided copies: an index space, and the arrays that step through it.
//
// `Map(device, loop, functor)`, in map_cpu.h and map.cuh, runs a functor over it. A functor has
//
//   using Value = ...;               // what it computes in: inputs are decoded to it and results encoded from it
//   static constexpr int kInputs;
//   static constexpr bool kRandom;   // if so, one more input follows the others: random bits for each element
//   void operator()(Count<n>, const In& inputs, Value* result) const;   // inputs[k][i], for host and device
#pragma once

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "csrc/common/device.h"
#include "csrc/common/philox.h"
#include "csrc/elementwise/values.h"

namespace jo {

// A functor that returns its one input may say so, and then need not be called.
template <typename Functor>
inline constexpr bool kIsIdentity = false;

// One that goes over its result a second time says so with an overload, and the CPU then gives it smaller tiles.
template <typename Functor>
bool RereadsResult(const Functor&) {
  return false;
}

// What steps through a loop. Inputs are numbered from 0. A random functor has one, and uses the others' slots.
inline constexpr int kKeySlot = 1, kPositionSlot = 2, kResultSlot = 3, kSumSlot = 4, kSlots = 5;

// Merged axes have at least two elements each, so this many hold any index space that is counted in 32 bits.
inline constexpr int kMaxRank = 32;

struct LoopAxis {
  int64_t size = 1;
  int64_t strides[kSlots] = {};  // in elements; 0 along an axis that is broadcast or summed
};

struct Array {
  char* data = nullptr;  // the element at index 0, aligned to its size and no further; null for an unused slot
  Element element = {};

  template <typename T>
  JO_HOST_DEVICE T* At(int64_t offset) const {
    return reinterpret_cast<T*>(data) + offset;
  }
};

// The element at position p draws word p % 4 of Philox's block p / 4. The imaginary part of a complex one draws as if
// it stood 2^63 positions later.
struct Noise {
  static constexpr uint64_t kImaginary = uint64_t{1} << 63;

  int key_length = 0;
  const uint32_t* origin = nullptr;  // the first element's position, low word first, where it is not 0

  JO_HOST_DEVICE uint64_t Origin() const { return origin ? uint64_t{origin[1]} << 32 | origin[0] : 0; }
};

struct Arrays {
  Array slots[kSlots];
  Noise noise;

  JO_HOST_DEVICE const Array& operator[](int slot) const { return slots[slot]; }
  JO_HOST_DEVICE RandomKey Key(int64_t offset) const {
    return RandomKey::Load(slots[kKeySlot].At<const uint32_t>(offset), noise.key_length);
  }
};

// The result is dense, in the order of the axes.
struct Loop {
  std::vector<LoopAxis> axes;  // outermost first
  Arrays arrays;

  int64_t count() const {
    int64_t count = 1;
    for (const LoopAxis& axis : axes) count *= axis.size;
    return count;
  }

  // Drops axes of size 1, and merges neighbours that every slot steps through as one. At least one axis is left.
  void Collapse() {
    std::vector<LoopAxis> merged;
    for (const LoopAxis& axis : axes) {
      if (axis.size == 1) continue;
      bool nested = !merged.empty();
      for (int slot = 0; nested && slot < kSlots; ++slot) {
        nested = merged.back().strides[slot] == axis.strides[slot] * axis.size;
      }
      if (!nested) merged.emplace_back();
      merged.back().size *= axis.size;
      std::copy_n(axis.strides, kSlots, merged.back().strides);
    }
    axes = merged.empty() ? std::vector<LoopAxis>(1) : merged;
  }

  // An outer axis along which one of the first `inputs` slots lies closer together than along the last, or -1.
  int TransposedAxis(int inputs) const {
    for (int slot = 0; slot < inputs; ++slot) {
      int closest = -1;
      int64_t distance = std::abs(axes.back().strides[slot]);
      for (int axis = static_cast<int>(axes.size()) - 2; axis >= 0; --axis) {
        const int64_t stride = std::abs(axes[axis].strides[slot]);
        if (stride != 0 && stride < distance) closest = axis, distance = stride;
      }
      if (closest >= 0) return closest;
    }
    return -1;
  }
};

}  // namespace jo
