#include "csrc/elementwise/tile_cpu.h"

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"

namespace jo {
namespace {

// Copies `rows` x `columns` elements, changing their size.
template <typename From, typename To>
void Move(const From* from, int64_t from_down, int64_t from_across, To* to, int64_t to_down, int64_t to_across,
          int rows, int columns) {
  if (columns < 8 && rows > columns) {  // too short for a vector, so take the longer way round
    std::swap(rows, columns), std::swap(from_down, from_across), std::swap(to_down, to_across);
  }
  const auto each_row = [&](auto from_step, auto to_step) {
    for (int64_t row = 0, count = columns; row < rows; ++row) {  // a copy, which no store could be thought to change
      const From* __restrict source = from + row * from_down;
      To* __restrict target = to + row * to_down;
      for (int64_t i = 0; i < count; ++i) target[i * to_step] = Resize<To>(source[i * from_step]);
    }
  };
  const std::integral_constant<int, 1> one;
  if (std::is_same_v<From, To> && to_across == 1 && from_across == 1 && columns * sizeof(To) >= 4096) {
    for (int row = 0; row < rows; ++row) memcpy(to + row * to_down, from + row * from_down, columns * sizeof(To));
    return;  // for shorter rows, such as windows of audio, the loop below is as fast or faster
  }
  if (to_across == 1 && from_across == 1) return Vectorized([&] { each_row(one, one); });
  if (to_across == 1 && from_across == 0) return each_row(std::integral_constant<int, 0>(), one);
  each_row(from_across, to_across);
}

template <typename Word>
__attribute__((noinline)) void Gather(Patch from, Word* words) {
  if (from.dense()) from = Patch(from.element, from.data, from.rows * from.columns, 1);
  WithBits<sizeof(Word)>(from.element.bytes, [&](auto zero) {
    using Stored = decltype(zero);
    const Stored* data = reinterpret_cast<const Stored*>(from.data);
    if constexpr (sizeof(Stored) < 16) {
      if (from.down == 1 && std::abs(from.across) > 1 && Min(from.rows, from.columns) >= 16) {
        if constexpr (std::is_same_v<Stored, Word>) {
          return Transpose(data, from.across, from.columns, from.rows, words, from.columns);
        } else {
          Stored transposed[kTileCapacity<Word>];
          Transpose(data, from.across, from.columns, from.rows, transposed, from.columns);
          return Move(transposed, 0, 1, words, 0, 1, 1, from.rows * from.columns);
        }
      }
    }
    Move(data, from.down, from.across, words, from.columns, 1, from.rows, from.columns);
  });
}

template <typename Word>
__attribute__((noinline)) void Scatter(const Word* words, Patch to) {
  if (to.dense()) to = Patch(to.element, to.data, to.rows * to.columns, 1);
  WithBits<sizeof(Word)>(to.element.bytes, [&](auto zero) {
    Move(words, to.columns, 1, reinterpret_cast<decltype(zero)*>(to.data), to.down, to.across, to.rows, to.columns);
  });
}

// Whether words are values of T, once padded with zeros or cut short.
template <typename T>
bool NeedsNoConversion(Element element) {
  return IsNative<T>(element) || (Element::Of<T>().is_integer() && element.kind == Kind::kUnsigned);
}

template <typename T>
using HalfOf = Bits<sizeof(T) / 2>;

// The data of a dense patch whose elements are half a T, as 16-bit floats are, or else null. Such elements are common
// enough to be converted as they move.
template <typename T>
HalfOf<T>* AsHalves(const Patch& patch) {
  const bool halves = !Element::Of<T>().is_integer() && patch.dense() && 2 * patch.element.bytes == sizeof(T);
  return halves ? reinterpret_cast<HalfOf<T>*>(patch.data) : nullptr;
}

}  // namespace

void DrawRun(RandomKey key, uint64_t position, int count, uint32_t* draws) {
  alignas(64) uint32_t words[kTileCapacity<uint32_t> + 4];
  const int skipped = position % 4, needed = CeilDiv(skipped + count, 4);
  Vectorized([&] {
    const RandomKey own = key;
    const uint32_t low = position / 4, high = position / 4 >> 32;
    for (uint32_t i = 0, end = needed; i < end; ++i) {
      const RandomBlock block = Philox(own, low + i, high + (low + i < low));
      for (int k = 0; k < 4; ++k) words[4 * size_t{i} + k] = block[k];
    }
  });
  std::copy_n(words + skipped, count, draws);
}

Tiling PlanCpuTiles(const Loop& loop, int inputs, int value_bytes, bool one_pass) {
  const TileAxes axes(loop, inputs, /*small=*/64);
  const int area = (axes.transposed || one_pass ? kTileCapacity<char> : 2048) / value_bytes;
  const int rows = axes.transposed ? Min<int64_t>(axes.down.size, Min(256 / value_bytes, 128)) : 1;
  const int columns = Min<int64_t>(axes.across.size, area / rows);
  return Tiling(loop, axes, Min<int64_t>(axes.down.size, area / columns), columns);
}

template <typename T>
void TileIo<T>::Load(Patch from, T* values) {
  if (NeedsNoConversion<T>(from.element)) return Gather(from, reinterpret_cast<WordOf<T>*>(values));
  const Count<kTileCapacity<T>> count = {from.rows * from.columns};
  if (const auto* halves = AsHalves<T>(from)) {
    return Vectorized([&] {
      WithDecoder<T>(from.element, [&](auto decode) {
        Transform(count, values, [=](auto half) { return decode(Resize<WordOf<T>>(half)); }, halves);
      });
    });
  }
  alignas(64) WordOf<T> words[kTileCapacity<T>];
  Gather(from, words);
  Vectorized([&] { Decode(count, from.element, words, values); });
}

template <typename T>
void TileIo<T>::Store(const T* values, Patch to) {
  if (NeedsNoConversion<T>(to.element)) return Scatter(reinterpret_cast<const WordOf<T>*>(values), to);
  const Count<kTileCapacity<T>> count = {to.rows * to.columns};
  if (auto* halves = AsHalves<T>(to)) {
    return Vectorized([&] {
      WithEncoder<T>(to.element, [&](auto encode) {
        Transform(count, halves, [=](T value) { return Resize<HalfOf<T>>(encode(value)); }, values);
      });
    });
  }
  alignas(64) WordOf<T> words[kTileCapacity<T>];
  Vectorized([&] { Encode(count, to.element, values, words); });
  Scatter(words, to);
}

template <typename Word>
void DrawTile(const Arrays& arrays, const Tiling& tiling, const LoopTile& tile, Word* draws) {
  const int64_t *down = tiling.down.strides, *across = tiling.across.strides;
  const Count<kTileCapacity<Word>> count = {tile.rows * tile.columns};
  int run = 1;  // elements that share a key and have successive positions
  if (across[kKeySlot] == 0 && across[kPositionSlot] == 1) {
    run = down[kKeySlot] == 0 && down[kPositionSlot] == tile.columns ? count.value : tile.columns;
  }
  constexpr int kParts = sizeof(Word) == 16 ? 2 : 1;
  uint32_t bits[kParts][kTileCapacity<Word>];
  for (int i = 0; i < count.value; i += run) {
    const int row = i / tile.columns, column = i % tile.columns;
    const auto at = [&](int slot) { return tile.offsets[slot] + row * down[slot] + column * across[slot]; };
    for (int part = 0; part < kParts; ++part) {
      const uint64_t position = arrays.noise.Origin() + at(kPositionSlot) + part * Noise::kImaginary;
      DrawRun(arrays.Key(at(kKeySlot)), position, run, bits[part] + i);
    }
  }
  if constexpr (kParts == 2) {
    Transform(count, draws, [](uint32_t re, uint32_t im) { return Word{re, im}; }, &bits[0][0], &bits[1][0]);
  } else {
    Move(bits[0], 0, 1, draws, 0, 1, 1, count.value);
  }
}

template struct TileIo<uint8_t>;
template struct TileIo<uint16_t>;
template struct TileIo<uint32_t>;
template struct TileIo<uint64_t>;
template struct TileIo<Bits128>;
template struct TileIo<float>;
template struct TileIo<double>;
template struct TileIo<Complex<float>>;
template struct TileIo<Complex<double>>;
template void DrawTile(const Arrays&, const Tiling&, const LoopTile&, uint32_t*);
template void DrawTile(const Arrays&, const Tiling&, const LoopTile&, uint64_t*);
template void DrawTile(const Arrays&, const Tiling&, const LoopTile&, Bits128*);

}  // namespace jo
