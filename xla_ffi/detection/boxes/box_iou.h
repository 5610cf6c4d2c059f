#pragma once

#include "csrc/detection/boxes/box_iou_grad.h"
#include "xla_ffi/kernel.h"

namespace jo {

struct BoxIouHandler {
  enum { kA, kB };

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    BoxIouParams<T> params;
    params.batch = call.batch();
    params.num_a = call.InputSize(kA, 0);
    params.num_b = call.InputSize(kB, 0);
    params.kind = static_cast<IouKind>(call.Attribute<int64_t>("kind"));
    params.offset = call.Attribute<bool>("pixel_offset");
    params.rotated = call.AttributeOr("rotated", false);
    if (params.rotated && params.kind != IouKind::kIou && params.kind != IouKind::kIoa) {
      throw std::invalid_argument("unknown kind of IoU");
    }
    params.a = call.Input<T>(kA, {params.num_a, params.rotated ? 5 : 4});
    params.b = call.Input<T>(kB, {params.num_b, params.rotated ? 5 : 4});
    params.result = call.Output<T>(0, {params.num_a, params.num_b});
    BoxIou(context.device(), params);
  }
};

struct BoxIouGradHandler {
  enum { kA, kB, kCotangent };

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    BoxIouGradParams<T> params;
    params.batch = call.batch();
    params.own_is_first = call.Attribute<bool>("for_a");
    const int own = params.own_is_first ? kA : kB, others = params.own_is_first ? kB : kA;
    params.num_own = call.InputSize(own, 0), params.num_others = call.InputSize(others, 0);
    params.parts = call.OutputSize(0, 0);
    params.kind = static_cast<IouKind>(call.Attribute<int64_t>("kind"));
    params.offset = call.Attribute<bool>("pixel_offset");
    params.own = call.Input<T>(own, {params.num_own, 4});
    params.others = call.Input<T>(others, {params.num_others, 4});
    params.cotangent = call.Input<T>(kCotangent, {call.InputSize(kA, 0), call.InputSize(kB, 0)});
    params.result = call.Output<T>(0, {params.parts, params.num_own, 4});
    BoxIouGrad(context.device(), params);
  }
};

}  // namespace jo
