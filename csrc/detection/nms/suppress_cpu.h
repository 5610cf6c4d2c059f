// Greedy suppression on the CPU.
// Strategy: only kept boxes suppress, so each candidate is tested against those alone, a vector at a time,
//   until the first hit. Kept boxes are filed by label. Once they are many, the threads share the tests of a
//   block of candidates against the boxes kept before that block. Once they are very many, the candidates that are left
//   go into a tree, where each kept box marks those that it overlaps.
// Bound: the pairs of one label that nearly touch, or candidates x kept boxes if that is less; memory is linear.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "csrc/common/device.h"
#include "csrc/common/simd.h"
#include "csrc/detection/boxes/columns_cpu.h"
#include "csrc/detection/nms/box_tree_cpu.h"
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

// The greedy pass over sorted candidates. Labels share a few hundred shelves, each with its own kept boxes and tree.
template <typename T, typename Source>
class RankedSuppression {
 public:
  RankedSuppression(const Source& source, const SuppressionRule<T>& rule, const RankKey<T>* ranked, int count,
                    int32_t* indices)
      : source_(source),
        rule_(rule),
        ranked_(ranked),
        count_(count),
        indices_(indices),
        kept_(source.labelled() ? kShelves : 1),
        tested_(kept_.size()) {}

  int Run(const CpuThreads& threads) {
    for (int first = 0; first < count_ && total_ < rule_.max_output; first += kBlock) {
      const int size = Min(kBlock, count_ - first);
      bool dropped[kBlock] = {};
      if (most_.empty() && TreesPay(threads, first)) MarkForAllKept();
      if (most_.empty() && !rule_.adaptive() && longest_ >= kManyKept) TestInParallel(threads, first, size, dropped);
      Vectorized([&] {
        for (int i = 0; i < size && total_ < rule_.max_output; ++i) {
          if (!dropped[i]) Consider(first + i);
        }
      });
    }
    return total_;
  }

 private:
  using Shape = typename Source::Shape;
  static constexpr int kBlock = 2048, kManyKept = 512, kShelves = 251;

  int ShelfOf(int64_t label) const { return source_.labelled() ? static_cast<uint64_t>(label) % kShelves : 0; }
  int64_t GroupOf(uint32_t index) const { return rule_.across_labels ? 0 : source_.LabelAt(index); }

  void TestInParallel(const CpuThreads& threads, int first, int size, bool* dropped) {
    threads.ParallelFor(size, longest_ / 4.0, [&](int64_t begin, int64_t end) {
      Vectorized([&] {
        for (int64_t i = begin; i < end; ++i) {
          const uint32_t index = ranked_[first + i].index;
          const int64_t label = GroupOf(index);
          dropped[i] = kept_[ShelfOf(label)].Suppress(source_.BoxAt(index), label, rule_.threshold, rule_.offset, 0);
        }
      });
    });
    for (size_t shelf = 0; shelf < kept_.size(); ++shelf) tested_[shelf] = kept_[shelf].size();
  }

  void Consider(int position) {
    const uint32_t index = ranked_[position].index;
    int uncapped = 0;
    int& of_label = rule_.capped() ? kept_of_label_[source_.LabelAt(index)] : uncapped;
    if (of_label == rule_.max_per_label) return;
    const int64_t label = GroupOf(index);
    const int shelf = ShelfOf(label);
    T fixed = rule_.threshold;
    T& threshold = rule_.adaptive() ? thresholds_.try_emplace(label, fixed).first->second : fixed;
    if (most_.empty()) {
      const Shape box = source_.BoxAt(index);
      if (kept_[shelf].Suppress(box, label, threshold, rule_.offset, tested_[shelf])) return;
      kept_[shelf].Add(box, label, rule_.offset);
      longest_ = Max(longest_, kept_[shelf].size()), tests_ += kept_[shelf].size();
    } else {
      if (most_[position] > threshold) return;
      Mark(index);
    }
    threshold = rule_.Decay(threshold), ++of_label;
    indices_[total_++] = index;
  }

  // The trees are built once the tests so far have cost as much as that does. They are used once a kept box would meet
  // far fewer candidates there than a candidate meets kept boxes, which never happens if the boxes lie in one pile.
  // Boxes that are apart must not suppress each other, as they do under a negative threshold.
  bool TreesPay(const CpuThreads& threads, int first) {
    constexpr int kTestsToPlaceOne = 512, kSample = 64, kMargin = 4;
    if (!(rule_.threshold >= 0) || rule_.eta < 0 || longest_ < 2 * kManyKept) return false;
    if (trees_.empty()) {
      if (tests_ < int64_t{kTestsToPlaceOne} * (count_ - first) || count_ - first < kBlock) return false;
      BuildTrees(threads, first);
      for (int64_t i = 0; i < kSample; ++i) {
        const int index = indices_[i * total_ / kSample];
        reach_ += trees_[ShelfOf(GroupOf(index))].Reach(source_.BoxAt(index));
      }
    }
    return reach_ * kMargin < int64_t{longest_} * kSample;
  }

  void BuildTrees(const CpuThreads& threads, int first) {
    const auto box_at = [&](int position) { return source_.BoxAt(ranked_[position].index); };
    const auto label_at = [&](int position) { return GroupOf(ranked_[position].index); };
    std::vector<std::vector<typename BoxTree<Shape>::Entry>> entries(kept_.size());
    for (int position = first; position < count_; ++position) {
      BoxTree<Shape>::List(box_at(position), position, rule_.offset, entries[ShelfOf(label_at(position))]);
    }
    trees_.resize(kept_.size());
    threads.ParallelFor(trees_.size(), 100.0 * (count_ - first) / trees_.size(), [&](int64_t begin, int64_t end) {
      for (int64_t shelf = begin; shelf < end; ++shelf)
        trees_[shelf].Build(entries[shelf], box_at, label_at, rule_.offset);
    });
  }

  void MarkForAllKept() {
    most_.resize(count_);
    for (int i = 0; i < total_; ++i) Mark(indices_[i]);
  }

  __attribute__((noinline)) void Mark(uint32_t index) {
    const int64_t label = GroupOf(index);
    const Shape box = source_.BoxAt(index);
    Vectorized([&] { trees_[ShelfOf(label)].Raise(box, label, rule_.adaptive() ? 0 : rule_.threshold, most_.data()); });
  }

  const Source& source_;
  const SuppressionRule<T> rule_;
  const RankKey<T>* const ranked_;
  const int count_;
  int32_t* const indices_;
  int total_ = 0, longest_ = 0;  // kept boxes in all, and on the fullest shelf
  std::unordered_map<int64_t, T> thresholds_;
  std::unordered_map<int64_t, int> kept_of_label_;

  std::vector<KeptBoxes<Shape>> kept_;
  std::vector<int> tested_;  // how many boxes of each shelf the current block has already faced
  int64_t tests_ = 0;        // that the kept boxes have passed

  std::vector<BoxTree<Shape>> trees_;
  int64_t reach_ = 0;    // of a sample of kept boxes, in all
  std::vector<T> most_;  // each candidate's largest IoU with a kept box, once the trees are in use
};

// As Suppress below, for sorted candidates. Only this one takes rotated boxes, or a limit for each label.
template <typename T, typename Source>
int SuppressRanked(const CpuThreads& threads, const Source& source, const SuppressionRule<T> rule,
                   const RankKey<T>* ranked, int count, int32_t* indices) {
  return RankedSuppression<T, Source>(source, rule, ranked, count, indices).Run(threads);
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
