// paste_masks and assemble_masks on the GPU.
// Strategy: a block takes a band of one image's rows, which is one stretch of memory, and clears it 16 bytes a thread.
//   Most bands miss the box and end there. The others put the cells under the band in shared memory. A thread then
//   walks down a few columns of the box and stores the pixels that are set, into lines that the clearing left in the
//   cache.
// Bound: writing one byte a pixel.
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/detection/masks/paste.h"

namespace jo {
namespace {

constexpr int kThreads = 256;
constexpr int kBandBytes = 32 << 10;  // twice this is a tenth slower for boxes of usual sizes
constexpr int kColumns = 3;           // that a thread walks down together
constexpr int kMaxRows = 64;
constexpr int kMaxCells = 4096;  // a band's cells fit if the image is four times the map's size, as in YOLO

struct Bands {
  Divisor per_mask, masks_per_item;
  int rows;
};

__device__ void Clear(bool* bytes, int count) {
  const int head = Min<int>(-reinterpret_cast<uintptr_t>(bytes) % 16, count), packs = (count - head) / 16;
  const int thread = threadIdx.x, tail = head + 16 * packs;
  if (thread < head) bytes[thread] = false;
  for (int i = thread; i < packs; i += kThreads) Pack<uint32_t>{}.StoreForReuse(bytes + head + 16 * i);
  if (tail + thread < count) bytes[tail + thread] = false;
}

template <typename Params>
__global__ __launch_bounds__(kThreads) void DrawKernel(const __grid_constant__ Params params, const Bands bands) {
  using A = typename Params::Real;
  __shared__ A cells[kMaxCells];
  __shared__ Sample<A> row_samples[kMaxRows];

  int item = blockIdx.x;
  const int first_row = bands.per_mask.Take(item) * bands.rows, n = bands.masks_per_item.Take(item);
  const Range band = {first_row, Min(first_row + bands.rows, params.height)};
  const auto mask = params.Instance(item, n);
  Clear(params.Row(item, n, band.begin), band.size() * params.width);

  if (!params.HasMap() || mask.IsVoid()) return;
  const Range rows = Covered(mask.y, band);
  if (rows.size() == 0) return;
  const Range columns = Covered(mask.x, {0, params.width});
  if (columns.size() == 0) return;

  const Range down = CellsUnder(mask.y, rows), across = CellsUnder(mask.x, columns);
  const bool staged = int64_t{down.size()} * across.size() <= kMaxCells;
  for (int i = threadIdx.x; staged && i < down.size() * across.size(); i += kThreads) {
    cells[i] = mask.Cell(down.begin + i / across.size(), across.begin + i % across.size());
  }
  for (int i = threadIdx.x; i < rows.size(); i += kThreads) row_samples[i] = mask.y.SampleAt(rows.begin + i);
  __syncthreads();  // it also puts the zeros before the pixels that replace them

  const auto draw = [&](auto cell) {
    const int own = WarpNumber() * kColumns * kWarpSize + Lane();
    for (int column = columns.begin + own; column < columns.end; column += kColumns * kThreads) {
      Sample<A> samples[kColumns];
#pragma unroll
      for (int k = 0; k < kColumns; ++k) samples[k] = mask.x.SampleAt(Min(column + k * kWarpSize, columns.end - 1));
      bool* out = params.Row(item, n, rows.begin) + column;
      int loaded = -1;  // `lower` is this row of the map, resized along x, and `upper` is the row before it
      A upper[kColumns] = {}, lower[kColumns] = {};
      for (int i = 0; i < rows.size(); ++i, out += params.width) {
        const Sample<A> row = row_samples[i];
#pragma unroll 1
        while (loaded < NextCell(row)) {
          loaded = Max(loaded + 1, row.pixel);
#pragma unroll
          for (int k = 0; k < kColumns; ++k) {
            const Sample<A>& sample = samples[k];
            upper[k] = lower[k], lower[k] = Blend(sample, cell(loaded, sample.pixel), cell(loaded, NextCell(sample)));
          }
        }
        const auto set = [&](const A(&first)[kColumns]) {
#pragma unroll
          for (int k = 0; k < kColumns; ++k) {
            const bool passes = mask.Passes(Blend(row, first[k], lower[k]));
            if (passes && column + k * kWarpSize < columns.end) out[k * kWarpSize] = true;
          }
        };
        row.far != 0 ? set(upper) : set(lower);
      }
    }
  };
  if (staged) {
    draw([&](int i, int j) { return cells[(i - down.begin) * across.size() + (j - across.begin)]; });
  } else {
    draw([&](int i, int j) { return mask.Cell(i, j); });
  }
}

}  // namespace

template <typename Params>
void DrawMasks(CudaStream stream, const Params& params) {
  const int rows = Clamp(kBandBytes / params.width, 1, kMaxRows), per_mask = CeilDiv(params.height, rows);
  const Grid grid = {int64_t{params.batch} * params.count * per_mask, kThreads};
  Launch(stream, grid, DrawKernel<Params>, params, Bands{Divisor(per_mask), Divisor(params.count), rows});
}

JO_INSTANTIATE_DRAW_MASKS(CudaStream);

}  // namespace jo
