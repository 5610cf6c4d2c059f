// Selecting a head's best pairs on the CPU.
// Strategy: one pass, in which a vector of scores is compared with the least that could still be among the best.
//   Those that pass are listed. When the list is long it is cut back, which raises that floor.
// Bound: reading the scores.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "csrc/common/simd.h"
#include "csrc/common/widen_cpu.h"
#include "csrc/detection/heads/head.h"

namespace jo {

// A running top-k. It holds every key so far that ranks before `limit`, in the order in which they were added.
template <typename T>
struct TopK {
  std::vector<RankKey<T>> keys;
  RankKey<T> limit = RankKey<T>::AfterAll();

  void CutTo(size_t wanted) {
    if (keys.size() > wanted) {
      std::vector<RankKey<T>> ranked = keys;
      std::nth_element(ranked.begin(), ranked.begin() + wanted, ranked.end());
      limit = std::min(limit, ranked[wanted]);
    }
    size_t size = 0;
    for (const RankKey<T> key : keys) keys[size] = key, size += key < limit;
    keys.resize(size);
  }
};

template <typename T>
class CpuSelection {
  using Key = RankKey<T>;

 public:
  // Selects among the pairs from key `from` on, whose class has taken less than its top-k.
  CpuSelection(const Head<T>& head, Key from, const std::vector<int>& taken, int wanted)
      : head_(head), from_(from), taken_(taken), wanted_(wanted) {}

  // One list for each level, or one for all if the candidates come in waves. Keys are in order of index.
  std::vector<TopK<T>> Run(const CpuThreads& threads) const {
    struct Task {
      int level, begin, end;
      TopK<T> found;
    };
    std::vector<Task> tasks;
    double pairs = 0;
    for (int level = 0; level < head_.options.num_levels; ++level) {
      const int boxes = head_.levels[level].num_boxes;
      const int share = Max(CeilDiv(boxes, 2 * threads.size()), CeilDiv(kLeastTask, head_.classes()));
      for (int begin = 0; begin < boxes; begin += share) tasks.push_back({level, begin, Min(begin + share, boxes), {}});
      pairs += boxes * head_.classes();
    }
    threads.ParallelFor(tasks.size(), 0.4 * pairs / Max<size_t>(tasks.size(), 1), [&](int64_t begin, int64_t end) {
      for (Task* task = &tasks[begin]; task != tasks.data() + end; ++task) {
        const auto& level = head_.levels[task->level];
        level.scores.Visit([&](const auto* scores) { Scan(level, scores, task->begin, task->end, task->found); });
      }
    });

    std::vector<TopK<T>> lists(head_.options.in_waves() ? 1 : head_.options.num_levels);
    for (const Task& task : tasks) {
      TopK<T>& list = lists[head_.options.in_waves() ? 0 : task.level];
      list.keys.insert(list.keys.end(), task.found.keys.begin(), task.found.keys.end());
      list.limit = std::min(list.limit, task.found.limit);
    }
    for (TopK<T>& list : lists) list.CutTo(wanted_);
    return lists;
  }

 private:
  static constexpr int kLeastTask = 1 << 17, kBlock = 64;

  // Writes the places of the scores at or above `floor` in the first block from `first` on that has any, and returns
  // their number. Leaves `first` after that block.
  template <typename Stored>
  static int NextHits(const Stored* scores, int& first, int end, Wide<Stored> floor, int* places) {
    int count = 0;
    Vectorized([&](auto isa) {
      int at = first, found = 0;
      for (; found == 0 && at + kBlock <= end; at += kBlock) {
        uint8_t hits[kBlock];
        const auto compare = [&](const auto* values) {
#pragma omp simd
          for (int i = 0; i < kBlock; ++i) hits[i] = Widen(values[i]) >= floor;
        };
        if constexpr (std::is_same_v<Stored, Float16>) {
          float wide[kBlock];
          WidenBlock(isa, scores + at, wide);
          compare(wide);
        } else {
          compare(scores + at);
        }
        uint64_t words[kBlock / 8], any = 0;
        memcpy(words, hits, kBlock);
        for (const uint64_t word : words) any |= word;
        for (int w = 0; any && w < kBlock / 8; ++w) {
          for (uint64_t word = words[w]; word; word &= word - 1)
            places[found++] = at + 8 * w + __builtin_ctzll(word) / 8;
        }
      }
      if (found == 0) {
        for (; at < end; ++at) places[found] = at, found += Widen(scores[at]) >= floor;
      }
      first = at, count = found;
    });
    return count;
  }

  // Lists the best pairs of a level's boxes from `begin` to `end`.
  template <typename Stored>
  void Scan(const typename Head<T>::Level& level, const Stored* scores, int begin, int end, TopK<T>& list) const {
    const HeadOptions& options = head_.options;
    const int classes = head_.classes(), base = level.first_box * classes;
    int last_box = -1, places[kBlock];
    for (int first = begin * classes; first < end * classes;) {
      const Key limit = std::min(list.limit, level.gate);
      // A tie loses to the limit, whose index is lower. Rounding to a narrower type can only let more through.
      const auto floor = static_cast<Wide<Stored>>(Key::ScoreOf(limit.order - 1));
      const int hits = NextHits(scores, first, end * classes, floor, places);
      for (int i = 0; i < hits; ++i) {
        int box = places[i], label = options.classes.Take(box);
        if (options.best_class_only) {
          if (std::exchange(last_box, box) == box) continue;
          const Key best = BestClass<T>(options, scores + box * classes, 0, 1);
          if (best.dropped()) continue;
          label = best.index;
        }
        const int place = box * classes + label;
        const Key key = Key::Of(Widen(scores[place]), base + place);
        if (!(key < limit) || key < from_ || !head_.Admits(box, label)) continue;
        if (taken_.empty() || taken_[label] < options.top_k_per_class) list.keys.push_back(key);
      }
      if (list.keys.size() > 2 * wanted_ + kBlock) list.CutTo(wanted_);
    }
  }

  const Head<T>& head_;
  const Key from_;
  const std::vector<int>& taken_;
  const size_t wanted_;
};

}  // namespace jo
