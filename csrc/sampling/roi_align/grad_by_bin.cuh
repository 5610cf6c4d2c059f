// The gradient of roi_align for the features, for many channels.
// Strategy: a block owns a few pixels. It lists the bins that touch them, with their weights, a batch at a
//   time. Warps then take a patch of the tile each, 2 x 2 pixels whose sums fit in registers, and stream the
//   bins that touch that patch through a loop without branches. Each patch has several workers, since the
//   most crowded tile decides when the launch ends.
// Bound: cache latency, and the barriers around each batch.
// Determinism: bins are assigned in order of region and bin, and workers are summed in a fixed order.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "csrc/common/channels.cuh"
#include "csrc/sampling/grad_features/patch_sums.cuh"
#include "csrc/sampling/grad_features/tiles.cuh"
#include "csrc/sampling/roi_align/roi_align.h"

namespace jo {

template <typename C, typename Tuning>
class GatherByBin {
  using T = typename C::Element;
  using A = Wide<T>;

 public:
  static constexpr int kRows = Tuning::kRows, kColumns = Tuning::kColumns, kChannels = C::kCount;
  static constexpr int kThreads = 256, kBlocksPerProcessor = Tuning::kBlocksPerProcessor;

 private:
  using Search = RegionSearch<RoiGradFeaturesParams<T>, kThreads>;
  using Scan = cub::WarpScan<int>;
  static constexpr int kAcross = kColumns / 2, kPatches = kRows / 2 * kAcross;
  static constexpr int kWarpsPerPatch = Tuning::kWarpsPerPatch, kInFlight = Tuning::kInFlight;
  static constexpr int kBins = 1024 / sizeof(A);  // in a batch
  static constexpr int kNoBin = kBins;            // a slot with no weight, which pads the queues
  static_assert(kPatches * kWarpsPerPatch * kWarpSize == kThreads);

  using Weights = PatchWeights<A>;

  struct Lists {
    typename Search::Shared search;
    Range rows[Search::kBatch], columns[Search::kBatch];  // the bins of each region that touch the tile,
    int starts[Search::kBatch + 1];                       // and where they start in the list of all
    typename Scan::TempStorage scan;

    Weights weights[kPatches][kBins + 1];
    int64_t bytes[kBins + 1];  // where each bin is in the pooled operand
    uint32_t touches[kPatches][kBins / kWarpSize];
    uint16_t queues[kThreads / kWarpSize][kBins / kWarpsPerPatch];
  };

 public:
  union Shared {
    Lists lists;
    A totals[kChannels][kRows * kColumns][kWarpSize + 2];  // padded for reads along the pixels
  };

  __device__ GatherByBin(const RoiGradFeaturesParams<T>& params, const PlanOf<RoiGradFeaturesParams<T>>& plan,
                         const Tile& tile, Shared& shared)
      : params_(params), plan_(plan), tile_(tile), shared_(shared) {}

  __device__ void Run() {
    Lists& lists = shared_.lists;
    if (threadIdx.x < kPatches) lists.weights[threadIdx.x][kNoBin] = {};
    if (threadIdx.x == 0) lists.bytes[kNoBin] = 0;
    Search(params_, plan_, tile_, lists.search).ForEachBatch([&](int regions) {
      const int total = CountBins(regions);
      for (int first = 0; first < total; first += kBins) {
        if (first > 0) __syncthreads();
        const int count = Min(kBins, total - first);
        if (WarpNumber() * kWarpSize < count) ListBins(first, count);
        __syncthreads();
        AddBins(Enqueue(count));
      }
    });
    __syncthreads();
    Finish();
  }

 private:
  __device__ static int Patch() { return WarpNumber() % kPatches; }

  // With few channels, a warp holds several workers side by side.
  __device__ int lanes() const { return plan_.lanes.value(); }
  __device__ C ChannelsOf(int lane) const {
    return C(tile_.slice, lane & (lanes() - 1), lanes(), params_.geometry.channels());
  }

  __device__ int CountBins(int regions) const {
    Lists& lists = shared_.lists;
    if (const int v = threadIdx.x % Search::kBatch; v < regions && threadIdx.x < 2 * Search::kBatch) {
      const RoiRegion<A>& region = lists.search.overlapping[v].region;
      if (threadIdx.x == v) {
        lists.rows[v] = region.y.BinsNear(tile_.rows);
      } else {
        lists.columns[v] = region.x.BinsNear(tile_.columns);
      }
    }
    __syncthreads();
    if (WarpNumber() == 0) {
      static_assert(Search::kBatch == 2 * kWarpSize);
      const auto size = [&](int v) { return v < regions ? lists.rows[v].size() * lists.columns[v].size() : 0; };
      const int first = size(2 * Lane()), second = size(2 * Lane() + 1);
      int start;
      Scan(lists.scan).ExclusiveSum(first + second, start);
      lists.starts[2 * Lane()] = start, lists.starts[2 * Lane() + 1] = start + first;
      if (Lane() == kWarpSize - 1) lists.starts[Search::kBatch] = start + first + second;
    }
    __syncthreads();
    return lists.starts[Search::kBatch];
  }

