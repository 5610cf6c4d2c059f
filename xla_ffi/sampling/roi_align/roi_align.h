#pragma once

#include "csrc/sampling/roi_align/roi_align.h"
#include "xla_ffi/sampling/regions.h"

namespace jo {

struct RoiAlignOp {
  static Call::Shape RegionShape(const Planes& pooled) { return {pooled.count, 4}; }
  static Call::Shape TangentShape(const Planes& pooled) { return {pooled.count, 2}; }

  template <typename A>
  static void ReadGeometry(const Call& call, int operand, RoiGeometry<A>& geometry) {
    geometry.sampling_ratio = static_cast<int>(call.Attribute<int64_t>("sampling_ratio"));
    geometry.aligned = call.Attribute<bool>("aligned");
    geometry.second_level_area = call.OptionalInput<A>(operand, {});
  }

  template <typename T>
  static void Run(const Context& context, const Call&, const RoiAlignParams<T>& params) {
    RoiAlign<T>(context.device(), params);
  }
  template <typename T>
  static void Run(const Context& context, const Call&, const RoiGradFeaturesParams<T>& params) {
    RoiAlignGradFeatures<T>(context.device(), params);
  }
  template <typename T>
  static void Run(const Context& context, const Call&, const RoiGradRoisParams<T>& params) {
    RoiAlignGradRois<T>(context.device(), params);
  }
};

}  // namespace jo
