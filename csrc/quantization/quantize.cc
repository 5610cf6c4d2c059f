// A tile is widened into the cache, with its rows padded to whole groups of 16. Each step is then a pass over groups.
#include "csrc/quantization/quantize.h"

#include <algorithm>

#include "csrc/elementwise/tile_cpu.h"

namespace jo {
namespace quantize {
namespace {

constexpr int kGroup = 1 << kGroupShift, kCapacity = 1 << kTileShift, kPiece = kTileCapacity<float>;
constexpr int kRunShift = 7, kRun = 1 << kRunShift;

Element ElementOf(Format format) {
  if (format == Format::kWide) return Element::Of<float>();
  return format == Format::kFloat16 ? Element::Of<Float16>() : Element::Of<BFloat16>();
}

class TileWork {
 public:
  TileWork(const Params& params, const Tile& tile)
      : params_(params),
        tile_(tile),
        slots_(params, tile),
        groups_(CeilDiv(tile.columns, kGroup)),
        pitch_(groups_ * kGroup),
        in_runs_(slots_.column_shift >= kRunShift && !params.key && !params.fake && !params.copies[tile.copy].packed) {}

  void Run() {
    Load();
    FindScales();
    if (in_runs_) return WithValueType(params_.type, [&](auto zero) { ConvertRuns<decltype(zero)>(); });
    SpreadScales();
    if (params_.key) Draw();
    WithValueType(params_.type, [&](auto zero) { Convert<decltype(zero)>(); });
    if (!params_.fake) return StoreCodes();
    const Element element = ElementOf(params_.x.whole.format);
    char* result = static_cast<char*>(params_.copies[0].values) + tile_.ItemStart(params_) * element.bytes;
    ForEachPiece(result, [&](const Patch& patch, float* values) { TileIo<float>::Store(values, patch); });
  }

 private:
  // Calls `body(patch, values)` on pieces of the tile that `TileIo` can move. `matrix` has the layout of `x`.
  template <typename F>
  void ForEachPiece(const void* matrix, F body) {
    const Element element = ElementOf(params_.x.whole.format);
    const int64_t length = params_.copies[0].columns, down = tile_.copy ? 1 : length, across = tile_.copy ? length : 1;
    const int height = pitch_ == tile_.columns ? Max(kPiece / pitch_, 1) : 1;
    for (int row = 0; row < tile_.rows; row += height) {
      for (int column = 0; column < tile_.columns; column += kPiece) {
        const int64_t start = (tile_.first_row + row) * down + (tile_.first_column + column) * across;
        char* data = const_cast<char*>(static_cast<const char*>(matrix)) + start * element.bytes;
        Patch patch(element, data, Min(kPiece, tile_.columns - column), across);
        patch.rows = Min(height, tile_.rows - row), patch.down = down;
        body(patch, values_ + row * pitch_ + column);
      }
    }
  }

  void Load() {
    ForEachPiece(params_.x[tile_.item].data, [&](const Patch& patch, float* values) {
      if (!in_runs_) patch.PrefetchNext();
      TileIo<float>::Load(patch, values);
    });
    if (pitch_ == tile_.columns) return;
    for (int row = 0; row < tile_.rows; ++row)
      std::fill_n(values_ + row * pitch_ + tile_.columns, pitch_ - tile_.columns, 0);
  }

  void FindScales() {
    alignas(64) uint32_t maxima[kMaxSlots];
    if (params_.rule != ScaleRule::kGiven || params_.amax) FindMaxima(maxima);
    if (params_.amax) Raise(params_.amax + tile_.item, *std::max_element(maxima, maxima + slots_.count));
    params_.rule == ScaleRule::kGiven ? ReadScales(table_) : MakeScales(maxima, table_);
  }

  // Gives each group the scale of its block.
  void SpreadScales() {
    const Slots slots = slots_;  // a copy, which no store could be thought to change
    for (int row = 0, groups = groups_; row < tile_.rows; ++row) {
      for (int group = 0; group < groups; ++group)
        scales_[row * groups + group] = table_[slots.Of(row, group * kGroup)];
    }
  }

