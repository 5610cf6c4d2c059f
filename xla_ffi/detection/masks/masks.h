#pragma once

#include "csrc/detection/masks/crop.h"
#include "csrc/detection/masks/paste.h"
#include "xla_ffi/kernel.h"

namespace jo {
namespace masks {

using BitmapTypes = Types<bool, uint8_t>;

// The limit is MAX_SIDE in jax_ops/detection/masks/operands.py. Far past it, a float32 position could leave the map.
inline int Side(int size) {
  if (size > 1 << 16) throw std::invalid_argument("a side of a mask or image must be at most 65,536");
  return size;
}

// The boxes are operand 0. The maps are operand 1, which has its height on `height_axis`.
template <typename A>
void ReadCanvas(const Call& call, int height_axis, CanvasParams<A>& params) {
  params.batch = call.batch(), params.count = call.InputSize(0, 0);
  params.map_height = Side(call.InputSize(1, height_axis)), params.map_width = Side(call.InputSize(1, height_axis + 1));
  params.height = Side(call.OutputSize(0, 1)), params.width = Side(call.OutputSize(0, 2));
  params.boxes = call.Input<A>(0, {params.count, 4});
  params.result = call.Output<bool>(0, {params.count, params.height, params.width});
}

struct PasteHandler {
  enum { kBoxes, kMasks, kThreshold };

  template <typename A>
  static void Run(const Context& context, const Call& call) {
    PasteParams<A> params;
    ReadCanvas(call, 1, params);
    params.masks = call.FloatInput<A>(kMasks, {params.count, params.map_height, params.map_width});
    params.threshold = call.Input<A>(kThreshold, {});
    DrawMasks(context.device(), params);
  }
};

struct AssembleHandler {
  enum { kBoxes, kPrototypes, kCoefficients };

  template <typename A>
  static void Run(const Context& context, const Call& call) {
    AssembleParams<A> params;
    ReadCanvas(call, 0, params);
    params.channels = call.InputSize(kPrototypes, 2);
    params.prototypes = call.FloatInput<A>(kPrototypes, {params.map_height, params.map_width, params.channels});
    params.coefficients = call.Input<A>(kCoefficients, {params.count, params.channels});
    DrawMasks(context.device(), params);
  }
};

struct CropHandler : Untyped {
  enum { kMasks, kRois, kMatched, kScale };

  static void Run(const Context& context, const Call& call) {
    CropParams params = {};
    RoiGeometry<float>& geometry = params.geometry;
    Planes &map = geometry.maps[0], &bins = geometry.pooled;
    geometry.batch = call.batch(), geometry.levels = 1;
    map = {call.InputSize(kMasks, 0), Side(call.InputSize(kMasks, 1)), Side(call.InputSize(kMasks, 2)), 1, false};
    bins = {call.InputSize(kRois, 0), call.OutputSize(0, 1), call.OutputSize(0, 2), 1, false};
    geometry.regions = call.Input<float>(kRois, {bins.count, 4});
    geometry.image_index = call.Input<int32_t>(kMatched, {bins.count});
    geometry.scale = call.Input<float>(kScale, {});
    geometry.sampling_ratio = static_cast<int>(call.Attribute<int64_t>("sampling_ratio"));
    geometry.aligned = call.Attribute<bool>("aligned");
    params.masks = call.MapInput<uint8_t>(kMasks, {map.count, map.height, map.width});
    params.result = call.Output<float>(0, {bins.count, bins.height, bins.width});
    CropMasks(context.device(), params);
  }
};

}  // namespace masks
}  // namespace jo
