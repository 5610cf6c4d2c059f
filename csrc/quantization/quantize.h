// quantize: a matrix as narrow floats, with a scale for each block.
//
// Strategy: a tile holds whole blocks, and stays on chip while their largest magnitudes become scales. A table has a
// slot for each block of the tile. Blocks that no tile can hold come with their scales already made. For both copies,
// the tile is square and is used once more, transposed.
// Bound: memory.
#pragma once

#include <cfloat>

#include "csrc/common/device.h"
#include "csrc/common/floats.h"
#include "csrc/common/philox.h"
#include "csrc/common/rounding.h"
#include "csrc/quantization/amax.h"

namespace jo {
namespace quantize {

// Saved programs hold these numbers. jax_ops/quantization/formats.py has them in the same order.
enum class ValueType { kE4M3, kE5M2, kE2M1 };
enum class ScaleRule { kGiven, kExact, kCeil, kMxCeil, kMxFloor, kNvfp4 };

inline constexpr int kTileShift = 14, kSquareShift = kTileShift / 2;  // logarithms of the largest tile, and of its side
inline constexpr int kGroupShift = 4;                                 // and of the narrowest block's width
inline constexpr int kWholeAxis = 31;                                 // and of a block's side that spans the matrix
inline constexpr int kMaxSlots = 1 << (kTileShift - kGroupShift);

// Calls `body` with a zero of that type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename F>
JO_HOST_DEVICE void WithValueType(ValueType type, F body) {
  if (type == ValueType::kE4M3) return body(Float8E4M3{});
  if (type == ValueType::kE5M2) return body(Float8E5M2{});
  body(Float4E2M1{});
}

JO_HOST_DEVICE float LargestOf(ValueType type) {
  return type == ValueType::kE4M3   ? kLargestOf<Float8E4M3>
         : type == ValueType::kE5M2 ? kLargestOf<Float8E5M2>
                                    : kLargestOf<Float4E2M1>;
}

// One copy of the result: of the matrix, or of its transpose.
struct Copy {
  int rows, columns, blocks_down, blocks_across;
  Operand<float> given;  // under kGiven, a `Scale` for each block
  void* values;
  void* scales;  // null if they are given or not wanted
  bool packed;   // whether two codes share a byte, with the first in the low half
};

struct Params {
  int batch;
  FloatOperand<float> x;
  ValueType type;
  ScaleRule rule;
  int block_row_shift, block_column_shift;
  Operand<float> factors;    // for NVFP4: what takes a block's largest magnitude to its scale, and the tensor's scale
  Operand<uint32_t> key;     // only for stochastic rounding
  Operand<uint32_t> origin;  // the position of the item's first element, in two words
  int key_length;
  bool both, fake;  // with `fake`, the values are scaled back and stored in the format of `x`
  Copy copies[2];
  uint32_t* amax;  // the bits of each item's largest magnitude, if it is wanted
};

void Quantize(const CpuThreads& threads, const Params& params);
void Quantize(CudaStream stream, const Params& params);

// A block's values are its elements times `multiplier`, and they come back times `scale`.
struct Scale {
  float multiplier, scale;
};

// A scale, and the bits that store it.
struct StoredScale {
  Scale value;
  uint32_t code;
};

// For an exponent from -127 to 127.
JO_HOST_DEVICE float PowerOfTwo(int exponent) { return BitCast<float>(Max((exponent + 127) << 23, 1 << 22)); }

// `largest` is that of the values' type, and `magnitude` that of the block.
JO_HOST_DEVICE StoredScale ScaleFor(ScaleRule rule, float largest, uint32_t magnitude, const float* factors) {
  const float nan = BitCast<float>(0x7fc00000), size = BitCast<float>(magnitude);
  const bool finite = magnitude < 0x7f800000;
  if (rule == ScaleRule::kNvfp4) {
    const Float8E4M3 code = Narrow<Float8E4M3>(finite ? Saturate(size * factors[0], kLargestOf<Float8E4M3>) : nan);
    const float scale = Widen(code);
    return {{scale == 0 ? 0 : Saturate(1 / (scale * factors[1]), FLT_MAX), scale}, code.bits};
  }
  if (rule == ScaleRule::kExact) {
    const float multiplier = !finite ? nan : magnitude == 0 ? 1 : Min(largest / size, 0x1p126f);
    const float scale = 1 / multiplier;
    return {{multiplier, scale}, BitCast<uint32_t>(scale)};
  }
  // The difference of the exponents, and for the ceiling one more if the block's fraction is the greater.
  const uint32_t limit = BitCast<uint32_t>(largest);
  const bool up = rule != ScaleRule::kMxFloor && (magnitude & 0x7fffff) > (limit & 0x7fffff);
  const int difference = static_cast<int>(magnitude >> 23) - static_cast<int>(limit >> 23) + up;
  const int exponent = Clamp(difference, rule == ScaleRule::kCeil ? -126 : -127, 127);
  const Scale scale = {finite ? PowerOfTwo(-exponent) : nan, finite ? PowerOfTwo(exponent) : nan};
  return {scale, rule == ScaleRule::kCeil ? BitCast<uint32_t>(scale.scale) : finite ? exponent + 127u : 255u};
}

JO_HOST_DEVICE Scale GivenScale(const Copy& copy, int item, int64_t block) {
  return {copy.given[item][2 * block], copy.given[item][2 * block + 1]};
}

// Calls `use` with a pointer to where the codes of an item's scales go, if they are wanted.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename F>
JO_HOST_DEVICE void WithScaleCodes(ScaleRule rule, const Copy& copy, int item, F use) {
  if (!copy.scales) return;
  const int64_t start = int64_t{copy.blocks_down} * copy.blocks_across * item;
  if (rule <= ScaleRule::kCeil) return use(static_cast<uint32_t*>(copy.scales) + start);
  use(static_cast<uint8_t*>(copy.scales) + start);
}

// A block whose scale is NaN has values of 0, since not every type has a NaN.
JO_HOST_DEVICE bool IsSpoiled(float multiplier) { return multiplier != multiplier; }
JO_HOST_DEVICE float Scaled(float x, float multiplier) { return IsSpoiled(multiplier) ? 0 : x * multiplier; }

template <typename T>
JO_HOST_DEVICE uint32_t RandomCode(float scaled, uint32_t draw) {
  return RoundTo(FormatOf<T>(), Saturate(scaled, kLargestOf<T>), RoundingRule<uint32_t>::Stochastic(draw));
}

JO_HOST_DEVICE float ScaledBack(float value, float scale, float tensor_scale) { return value * scale * tensor_scale; }

// A part of one copy of one item. Its sides are powers of two, of which `rows` and `columns` lie in the matrix.
struct Tile {
  int item, copy, first_row, first_column, rows, columns, row_shift, column_shift;

