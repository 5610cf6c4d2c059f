// Greedy suppression on the CPU.
// Strategy: only kept boxes suppress, so each candidate is tested against those alone, a vector at a time,
//   until the first hit. Kept boxes are filed by label. Once they are many, the threads share the tests of a
//   block of candidates against the boxes kept before that block.
// Bound: candidates x kept boxes of the same label; memory is linear.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "csrc/common/device.h"
#include "csrc/common/simd.h"
#include "csrc/detection/boxes/columns_cpu.h"
#include "csrc/detection/nms/sort_cpu.h"
#include "csrc/detection/nms/suppress.h"

namespace jo {

template <typename Shape, typename T = typename Shape::Real>
class KeptBoxes {
 public:
  int size() const { return size_; }

  void Add(const Shape& box, int64_t label, T offset) {
    const int slot = size_++ % kTile;
    if (slot == 0) tiles_.emplace_back();
    Tile& tile = tiles_.back();
    tile.boxes.Set(slot, box);
    tile.area[slot] = box.Area(offset);
    tile.label[slot] = label;
    mixed_ |= label != tiles_[0].label[0];
  }

  // Boxes before number `first` may be skipped.
  bool Suppress(const Shape& box, int64_t label, T threshold, T offset, int first) const {
    if (size_ == 0) return false;
    if (mixed_) return Search<true>(box, label, threshold, offset, first);
    return label == tiles_[0].label[0] && Search<false>(box, label, threshold, offset, first);
  }

 private:
  static constexpr int kTile = 32;

  struct alignas(64) Tile {
    Columns<Shape, kTile> boxes;
    T area[kTile];
    int64_t label[kTile];
  };

  // Newest first: boxes on one object tend to have like scores.
  template <bool kTestLabels>
  bool Search(const Shape box, int64_t label, T threshold, T offset, int first) const {
    const T area = box.Area(offset);
    for (int t = (size_ - 1) / kTile; t >= first / kTile; --t) {
      const Tile& tile = tiles_[t];
      const int used = size_ - t * kTile;
      const auto is_rival = [&](int i) { return (i < used) & (!kTestLabels || tile.label[i] == label); };
      const auto suppresses = [&](int i) { return Iou(tile.boxes[i], tile.area[i], box, area, offset) > threshold; };
      uint32_t hits = 0;
      if constexpr (kIsUpright<Shape>) {
        for (int i = 0; i < kTile; ++i) hits |= suppresses(i) & is_rival(i);
      } else {  // the few suspects are measured one by one
        for (int i = 0; i < kTile; ++i) hits |= uint32_t(MayExceed(tile.boxes[i], box, threshold) & is_rival(i)) << i;
        while (hits && !suppresses(__builtin_ctz(hits))) hits &= hits - 1;
      }
      if (hits) return true;
    }
    return false;
  }

