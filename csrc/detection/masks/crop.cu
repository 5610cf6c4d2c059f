// crop_masks on the GPU.
// Strategy: a warp takes a row of bins, with its lanes along x. For a chunk of the roi's columns, it sums the rows
//   under the bins in registers, and puts the sums in shared memory. Each lane then reduces a bin along x.
// Bound: the latency of reading the bytes under the rois, each about once.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/detection/masks/crop.h"

namespace jo {
namespace {

constexpr int kWarps = 4;
constexpr int kColumnsPerLane = 8;  // their loads overlap
constexpr int kChunk = kColumnsPerLane * kWarpSize;

struct Bands {
  Divisor per_roi, rois_per_item;
};

__global__ __launch_bounds__(kWarps* kWarpSize) void CropKernel(const __grid_constant__ CropParams params,
                                                                const Bands bands) {
  __shared__ float lines[kWarps][kChunk];
  float* const line = lines[WarpNumber()];
  const Planes& bins = params.geometry.pooled;

  int item = blockIdx.x;
  const int p = bands.per_roi.Take(item) * kWarps + WarpNumber(), roi = bands.rois_per_item.Take(item);
  if (p >= bins.height) return;
  const RoiRegion<float> region = params.geometry.RegionOf(item, roi);
  const Range columns = params.ColumnsUnder(item, roi, region);
  float* const out = params.Bins(item, roi, p);
  for (int q = Lane(); q < bins.width; q += kWarpSize) out[q] = 0;

  for (int first = columns.begin; first < columns.end; first += kChunk) {
    const Range chunk = {first, Min(first + kChunk, columns.end)};
    const uint8_t* const top = params.Row(item, region.image, 0) + first;
    float sums[kColumnsPerLane] = {};
    region.y.ForEachTap(p, [&](int row, float weight) {
      const uint8_t* const pixels = top + int64_t{row} * region.x.size();
#pragma unroll
      for (int k = 0; k < kColumnsPerLane; ++k) {
        const int j = k * kWarpSize + Lane();
        sums[k] += CropParams::Weigh(weight, j < chunk.size() ? __ldg(pixels + j) : 0);
      }
    });
#pragma unroll
    for (int k = 0; k < kColumnsPerLane; ++k) line[k * kWarpSize + Lane()] = sums[k];
    __syncwarp();

    // A bin that spans several chunks goes on from its total so far, which keeps the order of its sum.
    const bool search = columns.size() > kChunk && bins.width > kWarpSize;
    const Range near = search ? region.x.BinsNear(chunk) : Range{0, bins.width};
    for (int q = near.begin + Lane(); q < near.end; q += kWarpSize) {
      float total = first == columns.begin ? 0 : out[q];
      region.x.ForEachTap(q, [&](int column, float weight) {
        if (column >= chunk.begin && column < chunk.end) total += weight * line[column - first];
      });
      out[q] = total;
    }
    __syncwarp();
  }
}

}  // namespace

void CropMasks(CudaStream stream, const CropParams& params) {
  const Planes& bins = params.geometry.pooled;
  const int per_roi = CeilDiv(bins.height, kWarps);
  const Grid grid = {int64_t{params.geometry.batch} * bins.count * per_roi, kWarps * kWarpSize};
  Launch(stream, grid, CropKernel, params, Bands{Divisor(per_roi), Divisor(bins.count)});
}

}  // namespace jo
