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
    params.a = call.Input<T>(kA, {params.num_a, 4});
    params.b = call.Input<T>(kB, {params.num_b, 4});
    params.result = call.Output<T>(0, {params.num_a, params.num_b});
    BoxIou(context.device(), params);
  }
};

}  // namespace jo
