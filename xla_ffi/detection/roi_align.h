#pragma once

#include "csrc/detection/roi_align.h"
#include "xla_ffi/detection/regions.h"

namespace jo {

struct RoiOperands : RegionReader<RoiOperands> {
  static Call::Shape RegionShape(const Planes& pooled) { return {pooled.count, 4}; }
  static Call::Shape TangentShape(const Planes& pooled) { return {pooled.count, 2}; }

  template <typename A>
  static void Finish(const Call& call, int operand, RoiGeometry<A>& geometry) {
    geometry.sampling_ratio = static_cast<int>(call.Attribute<int64_t>("sampling_ratio"));
    geometry.aligned = call.Attribute<bool>("aligned");
    geometry.second_level_area = call.OptionalInput<A>(operand, {});
  }
};

struct RoiPoolHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    RoiPool<T>(context.device(), RoiOperands::Read<RoiPoolParams<T>>(call));
  }
};

struct RoiSpreadHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    if (call.empty(/*scratch=*/1)) return;
    RoiSpread<T>(context.device(), RoiOperands::Read<RoiSpreadParams<T>>(call));
  }
};

struct RoiEdgesHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    RoiEdges<T>(context.device(), RoiOperands::Read<RoiEdgesParams<T>>(call));
  }
};

}  // namespace jo
