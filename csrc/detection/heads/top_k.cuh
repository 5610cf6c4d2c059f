// Selects a head's best pairs of a box and a class on the GPU.
// Strategy: the best k pairs lie in the k chunks with the best maxima. So a block selects among the maxima, and then
//   among the scores of those chunks alone, with the same routine. Blocks that share a segment take interleaved parts
//   of it, each keeps a little more than its share of k, and one of them combines the lists.
// Bound: the instructions that one multiprocessor can issue, on about twice the square root of k times the number of
//   scores.
#pragma once

#include "csrc/detection/heads/block_top_k.cuh"
#include "csrc/detection/heads/score_packs.cuh"

namespace jo {

// One batch of candidates: the best of those that earlier waves have not taken.
template <typename T>
struct Wave {
  RankKey<T> from;    // keys before this were in earlier waves
  int reach;          // about how many pairs this wave and those hold together
  int wanted, slack;  // it selects up to `wanted + slack`
  bool first;
};

// With `best_class_only`, the keys' indices count boxes and not pairs.
template <typename T, int kThreads>
class BlockSelection {
  using Key = RankKey<T>;
  using List = BlockTopK<T, kThreads>;

 public:
  struct Shared {
    typename List::Shared list;
    int chunks, pairs;
  };

  __device__ BlockSelection(Shared& shared, const Head<T>& head, const HeadPlan<T>& plan, char* scratch, int segment,
                            const Wave<T>& wave)
      : shared_(shared), head_(head), plan_(plan), scratch_(scratch), segment_(segment), wave_(wave) {}

  // The best of one part, which has two of every `2 * parts` packs of maxima, or of scores if they are read directly.
  __device__ Selected<T> Search(int part, int parts) const {
    const Region<Key> room = plan_.segment[segment_].pairs.Part(part, parts);
    const int wanted = ShareOf(wave_.wanted, parts);
    List pairs(shared_.list, shared_.pairs, room.In(scratch_), room.size, wanted);
    const int last = head_.options.in_waves() ? head_.options.num_levels - 1 : segment_;
    for (int level = segment_; level <= last; ++level) {
      head_.levels[level].scores.Visit([&](const auto* scores) { SearchLevel(level, scores, part, parts, pairs); });
      pairs.Prune(parts > 1 ? wanted : wave_.slack);
    }
    return {pairs.limit(), {room.at, pairs.size()}};
  }

  // Joins what the parts found before the earliest of their limits. That may be fewer than wanted, if one part held
  // far more than its share of the best.
  __device__ Selected<T> Combine(const Selected<T>* found) const {
    const int parts = plan_.segment[segment_].parts;
    const Region<Key>& room = plan_.segment[segment_].chunks;
    const int lanes = kThreads / parts, part = threadIdx.x / lanes;
    Region<Key> mine = {};
    if (part < parts) mine = found[part].keys;
    Key limit = found[Min<int>(threadIdx.x % kMaxParts, parts - 1)].limit;
    for (int step = 1; step < kMaxParts; step *= 2) limit = Earlier(limit, ShuffleXor(limit, step));

    List pairs(shared_.list, shared_.pairs, room.In(scratch_), room.size, wave_.wanted);
    pairs.Tighten(limit);
    for (int i = threadIdx.x % lanes; i < mine.size; i += lanes) {
      const Key key = mine.In(scratch_)[i];
      if (key < limit) pairs.Add(key);
    }
    __syncthreads();
    pairs.Prune(wave_.slack);
    return {pairs.limit(), {room.at, pairs.size()}};
  }

 private:
  // A level's top-k needs a margin, since falling short means searching again. Scores cluster: parts of a
  // proposal network's levels hold up to 1.4 times their share. A short wave does no harm.
  __device__ int ShareOf(int count, int parts) const {
    const int even = CeilDiv(count, parts);
    return parts == 1 || head_.options.in_waves() ? even : even + even / 2 + 48;
  }

  // What to offer a list: packs of a run of scores, which are either those of listed chunks or a part of them all.
  struct Stream {
    const void* scores;
    int size;
    int base;  // the index of place 0
    Key gate;
    const Key* chunks;
    int num_chunks, shift;
    int part, parts;
    bool pairs;  // or else maxima, to which neither waves nor masks apply

    __device__ int CountOf(int packs) const { return chunks ? num_chunks << shift : 2 * CeilDiv(packs, 2 * parts); }
    __device__ int PackAt(int i) const { return chunks ? InChunk(i) : Interleaved(i); }
    __device__ int InChunk(int i) const { return (chunks[i >> shift].index << shift) + (i & ((1 << shift) - 1)); }

    // The parts alternate in an order that shifts irregularly. With a fixed order, one part could get the same columns
    // of every row of a feature map.
    __device__ int Interleaved(int i) const {
      const unsigned shifted = part + __umulhi((i >> 1) * 0x9e3779b9u, parts);
      return (i & ~1) * parts + 2 * Min(shifted, shifted - parts) + (i & 1);
    }
  };

