// Sampling a map at points: the three kernels of grid_sample, deformable_attention and deform_conv.
//
// A map is [pixels, heads, channels], and its pixels are those of some levels, end to end. Each head of each query has
// some points, listed level by level. The kernels are the gradients of one sum over queries q, heads m, points k and
// each point's taps:
//
//   weights[q, m, k] * (the tap's weight) * dot(map[the tap's pixel, m], samples[q, m])
//
// Sample gives its gradient for `samples`, which is the op itself. GradMap gives that for the map, and GradPoints those
// for the coordinates and weights. The taps' weights may be derivatives, so the three also give every higher order.
#pragma once

#include "csrc/common/device.h"
#include "csrc/common/floats.h"
#include "csrc/common/planes.h"
#include "csrc/sampling/points/taps.h"

namespace jo::points {

inline constexpr int kMaxLevels = 8;

struct Level {
  int height, width, first_pixel;
  int first_point, end_point;
};

template <typename A>
struct Points {
  Sampler<A> sampler;
  int batch, queries, heads, per_query;
  int pixels, channels;
  bool channels_first;  // the map is then [heads, channels, pixels], and the samples [heads, channels, queries]
  int level_count;
  Level levels[kMaxLevels];
  FloatOperand<A> coordinates;  // [queries, heads, per_query, 2]
  FloatOperand<A> weights;      // [queries, heads, per_query], or null for ones

  JO_HOST_DEVICE bool weighted() const { return weights.whole.data != nullptr; }
  JO_HOST_DEVICE int64_t per_item() const { return int64_t{queries} * heads * per_query; }
  JO_HOST_DEVICE int64_t Index(int query, int head, int point) const {
    return (int64_t{query} * heads + head) * per_query + point;
  }

  JO_HOST_DEVICE Planes map() const { return {1, 1, pixels, heads * channels, channels_first}; }
  JO_HOST_DEVICE Planes samples() const { return {1, 1, queries, heads * channels, channels_first}; }

  // Where a head starts in one of those two.
  JO_HOST_DEVICE int64_t HeadOffset(const Planes& array, int head) const {
    return head * channels * array.channel_stride();
  }
};

template <typename T>
struct SampleParams {
  Points<Wide<T>> points;
  Operand<T> map;
  Sampled<T>* samples;
};

template <typename T>
struct GradPointsParams {
  Points<Wide<T>> points;
  Operand<T> map, samples;
  Wide<T>* grad_coordinates;
  Wide<T>* grad_weights;  // may be null
};

// Channels last only. jax_ops/sampling/points/primitives.py sizes the scratch, which only the GPU uses.
template <typename T>
struct GradMapParams {
  Points<Wide<T>> points;
  Operand<T> samples;
  BatchGroups groups;
  T* map;
  int32_t* table;  // scratch: two numbers for each pixel and head of `map`
  Scratch per_item, per_call;
};

template <typename T>
void Sample(const CpuThreads& threads, const SampleParams<T>& params);
template <typename T>
void Sample(CudaStream stream, const SampleParams<T>& params);

template <typename T>
void GradPoints(const CpuThreads& threads, const GradPointsParams<T>& params);
template <typename T>
void GradPoints(CudaStream stream, const GradPointsParams<T>& params);

template <typename T>
void GradMap(const CpuThreads& threads, const GradMapParams<T>& params);
template <typename T>
void GradMap(CudaStream stream, const GradMapParams<T>& params);

}  // namespace jo::points
