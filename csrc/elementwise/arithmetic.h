// add, subtract, multiply and divide, for integers, floats and complex numbers.
//
// Strategy: an instance for each type that is computed in. Operands are promoted as they are read.
// Bound: memory.
#pragma once

#include "csrc/elementwise/loop.h"

namespace jo {

enum class Operation { kAdd, kSubtract, kMultiply, kDivide };

// The loop has two inputs, both of which promote to the result's type. A quotient's is not an integer.
void Arithmetic(const CpuThreads& threads, const Loop& loop, Operation operation);
void Arithmetic(CudaStream stream, const Loop& loop, Operation operation);

// Which operands are stored as real numbers. In a complex operation they are read with an imaginary part of 0, which
// must go unused: times an infinite part it would give NaN, and added to -0 it would lose the sign.
struct RealOperands {
  bool x = false, y = false;

  static RealOperands Of(const Array& x, const Array& y) { return {!x.element.is_complex(), !y.element.is_complex()}; }
};

template <typename N, typename T>
JO_HOST_DEVICE void AddEach(N count, const T* x, const T* y, T* result) {
  Transform(count, result, [](T a, T b) { return a + b; }, x, y);
}

template <typename N, typename T>
JO_HOST_DEVICE void MultiplyEach(N count, const T* x, const T* y, bool real_y, T* result) {
  if constexpr (kIsComplex<T>) {
    if (real_y) return Transform(count, result, [](T a, T b) { return T{a.re * b.re, a.im * b.re}; }, x, y);
  }
  Transform(count, result, [](T a, T b) { return a * b; }, x, y);
}

// `result` is neither operand.
template <typename N, typename T>
JO_HOST_DEVICE void DivideEach(N count, const T* x, const T* y, bool real_y, T* result) {
  if constexpr (kIsComplex<T>) {
    if (real_y) return Transform(count, result, [](T a, T b) { return T{a.re / b.re, a.im / b.re}; }, x, y);
    Transform(count, result, [](T a, T b) { return QuickQuotient(a, b); }, x, y);
    int unsettled = 0;
    for (int i = 0; i < count.value; ++i) unsettled |= HasNan(result[i]);
    if (!unsettled) return;
    T copies[3][N::kCapacity];  // a GPU thread's values must not leave its registers for the sake of this rare case
    const auto same = [](T z) { return z; };
    Transform(count, copies[0], same, x), Transform(count, copies[1], same, y),
        Transform(count, copies[2], same, result);
    SettleQuotients(count.value, copies[0], copies[1], copies[2]);
    Transform(count, result, same, copies[2]);
  } else {
    Transform(count, result, [](T a, T b) { return a / b; }, x, y);
  }
}

template <typename T>
struct Binary {
  using Value = T;
  static constexpr int kInputs = 2;
  static constexpr bool kRandom = false;

  Operation operation;
  RealOperands real;

  template <typename N, typename In>
  JO_HOST_DEVICE void operator()(N count, const In& inputs, T* result) const {
    const T *x = inputs[0], *y = inputs[1];
    if constexpr (kIsComplex<T>) {  // subtracting a real y needs no case of its own, since -0 - 0 is -0
      const auto add_real = [](T z, T r) { return T{z.re + r.re, z.im}; };
      if (operation == Operation::kAdd && real.y) return Transform(count, result, add_real, x, y);
      if (operation == Operation::kAdd && real.x) return Transform(count, result, add_real, y, x);
      if (operation == Operation::kSubtract && real.x) {
        return Transform(count, result, [](T r, T z) { return T{r.re - z.re, -z.im}; }, x, y);
      }
      if (operation == Operation::kMultiply && real.x) return MultiplyEach(count, y, x, true, result);
    }
    if (operation == Operation::kAdd) return AddEach(count, x, y, result);
    if (operation == Operation::kSubtract) return Transform(count, result, [](T a, T b) { return a - b; }, x, y);
    if constexpr (!std::is_integral_v<T>) {
      if (operation == Operation::kDivide) return DivideEach(count, x, y, real.y, result);
    }
    MultiplyEach(count, x, y, real.y, result);
  }
};

template <typename T>
bool RereadsResult(const Binary<T>& functor) {
  return kIsComplex<T> && functor.operation == Operation::kDivide;
}

template <typename Device>
void RunArithmetic(const Device& device, const Loop& loop, Operation operation) {
  const RealOperands real = RealOperands::Of(loop.arrays[0], loop.arrays[1]);
  WithComputeType(loop.arrays[kResultSlot].element,
                  [&](auto zero) { Map(device, loop, Binary<decltype(zero)>{operation, real}); });
}

}  // namespace jo