  // Works out the address and the weights of `count` bins, with a thread for each.
  __device__ void ListBins(int first, int count) const {
    Lists& lists = shared_.lists;
    const Planes& pooled = params_.geometry.pooled;
    A down[kRows] = {}, across[kColumns] = {};
    if (threadIdx.x < count) {
      const int number = first + threadIdx.x;
      int v = 0;
#pragma unroll
      for (int step = Search::kBatch / 2; step > 0; step /= 2) v += lists.starts[v + step] <= number ? step : 0;
      const unsigned own = number - lists.starts[v], width = lists.columns[v].size();
      const int p = lists.rows[v].begin + own / width, q = lists.columns[v].begin + own % width;
      const OverlappingRegion<RoiGradFeaturesParams<T>>& found = lists.search.overlapping[v];
      const int64_t offset = found.offset + int64_t{p * pooled.width + q} * pooled.pixel_stride();
      lists.bytes[threadIdx.x] = offset * sizeof(T);
      if (!pooled.channels_first)
        Prefetch(params_.pooled.data + offset, tile_.slice, lanes() * kChannels, pooled.channels);
      RoiAxis<A>(found.region.y).Weights(p, tile_.rows.begin, down);
      RoiAxis<A>(found.region.x).Weights(q, tile_.columns.begin, across);
    }
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      Weights weights;
      bool touches = false;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const A y = down[patch / kAcross * 2 + k / 2], x = across[patch % kAcross * 2 + k % 2];
        weights.of[k] = PixelWeight(y, x);
        touches |= weights.of[k] != 0;
      }
      lists.weights[patch][threadIdx.x] = weights;
      const uint32_t ballot = __ballot_sync(kAllLanes, touches);
      if (Lane() == 0) lists.touches[patch][WarpNumber()] = ballot;
    }
  }

  // Assigns the bins that touch this warp's patch to the patch's warps, round robin. Returns how many this warp got.
  __device__ int Enqueue(int count) const {
    Lists& lists = shared_.lists;
    const int rank = WarpNumber() / kPatches;
    int seen = 0;
    for (int word = 0; word * kWarpSize < count; ++word) {
      const uint32_t touches = lists.touches[Patch()][word];
      const unsigned place = seen + LanesBelow(touches);
      if (touches >> Lane() & 1 && place % kWarpsPerPatch == rank) {
        lists.queues[WarpNumber()][place / kWarpsPerPatch] = word * kWarpSize + Lane();
      }
      seen += __popc(touches);
    }
    __syncwarp();
    return (seen + kWarpsPerPatch - 1 - rank) / kWarpsPerPatch;
  }

  __device__ void AddBins(int queued) {
    const Lists& lists = shared_.lists;
    const typename C::Reader reader(ChannelsOf(Lane()), params_.pooled.data, params_.geometry.pooled.strides());
    const int workers = plan_.lanes.Quotient(kWarpSize);
    const uint16_t* queue = lists.queues[WarpNumber()];
    const Weights* all_weights = lists.weights[Patch()];
    for (int next = plan_.lanes.Quotient(Lane()) * kInFlight; next < queued; next += kInFlight * workers) {
      int bins[kInFlight];
      typename C::Values values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        bins[i] = next + i < queued ? queue[next + i] : kNoBin;
        values[i] = reader.AtByte(lists.bytes[bins[i]]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) Weights(all_weights[bins[i]]).Add(values[i], sums_);
    }
  }

  // Sums the workers, first within a warp and then warp by warp, and writes the tile.
  __device__ void Finish() {
    const auto pixel_of = [](int k) {
      return (Patch() / kAcross * 2 + k / 2) * kColumns + Patch() % kAcross * 2 + k % 2;
    };
    SumWorkers(lanes(), sums_);
    for (int rank = 0; rank < kWarpsPerPatch; ++rank) {
      if (WarpNumber() / kPatches == rank) {
#pragma unroll
        for (int i = 0; i < 4 * kChannels; ++i) {
          A& total = shared_.totals[i / 4][pixel_of(i % 4)][Lane()];
          total = rank == 0 ? sums_[i % 4][i / 4] : total + sums_[i % 4][i / 4];
        }
      }
      __syncthreads();
    }

    // Neighbouring threads take whatever is nearest in the result.
    const Planes& map = params_.geometry.maps[tile_.level];
    T* image = tile_.Image(params_);
    for (int task = threadIdx.x; task < kRows * kColumns * lanes(); task += kThreads) {
      const int pixel = map.channels_first ? task % (kRows * kColumns) : plan_.lanes.Quotient(task);
      const int lane = map.channels_first ? task / (kRows * kColumns) : task & (lanes() - 1);
      const int i = tile_.rows.begin + pixel / kColumns, j = tile_.columns.begin + pixel % kColumns;
      if (i >= map.height || j >= map.width) continue;
      const C channels = ChannelsOf(lane);
      A totals[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) totals[c] = shared_.totals[c][pixel][lane];
      if (!map.channels_first) {
        channels.Store(totals, image, i * map.width + j, map.strides());
        continue;
      }
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (channels.Has(c))
          image[channels.Channel(c) * map.channel_stride() + i * map.width + j] = Narrow<T>(totals[c]);
      }
    }
  }

  const RoiGradFeaturesParams<T>& params_;
  const PlanOf<RoiGradFeaturesParams<T>>& plan_;
  const Tile tile_;
  Shared& shared_;
  A sums_[4][kChannels] = {};
};

}  // namespace jo
