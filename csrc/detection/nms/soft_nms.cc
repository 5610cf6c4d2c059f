// Soft NMS on the CPU.
// Strategy: a task takes an image. A step finds the candidates near the kept box with a vector pass, and gathers them,
//   so that only they take an exponential. Each tile of candidates remembers its best score.
// Bound: arithmetic, with one test for each pair of a kept box and a candidate.
#include "csrc/detection/nms/soft_nms.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "csrc/common/bits.h"
#include "csrc/common/simd.h"

namespace jo {
namespace {

using namespace soft_nms;

constexpr int kTile = 512;

// Scores are not negative, so their bits are in order, and integers reduce faster.
template <typename T>
T Highest(const T* scores, int count) {
  decltype(Ordered(T())) best = 0;
  for (int i = 0; i < count; ++i) best = Max(best, BitCast<decltype(best)>(scores[i]));
  return BitCast<T>(best);
}

// Lists the open candidates of a tile that may decay, and gives their number.
template <typename T>
int ListNear(const Candidates<T> all, int first, int count, const Box<T> reach, int32_t label, int* places) {
  uint8_t near[kTile + 64];
  for (int i = 0, at = first; i < count; ++i, ++at) {
    near[i] = (all.scores[at] > 0) & (all.labels[at] == label) & !Apart(all.BoxAt(at), reach);
  }
  std::memset(near + count, 0, 64);
  int found = 0;
  for (int i = 0; i < count; i += 64) {
    uint64_t mask = 0;
    for (int byte = 0; byte < 8; ++byte) {
      uint64_t flags;
      std::memcpy(&flags, near + i + 8 * byte, 8);
      mask |= (flags * 0x0102040810204080) >> 56 << 8 * byte;  // the product packs eight flags into its top byte
    }
    for (; mask; mask &= mask - 1) places[found++] = first + i + __builtin_ctzll(mask);
  }
  return found;
}

template <typename T>
void Decay(const Rule<T> rule, const Candidates<T> all, const Box<T> kept, const int* places, int count) {
  T scores[kTile], ious[kTile], bells[kTile];
  for (int i = 0; i < count; ++i) {
    scores[i] = all.scores[places[i]], ious[i] = rule.IouOf(all.BoxAt(places[i]), kept);
    bells[i] = rule.Exponent(ious[i]);
  }
  if (rule.gaussian) {
    for (int i = 0; i < count; ++i) bells[i] = Exp(bells[i]);
  }
  for (int i = 0; i < count; ++i) scores[i] = rule.Decayed(scores[i], rule.Factor(ious[i], bells[i]));
  for (int i = 0; i < count; ++i) all.scores[places[i]] = scores[i];
}

// Applies the candidate at `kept` to the others, and updates the best score of each tile.
template <typename T>
void Step(const Rule<T>& rule, const Candidates<T>& all, int size, int kept, T* tile_bests) {
  const Box<T> box = all.BoxAt(kept), reach = rule.Reach(box);
  all.scores[kept] = 0;
  Vectorized([&] {
    for (int first = 0, tile = 0; first < size; first += kTile, ++tile) {
      if (tile_bests[tile] == 0) continue;
      int places[kTile];
      const int count = Min(kTile, size - first), near = ListNear(all, first, count, reach, all.labels[kept], places);
      Decay(rule, all, box, places, near);
      if (near > 0 || tile == kept / kTile) tile_bests[tile] = Highest(all.scores + first, count);
    }
  });
}

template <typename T>
void Suppress(const SoftNmsParams<T>& params, int item) {
  const Image<T> image(params, item, params.CandidateMemory(item));
  int size = 0, count = 0;
  for (int index = 0; index < params.num_boxes; ++index) {
    if (const T score = image.InitialScore(index); score > 0) image.Admit(size++, index, score);
  }
  T* const scores = image.candidates.scores;
  std::vector<T> tile_bests;
  for (int first = 0; first < size; first += kTile) {
    tile_bests.push_back(Highest(scores + first, Min(kTile, size - first)));
  }
  while (count < Min(params.max_output, size)) {
    const auto best = std::max_element(tile_bests.begin(), tile_bests.end());
    if (*best == 0) break;
    const int place = std::find(scores + (best - tile_bests.begin()) * kTile, scores + size, *best) - scores;
    image.Keep(count++, place, *best);
    Step(image.rule, image.candidates, size, place, tile_bests.data());
  }
  for (int row = 0; row < params.max_output; ++row) image.Finish(row, count);
  params.counts[item] = count;
}

}  // namespace

template <typename T>
void SoftNms(const CpuThreads& threads, const SoftNmsParams<T>& params) {
  params.RequireScratch();
  const double cost = (params.num_boxes + 100.0) * (Min(params.max_output, params.num_boxes) + 4);
  threads.ParallelFor(params.batch, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) Suppress(params, item);
  });
}

template void SoftNms(const CpuThreads&, const SoftNmsParams<float>&);
template void SoftNms(const CpuThreads&, const SoftNmsParams<double>&);

}  // namespace jo
