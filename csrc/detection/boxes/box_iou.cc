// box_iou on the CPU.
// Strategy: a task takes a tile of the result, copies its columns' boxes into one array for each coordinate, and
//   vectorises along each row. Most rotated pairs are far apart, so those that are near are listed and measured later.
#include "csrc/detection/boxes/box_iou.h"

#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/detection/boxes/columns_cpu.h"

namespace jo {
namespace {

constexpr int kTile = 256;

template <typename T, typename Measure>
void FillTile(const BoxIouParams<T>& params, Measure overlap, int item, int first_row, int first_column) {
  const int rows = Min(kTile, params.num_a - first_row), columns = Min(kTile, params.num_b - first_column);
  Columns<Box<T>, kTile> boxes, ordered;
  T area[kTile], angle[kTile];
  const T *a = params.a[item], *b = params.b[item];
  for (int j = 0; j < columns; ++j) {
    const MeasuredBox<T> column = overlap.Measure(Box<T>::At(b, first_column + j));
    boxes.Set(j, column.box), ordered.Set(j, column.ordered);
    area[j] = column.area, angle[j] = column.angle;
  }
  for (int i = first_row; i < first_row + rows; ++i) {
    const MeasuredBox<T> row = overlap.Measure(Box<T>::At(a, i));
    T* __restrict out = params.result + (int64_t{item} * params.num_a + i) * params.num_b + first_column;
    for (int j = 0; j < columns; ++j) out[j] = overlap(row, {boxes[j], ordered[j], area[j], angle[j]});
  }
}

// Compilers do not vectorise a loop that reads five numbers at a time, so those are first set apart.
template <typename T>
JO_OUT_OF_LINE void Read(const T* given, int count, Columns<RotatedBox<T>, kTile>& boxes) {
  T numbers[5][kTile];
  for (int i = 0; i < count; ++i) {
    for (int k = 0; k < 5; ++k) numbers[k][i] = given[5 * i + k];
  }
  Vectorized([&, count] {
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const T row[] = {numbers[0][i], numbers[1][i], numbers[2][i], numbers[3][i], numbers[4][i]};
      boxes.Set(i, RotatedBox<T>::At(row, 0));
    }
  });
}

template <typename T>
void FillRotatedTile(const BoxIouParams<T>& params, int item, int first_row, int first_column) {
  const int rows = Min(kTile, params.num_a - first_row), columns = Min(kTile, params.num_b - first_column);
  Columns<RotatedBox<T>, kTile> sides[2];
  Read(params.a[item] + int64_t{5} * first_row, rows, sides[0]);
  Read(params.b[item] + int64_t{5} * first_column, columns, sides[1]);

  constexpr int kBatch = 16;
  const int padded = CeilDiv(columns, kBatch) * kBatch, padded_rows = CeilDiv(rows, kBatch) * kBatch;
  for (int j = columns; j < padded; ++j) sides[1].Set(j, {0, 0, T(NAN)});  // whole vectors, filled with void boxes
  for (int i = rows; i < padded_rows; ++i) sides[0].Set(i, {0, 0, T(NAN)});

  // A bit for each pair. A row has a lane to itself, so nothing is summed across lanes.
  const int words = CeilDiv(columns, 32);
  uint32_t near[kTile / 32][kTile];
  for (int word = 0; word < words; ++word) std::fill_n(near[word], padded_rows, 0);
  for (int j = 0; j < columns; ++j) {
    const RotatedBox<T> column = sides[1][j];
    const uint32_t bit = uint32_t{1} << j % 32;
    for (int i = 0; i < padded_rows; ++i) near[j / 32][i] |= sides[0][i].IsNear(column) ? bit : 0;
  }

  const int64_t stride = params.num_b;
  const bool over_first = params.kind == IouKind::kIoa;
  T* const out = params.result + (int64_t{item} * params.num_a + first_row) * stride + first_column;
  int pairs[2 * kTile], listed = 0;  // a pair is `row * kTile + column`
  for (int i = 0; i < rows; ++i) {
    const RotatedBox<T> row = sides[0][i];
    int count = 0;
    for (int word = 0; word < words; ++word) count += __builtin_popcount(near[word][i]);
    if (3 * count > padded) {  // listing them would cost more than it saves
      T found[kTile];
      for (int j = 0; j < padded; ++j) found[j] = RotatedOverlap(row, sides[1][j], over_first);
      std::copy_n(found, columns, out + i * stride);
    } else {
      std::fill_n(out + i * stride, columns, T(0));
      for (int word = 0; word < words; ++word) {
        for (uint32_t bits = near[word][i]; bits; bits &= bits - 1)
          pairs[listed++] = i * kTile + 32 * word + __builtin_ctz(bits);
      }
    }
    if (listed < kTile && i + 1 < rows) continue;

    for (int first = 0; first < listed; first += kBatch) {
      Columns<RotatedBox<T>, kBatch> a, b;
      T found[kBatch];
      const auto pair = [&](int k) { return static_cast<unsigned>(pairs[Min(first + k, listed - 1)]); };
      for (int k = 0; k < kBatch; ++k) a.Set(k, sides[0][pair(k) / kTile]), b.Set(k, sides[1][pair(k) % kTile]);
      for (int k = 0; k < kBatch; ++k) found[k] = RotatedOverlap(a[k], b[k], over_first);
      for (int k = 0; k < kBatch; ++k) out[pair(k) / kTile * stride + pair(k) % kTile] = found[k];
    }
    listed = 0;
  }
}

}  // namespace

template <typename T>
void BoxIou(const CpuThreads& threads, const BoxIouParams<T>& params) {
  const int64_t down = CeilDiv(params.num_a, kTile), across = CeilDiv(params.num_b, kTile);
  const double cost = Min(params.num_a, kTile) * Min(params.num_b, kTile);
  const auto for_each_tile = [&](auto fill) {
    threads.ParallelFor(params.batch * down * across, cost, [&](int64_t begin, int64_t end) {
      Vectorized([&] {
        for (int64_t tile = begin; tile < end; ++tile) {
          fill(tile / across / down, tile / across % down * kTile, tile % across * kTile);
        }
      });
    });
  };
  if (params.rotated) return for_each_tile([&](auto... tile) { FillRotatedTile(params, tile...); });
  WithOverlap(params, [&](auto overlap) { for_each_tile([&](auto... tile) { FillTile(params, overlap, tile...); }); });
}

template void BoxIou(const CpuThreads&, const BoxIouParams<float>&);
template void BoxIou(const CpuThreads&, const BoxIouParams<double>&);

}  // namespace jo
