#pragma once

#include "csrc/detection/boxes/box_iou.h"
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

}  // namespace jo
