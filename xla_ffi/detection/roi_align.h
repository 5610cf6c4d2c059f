// The three region kernels take their arrays first, and then the same five operands of geometry.
#pragma once

#include "csrc/detection/roi_align.h"
#include "xla_ffi/kernel.h"

namespace jo {

inline Call::Shape ShapeOf(const Planes& planes) {
  if (planes.channels_first) return {planes.count, planes.channels, planes.height, planes.width};
  return {planes.count, planes.height, planes.width, planes.channels};
}

// `size(axis)` gives the core shape of the array that `name` calls "map" or "pooled".
template <typename Size>
Planes PlanesOf(const Call& call, const std::string& name, Size size) {
  if (call.Attribute<bool>(name + "_channels_first")) return {size(0), size(2), size(3), size(1), true};
  return {size(0), size(1), size(2), size(3), false};
}

inline Planes InputPlanes(const Call& call, const std::string& name, int operand) {
  return PlanesOf(call, name, [&](int axis) { return call.InputSize(operand, axis); });
}

inline Planes OutputPlanes(const Call& call, const std::string& name) {
  return PlanesOf(call, name, [&](int axis) { return call.OutputSize(0, axis); });
}

template <typename A>
RoiGeometry<A> GeometryOf(const Call& call, int first_operand, Planes map, Planes pooled) {
  enum { kRois, kScale, kImageIndex, kXTangent, kYTangent };
  if (map.channels != pooled.channels || pooled.pixels() <= 0) {
    throw std::invalid_argument("the pooled array must have the map's channels and at least one bin");
  }
  return {call.batch(),
          map,
          pooled,
          static_cast<int>(call.Attribute<int64_t>("sampling_ratio")),
          call.Attribute<bool>("aligned"),
          call.Input<A>(first_operand + kRois, {pooled.count, 4}),
          call.Input<A>(first_operand + kScale, {}),
          call.OptionalInput<int32_t>(first_operand + kImageIndex, {pooled.count}),
          call.OptionalInput<A>(first_operand + kXTangent, {pooled.count, 2}),
          call.OptionalInput<A>(first_operand + kYTangent, {pooled.count, 2})};
}

struct RoiPoolHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    const Planes map = InputPlanes(call, "map", 0), pooled = OutputPlanes(call, "pooled");
    RoiPoolParams<T> params;
    params.geometry = GeometryOf<Wide<T>>(call, 1, map, pooled);
    params.map = call.Input<T>(0, ShapeOf(map));
    params.pooled = call.Output<T>(0, ShapeOf(pooled));
    RoiPool(context.device(), params);
  }
};

struct RoiSpreadHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    const Planes map = OutputPlanes(call, "map"), pooled = InputPlanes(call, "pooled", 0);
    RoiSpreadParams<T> params;
    params.geometry = GeometryOf<Wide<T>>(call, 1, map, pooled);
    params.pooled = call.Input<T>(0, ShapeOf(pooled));
    params.map = call.Output<T>(0, ShapeOf(map), &params.groups);
    RoiSpread(context.device(), params);
  }
};

struct RoiEdgesHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    const Planes map = InputPlanes(call, "map", 0), pooled = InputPlanes(call, "pooled", 1);
    RoiEdgesParams<T> params;
    params.geometry = GeometryOf<Wide<T>>(call, 2, map, pooled);
    params.axis = call.Attribute<int64_t>("axis") == 0 ? Axis::kX : Axis::kY;
    params.map = call.Input<T>(0, ShapeOf(map));
    params.pooled = call.Input<T>(1, ShapeOf(pooled));
    params.edges = call.Output<Wide<T>>(0, {pooled.count, 2});
    RoiEdges(context.device(), params);
  }
};

}  // namespace jo
