// box_iou_grad on the CPU.
// Strategy: a task takes a few boxes of its own set, one in each lane of a vector, and walks through part of the other.
// Determinism: a lane sums a box's gradient in the order of the other set.
#include "csrc/detection/boxes/box_iou_grad.h"

#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"
#include "csrc/detection/boxes/columns_cpu.h"

namespace jo {
namespace {

constexpr int kTile = 32, kRun = 64;  // boxes of the own set, and of the other, whose cotangents are copied together

template <typename T, typename Measure>
void SumTile(const BoxIouGradParams<T>& params, const Measure overlap, int item, int part, int first) {
  const int count = Min(kTile, params.num_own - first);
  Columns<Box<T>, kTile> boxes, ordered, totals = {};
  T area[kTile], angle[kTile], cotangents[kRun][kTile] = {};
  for (int i = 0; i < kTile; ++i) {
    const MeasuredBox<T> own = overlap.Measure(Box<T>::At(params.own[item], first + Min(i, count - 1)));
    boxes.Set(i, own.box), ordered.Set(i, own.ordered), area[i] = own.area, angle[i] = own.angle;
  }
  const T* const given = params.cotangent[item];
  for (int begin = params.FirstOf(part), end = params.FirstOf(part + 1); begin < end; begin += kRun) {
    const int size = Min(kRun, end - begin);
    MeasuredBox<T> others[kRun];
    for (int j = 0; j < size; ++j) others[j] = overlap.Measure(Box<T>::At(params.others[item], begin + j));
    if (params.own_is_first) {
      Transpose(given + params.Pair(first, begin), params.num_others, count, size, cotangents[0], kTile);
    } else {
      for (int j = 0; j < size; ++j) std::copy_n(given + params.Pair(first, begin + j), count, cotangents[j]);
    }
    const auto add = [&](auto own_is_first) {
      Columns<Box<T>, kTile> sums = {};
      for (int j = 0; j < size; ++j) {
        MeasuredBox<T> other = others[j];
        for (int i = 0; i < kTile; ++i) {
          MeasuredBox<T> own = {boxes[i], ordered[i], area[i], angle[i]};
          sums.Set(i, Added(sums[i], OverlapGradient(overlap, own, other, own_is_first, cotangents[j][i])));
        }
      }
      for (int i = 0; i < kTile; ++i) totals.Set(i, Added(totals[i], sums[i]));
    };
    constexpr bool kSymmetric = !std::is_same_v<Measure, Overlap<T, IouKind::kIoa>>;
    Vectorized([&] { kSymmetric || params.own_is_first ? add(std::true_type()) : add(std::false_type()); });
  }
  for (int i = 0; i < count; ++i) {
    const Box<T> total = totals[i];
    std::memcpy(params.ResultAt(item, part, first + i), &total, sizeof total);
  }
}

}  // namespace

template <typename T>
void BoxIouGrad(const CpuThreads& threads, const BoxIouGradParams<T>& params) {
  const int64_t tiles = CeilDiv(params.num_own, kTile);
  const double cost = 4.0 * kTile * (params.num_others / params.parts + 1);
  WithOverlap(params, [&](auto overlap) {
    threads.ParallelFor(tiles * params.parts * params.batch, cost, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        SumTile(params, overlap, task / tiles / params.parts, task / tiles % params.parts, task % tiles * kTile);
      }
    });
  });
}

template void BoxIouGrad(const CpuThreads&, const BoxIouGradParams<float>&);
template void BoxIouGrad(const CpuThreads&, const BoxIouGradParams<double>&);

}  // namespace jo
