#pragma once

#include "csrc/sampling/roi_align/rotated.h"
#include "xla_ffi/sampling/regions.h"

namespace jo {

template <bool kRotated>
struct RoiAlignOp {
  static Call::Shape RegionShape(const Planes& pooled) { return {pooled.count, kRotated ? 5 : 4}; }
  static Call::Shape TangentShape(const Planes& pooled) { return {pooled.count, kRotated ? 3 : 2}; }

  template <typename A>
  static void ReadGeometry(const Call& call, int operand, PyramidGeometry<A>& geometry) {
    geometry.sampling_ratio = static_cast<int>(call.Attribute<int64_t>("sampling_ratio"));
    geometry.aligned = call.Attribute<bool>("aligned");
    geometry.second_level_area = call.OptionalInput<A>(operand, {});
    const int64_t longest = Max(geometry.pooled.height, geometry.pooled.width);
    if (kRotated && longest * Max(geometry.sampling_ratio, 1) > kMostRotatedSamples) {
      throw std::invalid_argument("a side of a rotated roi has too many samples");
    }
  }

  template <typename T, typename Geometry>
  static void Run(const Context& context, const Call&, const PoolParams<T, Geometry>& params) {
    RoiAlign<T>(context.device(), params);
  }
  template <typename T, typename Geometry>
  static void Run(const Context& context, const Call&, const GradFeaturesParams<T, Geometry>& params) {
    RoiAlignGradFeatures<T>(context.device(), params);
  }
  template <typename T, typename Geometry>
  static void Run(const Context& context, const Call&, const GradRegionsParams<T, Geometry>& params) {
    RoiAlignGradRois<T>(context.device(), params);
  }
};

}  // namespace jo
