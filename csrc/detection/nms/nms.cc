// nms on the CPU: batch items in parallel, each sorted and then suppressed.
#include "csrc/detection/nms/nms.h"

#include "csrc/detection/nms/suppress_cpu.h"

namespace jo {
namespace {

// As SuppressRanked. A kept candidate strikes out others at once, so that the matrix is read along its rows.
template <typename T>
int SuppressByRows(const NmsCandidates<MatrixRow<T>>& candidates, const SuppressionRule<T>& rule, int size,
                   const RankKey<T>* ranked, int count, int32_t* indices) {
  std::vector<int64_t> labels(size);
  for (int i = 0; i < size; ++i) labels[i] = candidates.LabelAt(i);
  std::vector<int32_t> struck(size);
  int total = 0;
  for (int position = 0; position < count && total < rule.max_output; ++position) {
    const int index = ranked[position].index;
    if (struck[index]) continue;
    indices[total++] = index;
    candidates.BoxAt(index).overlaps().Visit([&](const auto* row) {
      Vectorized([=, struck = struck.data(), labels = labels.data(), threshold = rule.threshold] {
        for (int i = 0; i < size; ++i) struck[i] |= (Widen(row[i]) > threshold) & (labels[i] == labels[index]);
      });
    });
  }
  return total;
}

template <typename Shape, typename T>
int SuppressItem(const CpuThreads& threads, const NmsParams<T>& params, int item, int32_t* indices) {
  const int n = params.num_boxes;
  const NmsCandidates<Shape> candidates(params, item);
  const SuppressionRule<T> rule = RuleOf(params, item);
  auto* keys = reinterpret_cast<RankKey<T>*>(params.scratch.data + item * params.scratch.bytes);
  int count = 0;
  for (int i = 0; i < n; ++i) {
    const RankKey<T> key = candidates.KeyAt(i);
    if (!key.dropped()) keys[count++] = key;
  }
  if constexpr (kIsUpright<Shape>) {
    return Suppress(threads, candidates, rule, keys, keys + n, count, indices);
  } else if constexpr (kIsRotated<Shape>) {
    return SuppressRanked(threads, candidates, rule, SortByRank(keys, keys + n, count), count, indices);
  } else {
    return SuppressByRows(candidates, rule, n, SortByRank(keys, keys + n, count), count, indices);
  }
}

}  // namespace

template <typename T>
void Nms(const CpuThreads& threads, const NmsParams<T>& params) {
  params.scratch.Require(2 * sizeof(RankKey<T>) * params.num_boxes);
  threads.ParallelFor(params.batch, 50.0 * params.num_boxes + params.max_output, [&](int64_t begin, int64_t end) {
    for (int item = begin; item < end; ++item) {
      int32_t* indices = params.indices + int64_t{item} * params.max_output;
      int32_t& kept = params.counts[item];
      WithShape(params, [&](auto shape) { kept = SuppressItem<decltype(shape)>(threads, params, item, indices); });
      std::fill(indices + kept, indices + params.max_output, -1);
    }
  });
}

template void Nms(const CpuThreads&, const NmsParams<float>&);
template void Nms(const CpuThreads&, const NmsParams<double>&);

}  // namespace jo
