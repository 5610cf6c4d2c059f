#include "csrc/sampling/points/run_cpu.h"

#include "csrc/common/simd.h"

namespace jo::points {
namespace {

// Calls `body` with `value` as a compile-time constant, which must be one of those listed.
template <auto... kValues, typename Value, typename F>
void WithConstant(Value value, const F& body) {
  ((value == kValues ? body(std::integral_constant<Value, kValues>()) : void()), ...);
}

}  // namespace

template <typename A>
void Run<A>::Load(const Points<A>& points, int item, int head) {
  const int64_t first = points.Index(first_query, head, first_point), stride = points.Index(1, 0, 0);
  const auto for_each_entry = [&](const auto& body) {
    if (stride == columns) {
      Vectorized([&, count = size()] {
#pragma omp simd
        for (int i = 0; i < count; ++i) body(i, first + i);
      });
    } else {
      for (int row = 0, i = 0; row < rows; ++row) {
        for (int column = 0; column < columns; ++column) body(i++, first + row * stride + column);
      }
    }
  };
  points.coordinates[item].Visit([&](const auto* from) {
    for_each_entry([this, from](int i, int64_t index) {
      coordinates_[0][i] = Widen(from[2 * index]), coordinates_[1][i] = Widen(from[2 * index + 1]);
    });
  });
  if (!points.weighted()) return for_each_entry([this](int i, int64_t) { factors_[i] = 1; });
  points.weights[item].Visit([&](const auto* from) {
    for_each_entry([this, from](int i, int64_t index) { factors_[i] = Widen(from[index]); });
  });
}

template <typename A>
void Run<A>::Place(const Sampler<A>& sampler, const Level& level) {
  const int count = size();
  const auto place_axis = [&](int number, int size, int half) {
    const auto place = [&](auto mode, auto padding) {
      Vectorized([&] {
        const Sampler<A> local = sampler;  // no store can change a copy, so its fields stay in registers
        const Axis<A> axis(local, number, size, half);
        const A* from = coordinates_[number];
        AxisRun& to = axes_[number];
#pragma GCC ivdep
        for (int i = 0, end = count; i < end; ++i) {
          const AxisTaps<A> taps = axis.Taps(from[i], mode, padding);
          to.pixel[i] = taps.pixel, to.count[i] = taps.count;
          to.weight[0][i] = taps.weight[0], to.weight[1][i] = taps.weight[1];
          to.slope[0][i] = taps.slope[0], to.slope[1][i] = taps.slope[1];
        }
      });
    };
    WithConstant<Padding::kZeros, Padding::kBorder, Padding::kReflection>(sampler.padding, [&](auto padding) {
      WithConstant<Mode::kBilinear, Mode::kNearest, Mode::kBicubic, Mode::kDiscrete>(
          sampler.mode, [&](auto mode) { place(mode, padding); });
    });
  };
  place_axis(0, level.width, square % 2);
  if (square % 2 == 0) place_axis(1, level.height, square / 2);

  Vectorized([this, count, level] {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Square<A> taps = {axes_[0][i], axes_[1][i]};
      pixel[i] = level.first_pixel + taps.Pixel(level.width);
#pragma GCC unroll 4
      for (int tap = 0; tap < 4; ++tap) weight[tap][i] = taps.Weight(tap, factors_[i]);
    }
  });
}

template <typename A>
bool Run<A>::KeepOnly(int begin, int end) {
  int any = 0;
  Vectorized([&, begin, end, count = size(), down = width] {
    int found = 0;
    for (int tap = 0; tap < 4; ++tap) {
#pragma omp simd reduction(| : found)
      for (int i = 0; i < count; ++i) {
        const int at = pixel[i] + tap / 2 * down, inside = (at >= begin) & (at < end);
        weight[tap][i] = inside ? weight[tap][i] : -A(0);
        found |= inside;
      }
    }
    any = found;
  });
  return any;
}

template <typename A>
void Run<A>::Differentiate(const A (&dots)[4][kRunLength], A (&gradient)[3][kRunLength]) const {
  Vectorized([&, count = size()] {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const Square<A> taps = {axes_[0][i], axes_[1][i]};
      const auto found = taps.Differentiate({dots[0][i], dots[1][i], dots[2][i], dots[3][i]}, factors_[i]);
      gradient[0][i] = found.x, gradient[1][i] = found.y, gradient[2][i] = found.factor;
    }
  });
}

template class Run<float>;
template class Run<double>;

}  // namespace jo::points
