// The channels of a pixel that one thread loads and stores.
#pragma once

#include "csrc/common/pack.cuh"
#include "csrc/common/planes.h"

namespace jo {

// `base + index * bytes` in one instruction. Written in C++ it takes four, once the compiler has hoisted the
// widening of `bytes` out of a loop, and as `mad.wide` three.
template <typename T>
__device__ __forceinline__ T* Advance(T* base, uint32_t index, uint32_t bytes) {
  uint2 address = BitCast<uint2>(base);
  asm("mad.lo.cc.u32 %0, %2, %3, %0; madc.hi.u32 %1, %2, %3, %1;"
      : "+r"(address.x), "+r"(address.y)
      : "r"(index), "r"(bytes));
  return BitCast<T*>(address);
}

// A thread's `kCount` channels, in packs of `kWidth`. Neighbouring threads take neighbouring packs, so accesses
// coalesce. `kWidth = 1` serves any channel count, alignment and layout; wider packs need channels last, a
// whole number of packs in a pixel and an aligned array. `kWholeWarp` promises channels last and 32 lanes, which
// makes the distance between a thread's packs a constant and so saves their address registers.
template <typename T, int kCount_, int kWidth_, bool kWholeWarp_ = false>
class Channels {
 public:
  using Element = T;
  static constexpr int kCount = kCount_, kWidth = kWidth_, kPacks = kCount / kWidth;
  static constexpr bool kWholeWarp = kWholeWarp_;

  struct Values {
    Pack<T, kWidth> packs[kPacks];
    __device__ Wide<T> operator[](int i) const { return packs[i / kWidth][i % kWidth]; }
  };

  // Reads these channels at any pixel of an array. Channels past the end have unspecified values.
  class Reader {
   public:
    __device__ Reader(const Channels& channels, const T* array, Strides strides)
        : pixel_bytes_(strides.pixel * sizeof(T)), left_(channels.end_ - channels.first_) {
#pragma unroll
      for (int pack = 0; pack < kStarts; ++pack) {
        const int channel = Min(channels.Channel(pack * kWidth), channels.end_ - kWidth);
        starts_[pack] = array + channel * (kWidth > 1 ? 1 : strides.channel);
      }
    }

    __device__ Values At(int pixel) const {
      return Load([&](const T* start) { return Advance(start, pixel, pixel_bytes_); });
    }

    // For one pack of 16 bytes. In C++ the compiler would branch.
    __device__ void LoadIf(bool wanted, int pixel, Values& values) const {
      uint4 words = BitCast<uint4>(values);
      asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
          : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
          : "l"(Advance(starts_[0], pixel, pixel_bytes_)), "r"(int{wanted}));
      values = BitCast<Values>(words);
    }

    // Starts to bring these channels into L2.
    __device__ void Prefetch(int pixel) const {
#pragma unroll
      for (const T* start : starts_)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(Advance(start, pixel, pixel_bytes_)));
    }

    __device__ Values AtByte(int64_t offset) const {
      return Load(
          [&](const T* start) { return reinterpret_cast<const T*>(reinterpret_cast<const char*>(start) + offset); });
    }

   private:
    static constexpr int kStarts = kWholeWarp ? 1 : kPacks;

    template <typename F>
    __device__ Values Load(F address) const {
      Values values = {};
      const T* first = address(starts_[0]);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if constexpr (kWholeWarp) {
          const int distance = pack * 32 * kWidth;
          if (pack == 0 || distance < left_) values.packs[pack] = Pack<T, kWidth>::Load(first + distance);
        } else {
          values.packs[pack] = Pack<T, kWidth>::Load(pack == 0 ? first : address(starts_[pack]));
        }
      }
      return values;
    }

    const T* starts_[kStarts];
    int pixel_bytes_, left_;
  };

  // Thread `lane` of the `lanes` that share slice number `slice` of `total` channels.
  __device__ Channels(int slice, int lane, int lanes, int total)
      : first_(slice * lanes * kCount + lane * kWidth), step_((kWholeWarp ? 32 : lanes) * kWidth), end_(total) {}

  __device__ int Channel(int i) const { return first_ + i / kWidth * step_ + i % kWidth; }
  __device__ bool Has(int i) const { return Channel(i / kWidth * kWidth) < end_; }

  __device__ void Store(const Wide<T> (&values)[kCount], Sampled<T>* array, int pixel, Strides strides) const {
    using Out = Sampled<T>;
    const int64_t channel_stride = kWidth > 1 || kWholeWarp ? 1 : strides.channel;
    Out* address = Advance(array + first_ * channel_stride, pixel, strides.pixel * sizeof(Out));
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth, address += step_ * channel_stride) {
      Pack<Out, kWidth> pack;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) pack.values[j] = Narrow<Out>(values[i + j]);
      if (Has(i)) pack.Store(address);
    }
  }

 private:
  int first_, step_, end_;
};

// 32 bytes of sums a thread, loaded 16 bytes at a time or one value at a time.
template <typename T>
using PackedChannels = Channels<T, 32 / sizeof(Wide<T>), 16 / sizeof(T)>;
template <typename T, bool kWholeWarp = false>
using LooseChannels = Channels<T, 32 / sizeof(Wide<T>), 1, kWholeWarp>;
// For images, whose channels all fit one thread.
template <typename T>
using FewChannels = Channels<T, 4, 1>;

// The threads that share a pixel: a power of two, up to a warp.
template <typename C>
int LanesFor(int channels) {
  int lanes = 1;
  while (lanes < 32 && lanes * C::kCount < channels) lanes *= 2;
  return lanes;
}

}  // namespace jo
