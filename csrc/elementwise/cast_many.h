// cast_many: casts many dense arrays of floats, after adding an update to each if there is one.
//
// Strategy: the arrays are cut into chunks that are numbered in one sequence, so that small arrays share a launch.
// Bound: memory.
#pragma once

#include <vector>

#include "csrc/elementwise/cast.h"

namespace jo {

// `result` may be `x` itself.
struct Leaf {
  const void *x, *update;
  void* result;
  int64_t size;
};

// What all the leaves share. Their elements are floats of at most 32 bits.
struct LeafCast {
  Element from, update, to;
  bool adds;
  Rounding rounding;
  bool saturate;
  const uint32_t* keys;  // one for each leaf, for stochastic rounding
  int key_length;

  JO_HOST_DEVICE RandomKey Key(int64_t leaf) const { return RandomKey::Load(keys + leaf * key_length, key_length); }

  // From the bits of a float32 sum to those of the result.
  template <bool kRandom>
  RealCast<uint32_t, kRandom> Functor() const {
    return {Element::Of<float>(), to, rounding, saturate};
  }
};

void CastMany(const CpuThreads& threads, const LeafCast& cast, const std::vector<Leaf>& leaves);
void CastMany(CudaStream stream, const LeafCast& cast, const std::vector<Leaf>& leaves);

}  // namespace jo
