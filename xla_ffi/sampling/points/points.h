// A map is [height, width, heads, channels] and the samples are [queries, heads, channels]. With `channels_first` they
// are [heads, channels, height, width] and [heads, channels, queries]. The attribute `levels`, if there is one, has a
// height, a width and a number of points for each level in the map's pixels. Otherwise the map is one level.
#pragma once

#include "csrc/sampling/points/points.h"
#include "xla_ffi/kernel.h"

namespace jo::points {

// What the three handlers read alike. `map_size` gives the size of an axis of the map.
template <typename A>
class PointsCall {
 public:
  template <typename F>
  PointsCall(const Call& call, int coordinates, const F& map_size) {
    const bool first = points.channels_first = call.Attribute<bool>("channels_first");
    height_ = map_size(first ? 2 : 0), width_ = map_size(first ? 3 : 1);
    points.batch = call.batch();
    points.queries = call.InputSize(coordinates, 0);
    points.heads = call.InputSize(coordinates, 1);
    points.per_query = call.InputSize(coordinates, 2);
    points.channels = map_size(first ? 1 : 3);
    points.pixels = Below(int64_t{height_} * width_, kMostCount + 1, "the number of pixels");
    Below(points.per_item(), kMostCount + 1, "the number of points");
    points.coordinates = call.FloatInput<A>(coordinates, coordinates_shape());
    if (call.Has(coordinates + 1)) points.weights = call.FloatInput<A>(coordinates + 1, weights_shape());

    const auto number = [&](const char* name, int end) { return Below(call.Attribute<int64_t>(name), end, name); };
    points.sampler =
        Sampler<A>::Make(Mode(number("mode", 4)), Padding(number("padding", 3)), Coordinates(number("coordinates", 3)),
                         call.Attribute<bool>("align_corners"), {number("order_x", 4), number("order_y", 4)});
    ReadLevels(call);
  }

  Call::Shape coordinates_shape() const { return {points.queries, points.heads, points.per_query, 2}; }
  Call::Shape weights_shape() const { return {points.queries, points.heads, points.per_query}; }
  Call::Shape map_shape() const {
    if (points.channels_first) return {points.heads, points.channels, height_, width_};
    return {height_, width_, points.heads, points.channels};
  }
  Call::Shape samples_shape() const {
    if (points.channels_first) return {points.heads, points.channels, points.queries};
    return {points.queries, points.heads, points.channels};
  }

  Points<A> points = {};

 private:
  static constexpr int kMostCount = 1 << 30, kLongestSide = 1 << 24;

  static int Below(int64_t value, int64_t end, const char* what) {
    if (value >= 0 && value < end) return value;
    throw std::invalid_argument(std::string(what) + " is out of range: " + std::to_string(value));
  }

  void ReadLevels(const Call& call) {
    const int64_t whole[] = {height_, width_, points.per_query};
    using Numbers = ffi::Span<const int64_t>;
    const Numbers numbers = call.HasAttribute("levels") ? call.Attribute<Numbers>("levels") : Numbers(whole, 3);
    points.level_count = Below(numbers.size() / 3, kMaxLevels + 1, "the number of levels");
    int pixels = 0, listed = 0;
    for (int i = 0; i < points.level_count; ++i) {
      const int height = Below(numbers[3 * i], kLongestSide + 1, "a level's height");
      const int width = Below(numbers[3 * i + 1], kLongestSide + 1, "a level's width");
      const int count = Below(numbers[3 * i + 2], points.per_query - listed + 1, "a level's number of points");
      points.levels[i] = {height, width, pixels, listed, listed + count};
      pixels += Below(int64_t{height} * width, points.pixels - pixels + 1, "a level's number of pixels");
      listed += count;
    }
    if (pixels != points.pixels || listed != points.per_query) {
      throw std::invalid_argument("the levels must hold all of the pixels and points");
    }
  }

  int height_, width_;
};

struct SampleHandler {
  enum { kMap, kCoordinates, kWeights };

  template <typename Given>
  static void Run(const Context& context, const Call& call) {
    using T = BoolAsByte<Given>;
    const PointsCall<Wide<T>> read(call, kCoordinates, [&](int axis) { return call.InputSize(kMap, axis); });
    Sample(context.device(), SampleParams<T>{read.points, call.MapInput<T>(kMap, read.map_shape()),
                                             call.Output<Sampled<T>>(0, read.samples_shape())});
  }
};

struct GradPointsHandler {
  enum { kMap, kSamples, kCoordinates, kWeights };

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    using A = Wide<T>;
    const PointsCall<A> read(call, kCoordinates, [&](int axis) { return call.InputSize(kMap, axis); });
    GradPointsParams<T> params = {read.points, call.Input<T>(kMap, read.map_shape()),
                                  call.Input<T>(kSamples, read.samples_shape()),
                                  call.Output<A>(0, read.coordinates_shape()), nullptr};
    if (call.Attribute<bool>("for_weights")) params.grad_weights = call.Output<A>(1, read.weights_shape());
    GradPoints(context.device(), params);
  }
};

struct GradMapHandler {
  enum { kSamples, kCoordinates, kWeights };
  enum { kMap, kTable, kItemScratch, kCallScratch };

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    if (call.empty(/*scratch=*/3)) return;
    const PointsCall<Wide<T>> read(call, kCoordinates, [&](int axis) { return call.OutputSize(kMap, axis); });
    if (read.points.channels_first) throw std::invalid_argument("the channels must come last");
    GradMapParams<T> params = {read.points, call.Input<T>(kSamples, read.samples_shape())};
    BatchGroups tables;
    params.map = call.Output<T>(kMap, read.map_shape(), &params.groups);
    params.table = call.Output<int32_t>(kTable, {read.points.heads, read.points.pixels, 2}, &tables);
    if (tables.groups != params.groups.groups) throw std::invalid_argument("each map needs a table");
    params.per_item = call.Workspace(kItemScratch);
    params.per_call = call.Workspace(kCallScratch, /*per_item=*/false);
    GradMap(context.device(), params);
  }
};

}  // namespace jo::points
