// Moves a tile between an array and the cache. A tile's values lie row after row, with no gaps.
#pragma once

#include "csrc/common/simd.h"
#include "csrc/elementwise/tiling.h"

namespace jo {

// The most values in a tile.
template <typename T>
inline constexpr int kTileCapacity = 16384 / sizeof(T);

// Tiles that take several passes are small, so that the prefetcher runs ahead during those that stay in the cache.
Tiling PlanCpuTiles(const Loop& loop, int inputs, int value_bytes, bool one_pass = false);

// Where a tile lies in one array.
struct Patch {
  Element element;
  char* data;
  int rows, columns;
  int64_t down, across;

  Patch(const Arrays& arrays, const Tiling& tiling, const LoopTile& tile, int slot)
      : element(arrays[slot].element),
        data(arrays[slot].At<char>(tile.offsets[slot] * element.bytes)),
        rows(tile.rows),
        columns(tile.columns),
        down(tiling.down.strides[slot]),
        across(tiling.across.strides[slot]) {}

  Patch(Element element, char* data, int columns, int64_t across)
      : element(element), data(data), rows(1), columns(columns), down(0), across(across) {}

  bool dense() const { return (across == 1 || columns == 1) && (down == columns || rows == 1); }

  // Starts to fetch what follows a dense patch, which is most likely the next tile's.
  void PrefetchNext() const {
    const int bytes = dense() ? rows * columns * element.bytes : 0;
    Prefetch(data, bytes, bytes);
  }

  // Whether a functor can work on the array itself.
  template <typename T>
  bool Holds() const {
    return IsNative<T>(element) && dense();
  }
};

template <typename T>
struct TileIo {
  static void Load(Patch from, T* values);
  static void Store(const T* values, Patch to);
};

// The values of a tile of one input: in place where possible, and read only once while a broadcast repeats them.
template <typename T>
class TileReader {
 public:
  const T* Read(const Patch& patch) {
    if (patch.Holds<T>()) return reinterpret_cast<const T*>(patch.data);
    if (patch.data != data_ || patch.rows != rows_ || patch.columns != columns_) TileIo<T>::Load(patch, values_);
    data_ = patch.data, rows_ = patch.rows, columns_ = patch.columns;
    return values_;
  }

 private:
  const char* data_ = nullptr;
  int rows_ = 0, columns_ = 0;
  alignas(64) T values_[kTileCapacity<T>];
};

// Calls `fill(T*)` on the array itself where possible, and otherwise stores what it wrote.
template <typename T, typename F>
void WriteTile(const Patch& patch, F fill) {
  alignas(64) T values[kTileCapacity<T>];
  const bool in_place = patch.Holds<T>();
  fill(in_place ? reinterpret_cast<T*>(patch.data) : values);
  if (!in_place) TileIo<T>::Store(values, patch);
}

// The draws of `count` positions in a row, which are at most a tile's.
void DrawRun(RandomKey key, uint64_t position, int count, uint32_t* draws);

// The random bits of a tile. Each goes in the low bits of a word, and in a 16-byte one a second follows.
template <typename Word>
void DrawTile(const Arrays& arrays, const Tiling& tiling, const LoopTile& tile, Word* draws);

}  // namespace jo