  template <typename Stored>
  __device__ void SearchLevel(int number, const Stored* scores, int part, int parts, List& pairs) const {
    const auto& level = head_.levels[number];
    const bool by_box = head_.options.best_class_only;
    if (by_box) scores = reinterpret_cast<const Stored*>(plan_.best_scores.In(scratch_));
    const ScorePacks<Stored> packs(scores, level.num_boxes * (by_box ? 1 : head_.classes()));
    const Maxima& maxima = plan_.maxima[number];
    const Region<Key> room = plan_.segment[segment_].chunks.Part(part, parts);
    const int base = level.first_box * head_.classes();
    const bool by_chunk = maxima.size / 2 >= wave_.reach && wave_.reach <= plan_.last_wave;

    // The loop below offers the maxima and then the scores, so that Offer is inlined only once.
    List list = by_chunk ? List(shared_.list, shared_.chunks, room.In(scratch_), room.size, ShareOf(wave_.reach, parts))
                         : pairs;
    // FindChunkMaxima has padded the last pack of maxima with NaN.
    Stream stream = {maxima.In(scratch_),
                     maxima.size + packs.kWidth - 1,
                     0,
                     level.gate,
                     nullptr,
                     0,
                     maxima.shift,
                     part,
                     parts,
                     false};
#pragma unroll 1
    for (stream.pairs = !by_chunk;; stream.pairs = true) {
      if (stream.pairs) stream.scores = scores, stream.size = packs.size(), stream.base = base;
      Offer<Stored>(stream, list);
      if (stream.pairs) break;
      list.MakeRoom();
      if (const Key limit = list.limit(); !limit.dropped()) {  // any pair before this one is in a listed chunk
        pairs.Tighten({static_cast<uint32_t>(base + packs.FirstOf(limit.index << maxima.shift)), limit.order});
      }
      stream.chunks = room.In(scratch_), stream.num_chunks = list.size(), list = pairs;
    }
    pairs = list;

    if (part > 0 || packs.fringe() == 0) return;
    const int place = packs.PlaceInFringe(Min<int>(threadIdx.x, packs.fringe() - 1));
    const T score = packs[place];
    const Key key = Key::Of(score, base + place);
    bool waiting =
        threadIdx.x < packs.fringe() && score == score && key < level.gate && !(key < wave_.from) && Admits(place);
    while (__syncthreads_or(waiting = waiting && key < pairs.limit() && !pairs.Add(key))) pairs.MakeRoom();
  }

  __device__ bool Admits(int place) const {
    const int label =
        head_.options.best_class_only ? plan_.best_labels.In(scratch_)[place] : head_.options.classes.Take(place);
    const bool open =
        wave_.first || plan_.taken.size == 0 || plan_.taken.In(scratch_)[label] < head_.options.top_k_per_class;
    return open && head_.Admits(place, label);
  }

  // A bit for each score of a pack whose key comes before `key`. `first` is the index of the first.
  template <typename Stored>
  __device__ static uint32_t Before(const Pack<Stored>& pack, int first, Key key) {
    const T tied = Key::ScoreOf(key.order), above = Key::ScoreOf(key.order - 1);
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < ScorePacks<Stored>::kWidth; ++i) {
      if (pack[i] >= (i < static_cast<int>(key.index) - first ? tied : above)) mask |= 1u << i;
    }
    return mask;
  }

  // Ends with a barrier.
  template <typename Stored>
  __device__ void Offer(const Stream& stream, List& list) const {
    constexpr int kWidth = ScorePacks<Stored>::kWidth, kPacksPerThread = 4;
    const ScorePacks<Stored> packs(static_cast<const Stored*>(stream.scores), stream.size);
    const int count = stream.CountOf(packs.count());
    const bool later = stream.pairs && !wave_.first;
    const bool filtered = (stream.pairs && head_.masked()) || (later && plan_.taken.size > 0);

    for (int first = 0; first < count; first += kPacksPerThread * kThreads) {
      const int mine = first + threadIdx.x / kWarpSize * kWarpSize * kPacksPerThread + threadIdx.x % kWarpSize;
      const auto place_of = [&](uint32_t scores) {
        const unsigned bit = __ffs(scores) - 1;
        return packs.FirstOf(stream.PackAt(mine + bit / kWidth * kWarpSize)) + bit % kWidth;
      };
      // A bit for each of this thread's scores that may yet be listed. Reading them again, from the cache, is cheaper
      // than keeping them in registers.
      for (uint32_t pending = mine < count ? ~0u : 0;; list.MakeRoom()) {
        if (pending) {
          int numbers[kPacksPerThread];
          Pack<Stored> loaded[kPacksPerThread];
#pragma unroll
          for (int j = 0; j < kPacksPerThread; ++j) numbers[j] = stream.Interleaved(mine + j * kWarpSize);
          if (stream.chunks) {  // one branch, so that the loads overlap
#pragma unroll
            for (int j = 0; j < kPacksPerThread; ++j) numbers[j] = stream.InChunk(Min(mine + j * kWarpSize, count - 1));
          }
#pragma unroll
          for (int j = 0; j < kPacksPerThread; ++j) {
            loaded[j] = packs.Load(mine + j * kWarpSize < count ? numbers[j] : packs.count());
          }
          const auto before = [&](Key key) {
            uint32_t mask = 0;
#pragma unroll
            for (int j = 0; j < kPacksPerThread; ++j) {
              mask |= Before(loaded[j], stream.base + packs.FirstOf(numbers[j]), key) << j * kWidth;
            }
            return mask;
          };
          pending &= before(Earlier(stream.gate, list.limit()));
          if (later) pending &= ~before(wave_.from);
          for (uint32_t rest = filtered ? pending : 0; rest; rest &= rest - 1) {
            if (!Admits(place_of(rest))) pending ^= rest & -rest;
          }
        }
        int slot = list.Reserve(__popc(pending));
        for (const int end = Min(slot + __popc(pending), list.room()); slot < end; pending &= pending - 1) {
          const int place = place_of(pending);
          list.Put(slot++, Key::Of(packs[place], stream.base + place));
        }
        if (!__syncthreads_or(pending)) break;
      }
    }
  }

  Shared& shared_;
  const Head<T>& head_;
  const HeadPlan<T>& plan_;
  char* scratch_;
  const int segment_;
  const Wave<T> wave_;
};

}  // namespace jo
