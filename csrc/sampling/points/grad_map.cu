// GradMap on the GPU.
// Strategy: find each square's cell, sort the squares by it, write their weights in that order, and run the scatter of
//   scatter.cuh. Only a cell and a number go through the sort, and the squares are placed again after it.
// Bound: memory for the sort and the weights, and the caches for the scatter.
// Determinism: the sort is stable.
#include <cub/device/device_radix_sort.cuh>

#include "csrc/sampling/points/scatter.cuh"

namespace jo::points {
namespace {

constexpr int kMostInRound = 1 << 30;  // squares or cells, which are counted in 32 bits
constexpr int kBitsOfPass = 8;         // in CUB's radix sort

// Some of the call's maps. Their squares are numbered by map, head, batch item, query, point and square, in that order.
template <typename A>
struct Round {
  struct Found {
    Placed<A> placed;
    int plane, item, query;
  };

  __device__ Found Find(int number) const {
    const int square = squares.Take(number), point = per_query.Take(number), query = queries.Take(number);
    const int member = members.Take(number), plane = number, head = heads.Take(number);
    const int item = groups.Item(first_group + number, member);
    const PointReader<A> stored(points, item);
    return {stored.Decode(stored.Fetch(query, head, point)).Place(points, square), plane, item, query};
  }

  Points<A> points;
  BatchGroups groups;
  BatchMap sample_offset;
  Divisor squares, per_query, queries, members, heads, pixels;
  LongDivisor row_length;
  int first_group, count, cell_count;
};

// Also empties every list. A square with no tap on the map goes to any cell of its plane, where it adds nothing.
template <typename A>
__global__ __launch_bounds__(kThreads) void FindCellsKernel(const __grid_constant__ Round<A> round, uint32_t* cells,
                                                            int* numbers, List* lists) {
  const int number = blockIdx.x * kThreads + threadIdx.x;
  if (number < round.cell_count) lists[number] = {0, 0};
  if (number >= round.count) return;
  const auto found = round.Find(number);
  int spread = found.query;
  const int pixel = found.placed.square.Has(0) ? found.placed.pixels.values[0] : round.pixels.Take(spread);
  cells[number] = found.plane * round.pixels.value() + pixel, numbers[number] = number;
}

template <typename T, typename A>
__global__ __launch_bounds__(kThreads) void DescribeKernel(const __grid_constant__ Round<A> round, const int* numbers,
                                                           const SortedSquares<T> sorted) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= sorted.count) return;
  const uint32_t before = sorted.cells[Max(i - 1, 0)], cell = sorted.cells[i];
  const auto found = round.Find(numbers[i]);
  sorted.weights[i] = found.placed.weights();
  sorted.rows[i] = static_cast<int>(round.row_length.Quotient(round.sample_offset(found.item))) + found.query;
  if (before != cell) sorted.lists[before].end = sorted.lists[cell].begin = i;
  if (i + 1 == sorted.count) sorted.lists[cell].end = sorted.count;
}

int BitsFor(int count) {
  int bits = 1;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

template <typename T, typename A>
void RunRound(CudaStream stream, const GradMapParams<T>& params, const Round<A>& round, int map_count) {
  const Points<A>& points = params.points;
  const Scratch scratch = {params.per_item.data, params.per_item.bytes * points.batch}, spare = params.per_call;
  List* const lists = reinterpret_cast<List*>(params.table);
  const int64_t count = round.count, chunk_values = count / kChunk * 4 * round.points.channels;
  scratch.Require(count * (sizeof(TapWeights<A>) + 5 * sizeof(int)) + chunk_values * sizeof(A));
  auto* weights = reinterpret_cast<TapWeights<A>*>(scratch.data);
  A* chunk_sums = reinterpret_cast<A*>(weights + count);
  int* rows = reinterpret_cast<int*>(chunk_sums + chunk_values);
  uint32_t* keys = reinterpret_cast<uint32_t*>(rows + 3 * count);
  cub::DoubleBuffer<int> numbers(rows + count, rows + 2 * count);
  cub::DoubleBuffer<uint32_t> cells(keys, keys + count);

  const int64_t blocks = CeilDiv(Max(round.count, round.cell_count), kThreads);
  Launch(stream, {blocks, kThreads}, FindCellsKernel<A>, round, cells.Current(), numbers.Current(), lists);
  if (count > 0) {
    // The squares start in order of plane, so the bits that tell a plane's pixels apart are enough to bring each cell's
    // together. More bits keep a plane's cells together too, and are taken where they cost no further pass.
    const int bits = Min(CeilDiv(BitsFor(round.pixels.value()), kBitsOfPass) * kBitsOfPass, BitsFor(round.cell_count));
    const Scratch unwritten = {scratch.data, count * int64_t{sizeof(TapWeights<A>)}};
    const Scratch room = unwritten.bytes > spare.bytes ? unwritten : spare;
    size_t bytes = 0;
    CheckCuda(cub::DeviceRadixSort::SortPairs(nullptr, bytes, cells, numbers, round.count, 0, bits, stream.handle));
    room.Require(bytes);
    CheckCuda(cub::DeviceRadixSort::SortPairs(room.data, bytes, cells, numbers, round.count, 0, bits, stream.handle));
  }
  const SortedSquares<T> sorted = {
      round.count, points.channels, round.pixels, round.heads,        cells.Current(), weights,
      rows,        lists,           chunk_sums,   params.samples.data};
  const int* const order = numbers.Current();
  Launch(stream, {CeilDiv(count, kThreads), kThreads}, DescribeKernel<T, A>, round, order, sorted);
  T* const maps = params.map + points.map().Offset(round.first_group);
  const auto scatter = [&](auto shape) { Scatter(stream, points, sorted, shape, maps, map_count); };
  WithTeamShape<T>(points, params.samples.data, maps, scatter, kLoadsTogether);
}

}  // namespace

template <typename T>
void GradMap(CudaStream stream, const GradMapParams<T>& params) {
  const Points<Wide<T>>& points = params.points;
  const BatchGroups& groups = params.groups;
  const int64_t squares = groups.members * points.per_item() * points.sampler.squares();  // of one map
  const int64_t cells = int64_t{points.pixels} * points.heads;
  const int most_maps = kMostInRound / Max(squares, cells);
  if (most_maps == 0) throw std::invalid_argument("a map has more than 2^30 points, or pixels in all its heads");
  if (reinterpret_cast<uintptr_t>(params.table) % sizeof(List)) throw std::invalid_argument("the table is not aligned");

  const auto divisor = [](int value) { return Divisor(Max(value, 1)); };
  Round<Wide<T>> round = {points,
                          groups,
                          params.samples.offset,
                          divisor(points.sampler.squares()),
                          divisor(points.per_query),
                          divisor(points.queries),
                          divisor(groups.members),
                          divisor(points.heads),
                          divisor(points.pixels),
                          LongDivisor(points.heads * points.channels)};
  for (int first = 0; first < groups.groups; first += most_maps) {
    const int count = Min(most_maps, groups.groups - first);
    round.first_group = first, round.count = count * squares, round.cell_count = count * cells;
    RunRound(stream, params, round, count);
  }
}

JO_INSTANTIATE_FOR_FLOATS(GradMap, CudaStream, GradMapParams);

}  // namespace jo::points
