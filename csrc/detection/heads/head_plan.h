// How the GPU divides up a head's work and one batch item's scratch.
#pragma once

#include "csrc/detection/heads/head.h"

namespace jo {

// Scores are read in packs of 16 bytes. A chunk is a power of two of packs.
inline constexpr int kPackBytes = 16, kMaxChunkShift = 5;
inline constexpr int kMaxParts = 16;

// Somewhere in an item's scratch.
template <typename Value>
struct Region {
  int64_t at = 0;
  int size = 0;

  JO_HOST_DEVICE Value* In(char* scratch) const { return reinterpret_cast<Value*>(scratch + at); }

  JO_HOST_DEVICE Region Part(int part, int parts) const {
    const int share = size / parts;
    return {at + int64_t{share} * part * int64_t{sizeof(Value)}, share};
  }
};

// The best score of each chunk of a level, in the scores' format. Of size 0 for a level that is read directly.
struct Maxima : Region<char> {
  int shift;  // from packs to chunks
};

// What a block has selected: all the keys that come before `limit`.
template <typename T>
struct Selected {
  RankKey<T> limit;
  Region<RankKey<T>> keys;
};

// A segment is what a top-k applies to: a level, or all levels if the candidates come in waves. It may be searched in
// parts, a block for each.
template <typename T>
class HeadPlan {
  using Key = RankKey<T>;

 public:
  struct Segment {
    Region<Key> chunks, pairs;  // room for the best chunks and the best pairs, while they are being found
    int first_part, parts;
  };

  int segments, parts;
  int first_wave, last_wave;  // the fewest and the most pairs that a segment is asked for
  Region<unsigned> barrier;
  Region<Selected<T>> selected;  // for each segment, and then for each part
  Region<int> taken, fresh;      // for each class, its candidates in earlier waves and in this one
  Region<int> best_labels;       // for each box, with `best_class_only`
  Region<char> best_scores;
  Region<uint32_t> struck;
  Region<Key> ranked;
  Region<int> rooms;  // for suppression, with a limit for each class
  // From here on memory is used twice. The sort's spare keys become the start of suppression's `work`, and the
  // segments' lists become the rest of that and `boxes`.
  Region<char> work;
  int64_t work_bytes;
  Region<char> boxes;
  Segment segment[kMaxLevels];
  Maxima maxima[kMaxLevels];

  template <typename Shape>
  JO_HOST_DEVICE Aligned<Shape>* Boxes(char* scratch) const {
    return reinterpret_cast<Aligned<Shape>*>(boxes.In(scratch));
  }

  // Fits the waves, the chunks and the lists to the scratch.
  explicit HeadPlan(const HeadParams<T>& params) {
    const HeadOptions& options = params.options;
    parts = segments = options.in_waves() ? 1 : options.num_levels;
    last_wave = options.in_waves() ? Min(params.Pairs(), options.top_k) : options.top_k_per_level;
    first_wave = options.in_waves() ? Min(options.FirstWave(), last_wave) : last_wave;
    if (options.max_output == 0 || params.Pairs() == 0) first_wave = last_wave = 0;

    int coarser = 0;
    int64_t needed;
    while ((needed = LayOut(params, coarser, 0)) > params.scratch.bytes) {
      if (last_wave > first_wave) {
        last_wave = Max<int>(first_wave, last_wave * 0.75);
      } else if (coarser < kMaxChunkShift) {
        ++coarser;
      } else if (options.in_waves() && last_wave > 1) {
        first_wave = last_wave /= 2;
      } else {
        params.scratch.Require(needed);
      }
    }
    LayOut(params, coarser, (params.scratch.bytes - needed) / (2 * segments * sizeof(Key)) / 2 * 2);
  }

  // Gives each of a team's further blocks to the segment whose parts have the most to read.
  void Share(int blocks) {
    const int most_parts = Min(kMaxParts, first_wave / kLeastWantedOfPart);
    const auto load = [&](int s) { return segment[s].parts < most_parts ? reads_[s] / segment[s].parts : 0; };
    for (; parts < blocks; ++parts) {
      int busiest = 0;
      for (int s = 1; s < segments; ++s) busiest = load(s) > load(busiest) ? s : busiest;
      if (load(busiest) <= kFewPacks / 2) break;
      ++segment[busiest].parts;
    }
    for (int s = 1; s < segments; ++s) segment[s].first_part = segment[s - 1].first_part + segment[s - 1].parts;
  }

