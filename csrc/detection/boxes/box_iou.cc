// box_iou on the CPU.
// Strategy: a task takes a tile of the result, copies its columns' boxes into one array for each coordinate, and
//   vectorises along each row.
#include "csrc/detection/boxes/box_iou.h"

#include "csrc/common/simd.h"

namespace jo {
namespace {

constexpr int kTile = 256;

template <typename T>
struct BoxColumns {
  T x1[kTile], y1[kTile], x2[kTile], y2[kTile];

  void Set(int j, const Box<T>& box) { x1[j] = box.x1, y1[j] = box.y1, x2[j] = box.x2, y2[j] = box.y2; }
  Box<T> operator[](int j) const { return {x1[j], y1[j], x2[j], y2[j]}; }
};

template <typename T, typename Measure>
void FillTile(const BoxIouParams<T>& params, Measure overlap, int item, int first_row, int first_column) {
  const int rows = Min(kTile, params.num_a - first_row), columns = Min(kTile, params.num_b - first_column);
  BoxColumns<T> boxes, ordered;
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

}  // namespace

template <typename T>
void BoxIou(const CpuThreads& threads, const BoxIouParams<T>& params) {
  const int64_t down = CeilDiv(params.num_a, kTile), across = CeilDiv(params.num_b, kTile);
  const double cost = Min(params.num_a, kTile) * Min(params.num_b, kTile);
  WithOverlap(params, [&](auto overlap) {
    threads.ParallelFor(params.batch * down * across, cost, [&](int64_t begin, int64_t end) {
      Vectorized([&] {
        for (int64_t tile = begin; tile < end; ++tile) {
          FillTile(params, overlap, tile / across / down, tile / across % down * kTile, tile % across * kTile);
        }
      });
    });
  });
}

template void BoxIou(const CpuThreads&, const BoxIouParams<float>&);
template void BoxIou(const CpuThreads&, const BoxIouParams<double>&);

}  // namespace jo
