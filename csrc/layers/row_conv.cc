// row_conv on the CPU. Tiles of steps and channels are first copied side by side, which widens them, puts them in
// order of step, and keeps rows that are a power of two apart from sharing a set of the cache.
#include "csrc/layers/row_conv.h"

#include <algorithm>

#include "csrc/common/simd.h"

namespace jo {
namespace {

constexpr int kSteps = 64, kTaps = 32, kTogether = 4;

template <typename T>
class Tile {
  using A = Wide<T>;

 public:
  static constexpr int kWidth = 256 / sizeof(A);

  Tile(const RowConvParams<T>& params, int item, int first, int channel)
      : params_(params),
        sequence_(params.SequenceOf(item)),
        item_(item),
        first_(first),
        channel_(channel),
        width_(Min(kWidth, params.channels - channel)),
        left_(sequence_.length - first) {}

  // Writes the result if there is one, and adds to `taps` if it is not null.
  void Run(A* taps) {
    const int steps = Min(kSteps, params_.rows - first_);
    if (params_.result) std::fill_n(&totals_[0][0], steps * kWidth, A(0));
    if (taps) CopySteps(params_.other[item_], 0, kSteps, other_);
    for (int tap = 0; tap < Min(params_.num_taps, left_); tap += kTaps) {
      const int count = Min(kTaps, params_.num_taps - tap), left = left_ - tap;
      CopySteps(params_.x[item_], tap, kSteps + count - 1, window_);
      if (params_.result) {
        for (int k = 0; k < count; ++k) CopyRow(params_.kernel[item_], tap + k, weights_[k]);
        int u = 0;
        for (; u + kTogether <= Min(steps, left - count + 1); u += kTogether) AddTogether(u, count);
        for (; u < Min(steps, left); ++u) AddProducts(window_ + u, weights_, Min(count, left - u), totals_[u], kWidth);
      }
      for (int k = 0; taps && k < Min(count, left); ++k)
        AddProducts(window_ + k, other_, Min(kSteps, left - k), Row(taps, tap + k), width_);
    }
    for (int u = 0; params_.result && u < steps; ++u) {
      T* to = Row(params_.ResultOf(item_), sequence_.RowOf(first_ + u));
      PrefetchNext(to);
#pragma omp simd
      for (int d = 0; d < width_; ++d) to[d] = Narrow<T>(totals_[u][d]);
    }
  }

 private:
  using Line = A[kWidth];

  template <typename V>
  V* Row(V* array, int row) const {
    return array + int64_t{row} * params_.channels + channel_;
  }

  // The next tile has the next channels of the same rows, which are too far apart for the CPU to foresee.
  template <typename V>
  void PrefetchNext(const V* row) const {
    Prefetch(row, kWidth * sizeof(V), Clamp(params_.channels - channel_ - kWidth, 0, kWidth) * sizeof(V));
  }

  template <typename V>
  void CopyRow(const V* array, int row, Line& to) const {
    const V* from = Row(array, row);
    PrefetchNext(from);
    if (width_ < kWidth) std::fill_n(to, kWidth, A(0));
#pragma omp simd
    for (int d = 0; d < width_; ++d) to[d] = Widen(from[d]);
  }

  void CopySteps(const T* array, int skip, int count, Line* to) const {
    for (int u = 0; u < Min(count, left_ - skip); ++u) CopyRow(array, sequence_.RowOf(first_ + skip + u), to[u]);
  }

  static void AddProducts(const Line* a, const Line* b, int count, A* to, int width) {
    Line sums = {};
    for (int i = 0; i < count; ++i) {
#pragma omp simd simdlen(kWidth)
      for (int d = 0; d < kWidth; ++d) sums[d] += a[i][d] * b[i][d];
    }
#pragma omp simd
    for (int d = 0; d < width; ++d) to[d] += sums[d];
  }

  // As AddProducts, for neighbouring steps that have all their taps, and so can share the loads of the weights.
  void AddTogether(int u, int count) {
    typedef A Vector __attribute__((vector_size(32), may_alias));  // with arrays, GCC keeps the sums in memory
    const auto vectors = [](Line& line) { return reinterpret_cast<Vector*>(line); };
    for (size_t v = 0; v * sizeof(Vector) < sizeof(Line); v += 2) {
      Vector sums[kTogether][2] = {};
      for (int k = 0; k < count; ++k) {
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kTogether; ++i)
          sums[i / 2][i % 2] += vectors(window_[u + i / 2 + k])[v + i % 2] * vectors(weights_[k])[v + i % 2];
      }
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kTogether; ++i) vectors(totals_[u + i / 2])[v + i % 2] += sums[i / 2][i % 2];
    }
  }

  const RowConvParams<T>& params_;
  const Sequence sequence_;
  const int item_, first_, channel_, width_, left_;
  alignas(64) Line window_[kSteps + kTaps - 1], weights_[kTaps], other_[kSteps], totals_[kSteps];
};

}  // namespace

template <typename T>
void RowConv(const CpuThreads& threads, const RowConvParams<T>& params) {
  using A = Wide<T>;
  constexpr int kWidth = Tile<T>::kWidth;
  const int64_t tiles = CeilDiv(params.rows, kSteps), columns = CeilDiv(params.channels, kWidth);
  const double cost = kSteps * kWidth * (0.5 + 0.03 * params.num_taps);
  if (!params.taps) {
    return threads.ParallelFor(params.batch * tiles * columns, cost, [&](int64_t begin, int64_t end) {
      Vectorized([&] {
        for (int64_t i = begin; i < end; ++i)
          Tile<T>(params, i / columns / tiles, i / columns % tiles * kSteps, i % columns * kWidth).Run(nullptr);
      });
    });
  }

  // The slices depend on the sizes alone, so the sums do not depend on the threads.
  const int64_t work = params.groups.members * tiles, size = params.taps_size();
  const int slices = params.CountSlices(Min<int64_t>(CeilDiv(work, 4), CeilDiv<int64_t>(256, columns)));
  const int64_t each = CeilDiv(work, slices), tasks = int64_t{params.groups.groups} * slices * columns;
  threads.ParallelFor(tasks, 2 * cost * each, [&](int64_t begin, int64_t end) {
    Vectorized([&] {
      for (int64_t task = begin; task < end; ++task) {
        const int channel = task % columns * kWidth, slice = task / columns % slices, group = task / columns / slices;
        A* sums = params.SumsOf(group, slice, slices);
        for (int64_t at = channel; at < size; at += params.channels)
          std::fill_n(sums + at, Min(kWidth, params.channels - channel), A(0));
        for (int64_t i = slice * each; i < Min(work, (slice + 1) * each); ++i)
          Tile<T>(params, params.groups.Item(group, i / tiles), i % tiles * kSteps, channel).Run(sums);
      }
    });
  });
  for (int group = 0; slices > 1 && group < params.groups.groups; ++group) {
    A* total = std::copy_n(params.SumsOf(group, 0, slices), size, params.taps + group * size) - size;
    for (int slice = 1; slice < slices; ++slice)
      std::transform(total, total + size, params.SumsOf(group, slice, slices), total, std::plus<A>());
  }
}

JO_INSTANTIATE_FOR_FLOATS(RowConv, const CpuThreads&, RowConvParams);

}  // namespace jo
