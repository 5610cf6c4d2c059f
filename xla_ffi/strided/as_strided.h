#pragma once

#include "csrc/strided/copy.h"
#include "csrc/strided/overlap_add.h"
#include "xla_ffi/elementwise/loop.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct StridedCopyHandler : Untyped {
  static void Run(const Context& context, const Call& call) {
    LoopBuilder builder(call);
    if (!(builder.Input(0, 0, "x_layout") == builder.Output(kResultSlot, 0))) {
      throw std::invalid_argument("the result must have the operand's dtype");
    }
    StridedCopy(context.device(), builder.loop);
  }
};

struct OverlapAddHandler : Untyped {
  enum { kUpdates, kBase };

  static void Run(const Context& context, const Call& call) {
    const ffi::AnyBuffer result = call.OutputBuffer(0);
    call.CheckWholeBatch(result);
    Call::Shape shape = Integers(call, "shape");
    OverlapAddArrays arrays = {1, FlatLength(call, result)};
    arrays.result = ArrayOf(result);
    Layout layout(call, "x_layout", shape, arrays.length);

    const int64_t batch = CountOf(call.batch_shape());
    bool shared = false;
    const auto read = [&](int operand, int64_t length, Array& array, BatchMap& offset) {
      const ffi::AnyBuffer buffer = call.InputBuffer(operand);
      if (FlatLength(call, buffer) != length) throw std::invalid_argument("a buffer does not match the shape");
      array = ArrayOf(buffer), offset = BatchMap(call.batch_shape(), call.BatchStrides(buffer));
      CheckFits(array.element, arrays.result.element);
      shared |= static_cast<int64_t>(buffer.element_count()) != batch * length;
    };
    read(kUpdates, CountOf(shape), arrays.updates, arrays.updates_offset);
    if (call.Has(kBase)) read(kBase, arrays.length, arrays.base, arrays.base_offset);

    // Items this short would leave most of a tile idle, so the batch becomes one more axis of the layout.
    if (arrays.length < 64 && !shared) {
      shape.insert(shape.begin(), batch), layout.strides.insert(layout.strides.begin(), arrays.length);
      arrays.length *= batch;
    } else {
      arrays.batch = call.batch();
    }
    OverlapAdd(context.device(), arrays, Places(shape, layout.strides, layout.offset));
  }
};

}  // namespace jo
