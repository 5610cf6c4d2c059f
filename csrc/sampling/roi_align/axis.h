// Where roi_align samples, and with what weight. Bilinear weights are separable, so each axis is worked out
// alone: the weight of pixel (i, j) in bin (p, q) is that of i in p times that of j in q.
#pragma once

#include "csrc/sampling/bilinear.h"
#include "csrc/sampling/regions.h"

namespace jo {

// One axis of one region: `bins` bins of `samples` points each, on a map that is `size` pixels long.
template <typename A>
class RoiAxis {
 public:
  RoiAxis() = default;  // trivial, for shared memory; `RoiAxis{}` has no samples

  // `low` and `high` are the region's edges in pixels of the map, at most 2^20 in magnitude.
  JO_HOST_DEVICE RoiAxis(A low, A high, int bins, int size, int sampling_ratio, bool aligned)
      : start_rate_(0), bin_rate_(0), bins_(bins), size_(size), differentiated_(false) {
    const A shift = aligned ? A(0.5) : A(0);
    start_ = low - shift;
    const A length = (high - shift) - start_;
    widened_ = !aligned && length < 1;
    bin_ = (widened_ ? A(1) : length) / bins;
    samples_ = sampling_ratio > 0 ? sampling_ratio : Max(static_cast<int>(std::ceil(bin_)), 0);
    share_ = samples_ > 0 ? 1 / A(samples_) : A(0);
  }

  // From here on, weights are their own derivatives as the edges move at these rates.
  JO_HOST_DEVICE void Differentiate(A low_rate, A high_rate) {
    differentiated_ = true;
    start_rate_ = low_rate;
    bin_rate_ = widened_ ? A(0) : (high_rate - low_rate) / bins_;
  }

  JO_HOST_DEVICE int size() const { return size_; }

  // No bin's taps span more pixels. The 4 is two end pixels, plus rounding at coordinates up to 2^20.
  JO_HOST_DEVICE int MaxSpan() const { return Min(static_cast<int>(std::fabs(bin_)) + 4, size_); }
  JO_HOST_DEVICE int MaxTaps() const { return Min(2 * samples_, MaxSpan()); }

  // A bin gives no weight to other pixels. The axis must have samples.
  JO_HOST_DEVICE Range Span(int bin) const {
    const A head = Edge(bin) + Offset(0), tail = Edge(bin) + Offset(samples_ - 1);
    const auto pixel = [&](A x) { return Sample<A>::At(x, size_, 1).pixel; };
    return {pixel(Min(head, tail)), Min(pixel(Max(head, tail)) + 2, size_)};
  }

  // Calls `visit(pixel, weight)` for the taps of a bin: the pixels with a weight other than 0, rising.
  template <typename F>
  JO_HOST_DEVICE void ForEachTap(int bin, F visit) const {
    Sample<A> open = {-2, 0, 0};
    const auto emit = [&](int pixel, A weight) {
      if (weight != 0) visit(pixel, weight);
    };
    ForEachSample(bin, {0, size_}, [&](const Sample<A>& sample) {
      if (sample.pixel != open.pixel) {
        const bool next = sample.pixel == open.pixel + 1;
        emit(open.pixel, open.near);
        if (!next) emit(open.pixel + 1, open.far);
        open = {sample.pixel, next ? open.far : A(0), 0};
      }
      open.near += sample.near, open.far += sample.far;
    });
    emit(open.pixel, open.near);
    emit(open.pixel + 1, open.far);
  }

  // A tap's weight, and the derivatives of that for the region's two edges.
  struct Slopes {
    A weight, low, high;
  };

  // Calls `visit(pixel, slopes)` for the pixels of a bin's points, rising. The axis must not be differentiated.
  template <typename F>
  JO_HOST_DEVICE void ForEachSlope(int bin, F visit) const {
    int pixel = -2;
    Slopes near = {}, far = {};
    const auto emit = [&](int at, const Slopes& slopes) {
      if (slopes.weight != 0 || slopes.low != 0 || slopes.high != 0) visit(at, slopes);
    };
    ForEachPoint(bin, {0, size_}, [&](A x, A bins_before) {
      const Sample<A> sample = Sample<A>::At(x, size_, share_);
      if (sample.pixel != pixel) {
        const bool next = sample.pixel == pixel + 1;
        emit(pixel, near);
        if (!next) emit(pixel + 1, far);
        pixel = sample.pixel, near = next ? far : Slopes{}, far = {};
      }
      const A both = Sample<A>::Moving(x, size_, share_).far, high = widened_ ? A(0) : both * (bins_before / bins_);
      near = {near.weight + sample.near, near.low - (both - high), near.high - high};
      far = {far.weight + sample.far, far.low + (both - high), far.high + high};
    });
    emit(pixel, near);
    emit(pixel + 1, far);
  }

