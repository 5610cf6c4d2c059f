#include "csrc/sampling/points/run_cpu.h"

#include <algorithm>
#include <utility>

#include "csrc/common/simd.h"

namespace jo::points {
namespace {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with `value` as a compile-time constant, if it is one of those listed.
template <auto... kValues, typename Value, typename F>
void WithConstant(Value value, const F& body) {
  ((value == kValues ? body(Constant<kValues>()) : void()), ...);
}

// A loop over this many entries needs no code for a remainder. Those past the run's end hold earlier points or zeros.
int WholeVectors(int count) { return (count + 15) & ~15; }

}  // namespace

template <typename A>
void Run<A>::FindLevels() {
  if (std::exchange(levels_found_from_, first_point) == first_point) return;
  const Level* level = points_.levels;
  for (int column = 0; column < columns; ++column) {
    while (first_point + column >= level->end_point) ++level;
    for (int i = column; i < kRunLength; i += columns) {
      axes_[0].size[i] = level->width, axes_[1].size[i] = level->height, first_pixels_[i] = level->first_pixel;
    }
  }
  if (!points_.weighted()) std::fill_n(factors_, kRunLength, A(1));
}

template <typename A>
void Run<A>::Load(int item, int head) {
  const int64_t first = points_.Index(first_query, head, first_point), stride = points_.Index(1, 0, 0);
  const int stretches = stride == columns ? 1 : rows, length = size() / stretches;
  // `from` has `numbers` values a point. A processor would not by itself fetch stretches that lie so far apart.
  const auto for_each_entry = [&](const auto* from, auto numbers, const auto& body) {
    const auto loop = [=] {
      for (int stretch = 0; stretch < stretches; ++stretch) {
        const auto* own = from + numbers * (first + stretch * stride);
        if (stretches > 1) Prefetch(own, stretches * stride * numbers * sizeof(*own), length * numbers * sizeof(*own));
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) body(stretch * length + i, own + numbers * i);
      }
    };
    if constexpr (std::is_same_v<decltype(from), const A*>) {
      Vectorized(loop);
    } else {
      loop();
    }
  };
  points_.coordinates[item].Visit([&](const auto* from) {
    for_each_entry(from, Constant<2>(), [this](int64_t i, const auto* pair) {
      axes_[0].coordinate[i] = Widen(pair[0]), axes_[1].coordinate[i] = Widen(pair[1]);
    });
  });
  if (!points_.weighted()) return;
  points_.weights[item].Visit([&](const auto* from) {
    for_each_entry(from, Constant<1>(), [this](int64_t i, const auto* weight) { factors_[i] = Widen(*weight); });
  });
}

template <typename A>
void Run<A>::Place() {
  const Sampler<A>& sampler = points_.sampler;
  const auto place = [&](auto mode, auto padding) {
    Vectorized([&, count = WholeVectors(size())] {
      // A bicubic point's second and fourth squares have the rows of the square before.
      for (int number = 0; number < 2 - square % 2; ++number) {
        const Axis<A> axis(sampler, number, square >> number & 1);
        AxisRun& to = axes_[number];
#pragma GCC ivdep
        for (int i = 0; i < count; ++i) {
          const AxisTaps<A> taps = axis.Taps(to.coordinate[i], to.size[i], mode, padding);
          to.pixel[i] = taps.pixel, to.count[i] = taps.count;
          to.weight[0][i] = taps.weight[0], to.weight[1][i] = taps.weight[1];
          to.slope[0][i] = taps.slope[0], to.slope[1][i] = taps.slope[1];
        }
      }
    });
  };
  if (sampler.mode == Mode::kDiscrete) place(Constant<Mode::kDiscrete>(), Constant<Padding::kBorder>());
  WithConstant<Padding::kZeros, Padding::kBorder, Padding::kReflection>(sampler.padding, [&](auto padding) {
    WithConstant<Mode::kBilinear, Mode::kNearest, Mode::kBicubic>(sampler.mode,
                                                                  [&](auto mode) { place(mode, padding); });
  });

  Vectorized([this, count = WholeVectors(size())] {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Square<A> taps = {axes_[0][i], axes_[1][i]};
      const int width = axes_[0].size[i];
      top[i] = first_pixels_[i] + taps.Pixel(width), bottom[i] = top[i] + width, kept[i] = taps.kept();
#pragma GCC unroll 4
      for (int tap = 0; tap < 4; ++tap) weight[tap][i] = taps.Weight(tap, factors_[i]);
    }
  });
}

template <typename A>
bool Run<A>::KeepOnly(int begin, int end) {
  int any = 0;
  Vectorized([&, begin, end, count = size()] {
    const auto inside = [&](int pixel) { return (pixel >= begin) & (pixel < end); };
    int found = 0;
#pragma omp simd reduction(| : found)
    for (int i = 0; i < count; ++i) {
      kept[i] &= (inside(top[i]) ? 0b0011 : 0) | (inside(bottom[i]) ? 0b1100 : 0);
      found |= kept[i];
    }
    any = found;
  });
  return any;
}

template <typename A>
void Run<A>::Differentiate(const Dots<A>& dots, A (&gradient)[3][kRunLength]) const {
  Vectorized([&, count = size()] {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Square<A> taps = {axes_[0][i], axes_[1][i]};
      const auto dot = [&](int tap) {
        return (dots[tap][i][0] + dots[tap][i][2]) + (dots[tap][i][1] + dots[tap][i][3]);
      };
      const auto found = taps.Differentiate({dot(0), dot(1), dot(2), dot(3)}, factors_[i]);
      gradient[0][i] = found.x, gradient[1][i] = found.y, gradient[2][i] = found.factor;
    }
  });
}

template class Run<float>;
template class Run<double>;

}  // namespace jo::points
