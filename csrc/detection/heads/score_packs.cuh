// A run of scores as aligned packs of 16 bytes, wherever it starts.
#pragma once

#include "csrc/common/pack.cuh"
#include "csrc/detection/heads/head_plan.h"

namespace jo {

// The few scores before the first whole pack and after the last are the fringe.
template <typename Stored>
class ScorePacks {
 public:
  static constexpr int kWidth = kPackBytes / sizeof(Stored);

  __device__ ScorePacks(const Stored* scores, int size)
      : scores_(scores),
        size_(size),
        lead_(Min<int>(-reinterpret_cast<uintptr_t>(scores) % kPackBytes / sizeof(Stored), size)) {}

  __device__ int size() const { return size_; }
  __device__ int count() const { return static_cast<unsigned>(size_ - lead_) / kWidth; }
  __device__ int FirstOf(int pack) const { return lead_ + pack * kWidth; }
  __device__ Wide<Stored> operator[](int place) const { return Widen(BitCast<Stored>(__ldg(Words() + place))); }

  __device__ int fringe() const { return size_ - count() * kWidth; }
  __device__ int PlaceInFringe(int i) const { return i < lead_ ? i : i + count() * kWidth; }

  // A pack past the end reads as NaN. One that is read `kOnce` is the first to leave the cache.
  template <bool kOnce = false>
  __device__ Pack<Stored> Load(int pack) const {
    const uint4* address = reinterpret_cast<const uint4*>(scores_ + lead_) + pack;
    uint4 words = {~0u, ~0u, ~0u, ~0u};
    if (pack < count()) words = kOnce ? __ldcs(address) : __ldg(address);
    return BitCast<Pack<Stored>>(words);
  }

 private:
  __device__ const Bits<sizeof(Stored)>* Words() const {
    return reinterpret_cast<const Bits<sizeof(Stored)>*>(scores_);
  }

  const Stored* scores_;
  int size_, lead_;
};

}  // namespace jo
