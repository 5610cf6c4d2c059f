// A region op's gradient for the maps, for many channels and few bins a pixel.
// Strategy: a block finds the regions that overlap its tile once. Its warps then work independently, on one patch of
//   the tile after another. A patch is 4 pixels wide, and each of its rows belongs to some lanes, which keep its sums
//   in registers. The warp lists the bins near the patch, a lane for each, and every row then streams the bins that
//   touch it. A tile with more regions than one batch searches again for each round of patches.
//   A crowded patch, one with very many bins, would keep the card waiting for one warp. So the warp only marks it in
//   the result, and a second launch gives it a whole block.
// Bound: memory where the maps are mostly untouched, else cache latency.
// Determinism: bins are assigned in order of region and bin, and workers are summed in a fixed order.
#pragma once

#include "csrc/common/channels.cuh"
#include "csrc/sampling/bilinear.h"
#include "csrc/sampling/grad_features/near_bins.cuh"
#include "csrc/sampling/grad_features/patch_sums.cuh"
#include "csrc/sampling/grad_features/tiles.cuh"

namespace jo {

// In a round, each warp of a block takes one patch. Each tile pays for a search, so a tile has as many rounds as still
// leaves `tiles_per_processor` tiles. `most` caps the rounds, since the most crowded tile takes longer as it grows.
struct RoundLimits {
  int tiles_per_processor, most;
};

template <typename Gather, typename Params>
__global__ __launch_bounds__(Gather::kThreads, Gather::kBlocksPerProcessor) void MarkedPatchesKernel(
    const __grid_constant__ Params params, const __grid_constant__ PlanOf<Params> plan, const int patches_of_tile) {
  __shared__ typename Gather::Shared shared;
  __shared__ uint32_t marked[Gather::kThreads / kWarpSize];
  // Crowded patches lie together, so neighbours go to different blocks.
  const auto number_of = [&](int thread) { return int64_t{thread} * gridDim.x + blockIdx.x; };
  const auto gather_for = [&](int64_t number) {
    return Gather(params, plan, Tile(plan, number / patches_of_tile), shared);
  };
  const int64_t mine = number_of(threadIdx.x);
  const bool is_marked = mine < plan.blocks * patches_of_tile && gather_for(mine).IsMarked(mine % patches_of_tile);
  const uint32_t ballot = __ballot_sync(kAllLanes, is_marked);
  if (Lane() == 0) marked[WarpNumber()] = ballot;
  if (!__syncthreads_or(is_marked)) return;
#pragma unroll 1
  for (int warp = 0; warp < Gather::kThreads / kWarpSize; ++warp) {
    for (uint32_t lanes = marked[warp]; lanes; lanes &= lanes - 1) {
      const int64_t number = number_of(warp * kWarpSize + __ffs(lanes) - 1);
      gather_for(number).RunTogether(number % patches_of_tile);
    }
  }
}

inline constexpr int kNeverCrowded = INT32_MAX;  // saves the second launch

// A patch is crowded if 32 regions have more than `kCrowd` bins near it, and the maps have their channels last.
template <typename C, typename Params, int kInFlight, int kCrowd, int kThreads_ = 128>
class GatherByPatch {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  static constexpr int kThreads = kThreads_, kBlocksPerProcessor = 512 / kThreads, kChannels = C::kCount;

 private:
  using Search = RegionSearch<Params, kThreads>;
  static constexpr int kWarps = kThreads / kWarpSize, kWidth = 4, kMaxHeight = 4;

  using RowWeights = PatchWeights<A>;

  // Lane n fills slot n + 1. Slot 0 has no weight, and pads a row's last loads.
  struct List {
    RowWeights weights[kMaxHeight][kWarpSize + 1];
    int64_t bytes[kWarpSize + 1];  // where each bin is in the pooled operand
  };

  // One channel of a row of a patch. The stage is padded to avoid bank conflicts.
  struct alignas(kWidth * sizeof(T)) Strip {
    T values[kWidth];
  };
  using Stage = Strip[kWarps][kChannels * kWarpSize + 32 / sizeof(Strip)];