  // The weights in a bin of the `kCount` pixels from `first` on.
  template <int kCount>
  JO_HOST_DEVICE void Weights(int bin, int first, A (&weights)[kCount]) const {
    for (A& weight : weights) weight = 0;
    ForEachSample(bin, {first, first + kCount}, [&](const Sample<A>& sample) {
      for (int i = 0; i < kCount; ++i) weights[i] += sample.WeightOn(first + i);
    });
  }

  // The bins outside this range give no weight to `pixels`.
  JO_HOST_DEVICE Range BinsNear(Range pixels) const {
    if (samples_ == 0) return {0, 0};
    const A head = Offset(0), tail = Offset(samples_ - 1);
    return RunNear(pixels, bins_, [&](int bin) { return Edge(bin) + head; }, [&](int bin) { return Edge(bin) + tail; });
  }

 private:
  JO_HOST_DEVICE A Edge(int bin) const { return start_ + bin * bin_; }
  JO_HOST_DEVICE A Offset(int k) const { return Divide((k + A(0.5)) * bin_, A(samples_), share_); }

  // Points give weight to `pixels` from one pixel away at most, and only points in [-1, size] count at all.
  JO_HOST_DEVICE A Low(Range pixels) const { return pixels.begin - 1; }
  JO_HOST_DEVICE A High(Range pixels) const { return Min(pixels.end, size_); }

  template <typename F>
  JO_HOST_DEVICE static int FirstTrue(int begin, int end, F test) {
    while (begin < end) {
      const int middle = begin + (end - begin) / 2;
      test(middle) ? end = middle : begin = middle + 1;
    }
    return begin;
  }

  // Of `count` stretches, each from `head(i)` to `tail(i)`, those that come near `pixels`. Positions are
  // monotonic even after rounding, so bisection is exact where a closed form would be off by a few.
  template <typename Head, typename Tail>
  JO_HOST_DEVICE Range RunNear(Range pixels, int count, Head head, Tail tail) const {
    const bool backwards = bin_ < 0;
    const A sign = backwards ? -1 : 1, enter = backwards ? -High(pixels) : Low(pixels);
    const A leave = backwards ? -Low(pixels) : High(pixels);
    const int begin = FirstTrue(0, count, [&](int i) { return sign * tail(i) >= enter; });
    return {begin, FirstTrue(begin, count, [&](int i) { return sign * head(i) > leave; })};
  }

  // Calls `visit(x, bins before it)` for a bin's points near `pixels`, by rising position. A huge region costs only
  // what lands there.
  template <typename F>
  JO_HOST_DEVICE void ForEachPoint(int bin, Range pixels, F visit) const {
    constexpr int kFewSamples = 12;  // testing each of these is cheaper than bisecting
    const A edge = Edge(bin);
    const auto position = [&](int k) { return edge + Offset(k); };
    const Range run = samples_ <= kFewSamples ? Range{0, samples_} : RunNear(pixels, samples_, position, position);
    for (int i = 0; i < run.size(); ++i) {
      const int k = bin_ < 0 ? run.end - 1 - i : run.begin + i;
      const A x = position(k);
      if (x < Low(pixels) || x > High(pixels)) continue;
      visit(x, bin + (k + A(0.5)) * share_);
    }
  }

  template <typename F>
  JO_HOST_DEVICE void ForEachSample(int bin, Range pixels, F visit) const {
    ForEachPoint(bin, pixels, [&](A x, A bins_before) {
      if (differentiated_) {
        visit(Sample<A>::Moving(x, size_, (start_rate_ + bins_before * bin_rate_) * share_));
      } else {
        visit(Sample<A>::At(x, size_, share_));
      }
    });
  }

  A start_, bin_, share_, start_rate_, bin_rate_;
  int samples_, bins_, size_;
  bool widened_, differentiated_;
};

}  // namespace jo
