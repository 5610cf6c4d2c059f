// Sampling on the CPU. A thread takes an image and draws ranks, which are positions among its positive or its negative
// boxes. One pass over the bit masks of those boxes then finds the box of each rank.
#include "csrc/detection/targets/sample.h"

#include "csrc/common/simd.h"

namespace jo {
namespace {

void PackStatus(const SampleParams& params, int item) {
  for (int word = 0; word < params.bits.words; ++word) {
    const int32_t* status = params.status[item] + Min(32 * word, params.num_boxes);
    const int count = Min(32, params.num_boxes - 32 * word);
    params.bits.Positives(item)[word] = BitsWhere(status, count, kPositive);
    params.bits.Negatives(item)[word] = BitsWhere(status, count, kNegative);
  }
}

int CountBits(const uint32_t* words, int count) {
  int total = 0;
  for (int i = 0; i < count; ++i) total += PopCount(words[i]);
  return total;
}

void Flip(const Stratum& stratum, RandomKey key, uint32_t* ranks) {
  for (int number = 0, left = stratum.flips; left > 0; ++number) {
    const int rank = stratum.Draw(key, number);
    const uint32_t bit = 1u << rank % 32;
    if (bool(ranks[rank / 32] & bit) == (stratum.preset > 0)) ranks[rank / 32] ^= bit, --left;
  }
}

void SampleImage(const SampleParams& params, int item) {
  if (params.status) PackStatus(params, item);
  const int words = params.bits.words;
  const uint32_t* boxes = params.bits.Positives(item);
  const Strata strata = params.StrataOf(item, CountBits(boxes, words), CountBits(boxes + words, words));
  uint32_t* ranks = params.bits.Ranks(item);
  for (int word = 0; word < words; ++word) ranks[word] = strata.PresetWord(word);
  for (const Stratum& stratum : {strata.positives, strata.negatives}) Flip(stratum, params.KeyOf(item), ranks);

  int slot = 0, at = 0, before = 0;  // `before` ranks belong to the words of boxes before `at`
  for (int word = 0; word < words; ++word) {
    for (uint32_t chosen = ranks[word]; chosen; chosen &= chosen - 1) {
      const int rank = 32 * word + __builtin_ctz(chosen);
      while (before + PopCount(boxes[at]) <= rank) before += PopCount(boxes[at++]);
      params.Store(item, slot++, int64_t{32} * at + NthSetBit(boxes[at], rank - before));
    }
  }
  params.counts[item] = slot;
  while (slot < params.num_samples) params.Store(item, slot++, -1);
}

}  // namespace

void SampleMatches(const CpuThreads& threads, const SampleParams& params) {
  threads.ParallelFor(params.batch, 0.3 * params.num_boxes + 40.0 * params.num_samples,
                      [&](int64_t begin, int64_t end) {
                        Vectorized([&] {
                          for (int item = begin; item < end; ++item) SampleImage(params, item);
                        });
                      });
}

}  // namespace jo