 private:
  static constexpr int kFewPacks = 2048;  // a block reads this many at once
  static constexpr int kLeastRoom = 640;  // beyond what is wanted, so that a small top-k is not pruned at every step
  static constexpr int kLeastWantedOfPart = 64;

  // Returns the bytes needed.
  int64_t LayOut(const HeadParams<T>& params, int coarser, int64_t more_room) {
    const HeadOptions& options = params.options;
    int64_t end = 0;
    const auto place = [&](auto& region, int64_t size, int width = 0) {
      region.at = end, region.size = size;
      end += CeilDiv<int64_t>(size * (width ? width : sizeof(*region.In(nullptr))), 16) * 16;
    };
    const int width = params.levels[0].scores.whole.width(), pack = kPackBytes / width;
    place(barrier, 32);  // a cache line to itself
    place(taken, options.top_k_per_class == kNoLimit ? 0 : options.classes.value());
    place(fresh, taken.size);
    place(best_labels, options.best_class_only ? params.levels[0].num_boxes : 0);
    place(best_scores, best_labels.size, width);

    int pairs[kMaxLevels] = {}, chunks[kMaxLevels] = {}, reads[kMaxLevels] = {};  // of each segment
    for (int level = 0; level < options.num_levels; ++level) {
      const int s = options.in_waves() ? 0 : level;
      const int size = options.best_class_only ? best_labels.size : params.Pairs(level), packs = size / pack;
      // The maxima are read, and then as many chunks as pairs are wanted. The sum is least when the two are even.
      int& shift = maxima[level].shift = 0;
      while (shift < kMaxChunkShift && (2 * int64_t{first_wave} * pack * pack << 2 * shift) < size) ++shift;
      shift = Min(shift + coarser, kMaxChunkShift);
      const int count = CeilDiv(packs, 1 << shift);
      const bool pays = last_wave > 0 && !options.best_class_only && packs > kFewPacks && count / 2 >= first_wave;
      place(maxima[level], pays ? count : 0, width);
      pairs[s] += size, chunks[s] = Max(chunks[s], maxima[level].size);
      reads[s] += pays ? count / pack + (first_wave << shift) : packs;
    }

    const int64_t room = int64_t{last_wave} * 11 / 4 + kLeastRoom;
    int64_t candidates = 0, shared = 0;
    for (int s = 0; s < segments; ++s) {
      candidates += Min<int64_t>(pairs[s], int64_t{last_wave} + (options.in_waves() ? options.max_output : 0));
      reads_[s] = pairs[s] >= room ? reads[s] : 0;  // parts need whole lists
      shared += reads_[s] > 0;
    }
    place(selected, 2 * segments + shared * (kMaxParts - 1));
    place(struck, CeilDiv<int64_t>(candidates, 32));
    place(ranked, candidates);
    place(rooms, options.max_per_class == kNoLimit ? 0 : candidates);
    place(work, candidates, sizeof(Key));
    const int64_t least_work = Max<int64_t>(end, work.at + kMaskTileBytes);
    const int64_t box_bytes = candidates * (options.rotated ? sizeof(RotatedBox<T>) : sizeof(Box<T>));
    for (int s = 0; s < segments; ++s) {
      segment[s].first_part = s, segment[s].parts = 1;
      place(segment[s].chunks, Min<int64_t>(reads_[s] > 0 ? pairs[s] : chunks[s], room + more_room));
      place(segment[s].pairs, Min<int64_t>(pairs[s], room + more_room));
    }
    boxes = {params.scratch.bytes - box_bytes, static_cast<int>(candidates)};
    work_bytes = boxes.at - work.at;
    return Max(end, least_work + box_bytes);
  }

  int reads_[kMaxLevels];  // packs in a segment's first wave; 0 if it cannot be split
};

}  // namespace jo