  JO_HOST_DEVICE static int HeightFor(int groups) { return Min(groups, kMaxHeight); }

 public:
  struct Shared {
    typename Search::Shared search;
    List lists[kWarps];
  };

  static void Launch(CudaStream stream, const Params& params, RoundLimits limits) {
    static_assert(sizeof(Shared) + sizeof(Stage) <= kMaxSharedBytes);
    const int channels = params.geometry.channels(), lanes = LanesFor<C>(channels),
              height = HeightFor(kWarpSize / lanes);
    const int64_t patches = CountPixels(params) * CeilDiv(channels, lanes * kChannels) / (height * kWidth);
    const int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount);
    const int64_t enough = int64_t{limits.tiles_per_processor} * processors;
    const int rounds = Clamp<int64_t>(patches / (kWarps * enough), 1, limits.most);
    const bool channels_first = params.geometry.maps[0].channels_first;
    // In a tall tile, the warps share a crowded line of text. Only narrow pixels need a wider one, to write in runs.
    const int across = channels_first ? kWarps : lanes < 8 ? 2 : 1;
    const TileShape shape = {rounds * kWarps / across * height, across * kWidth, lanes};
    const PlanOf<Params> plan = PlanTiles<GatherByPatch>(params, shape);
    LaunchTiles<GatherByPatch>(stream, params, plan, channels_first ? sizeof(Stage) : 0);
    if constexpr (kCrowd != kNeverCrowded) {
      if (channels_first) return;
      using Wider = GatherByPatch<C, Params, kInFlight, kCrowd, sizeof(A) == 4 ? 256 : 128>;  // as shared memory allows
      const int64_t all = plan.blocks * rounds * kWarps;
      const Grid grid = {Max(CeilDiv(all, Wider::kThreads), Min<int64_t>(all, 8 * processors - 1)), Wider::kThreads};
      jo::Launch(stream, grid, MarkedPatchesKernel<Wider, Params>, params, plan, rounds * kWarps);
    }
  }

  __device__ GatherByPatch(const Params& params, const PlanOf<Params>& plan, const Tile& tile, Shared& shared)
      : params_(params),
        plan_(plan),
        tile_(tile),
        shared_(shared),
        list_(shared.lists[threadIdx.x / kWarpSize]),
        height_(HeightFor(plan.lanes.Quotient(kWarpSize))) {}

  __device__ void Run() {
    ClearPadding();
    const Planes& map = params_.geometry.maps[tile_.level];
    const int most = map.channels_first ? kNeverCrowded : kCrowd;

    Search search(params_, plan_, tile_, shared_.search);
    bool has_all = false;  // one batch holds all the tile's regions
    int count = 0;
    for (int round = 0; Top(round) < Min(tile_.rows.end, map.height); round += kWarps) {
      const int patch = round + WarpNumber(), top = Top(patch), left = Left(patch);
      bool whole = round == 0, crowded = false;
      A sums[kWidth][kChannels] = {};
      do {
        if (!has_all) {
          count = search.Next(round == 0 ? tile_.rows : Range{Top(round), Top(round + kWarps)});
          has_all = whole && search.done(), whole = false;
        }
        if (top < map.height && left < map.width && !crowded) crowded = !AddRegions<1>(count, top, left, most, sums);
      } while (!has_all && !search.done());
      search.Restart();
      if (crowded) {
        if (Lane() == 0) *MarkOf(patch) = kMark;
        continue;
      }
      SumWorkers(lanes() * kMaxHeight, sums);
      map.channels_first ? StoreChannelsFirst(top, sums) : StoreChannelsLast(top, left, sums);
    }
  }

  __device__ bool IsMarked(int patch) const {
    const Planes& map = params_.geometry.maps[tile_.level];
    return Top(patch) < map.height && Left(patch) < map.width && *MarkOf(patch) == kMark;
  }

