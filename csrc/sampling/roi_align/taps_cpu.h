// A roi's taps as tables, and the weighted sums of the pixels that they name.
#pragma once

#include <vector>

#include "csrc/sampling/lanes_cpu.h"
#include "csrc/sampling/roi_align/axis.h"

namespace jo {

// The taps of some bins of one axis. With `RoiAxis<A>::Slopes` for `Weight`, they also have their derivatives.
template <typename A, typename Weight = A>
class TapTable {
 public:
  struct Tap {
    int pixel;
    Weight weight;
  };
  struct Taps {
    const Tap *first, *last;
    const Tap* begin() const { return first; }
    const Tap* end() const { return last; }
  };

  JO_OUT_OF_LINE void Build(const RoiAxis<A>& axis, Range bins) {
    first_bin_ = bins.begin;
    taps_.clear();
    starts_.assign(1, 0);
    for (int bin = bins.begin; bin < bins.end; ++bin) {
      const auto add = [&](int pixel, const Weight& weight) { taps_.push_back({pixel, weight}); };
      if constexpr (std::is_same_v<Weight, A>) {
        axis.ForEachTap(bin, add);
      } else {
        axis.ForEachSlope(bin, add);
      }
      starts_.push_back(taps_.size());
    }
  }

  Taps operator[](int bin) const {
    return {taps_.data() + starts_[bin - first_bin_], taps_.data() + starts_[bin - first_bin_ + 1]};
  }

  // Fills `runs` with the stretches of pixels that have a tap, joined across gaps of up to `gap`, and returns the
  // range that holds them all.
  JO_OUT_OF_LINE Range FindRuns(std::vector<Range>& runs, int gap) {
    runs.clear();
    if (taps_.empty()) return {0, 0};
    Range span = {INT32_MAX, 0};
    for (const Tap& tap : taps_) span = {Min(span.begin, tap.pixel), Max(span.end, tap.pixel + 1)};
    tapped_.assign(span.size(), false);
    for (const Tap& tap : taps_) tapped_[tap.pixel - span.begin] = true;
    for (int pixel = span.begin; pixel < span.end; ++pixel) {
      if (!tapped_[pixel - span.begin]) continue;
      if (runs.empty() || pixel - runs.back().end > gap) runs.push_back({pixel, pixel});
      runs.back().end = pixel + 1;
    }
    return span;
  }

 private:
  std::vector<Tap> taps_;
  std::vector<size_t> starts_;
  std::vector<char> tapped_;
  int first_bin_ = 0;
};

// Calls `use(first, sums)` with the sums over taps of `weight * data[(pixel - origin) * stride + first + i]`, for i
// below kSize.
template <typename A, int kSize, typename Isa, typename T, typename F>
void BlendBlock(Isa isa, typename TapTable<A>::Taps taps, const T* data, int origin, int64_t stride, int64_t first,
                F use) {
  A sums[kSize] = {};
  for (const auto tap : taps) AddWidened(isa, data + (tap.pixel - origin) * stride + first, tap.weight, sums);
  use(first, sums);
}

// Does that for blocks that cover [0, count).
template <typename A, typename Isa, typename T, typename F>
void Blend(Isa isa, typename TapTable<A>::Taps taps, const T* data, int origin, int64_t stride, int64_t count, F use) {
  ForEachBlock(count,
               [&](int64_t first, auto size) { BlendBlock<A, size>(isa, taps, data, origin, stride, first, use); });
}

}  // namespace jo
