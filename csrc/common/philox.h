// Philox4x32-7 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a pure function of a key and a counter. Seven
// rounds are the fewest that its authors found to pass BigCrush. With ten, narrow casts are bound by arithmetic.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// The words of a JAX key, padded with zeros. The first two are Philox's key, and the others end its counter.
struct RandomKey {
  uint32_t words[4];

  JO_HOST_DEVICE static RandomKey Load(const uint32_t* data, int length) {
    return {{data[0], length > 1 ? data[1] : 0, length > 2 ? data[2] : 0, length > 3 ? data[3] : 0}};
  }
};

struct RandomBlock {
  uint32_t a, b, c, d;

  JO_HOST_DEVICE uint32_t operator[](int i) const { return i & 2 ? (i & 1 ? d : c) : (i & 1 ? b : a); }
};

JO_HOST_DEVICE RandomBlock Philox(RandomKey key, uint32_t counter_low, uint32_t counter_high) {
  RandomBlock x = {counter_low, counter_high, key.words[2], key.words[3]};
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 7
#endif
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t left = uint64_t{0xd2511f53} * x.a, right = uint64_t{0xcd9e8d57} * x.c;
    x = {static_cast<uint32_t>(right >> 32) ^ x.b ^ (key.words[0] + round * 0x9e3779b9), static_cast<uint32_t>(right),
         static_cast<uint32_t>(left >> 32) ^ x.d ^ (key.words[1] + round * 0xbb67ae85), static_cast<uint32_t>(left)};
  }
  return x;
}

JO_HOST_DEVICE RandomBlock Philox(RandomKey key, uint64_t counter) { return Philox(key, counter, counter >> 32); }

#ifdef __CUDACC__
// The draws of eight positions in a row. Position `p` takes word `p % 4` of the block at counter `p / 4`.
__device__ __forceinline__ void DrawEight(RandomKey key, uint64_t position, uint32_t (&draws)[8]) {
  const RandomBlock first = Philox(key, position / 4), second = Philox(key, position / 4 + 1);
  uint32_t words[11] = {first.a, first.b, first.c, first.d, second.a, second.b, second.c, second.d};
  if (position % 4 != 0) {
    const RandomBlock third = Philox(key, position / 4 + 2);
    words[8] = third.a, words[9] = third.b, words[10] = third.c;
#pragma unroll
    for (int i = 0; i < 9; ++i) words[i] = position & 2 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = position & 1 ? words[i + 1] : words[i];
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) draws[i] = words[i];
}
#endif

}  // namespace jo