  // Neighbours are paired off for as long as they share a block. Unlike a reduction of each block, that fills vectors.
  void FindMaxima(uint32_t* maxima) {
    const Slots slots = slots_;
    uint32_t *from = draws_, *to = draws_ + kCapacity / 2;  // there are no draws yet
    int shift = 1;
    Vectorized([&] {
      const auto pair_off = [&](const auto* __restrict source, uint32_t* __restrict target, auto read) {
        for (size_t i = 0, count = tile_.rows * pitch_ >> shift; i < count; ++i) {
          target[i] = Max(read(source[2 * i]), read(source[2 * i + 1]));
        }
      };
      if (slots.column_shift >= kRunShift && pitch_ % kRun == 0) {  // a run folds into one group with no shuffle
        for (int run = 0, runs = tile_.rows * pitch_ / kRun; run < runs; ++run) {
#pragma omp simd
          for (int i = 0; i < kGroup; ++i) {
            uint32_t most = 0;
#pragma GCC unroll 8
            for (int j = 0; j < kRun; j += kGroup) most = Max(most, Magnitude(values_[run * kRun + j + i]));
            from[run * kGroup + i] = most;
          }
        }
        shift = kRunShift - kGroupShift;
      } else {
        pair_off(+values_, from, [](float x) { return Magnitude(x); });
      }
      for (; shift < slots.column_shift && pitch_ % (2 << shift) == 0; std::swap(from, to)) {
        ++shift;
        pair_off(from, to, [](uint32_t x) { return x; });
      }
    });
    std::fill_n(maxima, slots.count, 0);
    for (int row = 0, across = pitch_ >> shift; row < tile_.rows; ++row) {
      for (int i = 0; i < across; ++i) {
        uint32_t& slot = maxima[slots.Of(row, i << shift)];
        slot = Max(slot, from[row * across + i]);
      }
    }
  }

  void ReadScales(Scale* table) const {
    for (int slot = 0; slot < slots_.count; ++slot) {
      if (!slots_.IsInside(tile_, slot)) continue;
      table[slot] = GivenScale(params_.copies[tile_.copy], tile_.item, slots_.Block(params_, tile_, slot));
    }
  }

  void MakeScales(const uint32_t* maxima, Scale* table) const {
    alignas(64) uint32_t codes[kMaxSlots];
    const ScaleRule rule = params_.rule;
    const float largest = LargestOf(params_.type);
    float factors[2] = {};
    if (params_.factors) std::copy_n(params_.factors[tile_.item], 2, factors);
    Vectorized([&] {
      const auto make = [&](ScaleRule known) {
#pragma omp simd
        for (int slot = 0; slot < slots_.count; ++slot) {
          const StoredScale scale = ScaleFor(known, largest, maxima[slot], factors);
          table[slot].multiplier = scale.value.multiplier, table[slot].scale = scale.value.scale,
          codes[slot] = scale.code;
        }
      };
      if (rule == ScaleRule::kNvfp4) return make(ScaleRule::kNvfp4);  // a loop for each, so that it has no branch
      if (rule == ScaleRule::kMxCeil) return make(ScaleRule::kMxCeil);
      if (rule == ScaleRule::kMxFloor) return make(ScaleRule::kMxFloor);
      rule == ScaleRule::kExact ? make(ScaleRule::kExact) : make(ScaleRule::kCeil);
    });
    WithScaleCodes(rule, params_.copies[tile_.copy], tile_.item, [&](auto* stored) {
      const int inside = CeilDiv(tile_.columns, 1 << slots_.column_shift);
      for (int first = 0; first < slots_.count; first += 1 << slots_.across_shift) {
        std::copy_n(codes + first, inside, stored + slots_.Block(params_, tile_, first));
      }
    });
  }

  void Draw() {
    const RandomKey key = RandomKey::Load(params_.key[tile_.item], params_.key_length);
    for (int row = 0; row < tile_.rows; ++row) {
      for (int column = 0; column < pitch_; column += kPiece) {
        const uint64_t position = tile_.Origin(params_) + tile_.Position(params_, row, column);
        DrawRun(key, position, Min(kPiece, pitch_ - column), draws_ + row * pitch_ + column);
      }
    }
  }

  template <typename T>
  static uint8_t CodeOf(float scaled) {
    return Narrow<T>(Saturate(scaled, kLargestOf<T>)).bits;
  }

