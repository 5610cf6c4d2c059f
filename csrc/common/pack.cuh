// Vector loads and stores.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// `kWidth` neighbouring values that move in one access of up to 16 bytes.
template <typename T, int kWidth = 16 / sizeof(T)>
struct alignas(sizeof(T) * kWidth) Pack {
  using Access = std::conditional_t<sizeof(T) * kWidth == 16, uint4,
                                    std::conditional_t<sizeof(T) * kWidth == 8, uint2, Bits<sizeof(T) * kWidth>>>;

  T values[kWidth];

  JO_HOST_DEVICE static bool IsAligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Pack) == 0;
  }

  __device__ static Pack Load(const void* from) { return BitCast<Pack>(__ldg(static_cast<const Access*>(from))); }

  // Marked as streaming, so that results do not push inputs out of the cache.
  __device__ void Store(void* to) const { __stcs(static_cast<Access*>(to), BitCast<Access>(*this)); }

  __device__ void StoreForReuse(void* to) const { *static_cast<Access*>(to) = BitCast<Access>(*this); }

  // To any address, in the fewest aligned stores.
  template <int kOffset = 0>
  __device__ void StoreInPieces(T* to) const {
    if constexpr (kOffset + 1 < kWidth) {
      if (reinterpret_cast<uintptr_t>(to) / sizeof(T) % kWidth != kOffset) return StoreInPieces<kOffset + 1>(to);
    }
    StoreRest<kOffset, 0>(to);
  }

  __device__ Wide<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16> && kWidth > 1) {  // one instruction a value, not two
      const uint32_t pair = BitCast<Pack<uint32_t, kWidth / 2>>(*this).values[i / 2];
      return BitCast<float>(i % 2 ? pair & 0xffff0000u : pair << 16);
    } else {
      return Widen(values[i]);
    }
  }

 private:
  template <int kOffset, int kDone, int kPiece = kWidth>
  __device__ void StoreRest(T* to) const {
    if constexpr (kDone < kWidth && ((kOffset + kDone) % kPiece != 0 || kDone + kPiece > kWidth)) {
      StoreRest<kOffset, kDone, kPiece / 2>(to);
    } else if constexpr (kDone < kWidth) {
      using Piece = Pack<T, kPiece>;
      Piece piece;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) piece.values[i] = values[kDone + i];
      *reinterpret_cast<typename Piece::Access*>(to + kDone) = BitCast<typename Piece::Access>(piece);
      StoreRest<kOffset, kDone + kPiece>(to);
    }
  }
};

}  // namespace jo
