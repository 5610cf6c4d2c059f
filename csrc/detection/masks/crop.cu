// crop_masks on the GPU.
// Strategy: a block takes some rows of a roi's bins, and first tabulates the weights along x. A warp takes one of those
//   rows. It sums the pixels under it down each column, into a line in shared memory, and each lane then reduces a bin
//   along x. A roi whose weights do not fit is taken a few bins at a time, and a bin that does not fit in pieces.
// Bound: instructions, a few for each byte under the rois and many for each weight.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/masks/crop.h"

namespace jo {
namespace {

constexpr int kWarps = 7, kThreads = kWarps * kWarpSize;  // masks are mostly 14, 28 or 56 bins tall
constexpr int kColumns = 768;                             // in a line, and weights in the table
constexpr int kAcross = 4, kDown = 4;                     // pixels that a lane loads at once

struct Bands {
  Divisor per_roi, rois_per_item;
};

struct alignas(8) RowTap {
  int row;
  float weight;
};

struct Shared {
  RoiRegion<float> region;
  float weights[kColumns], lines[kWarps][kColumns];
  RowTap taps[kWarps][kWarpSize + kDown];
};

// Lists the taps of bin `p` among the 32 rows from `first` on, pads the list with taps of no weight, and returns its
// length before that.
__device__ int ListTaps(const RoiAxis<float>& axis, int p, int first, RowTap* taps) {
  float weight[1];
  axis.Weights(p, first + Lane(), weight);
  const uint32_t lanes = __ballot_sync(kAllLanes, weight[0] != 0);
  __syncwarp();
  if (weight[0] != 0) taps[LanesBelow(lanes)] = {first + Lane(), weight[0]};
  if (Lane() < kDown) taps[__popc(lanes) + Lane()] = {first, 0};
  __syncwarp();
  return __popc(lanes);
}

// Sums the rows of bin `p` into `line`, for `count` columns from that of `top` on.
__device__ void SumColumns(const RoiRegion<float>& region, int p, const uint8_t* top, int count, RowTap* taps,
                           float* line) {
  const Range rows = region.y.Span(p);
  const int64_t pitch = region.x.size();
  for (int first = rows.begin; first < rows.end; first += kWarpSize) {
    const int listed = ListTaps(region.y, p, first, taps);
    for (int j = Lane(); j < count; j += kAcross * kWarpSize) {
      float sums[kAcross];
#pragma unroll
      for (int k = 0; k < kAcross; ++k) sums[k] = first == rows.begin ? 0 : line[j + k * kWarpSize];
#pragma unroll 1
      for (int i = 0; i < listed; i += kDown) {
        RowTap some[kDown];
        uint8_t pixels[kDown][kAcross];
#pragma unroll
        for (int r = 0; r < kDown; ++r) {
          some[r] = taps[i + r];
          const uint8_t* const from = top + j + some[r].row * pitch;
#pragma unroll
          for (int k = 0; k < kAcross; ++k) pixels[r][k] = j + k * kWarpSize < count ? __ldg(from + k * kWarpSize) : 0;
        }
#pragma unroll
        for (int n = 0; n < kDown * kAcross; ++n) {
          sums[n % kAcross] += CropParams::Weigh(some[n / kAcross].weight, pixels[n / kAcross][n % kAcross]);
        }
      }
#pragma unroll
      for (int k = 0; k < kAcross; ++k) line[j + k * kWarpSize] = sums[k];
    }
  }
  __syncwarp();
}

__global__ __launch_bounds__(kThreads,
                             ResidentBlocks(kThreads, 5)) void CropKernel(const __grid_constant__ CropParams params,
                                                                          const Bands bands) {
  __shared__ Shared shared;
  const Planes& bins = params.geometry.pooled;
  int item = blockIdx.x;
  const int p = bands.per_roi.Take(item) * kWarps + WarpNumber(), roi = bands.rois_per_item.Take(item);
  if (threadIdx.x == 0) shared.region = params.geometry.RegionOf(item, roi);
  __syncthreads();
  const RoiRegion<float>& region = shared.region;
  const bool has_row = p < bins.height;
  float* const out = params.Bins(item, roi, has_row ? p : 0);
  if (region.x.MaxTaps() == 0 || region.y.MaxTaps() == 0) {
    for (int q = Lane(); has_row && q < bins.width; q += kWarpSize) out[q] = 0;
    return;
  }

  float* const line = shared.lines[WarpNumber()];
  const int span = region.x.MaxSpan(), room = Min(span, kColumns), together = Min(kColumns / room, kWarpSize);
  for (int first = 0; first < bins.width; first += together) {
    const int count = Min(together, bins.width - first);
    const Range own = region.x.Span(first + Min(Lane(), count - 1));
    const int begin = Min(__shfl_sync(kAllLanes, own.begin, 0), __shfl_sync(kAllLanes, own.begin, kWarpSize - 1));
    const int end = Max(__shfl_sync(kAllLanes, own.end, 0), __shfl_sync(kAllLanes, own.end, kWarpSize - 1));
    float total = 0;
    for (int done = 0; done < span && begin + done < end; done += room) {
      const int taps = Lane() < count ? Min(own.size() - done, room) : 0;
      const int columns = Min(end - begin - done, kColumns);
      const uint8_t* const top = params.Row(item, region.image, 0) + begin + done;
      if (first + done > 0) __syncthreads();
      for (int i = WarpNumber() * kAcross; i < taps; i += kWarps * kAcross) {
        float weights[kAcross];
        region.x.Weights(first + Lane(), own.begin + done + i, weights);
#pragma unroll
        for (int k = 0; k < kAcross; ++k) {
          if (i + k < taps) shared.weights[(i + k) * count + Lane()] = weights[k];
        }
      }
      if (has_row) SumColumns(region, p, top, columns, shared.taps[WarpNumber()], line);
      __syncthreads();
      for (int i = 0; has_row && i < taps; ++i)
        total += shared.weights[i * count + Lane()] * line[own.begin - begin + i];
    }
    if (has_row && Lane() < count) out[first + Lane()] = total;
  }
}

}  // namespace

void CropMasks(CudaStream stream, const CropParams& params) {
  const Planes& bins = params.geometry.pooled;
  const int per_roi = CeilDiv(bins.height, kWarps);
  const Grid grid = {int64_t{params.geometry.batch} * bins.count * per_roi, kThreads};
  Launch(stream, grid, CropKernel, params, Bands{Divisor(per_roi), Divisor(bins.count)});
}

}  // namespace jo
