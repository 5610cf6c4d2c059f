// The steps that the GPU's kernels for one copy and for both have in common: making scales, and rounding runs to codes.
#pragma once

#include "csrc/quantization/runs.cuh"

namespace jo {
namespace quantize {

void QuantizeBoth(CudaStream stream, const Params& params, const Tiles& tiles);

// The scales of a tile's blocks, by the place in it of one of their elements.
class TileScales {
 public:
  __device__ TileScales(const Params& params, const Tile& tile)
      : params_(params), across_(params.copies[tile.copy].blocks_across), largest_(LargestOf(params.type)) {
    const Copy& copy = params.copies[tile.copy];
    const int64_t corner = tile.Block(params, 0, 0);
    if (params.rule == ScaleRule::kGiven) given_ = copy.given[tile.item] + 2 * corner;
    if (params.factors) factors_[0] = params.factors[tile.item][0], factors_[1] = params.factors[tile.item][1];
    WithScaleCodes(params.rule, copy, tile.item, [&](auto* codes) { codes_ = codes + corner; });
  }

  __device__ Scale Given(Place place) const {
    return {__ldg(given_ + 2 * Block(place)), __ldg(given_ + 2 * Block(place) + 1)};
  }

  // Calls `use(make)`, where `make(place, magnitude, stores)` gives a scale and may store its code. That tests the rule
  // once for many scales.
  template <typename F>
  __device__ void WithMaker(const F& use) const {
    const auto with = [&](ScaleRule rule, auto code) {
      use([&](Place place, uint32_t magnitude, bool stores) {
        const StoredScale scale = ScaleFor(rule, largest_, magnitude, factors_);
        if (stores && codes_) __stcg(static_cast<decltype(code)*>(codes_) + Block(place), scale.code);
        return scale.value;
      });
    };
    if (params_.rule == ScaleRule::kExact) return with(ScaleRule::kExact, uint32_t{});
    if (params_.rule == ScaleRule::kCeil) return with(ScaleRule::kCeil, uint32_t{});
    if (params_.rule == ScaleRule::kNvfp4) return with(ScaleRule::kNvfp4, uint8_t{});
    with(params_.rule == ScaleRule::kMxCeil ? ScaleRule::kMxCeil : ScaleRule::kMxFloor, uint8_t{});
  }

 private:
  __device__ int64_t Block(Place place) const {
    return int64_t{place.row >> params_.block_row_shift} * across_ + (place.column >> params_.block_column_shift);
  }

  const Params& params_;
  int across_;
  float largest_, factors_[2] = {};
  const float* given_ = nullptr;
  void* codes_ = nullptr;
};

// Rounds the runs of one copy of a tile.
template <bool kRandom, typename Layout>
class Encoder {
  static constexpr int kRun = Layout::kRun;

 public:
  __device__ Encoder(const Params& params, const Tile& tile)
      : key_(kRandom ? RandomKey::Load(params.key[tile.item], params.key_length) : RandomKey{}),
        origin_(kRandom ? tile.Origin(params) + tile.Position(params, 0, 0) : 0) {}

  // Calls `use(zero, codes)`, with a byte for each element. `with_type(body)` must call `body` with a zero of the
  // values' type. The run lies `offset` elements after the tile's corner.
  template <typename T, typename WithType, typename Use>
  __device__ void Encode(const Runs<T, kRun>& runs, int run, int64_t offset, float multiplier,
                         const WithType& with_type, const Use& use) const {
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = runs.template At<Layout>(run, i) * multiplier;
    uint32_t draws[kRun / 8][8];
#pragma unroll
    for (int i = 0; kRandom && i < kRun; i += 8) DrawEight(key_, origin_ + offset + i, draws[i / 8]);

    with_type([&](auto zero) {
      using V = decltype(zero);
      const auto random = [&](int i) { return RandomCode<V>(values[i], draws[i / 8][i % 8]); };
      const auto pair = [&](int i) -> uint16_t {
        return kRandom ? random(i) | random(i + 1) << 8 : NarrowSaturatedPair<V>(values[i], values[i + 1]);
      };
      Pack<uint32_t, kRun / 4> codes;
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const uint32_t four = BitCast<uint32_t>(ushort2{pair(i), pair(i + 2)});
        codes.values[i / 4] = IsSpoiled(multiplier) ? 0 : four;
      }
      use(zero, codes);
    });
  }

 private:
  RandomKey key_;
  uint64_t origin_;
};

// Packs codes of 4 bits, which come in a byte each.
template <int kWords>
__device__ Pack<uint32_t, kWords / 2> InPairs(const Pack<uint32_t, kWords>& codes) {
  Pack<uint32_t, kWords / 2> pairs;
#pragma unroll
  for (int i = 0; i < kWords; i += 2) {
    const uint32_t low = codes.values[i], high = codes.values[i + 1];
    pairs.values[i / 2] = __byte_perm(low + (low >> 4), high + (high >> 4), 0x6420);
  }
  return pairs;
}

__device__ inline bool HasAlignedRuns(const Copy& copy, int run) {
  return copy.columns % run == 0 && Pack<uint8_t>::IsAligned(copy.values);
}

}  // namespace quantize
}  // namespace jo
