// paste_masks and assemble_masks on the CPU.
// Strategy: a task takes a run of the result's rows and clears them. Inside a box, each row of the map is resized
//   along x once, and a row of the image is a vector blend of two such lines.
// Bound: writing one byte a pixel.
#include "csrc/detection/masks/paste.h"

#include <algorithm>
#include <vector>

#include "csrc/common/simd.h"

namespace jo {
namespace {

template <typename Mask, typename A>
void DrawRow(const Mask mask, const Sample<A> sample, const A* upper, const A* lower, int count, bool* __restrict out) {
  for (int j = 0; j < count; ++j) out[j] = mask.Passes(Blend(sample, upper[j], lower[j]));
}

template <typename Params>
void DrawRows(const Params& params, int item, int n, Range band) {
  using A = typename Params::Real;
  std::fill(params.Row(item, n, band.begin), params.Row(item, n, band.end), false);
  const auto mask = params.Instance(item, n);
  if (!params.HasMap() || mask.IsVoid()) return;
  const Range rows = Covered(mask.y, band), columns = Covered(mask.x, {0, params.width});
  if (rows.size() == 0 || columns.size() == 0) return;

  const Range under = CellsUnder(mask.x, columns);
  std::vector<Sample<A>> samples(columns.size());
  for (int j = 0; j < columns.size(); ++j) samples[j] = mask.x.SampleAt(columns.begin + j);

  // Even rows of the map go to one line and odd rows to the other, so a row stays until the image has passed it.
  std::vector<A> cells(under.size()), lines(2 * columns.size());
  int held[2] = {-1, -1};
  const auto line_of = [&](int i) {
    A* const line = &lines[i % 2 * columns.size()];
    if (held[i % 2] == i) return line;
    held[i % 2] = i;
    for (int j = 0; j < under.size(); ++j) cells[j] = mask.Cell(i, under.begin + j);
    std::transform(samples.begin(), samples.end(), line, [&](const Sample<A>& sample) {
      return Blend(sample, cells[sample.pixel - under.begin], cells[NextCell(sample) - under.begin]);
    });
    return line;
  };
  for (int row = rows.begin; row < rows.end; ++row) {
    const Sample<A> sample = mask.y.SampleAt(row);
    const A *const upper = line_of(sample.pixel), *const lower = line_of(NextCell(sample));
    Vectorized([&] { DrawRow(mask, sample, upper, lower, columns.size(), params.Row(item, n, row) + columns.begin); });
  }
}

}  // namespace

template <typename Params>
void DrawMasks(const CpuThreads& threads, const Params& params) {
  const int64_t rows = int64_t{params.batch} * params.count * params.height;
  threads.ParallelFor(rows, 5 + 0.1 * params.width, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t mask = begin / params.height;
      const int first = begin % params.height, count = Min<int64_t>(end - begin, params.height - first);
      DrawRows(params, mask / params.count, mask % params.count, {first, first + count});
      begin += count;
    }
  });
}

JO_INSTANTIATE_DRAW_MASKS(const CpuThreads&);

}  // namespace jo