  // The whole block sums one patch.
  __device__ void RunTogether(int patch) const {
    ClearPadding();
    const int top = Top(patch), left = Left(patch);
    A sums[kWidth][kChannels] = {};
    Search search(params_, plan_, tile_, shared_.search);
    do {
      AddRegions<kWarps>(search.Next({top, top + height_}), top, left, kNeverCrowded, sums);
    } while (!search.done());
    SumWorkers(lanes() * kMaxHeight, sums);

    // The lists are free now, and carry the sums to the first warp, a pixel at a time.
    const auto carrier = [&](int warp, int c) -> A& {
      return shared_.lists[warp].weights[c / kWidth][Lane() + 1].of[c % kWidth];
    };
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) carrier(WarpNumber(), c) = sums[k][c];
      __syncthreads();
#pragma unroll 1
      for (int warp = 1; warp < kWarps && WarpNumber() == 0; ++warp) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums[k][c] += carrier(warp, c);
      }
      __syncthreads();
    }
    if (WarpNumber() == 0) StoreChannelsLast(top, left, sums);
  }

 private:
  // A NaN, in place of a patch's first value. A sum that happens to have these bits is only computed again.
  using Mark = Bits<sizeof(T)>;
  static constexpr Mark kMark = static_cast<Mark>(-1);

  __device__ Mark* MarkOf(int patch) const {
    const Planes& map = params_.geometry.maps[tile_.level];
    const int64_t pixel = Top(patch) * map.width + Left(patch);
    return reinterpret_cast<Mark*>(tile_.Image(params_) + pixel * map.pixel_stride() + channels(0).Channel(0));
  }

  __device__ void ClearPadding() const {
    if (Lane() < kMaxHeight) list_.weights[Lane()][0] = {}, list_.bytes[0] = 0;
  }

  // A tile's patches are numbered row by row.
  __device__ int Top(int patch) const {
    return tile_.rows.begin + (patch >> (__ffs(plan_.columns / kWidth) - 1)) * height_;
  }
  __device__ int Left(int patch) const { return tile_.columns.begin + (patch * kWidth & (plan_.columns - 1)); }

  // A warp's lanes are split among the rows. With few channels, a row has several workers side by side.
  __device__ int lanes() const { return plan_.lanes.value(); }
  __device__ int Row(int lane = Lane()) const { return plan_.lanes.Quotient(lane) & (height_ - 1); }
  __device__ int Worker(int lane = Lane()) const { return plan_.lanes.Quotient(lane) / kMaxHeight; }
  __device__ C channels(int lane = Lane()) const {
    return C(tile_.slice, lane & (lanes() - 1), lanes(), params_.geometry.channels());
  }

  // Adds this warp's share, as one of `kTeam`. Gives up if 32 of the regions have more than `most` bins near.
  template <int kTeam>
  __device__ bool AddRegions(int count, int top, int left, int most, A (&sums)[kWidth][kChannels]) const {
    for (int first = 0; first < count; first += kWarpSize) {
      if (!AddFew<kTeam>(shared_.search.overlapping + first, count - first, top, left, most, sums)) return false;
    }
    return true;
  }

  // Takes the first 32 regions with a lane for each, and then their bins with a lane for each.
  template <int kTeam>
  __device__ bool AddFew(const OverlappingRegion<Params>* overlapping, int count, int top, int left, int most,
                         A (&sums)[kWidth][kChannels]) const {
    const NearBins near(
        Lane() < count ? overlapping[Lane()].region.BinsNear({top, top + height_}, {left, left + kWidth}) : Bins{});
    const int total = near.total();
    if (total > most) return false;

    for (int number = threadIdx.x % (kTeam * kWarpSize); number - Lane() < total; number += kTeam * kWarpSize) {
      const auto [v, p, q] = near[number];
      A down[kMaxHeight] = {}, across[kWidth] = {};
      if (number < total) {
        const Planes& pooled = params_.geometry.pooled;
        const int64_t bin = PooledBin(overlapping[v].region, p, q, pooled.width);
        const int64_t offset = overlapping[v].offset + bin * pooled.pixel_stride();
        list_.bytes[Lane() + 1] = offset * sizeof(T);
        if (!pooled.channels_first)
          Prefetch(params_.pooled.data + offset, tile_.slice, lanes() * kChannels, pooled.channels);
        overlapping[v].region.Weights(p, q, top, left, down, across);
      }
      AddBins(ListWeights(down, across), sums);
      __syncwarp();
    }
    return true;
  }

  // Returns the lanes whose bins this thread is to add.
  __device__ uint32_t ListWeights(const A (&down)[kMaxHeight], const A (&across)[kWidth]) const {
    uint32_t mine = 0;
#pragma unroll
    for (int row = 0; row < kMaxHeight; ++row) {
      if (row >= height_) break;
      RowWeights weights;
      bool touches = false;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) touches |= (weights.of[k] = PixelWeight(down[row], across[k])) != 0;
      list_.weights[row][Lane() + 1] = weights;
      const uint32_t ballot = __ballot_sync(kAllLanes, touches);
      if (row == Row()) mine = ballot;
    }
    __syncwarp();
    const uint32_t share = lanes() >= 8   ? kAllLanes
                           : lanes() == 4 ? 0x55555555
                           : lanes() == 2 ? 0x11111111
                                          : 0x01010101;
    return mine & share << Worker();
  }

  __device__ void AddBins(uint32_t bins, A (&sums)[kWidth][kChannels]) const {
    const typename C::Reader reader(channels(), params_.pooled.data, params_.geometry.pooled.strides());
    const RowWeights* all_weights = list_.weights[Row()];
    while (bins) {
      int slots[kInFlight];
      typename C::Values values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, bins &= bins - 1) {
        slots[i] = __ffs(bins);
        values[i] = reader.AtByte(list_.bytes[slots[i]]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) RowWeights(all_weights[slots[i]]).Add(values[i], sums);
    }
  }

  __device__ void StoreChannelsLast(int top, int left, const A (&sums)[kWidth][kChannels]) const {
    const Planes& map = params_.geometry.maps[tile_.level];
    if (top + Row() >= map.height || Worker() > 0) return;
    T* image = tile_.Image(params_);
    const C mine = channels();
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      if (left + k < map.width) mine.Store(sums[k], image, (top + Row()) * map.width + left + k, map.strides());
    }
  }

  // The whole block calls this, with its patches side by side. Threads exchange sums, so that they write along a row.
  __device__ void StoreChannelsFirst(int top, const A (&sums)[kWidth][kChannels]) const {
    extern __shared__ __align__(32) char dynamic_shared[];
    Stage& stage = *reinterpret_cast<Stage*>(dynamic_shared);
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      Strip strip;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) strip.values[k] = Narrow<T>(sums[k][c]);
      stage[threadIdx.x / kWarpSize][c * kWarpSize + Lane()] = strip;
    }
    __syncthreads();

    const Planes& map = params_.geometry.maps[tile_.level];
    const int warp = threadIdx.x % kWarps, lane = threadIdx.x / kWarps;
    const int row = top + Row(lane), left = tile_.columns.begin + warp * kWidth;
    if (row >= map.height || left >= map.width || Worker(lane) > 0) return;
    T* first = tile_.Image(params_) + row * map.width + left;
    const C theirs = channels(lane);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (!theirs.Has(c)) continue;
      T* to = first + theirs.Channel(c) * map.channel_stride();
      const Strip strip = stage[warp][c * kWarpSize + lane];
      if (left + kWidth <= map.width && reinterpret_cast<uintptr_t>(to) % sizeof(Strip) == 0) {
        *reinterpret_cast<Strip*>(to) = strip;
        continue;
      }
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        if (left + k < map.width) to[k] = strip.values[k];
      }
    }
  }

  const Params& params_;
  const PlanOf<Params>& plan_;
  const Tile tile_;
  Shared& shared_;
  List& list_;
  const int height_;
};

template <int kCrowd, typename Params, typename T = typename Params::Element>
void LaunchPatches(CudaStream stream, const Params& params, RoundLimits limits) {
  if (!IsPacked(params)) return GatherByPatch<LooseChannels<T>, Params, 2, kCrowd>::Launch(stream, params, limits);
  GatherByPatch<PackedChannels<T>, Params, 4, kCrowd>::Launch(stream, params, limits);
}

}  // namespace jo