  JO_HOST_DEVICE bool IsWhole() const { return rows == 1 << row_shift && columns == 1 << column_shift; }

  JO_HOST_DEVICE Tile Transposed() const {
    return {item, 1, first_column, first_row, columns, rows, column_shift, row_shift};
  }

  // Where an element lies in its item, and in the whole result.
  JO_HOST_DEVICE int64_t Position(const Params& params, int row, int column) const {
    return (int64_t{first_row} + row) * params.copies[copy].columns + first_column + column;
  }
  JO_HOST_DEVICE int64_t ItemStart(const Params& params) const {
    return int64_t{params.copies[0].rows} * params.copies[0].columns * item;
  }
  JO_HOST_DEVICE int64_t Start(const Params& params) const { return ItemStart(params) + Position(params, 0, 0); }

  // The number in its item of an element's block.
  JO_HOST_DEVICE int64_t Block(const Params& params, int row, int column) const {
    const int64_t down = (first_row + row) >> params.block_row_shift;
    return down * params.copies[copy].blocks_across + ((first_column + column) >> params.block_column_shift);
  }

  // The position at which the item starts to draw. The two copies are half the range apart.
  JO_HOST_DEVICE uint64_t Origin(const Params& params) const {
    const uint32_t* words = params.origin[item];
    return (uint64_t{words[1]} << 32 | words[0]) + (uint64_t{copy != 0} << 63);
  }

