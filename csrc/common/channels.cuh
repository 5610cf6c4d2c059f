// The channels of a pixel that one thread loads and stores.
#pragma once

#include "csrc/common/numeric.h"

namespace jo {

// `kWidth` neighbouring values that move in one access of up to 16 bytes.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  using Bits = std::conditional_t<
      sizeof(T) * kWidth == 16, uint4,
      std::conditional_t<sizeof(T) * kWidth == 8, uint2, std::conditional_t<sizeof(T) * kWidth == 4, uint32_t, uint16_t>>>;

  T values[kWidth];

  static bool IsAligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % sizeof(Pack) == 0; }

  __device__ static Pack Load(const void* from) { return BitCast<Pack>(__ldg(static_cast<const Bits*>(from))); }

  // Marked as streaming, so that results do not push inputs out of the cache.
  __device__ void Store(void* to) const { __stcs(static_cast<Bits*>(to), BitCast<Bits>(*this)); }

  __device__ Wide<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16> && kWidth > 1) {  // one instruction a value, not two
      const uint32_t pair = BitCast<Pack<uint32_t, kWidth / 2>>(*this).values[i / 2];
      return BitCast<float>(i % 2 ? pair & 0xffff0000u : pair << 16);
    } else {
      return Widen(values[i]);
    }
  }
};

// A thread's `kCount` channels, in packs of `kWidth`. Neighbouring threads take neighbouring packs, so
// accesses coalesce. `kWidth = 1` serves any channel count, alignment and layout.
template <typename T, int kCount_, int kWidth_>
class Channels {
 public:
  using Element = T;
  static constexpr int kCount = kCount_, kWidth = kWidth_, kPacks = kCount / kWidth;

  struct Values {
    Pack<T, kWidth> packs[kPacks];
    __device__ Wide<T> operator[](int i) const { return packs[i / kWidth][i % kWidth]; }
  };

  // Reads these channels from an array, at any pixel.
  class Reader {
   public:
    // Strides are in elements. Channels past the end repeat the last pack, so loads need no test.
    __device__ Reader(const Channels& channels, const T* array, int pixel_stride, int64_t channel_stride)
        : pixel_bytes_(pixel_stride * sizeof(T)) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int channel = Min(channels.Channel(pack * kWidth), channels.end_ - kWidth);
        starts_[pack] = reinterpret_cast<const char*>(array + channel * (kWidth > 1 ? 1 : channel_stride));
      }
    }

    __device__ Values At(int pixel) const { return AtByte(int64_t{pixel} * pixel_bytes_); }

    __device__ Values AtByte(int64_t offset) const {
      Values values;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) values.packs[pack] = Pack<T, kWidth>::Load(starts_[pack] + offset);
      return values;
    }

   private:
    const char* starts_[kPacks];
    int pixel_bytes_;
  };

  // Thread `lane` of the `lanes` that share slice number `slice` of `total` channels.
  __device__ Channels(int slice, int lane, int lanes, int total)
      : first_(slice * lanes * kCount + lane * kWidth), step_(lanes * kWidth), end_(total) {}

  __device__ int Channel(int i) const { return first_ + i / kWidth * step_ + i % kWidth; }
  __device__ bool Has(int i) const { return Channel(i / kWidth * kWidth) < end_; }

  // With `kWidth > 1` and a channel stride of 1, `pixel` must be aligned to a pack.
  __device__ void Store(const Wide<T> (&values)[kCount], T* pixel, int64_t channel_stride) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) {
      if (!Has(i)) continue;
      Pack<T, kWidth> pack;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) pack.values[j] = Narrow<T>(values[i + j]);
      if (kWidth > 1 && channel_stride == 1) {
        pack.Store(pixel + Channel(i));
      } else {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) pixel[Channel(i + j) * channel_stride] = pack.values[j];
      }
    }
  }

 private:
  int first_, step_, end_;
};

}  // namespace jo
