// roi_perspective_transform: each bin is one bilinear sample, at the point where the quad's homography puts it.
// The tangent of an axis is [quads, h, w]: the rate of each point.
#pragma once

#include "csrc/sampling/bilinear.h"
#include "csrc/sampling/perspective/homography.h"

namespace jo {

// The points of one quad. `QuadSampler{}` is void.
template <typename A>
struct QuadSampler {
  struct Motion {
    bool moves;
    const A* rates;  // 1 if there are none

    JO_HOST_DEVICE Sample<A> At(A x, int size, int bin) const {
      return moves ? Sample<A>::Moving(x, size, rates ? rates[bin] : A(1)) : Sample<A>::At(x, size, 1);
    }
  };

  using Point = BilinearPoint<A>;

  Homography<A> homography;
  Box<A> bounds;  // points strictly within are sampled
  Motion y_motion, x_motion;
  int columns;  // that the quad spans; at least 2
  int image, map_height, map_width, bins_across;

  JO_HOST_DEVICE void Differentiate(Axis axis) {
    x_motion.moves |= axis == Axis::kX, y_motion.moves |= axis == Axis::kY;
  }

  JO_HOST_DEVICE Point At(int p, int q) const {
    if (q >= columns) return {};
    const Vector2<A> at = homography(p, q);
    if (!IsWithin(at, bounds)) return {};
    const int bin = p * bins_across + q;
    return {true, y_motion.At(at.y, map_height, bin), x_motion.At(at.x, map_width, bin)};
  }
};

template <typename A>
struct QuadRegion {
  QuadSampler<A> sampler;
  Preimage<A> preimage;

  // The box has one more pixel on its low sides. A point exactly on that pixel gives the next one no weight, but the
  // derivative of that weight is not 0.
  JO_HOST_DEVICE void Focus(Range rows, Range columns) {
    preimage.Focus(sampler.homography, Around<A>({rows.begin - 1, rows.end}, {columns.begin - 1, columns.end}));
  }

  JO_HOST_DEVICE Bins BinsNear(Range rows, Range columns) const {
    const Box<A> box = Intersect(Around<A>(rows, columns), sampler.bounds);
    return box.x1 < box.x2 && box.y1 < box.y2 ? preimage.Of(box) : Bins{};
  }

  template <int kRows, int kColumns>
  JO_HOST_DEVICE void Weights(int p, int q, int i, int j, A (&down)[kRows], A (&across)[kColumns]) const {
    sampler.At(p, q).WeightsFrom(i, j, down, across);
  }
};

// The quads of one batch item.
template <typename A>
struct QuadList {
  const A* quads;
  const int32_t* image_index;
  A scale;

  JO_HOST_DEVICE int ImageOf(int quad) const { return image_index ? image_index[quad] : 0; }
  JO_HOST_DEVICE Quad<A> operator[](int quad) const { return Quad<A>::At(quads, quad, scale); }

  JO_HOST_DEVICE bool MayTouch(int quad, const Window& window) const {
    if (ImageOf(quad) != window.image) return false;
    const Box<A> reach = (*this)[quad].Reach(), box = Around<A>(window.rows, window.columns);
    return (reach.x2 > box.x1) & (reach.x1 < box.x2) & (reach.y2 > box.y1) & (reach.y1 < box.y2);
  }
};

template <typename A>
struct QuadGeometry : RegionGeometry<A, 1> {
  using Region = QuadRegion<A>;

  bool keep_aspect;

  JO_HOST_DEVICE QuadList<A> ListOf(int item) const {
    return {this->regions[item], this->image_index[item], *this->scale[item]};
  }

  JO_HOST_DEVICE QuadSampler<A> SamplerOf(int item, int number) const {
    const QuadList<A> list = ListOf(item);
    const Quad<A> quad = list[number];
    const int image = list.ImageOf(number);
    if (quad.IsVoid() || !this->HasImage(image)) return {};

    const Planes &map = this->maps[0], &bins = this->pooled;
    const int rows = Max(bins.height, 2);
    const int columns = Max(keep_aspect ? Min(quad.ColumnsFor(rows, bins.width), bins.width) : bins.width, 2);
    const auto motion = [&](const Operand<A>& tangent) {
      return typename QuadSampler<A>::Motion{bool(tangent),
                                             tangent ? tangent[item] + int64_t{number} * bins.pixels() : nullptr};
    };
    const Box<A> on_map = {A(-0.5), A(-0.5), map.width - A(0.5), map.height - A(0.5)};
    return {Homography<A>::Onto(quad, rows, columns),
            Intersect(quad.Reach(), on_map),
            motion(this->y_tangent),
            motion(this->x_tangent),
            columns,
            image,
            map.height,
            map.width,
            bins.width};
  }

  JO_HOST_DEVICE Region RegionOf(int item, int number) const {
    const QuadSampler<A> sampler = SamplerOf(item, number);
    const A extent = Max(Max(sampler.bounds.x2, sampler.bounds.y2), A(1));
    return {sampler, {sampler.homography, this->pooled.height, Min(sampler.columns, this->pooled.width), extent}};
  }
};

template <typename T>
struct PerspectiveParams : PoolParams<T, QuadGeometry<Wide<T>>> {
  bool* mask;  // this and the next two are optional together
  Wide<T>* matrices;
  int32_t* columns;

  JO_HOST_DEVICE void Describe(int64_t quad, const QuadSampler<Wide<T>>& sampler) const {
    for (int i = 0; i < 9; ++i) matrices[9 * quad + i] = sampler.homography.m[i / 3][i % 3];
    columns[quad] = sampler.columns;
  }
};

template <typename T>
using PerspectiveGradFeaturesParams = GradFeaturesParams<T, QuadGeometry<Wide<T>>>;
template <typename T>
using PerspectiveGradQuadsParams = GradRegionsParams<T, QuadGeometry<Wide<T>>>;

template <typename T>
void Perspective(const CpuThreads& threads, const PerspectiveParams<T>& params);
template <typename T>
void Perspective(CudaStream stream, const PerspectiveParams<T>& params);
template <typename T>
void PerspectiveGradFeatures(const CpuThreads& threads, const PerspectiveGradFeaturesParams<T>& params);
template <typename T>
void PerspectiveGradFeatures(CudaStream stream, const PerspectiveGradFeaturesParams<T>& params);
template <typename T>
void PerspectiveGradQuads(const CpuThreads& threads, const PerspectiveGradQuadsParams<T>& params);
template <typename T>
void PerspectiveGradQuads(CudaStream stream, const PerspectiveGradQuadsParams<T>& params);

}  // namespace jo
