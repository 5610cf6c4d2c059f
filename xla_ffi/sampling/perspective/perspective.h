#pragma once

#include "csrc/sampling/perspective/perspective.h"
#include "xla_ffi/sampling/regions.h"

namespace jo {

struct PerspectiveOp {
  static Call::Shape RegionShape(const Planes& pooled) { return {pooled.count, 4, 2}; }
  static Call::Shape TangentShape(const Planes& pooled) { return {pooled.count, pooled.height, pooled.width}; }

  template <typename A>
  static void ReadGeometry(const Call& call, int, QuadGeometry<A>& geometry) {
    geometry.keep_aspect = call.Attribute<bool>("keep_aspect");
  }

  template <typename T>
  static void Run(const Context& context, const Call& call, PerspectiveParams<T>& params) {
    const Planes& pooled = params.geometry.pooled;
    if (call.Attribute<bool>("described")) {
      params.mask = call.Output<bool>(1, TangentShape(pooled));
      params.matrices = call.Output<Wide<T>>(2, {pooled.count, 3, 3});
      params.columns = call.Output<int32_t>(3, {pooled.count});
    }
    Perspective(context.device(), params);
  }
  template <typename T>
  static void Run(const Context& context, const Call&, const PerspectiveGradFeaturesParams<T>& params) {
    PerspectiveGradFeatures<T>(context.device(), params);
  }
  template <typename T>
  static void Run(const Context& context, const Call&, const PerspectiveGradQuadsParams<T>& params) {
    PerspectiveGradQuads<T>(context.device(), params);
  }
};

}  // namespace jo
