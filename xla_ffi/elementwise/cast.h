#pragma once

#include "csrc/elementwise/cast_many.h"
#include "xla_ffi/elementwise/loop.h"
#include "xla_ffi/kernel.h"

namespace jo {

inline Rounding RoundingOf(const Call& call) {
  const int64_t rounding = call.Attribute<int64_t>("rounding");
  if (rounding < 0 || rounding > static_cast<int>(Rounding::kStochastic))
    throw std::invalid_argument("unknown rounding");
  return static_cast<Rounding>(rounding);
}

struct CastHandler : Untyped {
  enum { kX, kKey, kOrigin };

  static void Run(const Context& context, const Call& call) {
    const Rounding rounding = RoundingOf(call);
    LoopBuilder builder(call);
    builder.Input(0, kX, "x_layout");
    builder.Output(kResultSlot, 0);
    if (rounding == Rounding::kStochastic) AddNoise(call, builder);
    Cast(context.device(), {builder.loop, rounding, call.Attribute<bool>("saturate")});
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

using LeafTypes = Types<Float8E4M3, Float8E5M2, Float16, BFloat16, float>;

// The operands are the leaves, then their updates if it `adds`, then a key for each if it rounds stochastically.
struct CastManyHandler : Untyped {
  static void Run(const Context& context, const Call& call) {
    const int count = call.results();
    LeafCast cast = {};
    cast.adds = call.Attribute<bool>("adds"), cast.saturate = call.Attribute<bool>("saturate");
    cast.rounding = RoundingOf(call);
    if (cast.rounding == Rounding::kStochastic) {
      const int keys = count * (1 + cast.adds);
      cast.key_length = call.InputSize(keys, 1);
      if (cast.key_length < 1) throw std::invalid_argument("a key must have a word");
      cast.keys = call.Input<uint32_t>(keys, {count, cast.key_length}).data;
    }
    std::vector<Leaf> leaves;
    for (int i = 0; i < count; ++i) {
      const size_t size = call.OutputBuffer(i).element_count();
      const auto data = [&](ffi::AnyBuffer buffer, Element& shared) {
        const Element element = ElementOf(buffer.element_type(), LeafTypes());
        if (i == 0) shared = element;
        if (element == shared && buffer.element_count() == size) return buffer.untyped_data();
        throw std::invalid_argument("leaf " + std::to_string(i) + " has another dtype or size than it should");
      };
      const void* update = cast.adds ? data(call.InputBuffer(count + i), cast.update) : nullptr;
      leaves.push_back({data(call.InputBuffer(i), cast.from), update, data(call.OutputBuffer(i), cast.to),
                        static_cast<int64_t>(size)});
    }
    CastMany(context.device(), cast, leaves);
  }
};

}  // namespace jo
