// The gradients of add, subtract, multiply and divide for one operand or both, in one pass over the cotangent.
//
// Strategy: one gradient is summed over the axes along which its operand was broadcast, and the other, if wanted, is
// stored as it is. Where the sums are too few to occupy the device, each is cut into segments, and a second, small
// pass adds those up.
// Bound: memory.
// Determinism: the order of a sum follows from the shapes and, on the GPU, from which arrays are aligned.
#pragma once

#include "csrc/elementwise/arithmetic.h"
#include "csrc/elementwise/tiling.h"

namespace jo {

struct GradientParams {
  enum { kCotangent, kX, kY };

  // Its sum slot takes a gradient, with stride 0 along the axes summed. Its result slot takes the other or is unused,
  // and so is an operand that no wanted gradient depends on.
  Loop loop;
  Operation operation;
  bool sums_y;      // whether the sum slot is the gradient for y
  Scratch scratch;  // any size will do, but with less there are fewer segments
};

void ArithmeticGradient(const CpuThreads& threads, const GradientParams& params);
void ArithmeticGradient(CudaStream stream, const GradientParams& params);

// In JAX's convention for complex numbers, nothing is conjugated. Division has an instance of its own, because its
// registers would slow the others.
template <typename T, bool kDivides_>
struct Gradients {
  using Value = T;
  static constexpr bool kDivides = kDivides_;
  static constexpr int kInputs = 3;

  Operation operation;
  bool sums_y, both;
  RealOperands real = {};

  template <typename N, typename In>
  JO_HOST_DEVICE void operator()(N count, const In& inputs, T* result, T* terms) const {
    const T *g = inputs[0], *x = inputs[1], *y = inputs[2];
    const auto each = [&](auto for_x, auto for_y) {
      if (both) sums_y ? for_x(result) : for_y(result);
      sums_y ? for_y(terms) : for_x(terms);
    };
    if constexpr (kDivides) {  // -g x / y^2 as two quotients, since the square may overflow
      T scaled[N::kCapacity], quotient[N::kCapacity];
      DivideEach(count, g, y, real.y, scaled);
      if (both || sums_y) DivideEach(count, x, y, real.y, quotient);
      each([&](T* to) { Transform(count, to, [](T a) { return a; }, &scaled[0]); },
           [&](T* to) { Transform(count, to, [](T a, T b) { return -(a * b); }, &scaled[0], &quotient[0]); });
    } else if (operation == Operation::kMultiply) {
      each([&](T* to) { MultiplyEach(count, g, y, real.y, to); },
           [&](T* to) { MultiplyEach(count, g, x, real.x, to); });
    } else {
      const bool negate = operation == Operation::kSubtract;
      each([&](T* to) { Transform(count, to, [](T a) { return a; }, g); },
           [&](T* to) { Transform(count, to, [=](T a) { return negate ? -a : a; }, g); });
    }
  }
};

// A share of each group's members. Segment s writes its sums `s * stride` elements into the sum slot.
struct Segments {
  int count, members;
  int64_t stride;
};

// `Summer` is the platform's part, in gradient.cc or gradient.cu.
template <typename Summer, typename Functor, typename Device>
void SumGradient(const Device& device, Loop loop, Functor functor, Scratch scratch) {
  using T = typename Functor::Value;
  const Array sums = loop.arrays[kSumSlot];
  int64_t size = 1;
  for (const LoopAxis& axis : loop.axes) size *= axis.strides[kSumSlot] ? axis.size : 1;
  if (loop.count() == 0) return Summer::Clear(device, sums.data, size * sums.element.bytes);

  loop.Collapse();
  const auto plan = Summer::template Plan<T>(loop, functor.kInputs);
  const Tiling& tiling = plan.tiling;
  const int64_t wanted = Min<int64_t>(Summer::Tasks() / tiling.groups, scratch.bytes / sizeof(T) / size);
  const int members = CeilDiv(tiling.members, Max<int64_t>(wanted, 1));
  const Segments segments = {CeilDiv(tiling.members, members), members, size};
  if (segments.count > 1) loop.arrays.slots[kSumSlot] = {scratch.data, Element::Of<T>()};
  Summer::Run(device, plan, loop.arrays, segments, functor);
  if (segments.count == 1) return;

  Loop rest = {{{segments.count, {size}}, {size, {1}}}};
  rest.axes[1].strides[kSumSlot] = 1;
  rest.arrays.slots[0] = loop.arrays[kSumSlot], rest.arrays.slots[kSumSlot] = sums;
  SumGradient<Summer>(device, rest, Gradients<T, false>{Operation::kAdd, false, false}, Scratch());
}

template <typename Summer, typename Device>
void RunGradient(const Device& device, const GradientParams& params) {
  const Arrays& arrays = params.loop.arrays;
  WithComputeType(arrays[GradientParams::kCotangent].element, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_integral_v<T>) {
      const auto run = [&](auto functor) { SumGradient<Summer>(device, params.loop, functor, params.scratch); };
      const bool both = arrays[kResultSlot].data != nullptr;
      const RealOperands real = RealOperands::Of(arrays[GradientParams::kX], arrays[GradientParams::kY]);
      if (params.operation == Operation::kDivide) {
        return run(Gradients<T, true>{params.operation, params.sums_y, both, real});
      }
      run(Gradients<T, false>{params.operation, params.sums_y, both, real});
    }
  });
}

}  // namespace jo
