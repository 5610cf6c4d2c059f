// Pools one tile of a region's bins from a channels-first map, into shared memory.
// Strategy: a warp takes eight bins of a row through all the block's channels, so it works out its addresses and
//   weights once. Four lanes share a bin's columns, so the warp reads along a row of the map.
// Bound: the caches, as each load gets only a short run of one plane.
#pragma once

#include "csrc/sampling/roi_align/pooler.cuh"

namespace jo::pooler {

inline constexpr int kLanesPerBin = 4, kBinsPerWarp = kWarpSize / kLanesPerBin;

template <typename C>
class PlanePooler {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  // `channels` planes start at `planes`, and have `pixels` each.
  __device__ PlanePooler(const TilePooler<C>& tile, const T* planes, int pixels, int channels)
      : tile_(tile), planes_(planes), pixels_(pixels), channels_(channels) {}

  // `stage` gets a row of bins for each channel, `pitch` apart. It must have rows to a multiple of `C::kCount`.
  __device__ void Run(A* stage, int pitch) const {
    const int across = CeilDiv(tile_.columns_, kBinsPerWarp);
    for (int task = threadIdx.x / kWarpSize; task < tile_.rows_ * across; task += blockDim.x / kWarpSize) {
      const int row = task / across, column = task % across * kBinsPerWarp + threadIdx.x % kWarpSize / kLanesPerBin;
      A* bin = stage + row * tile_.columns_ + column;
      tile_.row_room_ >= 0 ? PoolFromTables(row, column, bin, pitch) : PoolDirectly(row, column, bin, pitch);
    }
  }

 private:
  static constexpr int kTallest = 4, kEach = C::kCount / kLanesPerBin;

  __device__ static int Part() { return threadIdx.x % kLanesPerBin; }

  // Calls Sweep for each 4 x 4 square of the bins' taps. Bins without taps get one call too, which writes their zeros.
  __device__ void PoolFromTables(int row, int column, A* bin, int pitch) const {
    const bool real = column < tile_.columns_;
    const int height = tile_.row_counts_[row], width = real && height > 0 ? tile_.column_counts_[column] : 0;
    for (int left = 0; left == 0 || __any_sync(kAllLanes, left < width); left += kLanesPerBin) {
      const int k = left + Part();
      const Tap<A>* mine = k < width ? tile_.column_taps_ + column * tile_.column_room_ + k : nullptr;
      for (int top = 0; top == 0 || top < height; top += kTallest) {
        Sweep(tile_.row_taps_ + row * tile_.row_room_ + top, height - top, mine, [&](int channel, A sum) {
          if (real) bin[channel * pitch] = left + top > 0 ? bin[channel * pitch] + sum : sum;
        });
      }
    }
  }

  // The whole warp calls this. Each lane that has a column of taps sums down it, for every channel. One of a bin's
  // lanes then calls `use(channel, sum)`.
  template <int kHeight = kTallest, typename F>
  __device__ void Sweep(const Tap<A>* rows, int height, const Tap<A>* column, F use) const {
    if constexpr (kHeight > 1) {
      if (height < kHeight) return Sweep<kHeight - 1>(rows, height, column, use);
    }
    const T* starts[kHeight] = {};
    A weights[kHeight] = {};
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
      if (column) starts[i] = planes_ + (rows[i].pixel + column->pixel), weights[i] = rows[i].weight * column->weight;
    }
#pragma unroll 1
    for (int first = 0; first < channels_; first += C::kCount) {
      A sums[C::kCount] = {};
      if (column) {
        Pack<T, 1> values[kHeight * C::kCount];
#pragma unroll
        for (int n = 0; n < kHeight * C::kCount; ++n) {
          const int channel = Min(first + n / kHeight, channels_ - 1);
          // A plane's bytes may not fit 32 bits, so the size of a value goes with the channel.
          values[n] = Pack<T, 1>::Load(Advance(starts[n % kHeight], channel * sizeof(T), pixels_));
        }
#pragma unroll
        for (int n = 0; n < kHeight * C::kCount; ++n)
          sums[n / kHeight] = fma(weights[n % kHeight], values[n][0], sums[n / kHeight]);
      }
      SumHalves<2 * kEach>(sums, 2), SumHalves<kEach>(sums, 1);
#pragma unroll
      for (int c = 0; c < kEach; ++c) use(first + Part() * kEach + c, sums[c]);
    }
  }

  // Of two lanes `distance` apart, the lower gets both their first `kHalf` sums added, and the higher the next.
  template <int kHalf>
  __device__ static void SumHalves(A (&sums)[C::kCount], int distance) {
    const bool higher = threadIdx.x & distance;
#pragma unroll
    for (int c = 0; c < kHalf; ++c) {
      const A kept = higher ? sums[kHalf + c] : sums[c], given = higher ? sums[c] : sums[kHalf + c];
      sums[c] = kept + __shfl_xor_sync(kAllLanes, given, distance);
    }
  }

  __device__ void PoolDirectly(int row, int column, A* bin, int pitch) const {
    for (int group = Part(); column < tile_.columns_ && group * C::kCount < channels_; group += kLanesPerBin) {
      A sums[C::kCount] = {};
      tile_.PoolDirectly({C(group, 0, 1, channels_), planes_, {1, pixels_}}, row, column, sums);
#pragma unroll
      for (int c = 0; c < C::kCount; ++c) bin[(group * C::kCount + c) * pitch] = sums[c];
    }
  }

  const TilePooler<C>& tile_;
  const T* const planes_;
  const int pixels_, channels_;
};

}  // namespace jo::pooler
