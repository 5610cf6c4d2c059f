// Cuts the levels of some planes into tiles. A plane is one head of one map.
#pragma once

#include "csrc/common/divisor.h"
#include "csrc/sampling/points/points.h"

namespace jo::points {

class MapTiles {
 public:
  struct Tile {
    Level level;
    int plane, x, y;
  };

  MapTiles() = default;

  template <typename A>
  MapTiles(const Points<A>& points, int planes, int width, int height) : width_(width), height_(height) {
    int total = 0;
    for (int i = 0; i < points.level_count; ++i) {
      const Level& level = points.levels[i];
      const int across = CeilDiv(level.width, width), count = across * CeilDiv(level.height, height);
      levels_[i] = {level, Divisor(Max(across, 1)), total, total + count};
      total += count;
    }
    of_plane_ = Divisor(Max(total, 1)), count_ = planes * total;
  }

  JO_HOST_DEVICE int count() const { return count_; }
  JO_HOST_DEVICE int height() const { return height_; }

  __device__ Tile operator[](int index) const {
    int tile = of_plane_.Take(index), number = 0;
    while (tile >= levels_[number].end_tile) ++number;
    tile -= levels_[number].first_tile;
    const int x = levels_[number].across.Take(tile) * width_;
    return {levels_[number].level, index, x, tile * height_};
  }

 private:
  struct TiledLevel {
    Level level;
    Divisor across;
    int first_tile, end_tile;
  };

  int width_, height_, count_ = 0;
  Divisor of_plane_;
  TiledLevel levels_[kMaxLevels];
};

}  // namespace jo::points
