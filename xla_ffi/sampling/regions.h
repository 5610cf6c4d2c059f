// The handler of a region op's three kernels. Each takes its arrays first, the maps as `kMaxLevels` operands of
// which the last may be absent, and then the geometry.
#pragma once

#include "csrc/sampling/regions.h"
#include "xla_ffi/kernel.h"

namespace jo {

inline Call::Shape ShapeOf(const Planes& planes) {
  if (planes.channels_first) return {planes.count, planes.channels, planes.height, planes.width};
  return {planes.count, planes.height, planes.width, planes.channels};
}

// `size(axis)` gives the core shape of an array that `name` calls "map" or "pooled".
template <typename Size>
Planes PlanesOf(const Call& call, const std::string& name, Size size) {
  if (call.Attribute<bool>(name + "_channels_first")) return {size(0), size(2), size(3), size(1), true};
  return {size(0), size(1), size(2), size(3), false};
}

inline Planes InputPlanes(const Call& call, const std::string& name, int operand) {
  return PlanesOf(call, name, [&](int axis) { return call.InputSize(operand, axis); });
}

inline Planes OutputPlanes(const Call& call, const std::string& name, int result) {
  return PlanesOf(call, name, [&](int axis) { return call.OutputSize(result, axis); });
}

// `Params<T>` says which of the three kernels this is. `Op` describes the op, with these static functions:
//   RegionShape(pooled), TangentShape(pooled)   the core shapes of those operands
//   ReadGeometry(call, operand, geometry)       reads what only its own geometry has, from `operand` on
//   Run(context, call, params)                  calls the kernel, with an overload for each kind of params
template <typename Op, template <typename> class Params>
struct RegionHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    Params<BoolAsByte<T>> params = {};
    if (call.empty(ScratchResults(params))) return;
    Fill(call, params);
    Op::Run(context, call, params);
  }

 private:
  // Only the gradient for the features has scratch.
  template <typename T, typename Geometry>
  static int ScratchResults(const GradFeaturesParams<T, Geometry>&) {
    return 1;
  }
  template <typename Other>
  static int ScratchResults(const Other&) {
    return 0;
  }

  template <typename T, typename Geometry>
  static void Fill(const Call& call, PoolParams<T, Geometry>& params) {
    ReadGeometry(call, Geometry::kMaxLevels, OutputPlanes(call, "pooled", 0), InputPlanes, params.geometry);
    ReadMaps(call, params.geometry, params.maps);
    params.pooled = call.Output<Sampled<T>>(0, ShapeOf(params.geometry.pooled));
  }

  template <typename T, typename Geometry>
  static void Fill(const Call& call, GradFeaturesParams<T, Geometry>& params) {
    ReadGeometry(call, 1, InputPlanes(call, "pooled", 0), OutputPlanes, params.geometry);
    params.pooled = call.Input<T>(0, ShapeOf(params.geometry.pooled));
    for (int level = 0; level < params.geometry.levels; ++level)
      params.maps[level] = call.Output<T>(level, ShapeOf(params.geometry.maps[level]), &params.groups[level]);
    params.scratch = call.Workspace(params.geometry.levels, /*per_item=*/false);
  }

  template <typename T, typename Geometry>
  static void Fill(const Call& call, GradRegionsParams<T, Geometry>& params) {
    constexpr int kPooled = Geometry::kMaxLevels;
    ReadGeometry(call, kPooled + 1, InputPlanes(call, "pooled", kPooled), InputPlanes, params.geometry);
    ReadMaps(call, params.geometry, params.maps);
    params.pooled = call.Input<T>(kPooled, ShapeOf(params.geometry.pooled));
    const int64_t axes = call.Attribute<int64_t>("axis");  // 0 for x, 1 for y, and 2 for both
    if (axes < 0 || axes > 2) throw std::invalid_argument("unknown axis");
    for (int i = 0; i <= axes / 2; ++i)
      params.results[axes % 2 + i] = call.Output<Wide<T>>(i, Op::TangentShape(params.geometry.pooled));
  }

  template <typename Geometry>
  static void ReadGeometry(const Call& call, int first, Planes pooled, decltype(InputPlanes) map_planes,
                           Geometry& geometry) {
    using A = typename Geometry::Real;
    enum { kRegions, kScale, kImageIndex, kXTangent, kYTangent, kEnd };
    const int64_t levels = call.Attribute<int64_t>("levels");
    if (levels < 1 || levels > Geometry::kMaxLevels) throw std::invalid_argument("too many or too few levels");
    if (pooled.pixels() <= 0) throw std::invalid_argument("the pooled array must have at least one bin");
    geometry.batch = call.batch(), geometry.levels = levels, geometry.pooled = pooled;
    for (int level = 0; level < levels; ++level) {
      const Planes& map = geometry.maps[level] = map_planes(call, "map", level);
      if (map.channels != pooled.channels || map.count != geometry.maps[0].count)
        throw std::invalid_argument("all arrays must have the same channels, and all levels the same images");
    }
    geometry.regions = call.Input<A>(first + kRegions, Op::RegionShape(pooled));
    geometry.scale = call.Input<A>(first + kScale, {});
    geometry.image_index = call.OptionalInput<int32_t>(first + kImageIndex, {pooled.count});
    geometry.x_tangent = call.OptionalInput<A>(first + kXTangent, Op::TangentShape(pooled));
    geometry.y_tangent = call.OptionalInput<A>(first + kYTangent, Op::TangentShape(pooled));
    Op::ReadGeometry(call, first + kEnd, geometry);
  }

  template <typename T, typename Geometry>
  static void ReadMaps(const Call& call, const Geometry& geometry, MapOperands<T, Geometry>& maps) {
    for (int level = 0; level < geometry.levels; ++level)
      maps.levels[level] = call.MapInput<T>(level, ShapeOf(geometry.maps[level]));
  }
};

}  // namespace jo