  std::vector<Tile> tiles_;
  int size_ = 0;
  bool mixed_ = false;
};

inline constexpr int kSieve = 64;

// Sets `leaves[i]` if keeping `best` settles the candidate `keys[i * step]`, for i below `size`, at most kSieve.
template <typename T, typename Source>
void Sieve(const Source& source, const SuppressionRule<T>& rule, uint32_t best, const RankKey<T>* keys, int step,
           int size, int* leaves) {
  const Box<T> box = source.BoxAt(best);
  const T area = box.Area(rule.offset);
  const int64_t label = source.LabelAt(best);
  Box<T> others[kSieve];
  for (int i = 0; i < size; ++i) others[i] = source.BoxAt(keys[i * step].index);
#pragma omp simd
  for (int i = 0; i < size; ++i) {
    leaves[i] = Iou(others[i], others[i].Area(rule.offset), box, area, rule.offset) > rule.threshold;
  }
  for (int i = 0; source.labelled() && i < size; ++i) leaves[i] &= source.LabelAt(keys[i * step].index) == label;
  for (int i = 0; i < size; ++i) leaves[i] |= keys[i * step].index == best;
}

// Keeps the best candidate and removes all that it suppresses, for as long as a sample says that this removes
// many. When a few boxes suppress nearly everything, that is cheaper than sorting. Returns how many were kept.
template <typename T, typename Source>
int KeepDominant(const Source source, const SuppressionRule<T> rule, RankKey<T>* keys, int& count, int32_t* indices) {
  int total = 0, leaves[kSieve];
  while (!rule.adaptive() && count > 4 * kSieve && total < rule.max_output) {
    const int before = count;
    auto top = keys[0].order;
    for (int i = 0; i < before; ++i) top = Min(top, keys[i].order);
    const uint32_t best = std::find_if(keys, keys + before, [&](const auto& key) { return key.order == top; })->index;
    Sieve(source, rule, best, keys, before / kSieve, kSieve, leaves);
    if (std::count(leaves, leaves + kSieve, 1) < kSieve / 10) break;

    indices[total++] = best;
    int left = 0;
    for (int first = 0; first < before; first += kSieve) {
      const int size = Min(kSieve, before - first);
      Sieve(source, rule, best, keys + first, 1, size, leaves);
      for (int i = 0; i < size; ++i) keys[left] = keys[first + i], left += !leaves[i];
    }
    count = left;
    if (before - left < before / 32) break;  // the sample misled
  }
  return total;
}

// As Suppress below, for sorted candidates. Only this one takes rotated boxes, or a limit for each label.
template <typename T, typename Source>
int SuppressRanked(const CpuThreads& threads, const Source& source, const SuppressionRule<T> rule,
                   const RankKey<T>* ranked, int count, int32_t* indices) {
  constexpr int kBlock = 2048, kManyKept = 512, kShelves = 251;
  const int shelves = source.labelled() ? kShelves : 1;
  const auto shelf_of = [&](int64_t label) { return source.labelled() ? static_cast<uint64_t>(label) % kShelves : 0; };
  const auto group_of = [&](uint32_t index) { return rule.across_labels ? 0 : source.LabelAt(index); };
  std::vector<KeptBoxes<typename Source::Shape>> kept(shelves);
  std::vector<int> tested(shelves);  // how many boxes of each shelf the current block has already faced
  std::unordered_map<int64_t, T> thresholds;
  std::unordered_map<int64_t, int> kept_of_label;
  int total = 0, longest = 0;

  for (int first = 0; first < count && total < rule.max_output; first += kBlock) {
    const int size = Min(kBlock, count - first);
    bool dropped[kBlock] = {};
    if (!rule.adaptive() && longest >= kManyKept) {
      threads.ParallelFor(size, longest / 4.0, [&](int64_t begin, int64_t end) {
        Vectorized([&] {
          for (int64_t i = begin; i < end; ++i) {
            const uint32_t index = ranked[first + i].index;
            const int64_t label = group_of(index);
            dropped[i] = kept[shelf_of(label)].Suppress(source.BoxAt(index), label, rule.threshold, rule.offset, 0);
          }
        });
      });
      for (int shelf = 0; shelf < shelves; ++shelf) tested[shelf] = kept[shelf].size();
    }

    Vectorized([&] {
      for (int i = 0; i < size && total < rule.max_output; ++i) {
        if (dropped[i]) continue;
        const uint32_t index = ranked[first + i].index;
        int uncapped = 0;
        int& of_label = rule.capped() ? kept_of_label[source.LabelAt(index)] : uncapped;
        if (of_label == rule.max_per_label) continue;
        const auto box = source.BoxAt(index);
        const int64_t label = group_of(index);
        const int shelf = shelf_of(label);
        T fixed = rule.threshold;
        T& threshold = rule.adaptive() ? thresholds.try_emplace(label, fixed).first->second : fixed;
        if (kept[shelf].Suppress(box, label, threshold, rule.offset, tested[shelf])) continue;
        kept[shelf].Add(box, label, rule.offset);
        threshold = rule.Decay(threshold), ++of_label;
        longest = Max(longest, kept[shelf].size());
        indices[total++] = index;
      }
    });
  }
  return total;
}

// `source` has a `Shape`, `BoxAt(index)`, `LabelAt(index)` and `labelled()`. `keys` come in order of index, and `spare`
// is as large. Writes the indices of the kept candidates and returns their number.
template <typename T, typename Source>
int Suppress(const CpuThreads& threads, const Source& source, SuppressionRule<T> rule, RankKey<T>* keys,
             RankKey<T>* spare, int count, int32_t* indices) {
  int dominant;
  Vectorized([&] { dominant = KeepDominant(source, rule, keys, count, indices); });
  rule.max_output -= dominant;
  return dominant + SuppressRanked(threads, source, rule, SortByRank(keys, spare, count), count, indices + dominant);
}

}  // namespace jo