  JO_HOST_DEVICE float TensorScale(const Params& params) const { return params.factors ? params.factors[item][1] : 1; }
};

// Cuts the items into tiles.
class Tiles {
 public:
  // A tile has 2^`area_shift` elements and 2^`width_shift` columns, as far as the blocks and the matrix allow.
  Tiles(const Params& params, int area_shift, int width_shift)
      : rows_(params.copies[0].rows), columns_(params.copies[0].columns) {
    const auto covering = [](int size) { return size > 1 ? 32 - __builtin_clz(size - 1) : 0; };
    const auto needed = [&](int block, int size) {
      return params.rule == ScaleRule::kGiven ? 0 : Min(block, covering(size));
    };
    const int least_rows = needed(params.block_row_shift, rows_);
    column_shift_ =
        Min(Min(Max(width_shift, area_shift - covering(rows_)), area_shift - least_rows), covering(columns_));
    column_shift_ = Max(Max(column_shift_, needed(params.block_column_shift, columns_)), kGroupShift);
    row_shift_ = Max(area_shift - column_shift_, least_rows);
    const int side = needed(Max(params.block_row_shift, params.block_column_shift), Max(rows_, columns_));
    if (params.both ? side > kSquareShift : row_shift_ + column_shift_ > kTileShift) {
      throw std::invalid_argument("blocks this large must come with their scales");
    }
    if (params.both) row_shift_ = column_shift_ = kSquareShift;
    down_ = CeilDiv(rows_, 1 << row_shift_), across_ = CeilDiv(columns_, 1 << column_shift_);
    count_ = int64_t{down_} * across_ * params.batch;
  }

  int64_t count() const { return count_; }
  int area() const { return 1 << (row_shift_ + column_shift_); }

  template <typename Index>
  JO_HOST_DEVICE Tile operator[](Index index) const {
    const Index band = index / across_;
    const int item = band / down_, row = band % down_ << row_shift_, column = index % across_ << column_shift_;
    const int rows = Min(rows_ - row, 1 << row_shift_), columns = Min(columns_ - column, 1 << column_shift_);
    return {item, 0, row, column, rows, columns, row_shift_, column_shift_};
  }

 private:
  int rows_, columns_, row_shift_, column_shift_, down_, across_;
  int64_t count_;
};

// Numbers the blocks of a tile, or the one block of which it is a part.
struct Slots {
  int row_shift, column_shift, across_shift, count;

  JO_HOST_DEVICE Slots(const Params& params, const Tile& tile)
      : row_shift(Min(params.block_row_shift, tile.row_shift)),
        column_shift(Min(params.block_column_shift, tile.column_shift)),
        across_shift(tile.column_shift - column_shift),
        count((((tile.rows - 1) >> row_shift) + 1) << across_shift) {}

  JO_HOST_DEVICE int Of(int row, int column) const { return row >> row_shift << across_shift | column >> column_shift; }

  // Whether a slot's block has any element.
  JO_HOST_DEVICE bool IsInside(const Tile& tile, int slot) const { return Column(slot) < tile.columns; }

  // The number of a slot's block in its item.
  JO_HOST_DEVICE int64_t Block(const Params& params, const Tile& tile, int slot) const {
    return tile.Block(params, Row(slot), Column(slot));
  }

  // Where in the tile it starts.
  JO_HOST_DEVICE int Row(int slot) const { return slot >> across_shift << row_shift; }
  JO_HOST_DEVICE int Column(int slot) const { return (slot & ((1 << across_shift) - 1)) << column_shift; }
};

}  // namespace quantize
}  // namespace jo
