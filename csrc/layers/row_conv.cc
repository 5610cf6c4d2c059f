// row_conv on the CPU. Tiles of steps and channels are first copied side by side, which widens them, puts them in
// order of step, and keeps rows that are a power of two apart from sharing a set of the cache.
#include "csrc/layers/row_conv.h"

#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/common/widen_cpu.h"

namespace jo {
namespace {

constexpr int kSteps = 64, kTaps = 32, kTogether = 4;

template <typename T>
constexpr int kWidthOf = 256 / sizeof(Wide<T>);

template <typename T, typename Isa>
class Tile {
  using A = Wide<T>;
  static constexpr int kWidth = kWidthOf<T>;

 public:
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
    const int reach = Min(params_.num_taps, left_);
    if (taps) CopySteps(params_.other[item_], 0, kSteps, other_);
    int tap = 0;
    do {  // padding has no taps in reach, but has a result
      const int count = Clamp(reach - tap, 0, kTaps);
      const int rows = CopySteps(params_.x[item_], tap, kSteps + count - 1, window_);
      if (params_.result) AddToResult(tap, count, rows, tap + count >= reach);
      if (taps) AddToTaps(Row(taps, tap), count, rows);
    } while ((tap += kTaps) < reach);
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
    if (width_ == kWidth) {
      if constexpr (std::is_same_v<V, Float16>) return WidenBlock(Isa(), from, to);
#pragma omp simd
      for (int d = 0; d < kWidth; ++d) to[d] = Widen(from[d]);
      return;
    }
    std::fill_n(to, kWidth, A(0));
#pragma omp simd
    for (int d = 0; d < width_; ++d) to[d] = Widen(from[d]);
  }

  // Returns how many of the steps the sequence has.
  int CopySteps(const T* array, int skip, int count, Line* to) const {
    count = Clamp(left_ - skip, 0, count);
    for (int u = 0; u < count; ++u) CopyRow(array, sequence_.RowOf(first_ + skip + u), to[u]);
    return count;
  }

  // Only a kernel of more than kTaps taps needs the totals.
  void AddToResult(int tap, int count, int rows, bool last) {
    const int steps = Min(kSteps, params_.rows - first_);
    for (int k = 0; k < count; ++k) CopyRow(params_.kernel[item_], tap + k, weights_[k]);
    for (int first = 0; first < steps; first += kTogether) {
      Correlate(window_ + first, rows - first, weights_, count);
      for (int u = first; u < Min(steps, first + kTogether); ++u) {
        if (tap > 0) {
          Add(sums_[u - first], kWidth, totals_[u]);
        } else if (!last) {
          std::copy_n(sums_[u - first], kWidth, totals_[u]);
        }
        if (last) Store(tap > 0 ? totals_[u] : sums_[u - first], u);
      }
    }
  }

  void AddToTaps(A* taps, int count, int rows) {
    for (int first = 0; first < count; first += kTogether) {
      Correlate(window_ + first, rows - first, other_, kSteps);
      for (int k = first; k < Min(count, first + kTogether); ++k)
        Add(sums_[k - first], width_, taps + int64_t{k} * params_.channels);
    }
  }

  static void Add(const A* from, int width, A* to) {
#pragma omp simd
    for (int d = 0; d < width; ++d) to[d] += from[d];
  }

  void Store(const Line& sums, int u) const {
    T* to = Row(params_.ResultOf(item_), sequence_.RowOf(first_ + u));
    PrefetchNext(to);
#pragma omp simd
    for (int d = 0; d < width_; ++d) to[d] = Narrow<T>(sums[d]);
  }

  // sums_[j] = sum of a[i + j] * b[i], over i < count with i + j < rows. Neighbouring sums share their loads.
  void Correlate(const Line* a, int rows, const Line* b, int count) {
    // With arrays, GCC keeps the sums in memory. With the taps unrolled, it runs out of registers.
    typedef A Vector __attribute__((vector_size(simd::kBytes<Isa>), may_alias));
    const auto vectors = [](const Line& line) { return reinterpret_cast<const Vector*>(line); };
    const int shared = Clamp(rows - kTogether + 1, 0, count);
    for (size_t v = 0; v * sizeof(Vector) < sizeof(Line); v += 2) {
      Vector sums[kTogether][2] = {};
      for (int i = 0; i < shared; ++i) {
#pragma GCC unroll 8
        for (int n = 0; n < 2 * kTogether; ++n)
          sums[n / 2][n % 2] += vectors(a[i + n / 2])[v + n % 2] * vectors(b[i])[v + n % 2];
      }
#pragma GCC unroll 8
      for (int n = 0; n < 2 * kTogether; ++n) reinterpret_cast<Vector*>(sums_[n / 2])[v + n % 2] = sums[n / 2][n % 2];
    }
    for (int i = shared; i < Min(count, rows); ++i) {
      for (int j = 0; i + j < rows; ++j) {
#pragma omp simd
        for (int d = 0; d < kWidth; ++d) sums_[j][d] += a[i + j][d] * b[i][d];
      }
    }
  }

  const RowConvParams<T>& params_;
  const Sequence sequence_;
  const int item_, first_, channel_, width_, left_;
  alignas(64) Line window_[kSteps + kTaps - 1], weights_[kTaps], other_[kSteps], sums_[kTogether], totals_[kSteps];
};

}  // namespace

template <typename T>
void RowConv(const CpuThreads& threads, const RowConvParams<T>& params) {
  using A = Wide<T>;
  constexpr int kWidth = kWidthOf<T>;
  const int64_t tiles = CeilDiv(params.rows, kSteps), columns = CeilDiv(params.channels, kWidth);
  const double cost = kSteps * kWidth * (0.5 + 0.03 * params.num_taps);
  if (!params.taps) {
    return threads.ParallelFor(params.batch * tiles * columns, cost, [&](int64_t begin, int64_t end) {
      Vectorized([&](auto isa) {
        for (int64_t i = begin; i < end; ++i) {
          const int item = i / columns / tiles, first = i / columns % tiles * kSteps, channel = i % columns * kWidth;
          Tile<T, decltype(isa)>(params, item, first, channel).Run(nullptr);
        }
      });
    });
  }

  // The slices depend on the sizes alone, so the sums do not depend on the threads.
  const int64_t work = params.groups.members * tiles, size = params.taps_size();
  const int slices = params.CountSlices(Min<int64_t>(CeilDiv(work, 4), CeilDiv<int64_t>(256, columns)));
  const int64_t each = CeilDiv(work, slices), tasks = int64_t{params.groups.groups} * slices * columns;
  threads.ParallelFor(tasks, 2 * cost * each, [&](int64_t begin, int64_t end) {
    Vectorized([&](auto isa) {
      for (int64_t task = begin; task < end; ++task) {
        const int channel = task % columns * kWidth, slice = task / columns % slices, group = task / columns / slices;
        A* sums = params.SumsOf(group, slice, slices);
        for (int64_t at = channel; at < size; at += params.channels)
          std::fill_n(sums + at, Min(kWidth, params.channels - channel), A(0));
        for (int64_t i = slice * each; i < Min(work, (slice + 1) * each); ++i)
          Tile<T, decltype(isa)>(params, params.groups.Item(group, i / tiles), i % tiles * kSteps, channel).Run(sums);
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
