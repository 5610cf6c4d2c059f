// A thread's share of a loop, and how it moves between registers and memory.
//
// A thread holds a few packs, each of 16 bytes of words. A walk, from walk_strips.cuh or walk_tiles.cuh, says how many
// (`kPacks`, or `kShare` elements) and where they lie in each slot:
//
//   bool Packed(slot)                 each pack is whole, contiguous and aligned, so one access moves it
//   void Packs(slot, offsets)         if so, where they start
//   void Elements(slot, p, offsets)   where each element of pack p lies; one outside the loop gets another's place
//   bool Has(element)                 whether it is inside the loop; a thread without element 0 must do nothing
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/elementwise/loop.h"

namespace jo {

inline constexpr int kLoopThreads = 256;

template <typename T>
inline constexpr int kWidth = 16 / sizeof(T);

// Whether every pack that starts at a multiple of `width` along `axis` is contiguous and aligned.
inline bool HasAlignedPacks(const Loop& loop, int slot, int axis, int width) {
  const Array& array = loop.arrays[slot];
  if (reinterpret_cast<uintptr_t>(array.data) % (width * Max(array.element.bytes, 1)) != 0) return false;
  for (int i = 0; i < static_cast<int>(loop.axes.size()); ++i) {
    const int64_t stride = loop.axes[i].strides[slot];
    if (i == axis ? stride != 1 : stride % width != 0) return false;
  }
  return true;
}

// Whether one block of random bits serves each pack of a row.
inline bool DrawsInPacks(const Loop& loop, int width) {
  return loop.arrays.noise.key_length && loop.axes.back().strides[kKeySlot] == 0 &&
         HasAlignedPacks(loop, kPositionSlot, loop.axes.size() - 1, width);
}

// Calls `body(element, offset)`. A pack at a time, since the offsets of all would not fit in registers.
template <typename T, typename Walk, typename F>
__device__ __forceinline__ void EachElement(const Walk& walk, int slot, F body) {
#pragma unroll
  for (int p = 0; p < Walk::kPacks; ++p) {
    int64_t offsets[kWidth<T>];
    walk.Elements(slot, p, offsets);
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) body(p * kWidth<T> + i, offsets[i]);
  }
}

// Packs of `kCount` arrays with elements of one size. All loads are issued before any is waited for.
template <int kCount, int kPacks, typename Word>
__device__ __forceinline__ void LoadPacks(const Array* arrays, const int64_t (*offsets)[kPacks],
                                          Word (*words)[kPacks * kWidth<Word>]) {
  WithBits<sizeof(Word)>(arrays[0].element.bytes, [&](auto zero) {
    using Stored = decltype(zero);
    Pack<Stored, kWidth<Word>> packs[kCount][kPacks] = {};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k > 0 && !arrays[k].data) continue;
#pragma unroll
      for (int p = 0; p < kPacks; ++p) packs[k][p] = packs[k][p].Load(arrays[k].At<Stored>(offsets[k][p]));
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
#pragma unroll
      for (int i = 0; i < kPacks * kWidth<Word>; ++i) {
        words[k][i] = Resize<Word>(packs[k][i / kWidth<Word>].values[i % kWidth<Word>]);
      }
    }
  });
}

template <typename Walk, typename Word>
__device__ __forceinline__ void LoadWords(const Walk& walk, const Array& array, int slot, Word (&words)[Walk::kShare]) {
  int64_t offsets[Walk::kPacks];
  if (kWidth<Word> > 1 && walk.Packed(slot)) return walk.Packs(slot, offsets), LoadPacks<1>(&array, &offsets, &words);
  if constexpr (Walk::kTransposes) {
    if (walk.Transposed(slot)) {  // packs run down the columns, and change places in registers
      Word columns[Walk::kShare];
      walk.TransposedPacks(slot, offsets), LoadPacks<1>(&array, &offsets, &columns);
#pragma unroll
      for (int i = 0; i < Walk::kShare; ++i) words[i] = columns[i % kWidth<Word> * Walk::kPacks + i / kWidth<Word>];
      return;
    }
  }
  WithBits<sizeof(Word)>(array.element.bytes, [&](auto zero) {
    using Stored = decltype(zero);
    EachElement<Word>(walk, slot, [&](int i, int64_t offset) {
      words[i] = Resize<Word>(Pack<Stored, 1>::Load(array.At<Stored>(offset)).values[0]);
    });
  });
}

// Reads the inputs that the loop has. One at a time, each costs a trip to memory, because the compiler waits for
// loads where branches meet. So the usual case is taken as a whole.
template <int kInputs, typename Walk, typename T>
__device__ __forceinline__ void LoadInputs(const Walk& walk, const Arrays& arrays, T (*inputs)[Walk::kShare]) {
  WordOf<T> words[kInputs][Walk::kShare] = {};
  bool alike = kInputs > 1;
#pragma unroll
  for (int k = 0; k < kInputs; ++k) {
    alike &= !arrays[k].data | (walk.Packed(k) & (arrays[k].element.bytes == arrays[0].element.bytes));
  }
  if (alike) {
    int64_t offsets[kInputs][Walk::kPacks];
#pragma unroll
    for (int k = 0; k < kInputs; ++k) walk.Packs(k, offsets[k]);
    LoadPacks<kInputs>(arrays.slots, offsets, words);
  } else {
#pragma unroll
    for (int k = 0; k < kInputs; ++k) {
      if (k == 0 || arrays[k].data) LoadWords(walk, arrays[k], k, words[k]);
    }
  }
#pragma unroll
  for (int k = 0; k < kInputs; ++k) Decode(Count<Walk::kShare>(), arrays[k].element, words[k], inputs[k]);
}

template <typename Walk, typename T>
__device__ __forceinline__ void StoreValues(const Walk& walk, const Array& array, int slot, const T* values) {
  WordOf<T> words[Walk::kShare];
  Encode(Count<Walk::kShare>(), array.element, values, words);
  if (kWidth<T> > 1 && walk.Packed(slot)) {
    int64_t offsets[Walk::kPacks];
    walk.Packs(slot, offsets);
    return WithBits<sizeof(T)>(array.element.bytes, [&](auto zero) {
      using Stored = decltype(zero);
#pragma unroll
      for (int p = 0; p < Walk::kPacks; ++p) {
        Pack<Stored, kWidth<T>> pack;
#pragma unroll
        for (int i = 0; i < kWidth<T>; ++i) pack.values[i] = Resize<Stored>(words[p * kWidth<T> + i]);
        pack.Store(array.At<Stored>(offsets[p]));
      }
    });
  }
  WithBits<sizeof(T)>(array.element.bytes, [&](auto zero) {
    using Stored = decltype(zero);
    EachElement<T>(walk, slot, [&](int i, int64_t offset) {
      if (walk.Has(i)) Pack<Stored, 1>{Resize<Stored>(words[i])}.Store(array.At<Stored>(offset));
    });
  });
}

}  // namespace jo
