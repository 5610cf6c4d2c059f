// A head's post-processing on the CPU: batch items in parallel, each selected, sorted, decoded and suppressed.
#include "csrc/detection/heads/head.h"

#include "csrc/detection/heads/top_k_cpu.h"
#include "csrc/detection/nms/suppress_cpu.h"

namespace jo {
namespace {

// Decoded candidates in rank order. Suppression knows them by their position.
template <typename Shape_>
struct Decoded {
  using Shape = Shape_;
  struct Candidate {
    Shape box;
    int index, group;
  };
  std::vector<Candidate> candidates;
  bool grouped;

  Shape BoxAt(int position) const { return candidates[position].box; }
  int64_t LabelAt(int position) const { return candidates[position].group; }
  bool labelled() const { return grouped; }
};

// Leaves only the candidates that are kept.
template <typename Shape, typename T>
void SuppressDecoded(const CpuThreads& threads, const SuppressionRule<T>& rule, Decoded<Shape>& decoded) {
  auto& candidates = decoded.candidates;
  std::vector<RankKey<T>> ranked(candidates.size());
  for (size_t i = 0; i < ranked.size(); ++i) ranked[i].index = i;
  std::vector<int32_t> positions(Min<size_t>(ranked.size(), rule.max_output));
  const int kept = SuppressRanked(threads, decoded, rule, ranked.data(), ranked.size(), positions.data());
  for (int i = 0; i < kept; ++i) candidates[i] = candidates[positions[i]];
  candidates.resize(kept);
}

template <typename Shape, typename T>
Decoded<Shape> Detections(const CpuThreads& threads, const Head<T>& head) {
  using Key = RankKey<T>;
  const HeadOptions& options = head.options;
  Decoded<Shape> kept = {{}, options.labelled()};
  std::vector<int> taken(options.top_k_per_class == kNoLimit ? 0 : head.classes());
  Key from = Key::BeforeAll();
  int budget = options.top_k;
  int64_t wave = options.in_waves() ? options.FirstWave() : options.top_k_per_level;

  for (; budget > 0 && !from.dropped() && kept.candidates.size() < size_t(options.max_output); wave *= 8) {
    std::vector<Key> keys;
    for (const TopK<T>& list : CpuSelection<T>(head, from, taken, Min<int64_t>(wave, kNoLimit)).Run(threads)) {
      keys.insert(keys.end(), list.keys.begin(), list.keys.end());
      from = options.in_waves() ? list.limit : Key::AfterAll();
    }
    std::vector<Key> spare(keys.size());
    const Key* ranked = SortByRank(keys.data(), spare.data(), keys.size());
    for (size_t i = 0; i < keys.size() && budget > 0; ++i) {
      const int index = ranked[i].index;
      if (!taken.empty() && taken[index % head.classes()]++ >= options.top_k_per_class) continue;
      --budget;
      const Shape box = head.template BoxOf<Shape>(index);
      if (head.LargeEnough(box)) kept.candidates.push_back({box, index, head.GroupOf(index)});
    }
    SuppressDecoded(threads, head.rule, kept);
  }
  return kept;
}

template <typename Shape, typename T>
void DetectInItem(const CpuThreads& threads, const HeadParams<T>& params, int item) {
  Head<T> head;
  head.SetUp(params, item);
  head.SetUpDecoding(params, item);
  for (int level = 0; level < params.options.num_levels; ++level) head.SetUpLevel(params, item, level);
  const auto kept = Detections<Shape>(threads, head).candidates;
  const int64_t size = params.options.max_output;
  int64_t row = item * size;
  for (const auto& candidate : kept) head.Write(params, row++, candidate.index, candidate.box);
  while (row < item * size + size) Head<T>::template Pad<Shape>(params, row++);
  params.counts[item] = kept.size();
}

}  // namespace

template <typename T>
void Detect(const CpuThreads& threads, const HeadParams<T>& params) {
  const double cost = 0.4 * params.Pairs() + 100.0 * Min(params.Pairs(), 4096) + params.options.max_output;
  const auto detect = params.options.rotated ? DetectInItem<RotatedBox<T>, T> : DetectInItem<Box<T>, T>;
  threads.ParallelFor(params.batch, cost, [&](int64_t begin, int64_t end) {
    for (int item = begin; item < end; ++item) detect(threads, params, item);
  });
}

template void Detect(const CpuThreads&, const HeadParams<float>&);
template void Detect(const CpuThreads&, const HeadParams<double>&);

}  // namespace jo
