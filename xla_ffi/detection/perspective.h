#pragma once

#include "csrc/detection/perspective.h"
#include "xla_ffi/detection/regions.h"

namespace jo {

struct QuadOperands : RegionReader<QuadOperands> {
  static Call::Shape RegionShape(const Planes& pooled) { return {pooled.count, 4, 2}; }
  static Call::Shape TangentShape(const Planes& pooled) { return {pooled.count, pooled.height, pooled.width}; }

  template <typename A>
  static void Finish(const Call& call, int, QuadGeometry<A>& geometry) {
    geometry.keep_aspect = call.Attribute<bool>("keep_aspect");
  }
};

struct WarpHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    WarpParams<T> params = QuadOperands::Read<WarpParams<T>>(call);
    const Planes& pooled = params.geometry.pooled;
    if (call.Attribute<bool>("described")) {
      params.mask = call.Output<bool>(1, QuadOperands::TangentShape(pooled));
      params.matrices = call.Output<Wide<T>>(2, {pooled.count, 3, 3});
      params.columns = call.Output<int32_t>(3, {pooled.count});
    }
    WarpQuads(context.device(), params);
  }
};

struct WarpSpreadHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    if (call.empty(/*scratch=*/1)) return;
    WarpSpread<T>(context.device(), QuadOperands::Read<WarpSpreadParams<T>>(call));
  }
};

struct WarpSlopesHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    WarpSlopes<T>(context.device(), QuadOperands::Read<WarpSlopeParams<T>>(call));
  }
};

}  // namespace jo
