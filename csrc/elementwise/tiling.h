// Cuts a loop into rectangles. Columns run along its last axis, and rows along one other.
//
// Tiles that add to the same sums are the members of a group. Where nothing is summed, each tile is a group.
#pragma once

#include "csrc/common/divisor.h"
#include "csrc/elementwise/loop.h"

namespace jo {

// The two axes of a tile, before its size is chosen.
struct TileAxes {
  LoopAxis down, across;
  int down_index;   // -1 in a loop of one axis
  bool transposed;  // whether an input is better read down the columns

  // `small` is an area below which the last two axes would make a tile that is mostly overhead.
  TileAxes(const Loop& loop, int inputs, int small)
      : across(loop.axes.back()), down_index(loop.TransposedAxis(inputs)) {
    transposed = down_index >= 0;
    if (!transposed) down_index = static_cast<int>(loop.axes.size()) - 2;
    if (down_index < 0) return;
    if (loop.axes[down_index].size * across.size < small) {
      const auto by_size = [](const LoopAxis& a, const LoopAxis& b) { return a.size < b.size; };
      const int longest = std::max_element(loop.axes.begin(), loop.axes.end() - 1, by_size) - loop.axes.begin();
      transposed &= longest == down_index;
      down_index = longest;
    }
    down = loop.axes[down_index];
  }
};

struct LoopTile {
  int64_t offsets[kSlots];
  int rows, columns;
};

class Tiling {
 public:
  LoopAxis down, across;
  int rows, columns;
  int groups = 1, members = 1;
  bool sums_down, sums_across;

  Tiling(const Loop& loop, const TileAxes& axes, int rows, int columns)
      : down(axes.down), across(axes.across), rows(rows), columns(columns) {
    const auto is_summed = [&](const LoopAxis& axis) {
      return loop.arrays[kSumSlot].data && axis.strides[kSumSlot] == 0;
    };
    sums_down = is_summed(down), sums_across = is_summed(across);
    const int last = static_cast<int>(loop.axes.size()) - 1;
    for (const bool summed : {false, true}) {
      for (int i = last; i >= 0; --i) {
        const LoopAxis& axis = loop.axes[i];
        const int extent = i == last ? columns : i == axes.down_index ? rows : 1;
        const int64_t tiles = CeilDiv(axis.size, extent);
        if (is_summed(axis) != summed || tiles == 1) continue;
        if (tiles > INT32_MAX / groups / members) throw std::invalid_argument("the work needs 2^31 tiles or more");
        (summed ? members : groups) *= tiles;
        group_rank_ += !summed;
        Step& step = steps_[rank_++];
        step = {Divisor(tiles), i == axes.down_index ? rows : 0, i == last ? columns : 0};
        for (int slot = 0; slot < kSlots; ++slot) step.strides[slot] = axis.strides[slot] * extent;
      }
    }
  }

  JO_HOST_DEVICE LoopTile At(int group, int member = 0) const {
    LoopTile tile = {};
    int64_t rows_left = down.size, columns_left = across.size;
    int index = member * groups + group;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < rank_; ++i) {
      const Step& step = steps_[i];
      const int64_t place = step.tiles.Take(index);
      rows_left -= place * step.rows, columns_left -= place * step.columns;
      for (int slot = 0; slot < kSlots; ++slot) tile.offsets[slot] += place * step.strides[slot];
    }
    tile.rows = Min<int64_t>(rows_left, rows), tile.columns = Min<int64_t>(columns_left, columns);
    return tile;
  }

  // Moves `tile` on to `member` from the one before, cheaply while it is the same size and in line.
  // `in_line` starts at 0.
  JO_HOST_DEVICE void Next(int group, int member, int& in_line, LoopTile& tile) const {
    const Step& step = steps_[group_rank_];
    if (in_line-- > 0) {
      for (int slot = 0; slot < kSlots; ++slot) tile.offsets[slot] += step.strides[slot];
      return;
    }
    tile = At(group, member);
    in_line = step.tiles.value() - 2 - step.tiles.Take(member);  // the last of a line may be smaller
  }

 private:
  // An axis of the grid of tiles.
  struct Step {
    Divisor tiles;
    int rows, columns;
    int64_t strides[kSlots];
  };

  int rank_ = 0, group_rank_ = 0;
  Step steps_[kMaxRank] = {};  // fastest first: those of groups, then those of members
};

}  // namespace jo
