// Matrix transposition on the CPU, in square blocks that are transposed inside 16-byte registers.
#pragma once

#include <utility>

#include "csrc/common/numeric.h"

namespace jo {
namespace transpose {

// Interleaves the lower halves of two vectors, or with `kFrom` at the middle, the upper halves.
template <int kFrom, typename Vector, int... kLanes>
Vector Interleave(Vector a, Vector b, std::integer_sequence<int, kLanes...>) {
  return Vector{(kLanes % 2 ? b : a)[kFrom + kLanes / 2]...};
}

template <typename T>
void TransposeBlock(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kSide = 16 / sizeof(T);
  typedef Bits<sizeof(T)> Vector __attribute__((vector_size(16)));
  Vector rows[kSide], mixed[kSide];
  for (int i = 0; i < kSide; ++i) memcpy(&rows[i], from + i * from_stride, sizeof(Vector));
#pragma GCC unroll 4
  for (int done = 1; done < kSide; done *= 2) {
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = Interleave<0>(rows[i], rows[i + kSide / 2], std::make_integer_sequence<int, kSide>());
      mixed[2 * i + 1] = Interleave<kSide / 2>(rows[i], rows[i + kSide / 2], std::make_integer_sequence<int, kSide>());
    }
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) memcpy(to + i * to_stride, &rows[i], sizeof(Vector));
}

}  // namespace transpose

// to[j * to_stride + i] = from[i * from_stride + j]
template <typename T>
void Transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride) {
  constexpr int64_t kSide = 16 / sizeof(T), kLine = 64 / sizeof(T);
  if (rows < kSide || columns < kSide) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
    }
    return;
  }
  // A strip of rows fills whole cache lines of the result. Blocks at the far edges overlap their neighbours.
  for (int64_t strip = 0; strip < rows; strip += kLine) {
    for (int64_t column = 0; column < columns; column += kSide) {
      for (int64_t row = strip; row < Min(strip + kLine, rows); row += kSide) {
        const int64_t i = Min(row, rows - kSide), j = Min(column, columns - kSide);
        transpose::TransposeBlock(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
      }
    }
  }
}

}  // namespace jo