  // Where long runs share a scale, one pass scales, rounds and stores them. Meanwhile it fetches the next tile.
  template <typename T>
  void ConvertRuns() {
    const Floats<float> x = params_.x[tile_.item];
    const int64_t length = params_.copies[0].columns, width = x.width();
    const int64_t ahead = tile_.columns == length ? tile_.rows * length : tile_.columns;
    uint8_t* const codes = static_cast<uint8_t*>(params_.copies[tile_.copy].values) + tile_.ItemStart(params_);
    Vectorized([&, tile = tile_, slots = slots_] {
      for (int row = 0; row < tile.rows; ++row) {
        const int64_t start = tile.Position(params_, row, 0);
        for (int column = 0; column < tile.columns; column += kRun) {
          if (tile.copy == 0) Prefetch(x.data, (start + column + ahead) * width, kRun * width);
          const float multiplier = table_[slots.Of(row, column)].multiplier;
          Transform(
              Count<kRun>{Min(kRun, tile.columns - column)}, codes + start + column,
              [=](float value) { return CodeOf<T>(Scaled(value, multiplier)); }, values_ + row * pitch_ + column);
        }
      }
    });
  }

  template <typename T>
  void Convert() {
    const int groups = tile_.rows * groups_;
    const Count<kCapacity> count = {groups * kGroup};
    const float tensor_scale = tile_.TensorScale(params_);
    Vectorized([&] {
      for (int group = 0; group < groups; ++group) {
        const float multiplier = scales_[group].multiplier;
        float* values = values_ + group * kGroup;
#pragma omp simd
        for (int i = 0; i < kGroup; ++i) values[i] = Scaled(values[i], multiplier);
      }
      if (params_.key) {
        Transform(count, codes_, [](float x, uint32_t draw) { return RandomCode<T>(x, draw); }, +values_, +draws_);
      } else {
        Transform(count, codes_, [](float x) { return CodeOf<T>(x); }, +values_);
      }
      if (!params_.fake) return;
      Transform(count, values_, [](uint8_t code) { return Widen(T{code}); }, +codes_);
      for (int group = 0; group < groups; ++group) {
        const float scale = scales_[group].scale;
        float* values = values_ + group * kGroup;
#pragma omp simd
        for (int i = 0; i < kGroup; ++i) values[i] = ScaledBack(values[i], scale, tensor_scale);
      }
    });
  }

  void StoreCodes() {
    const Copy& copy = params_.copies[tile_.copy];
    if (copy.packed) {
      Vectorized([&] {
        for (size_t i = 0, pairs = tile_.rows * pitch_ / 2; i < pairs; ++i)
          pairs_[i] = codes_[2 * i] | codes_[2 * i + 1] << 4;
      });
    }
    for (int row = 0; row < tile_.rows; ++row) {
      const int64_t start = tile_.ItemStart(params_) + tile_.Position(params_, row, 0);
      const uint8_t* from = (copy.packed ? pairs_ : codes_) + (row * pitch_ >> copy.packed);
      memcpy(static_cast<uint8_t*>(copy.values) + (start >> copy.packed), from, tile_.columns >> copy.packed);
    }
  }

  const Params& params_;
  const Tile tile_;
  const Slots slots_;
  const int groups_, pitch_;  // of a row
  const bool in_runs_;
  alignas(64) Scale table_[kMaxSlots];  // for each block
  Scale scales_[kMaxSlots];             // for each group
  alignas(64) float values_[kCapacity];
  alignas(64) uint32_t draws_[kCapacity];
  alignas(64) uint8_t codes_[kCapacity], pairs_[kCapacity / 2];
};

}  // namespace

void Quantize(const CpuThreads& threads, const Params& params) {
  if (params.amax) std::fill_n(params.amax, params.batch, 0);
  const Tiles tiles(params, /*area_shift=*/12, /*width_shift=*/12);
  threads.ParallelFor(tiles.count(), 0.5 * tiles.area(), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      TileWork(params, tiles[index]).Run();
      if (params.both) TileWork(params, tiles[index].Transposed()).Run();
    }
  });
}

}  // namespace quantize
}  // namespace jo
