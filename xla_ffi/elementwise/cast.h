#pragma once

#include "csrc/elementwise/cast.h"
#include "xla_ffi/elementwise/loop.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct CastHandler : Untyped {
  enum { kX, kKey, kOrigin };

  static void Run(const Context& context, const Call& call) {
    const int64_t rounding = call.Attribute<int64_t>("rounding");
    if (rounding < 0 || rounding > static_cast<int>(Rounding::kStochastic))
      throw std::invalid_argument("unknown rounding");
    LoopBuilder builder(call);
    builder.Input(0, kX, "x_layout");
    builder.Output(kResultSlot, 0);
    if (static_cast<Rounding>(rounding) == Rounding::kStochastic) AddNoise(call, builder);
    Cast(context.device(), {builder.loop, static_cast<Rounding>(rounding), call.Attribute<bool>("saturate")});
  }

  // Positions count over the last `item_rank` axes of the whole array. This call has one of `shards[i]` equal parts of
  // batch axis i, and the origin is the position of its first element.
  static void AddNoise(const Call& call, LoopBuilder& builder) {
    Loop& loop = builder.loop;
    const int64_t length = call.Attribute<int64_t>("key_length");
    if (length < 1 || length > 4 || !(builder.Input(kKeySlot, kKey, "key_layout", length) == Element::Of<uint32_t>())) {
      throw std::invalid_argument("a key must be 1 to 4 words of uint32");
    }
    loop.arrays.noise = {static_cast<int>(length), call.OptionalInput<uint32_t>(kOrigin, {2}).data};

    const Call::Shape shards = Integers(call, "shards");
    const int64_t rank = loop.axes.size(), first = Max<int64_t>(rank - call.Attribute<int64_t>("item_rank"), 0);
    int64_t stride = 1;
    for (int64_t axis = rank - 1; axis >= first; --axis) {
      loop.axes[axis].strides[kPositionSlot] = stride;
      stride = CountOf({stride, loop.axes[axis].size, static_cast<size_t>(axis) < shards.size() ? shards[axis] : 1});
    }
  }
};

}  // namespace jo
