#pragma once

#include "csrc/elementwise/gradient.h"
#include "xla_ffi/elementwise/loop.h"
#include "xla_ffi/kernel.h"

namespace jo {

template <Operation kOperation>
struct ArithmeticHandler : Untyped {
  enum { kX, kY };

  static void Run(const Context& context, const Call& call) {
    LoopBuilder builder(call);
    const Element result = builder.Output(kResultSlot, 0);
    CheckFits(builder.Input(kX, kX, "x_layout"), result);
    CheckFits(builder.Input(kY, kY, "y_layout"), result);
    if (kOperation == Operation::kDivide && result.is_integer())
      throw std::invalid_argument("a quotient must be inexact");
    Arithmetic(context.device(), builder.loop, kOperation);
  }
};

// The results are the summed gradient, with `both` the other gradient, and scratch.
struct GradientHandler : Untyped {
  static void Run(const Context& context, const Call& call) {
    using P = GradientParams;
    const int64_t code = call.Attribute<int64_t>("operation");
    if (code < 0 || code > static_cast<int>(Operation::kDivide)) throw std::invalid_argument("unknown operation");
    const Operation operation = static_cast<Operation>(code);
    const bool sums_y = call.Attribute<bool>("sums_y"), both = call.Attribute<bool>("both");

    LoopBuilder builder(call);
    const Element computed = builder.DenseInput(P::kCotangent, P::kCotangent);
    if (operation >= Operation::kMultiply && (both || sums_y))
      CheckFits(builder.Input(P::kX, P::kX, "x_layout"), computed);
    if (operation == Operation::kDivide || (operation == Operation::kMultiply && (both || !sums_y))) {
      CheckFits(builder.Input(P::kY, P::kY, "y_layout"), computed);
    }
    CheckGradient(builder.Sums(kSumSlot, 0, Integers(call, "kept")), computed);
    if (both) CheckGradient(builder.Output(kResultSlot, 1), computed);
    ArithmeticGradient(context.device(),
                       {builder.loop, operation, sums_y, call.Workspace(1 + both, /*per_item=*/false)});
  }

  static void CheckGradient(Element gradient, Element computed) {
    if (gradient.is_integer()) throw std::invalid_argument("a gradient must be inexact");
    CheckFits(gradient, computed);
  }
};

}  // namespace jo
