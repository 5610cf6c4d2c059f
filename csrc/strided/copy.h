// as_strided: a dense copy of any layout. Bound: memory.
#pragma once

#include "csrc/elementwise/loop.h"

namespace jo {

// The loop has one input, of the result's type.
void StridedCopy(const CpuThreads& threads, const Loop& loop);
void StridedCopy(CudaStream stream, const Loop& loop);

template <typename Word>
struct Copy {
  using Value = Word;
  static constexpr int kInputs = 1;
  static constexpr bool kRandom = false;

  template <typename N, typename In>
  JO_HOST_DEVICE void operator()(N count, const In& inputs, Word* result) const {
    Transform(count, result, [](Word word) { return word; }, &inputs[0][0]);
  }
};

template <typename Word>
inline constexpr bool kIsIdentity<Copy<Word>> = true;

// Words have at least `kLeast` bytes.
template <int kLeast, typename Device>
void RunCopy(const Device& device, Loop loop) {
  for (const int slot : {0, kResultSlot}) loop.arrays.slots[slot].element.kind = Kind::kUnsigned;  // bits as they are
  if constexpr (kLeast < 16) {
    if (loop.arrays[0].element.bytes > kLeast) return RunCopy<2 * kLeast>(device, loop);
  }
  Map(device, loop, Copy<Bits<kLeast>>());
}

}  // namespace jo
