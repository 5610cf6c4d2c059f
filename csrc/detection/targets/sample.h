// A uniform sample of each image's positives and negatives.
//
// Number the positives by rising index, and then the negatives: these are their ranks. A sample of k ranks is the
// first k distinct values of a counter-based random sequence. That is exactly uniform, takes about k draws however
// many boxes there are, and does not depend on the order in which the draws are made.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/bits.h"
#include "csrc/common/device.h"
#include "csrc/common/philox.h"

namespace jo {

inline constexpr int kPositive = 1, kNegative = 0, kIgnored = -1;

// The start of each image's scratch: a bit a box for the positives, the same for the negatives, and a bit a rank.
struct StatusBits {
  Scratch scratch;
  int words;  // in each of the three; whole 16-byte packs, with zeros past the last box

  static StatusBits In(Scratch scratch, int boxes) {
    const StatusBits bits = {scratch, 4 * CeilDiv(boxes, 128)};
    scratch.Require(bits.bytes());
    return bits;
  }

  JO_HOST_DEVICE int64_t bytes() const { return int64_t{12} * words; }
  JO_HOST_DEVICE uint32_t* Positives(int item) const {
    return reinterpret_cast<uint32_t*>(scratch.data + item * scratch.bytes);
  }
  JO_HOST_DEVICE uint32_t* Negatives(int item) const { return Positives(item) + words; }
  JO_HOST_DEVICE uint32_t* Ranks(int item) const { return Negatives(item) + words; }
};

// A word of StatusBits, on the CPU.
inline uint32_t BitsWhere(const int32_t* status, int count, int wanted) {
  uint32_t word = 0;
  for (int i = 0; i < count; ++i) word |= uint32_t{status[i] == wanted} << i;
  return word;
}

// The ranks of the positives, or of the negatives. `preset` of them start out chosen, and then `flips` distinct
// ones change sides. Those are never more than half, so most draws succeed.
struct Stratum {
  int first, size, wanted, preset, flips;
  uint32_t sequence;

  JO_HOST_DEVICE static Stratum Of(int first, int size, int limit, bool random, uint32_t sequence) {
    const int wanted = Min(size, limit), rest = size - wanted;
    if (!random) return {first, size, wanted, wanted, 0, sequence};
    return {first, size, wanted, wanted > rest ? size : 0, Min(wanted, rest), sequence};
  }

  JO_HOST_DEVICE uint32_t PresetWord(int word) const {
    const auto below = [&](int rank) { return uint32_t((uint64_t{1} << Clamp(rank - 32 * word, 0, 32)) - 1); };
    return below(first + preset) & ~below(first);
  }

  // Scales 64 random bits, so no rank is likelier than another by more than a part in 2^34.
  JO_HOST_DEVICE int Draw(RandomKey key, uint32_t number) const {
    const RandomBlock bits = Philox(key, number, sequence);
    const uint64_t range = size;
    return first + static_cast<int>((bits.a * range + (bits.b * range >> 32)) >> 32);
  }
};

struct Strata {
  Stratum positives, negatives;

  JO_HOST_DEVICE int count() const { return positives.wanted + negatives.wanted; }
  JO_HOST_DEVICE uint32_t PresetWord(int word) const { return positives.PresetWord(word) | negatives.PresetWord(word); }
};

struct SampleParams {
  int batch, num_boxes, num_samples, key_length;
  Operand<int32_t> status;  // [boxes]; without it, `bits` are filled already
  Operand<int32_t> matched;
  Operand<float> positive_fraction;
  Operand<uint32_t> key;   // optional [key_length]
  Operand<int32_t> image;  // optional []: gives images that share a key their own sequences
  StatusBits bits;
  int32_t *sample_indices, *sample_status, *sample_matched, *counts;

  JO_HOST_DEVICE RandomKey KeyOf(int item) const { return key ? RandomKey::Load(key[item], key_length) : RandomKey{}; }

  JO_HOST_DEVICE Strata StrataOf(int item, int positives, int negatives) const {
    const float share = *positive_fraction[item] * static_cast<float>(num_samples);
    const int limit = share > 0 ? Min(static_cast<int>(Min(share, 0x1p30f)), num_samples) : 0;
    const uint32_t sequence = image ? 2u * *image[item] : 0;
    const Stratum first = Stratum::Of(0, positives, limit, bool(key), sequence);
    return {first, Stratum::Of(positives, negatives, num_samples - first.wanted, bool(key), sequence + 1)};
  }

  // `bit` counts through the positives' words and on into the negatives'; -1 is padding.
  JO_HOST_DEVICE void Store(int item, int slot, int64_t bit) const {
    const int64_t at = int64_t{item} * num_samples + slot, negative = bit - int64_t{32} * bits.words;
    const int kind = bit < 0 ? kIgnored : negative < 0 ? kPositive : kNegative;
    sample_indices[at] = static_cast<int>(kind == kNegative ? negative : bit);
    sample_status[at] = kind;
    sample_matched[at] = kind == kPositive ? matched[item][bit] : -1;
  }
};

void SampleMatches(const CpuThreads& threads, const SampleParams& params);
void SampleMatches(CudaStream stream, const SampleParams& params);

}  // namespace jo
