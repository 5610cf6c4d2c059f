// A repeatable scatter: adds weighted rows of channels to squares of pixels, as a gather and with no atomics.
//
// The squares come sorted by cell. A pixel is a tap of just four cells: its own, and those to its left, above it and
// above to the left. Each pixel is written once.
// Strategy: with many channels, a team takes a pixel and reads the four lists as one. With few, reading the lists would
//   be most of the work, so a thread takes a cell and passes three of its four sums to its neighbours.
// Bound: the latency of the loads, which each need the one before. So both kernels ask for an index a step early.
#pragma once

#include "csrc/sampling/points/chunks.cuh"

namespace jo::points {

// Cuts the levels of some planes into tiles. A plane is one head of one map.
class MapTiles {
 public:
  struct Tile {
    Level level;
    int plane, x, y;
  };

  template <typename A>
  MapTiles(const Points<A>& points, int planes, int width, int height) : width_(width), height_(height) {
    int total = 0;
    for (int i = 0; i < points.level_count; ++i) {
      const Level& level = points.levels[i];
      const int across = CeilDiv(level.width, width), count = across * CeilDiv(level.height, height);
      levels_[i] = {level, Divisor(Max(across, 1)), total, total + count};
      total += count;
    }
    of_plane_ = Divisor(Max(total, 1)), count_ = planes * total;
  }

  JO_HOST_DEVICE int count() const { return count_; }
  JO_HOST_DEVICE int height() const { return height_; }

  __device__ Tile operator[](int index) const {
    int tile = of_plane_.Take(index), number = 0;
    while (tile >= levels_[number].end_tile) ++number;
    tile -= levels_[number].first_tile;
    const int x = levels_[number].across.Take(tile) * width_;
    return {levels_[number].level, index, x, tile * height_};
  }

 private:
  struct TiledLevel {
    Level level;
    Divisor across;
    int first_tile, end_tile;
  };

  int width_, height_, count_;
  Divisor of_plane_;
  TiledLevel levels_[kMaxLevels];
};

// A tile's plane of the lists and of the result.
template <typename T>
struct Plane {
  __device__ Plane(const SortedSquares<T>& sorted, T* maps, const MapTiles::Tile& tile)
      : level(tile.level), lists(sorted.lists + tile.plane * sorted.pixels.value()) {
    int map = tile.plane;
    head = sorted.heads.Take(map);
    result = maps + (int64_t{map} * sorted.pixels.value() * sorted.strides().pixel + head * sorted.channels);
  }

  __device__ bool Has(int x, int y) const { return unsigned(x) < level.width && unsigned(y) < level.height; }
  __device__ int Pixel(int x, int y) const { return level.first_pixel + y * level.width + x; }
  __device__ List ListAt(int x, int y) const { return Has(x, y) ? lists[Pixel(x, y)] : List{0, 0}; }

  Level level;
  const List* lists;
  int head;
  T* result;
};

inline constexpr int kLoadsTogether = 4;  // a team has at least as many lanes

// A pixel's entries are the squares after the last chunk of each of its lists, in order of tap.
struct alignas(16) PixelLists {
  int ends[4];     // of each list's entries
  int squares[4];  // added to the number of an entry of that list, it gives the square's
};

template <typename A>
struct alignas(2 * sizeof(A)) Entry {
  A weight;
  int row;
};

// A block takes a tile that is 2^`width_shift` pixels wide, and each of its teams `turns` of those pixels.
template <typename C, typename T = typename C::Element>
__global__
__launch_bounds__(kThreads, ResidentBlocks(kThreads, kIsPackedFloat<C> ? 5 : kBlocks<T>)) void SumPixelsKernel(
    const __grid_constant__ SortedSquares<T> sorted, const TeamShape<C> shape, const __grid_constant__ MapTiles tiles,
    T* const maps, const int width_shift, const int turns) {
  using A = Wide<T>;
  struct alignas(16) Entries {
    Entry<A> of[kLoadsTogether];
  };
  __shared__ PixelLists all_lists[kThreads];
  __shared__ Entries all_entries[kThreads / kLoadsTogether];
  __shared__ bool has_chunks[kThreads];
  const MapTiles::Tile tile = tiles[blockIdx.x];
  const Plane<T> plane(sorted, maps, tile);
  const auto place_of = [&](int i) {
    return int2{tile.x + (i & ((1 << width_shift) - 1)), tile.y + (i >> width_shift)};
  };
  const int count = turns * shape.teams();

  if (threadIdx.x < count) {
    const auto [x, y] = place_of(threadIdx.x);
    PixelLists own;
    int end = 0, chunks = 0;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const List list = plane.Has(x, y) ? plane.ListAt(x - tap % 2, y - tap / 2) : List{0, 0};
      own.ends[tap] = end += list.rest(), own.squares[tap] = list.end - end, chunks |= list.chunks();
    }
    all_lists[threadIdx.x] = own, has_chunks[threadIdx.x] = chunks != 0;
  }
  __syncthreads();

  const auto fetch = [&](int pixel, int first) -> Entry<A> {
    const PixelLists& lists = all_lists[pixel];
    const int number = first + shape.lane();
    const int tap = (number >= lists.ends[0]) + (number >= lists.ends[1]) + (number >= lists.ends[2]);
    if (number >= lists.ends[3]) return {-A(0), 0};
    const int square = lists.squares[tap] + number;
    return {sorted.weights[square].values[tap], sorted.rows[square]};
  };

  for (int slice = 0; slice < shape.slices(); ++slice) {
    const C channels = shape.Slice(slice, sorted.channels);
    const auto reader = sorted.ReaderOf(channels, plane.head);
    Entry<A> next = fetch(shape.team(), 0);
    for (int pixel = shape.team(); pixel < count; pixel += shape.teams()) {
      const int total = all_lists[pixel].ends[3];
      A sums[C::kCount] = {};
      for (int first = 0, more = true; more; first += shape.lanes()) {
        more = __any_sync(kAllLanes, first + shape.lanes() < total);
        __syncwarp();
        all_entries[threadIdx.x / kLoadsTogether].of[threadIdx.x % kLoadsTogether] = next;
        __syncwarp();
        if (more || pixel + shape.teams() < count) {
          next = fetch(more ? pixel : pixel + shape.teams(), more ? first + shape.lanes() : 0);
        }
#pragma unroll 1
        for (int done = 0; done < Min(shape.lanes(), total - first); done += kLoadsTogether) {
          const Entries entries = all_entries[(threadIdx.x - shape.lane() + done) / kLoadsTogether];
          typename C::Values values[kLoadsTogether] = {};
#pragma unroll
          for (int i = 0; i < kLoadsTogether; ++i) {
            if (IsKept(entries.of[i].weight)) values[i] = reader.At(entries.of[i].row);
          }
#pragma unroll
          for (int i = 0; i < kLoadsTogether; ++i) AddScaled(values[i], entries.of[i].weight, sums);
        }
      }
      const auto [x, y] = place_of(pixel);
      if (has_chunks[pixel]) {
#pragma unroll 1
        for (int tap = 0; tap < 4; ++tap) sorted.AddChunks(plane.ListAt(x - tap % 2, y - tap / 2), tap, channels, sums);
      }
      if (plane.Has(x, y)) channels.Store(sums, plane.result, plane.Pixel(x, y), sorted.strides());
    }
  }
}

// A warp walks down a tile. It starts one cell above it, and its first lane is one cell to the left of it.
template <typename T>
__global__ __launch_bounds__(kThreads, kBlocks<T>) void SumCellsKernel(const __grid_constant__ SortedSquares<T> sorted,

                                                                       const __grid_constant__ MapTiles tiles,
                                                                       T* const maps) {
  using C = Alone<T>;
  const int index = blockIdx.x * (kThreads / kWarpSize) + WarpNumber();
  if (index >= tiles.count()) return;
  const MapTiles::Tile tile = tiles[index];
  const Plane<T> plane(sorted, maps, tile);
  const int x = tile.x + Lane() - 1, end = tile.y + Min(tiles.height(), plane.level.height - tile.y);
  for (int slice = 0; slice * C::kCount < sorted.channels; ++slice) {
    const C channels(slice, 0, 1, sorted.channels);
    const auto reader = sorted.ReaderOf(channels, plane.head);
    Wide<T> sums[4][C::kCount] = {};
    List next = plane.ListAt(x, tile.y - 1);
    for (int y = tile.y - 1; y < end; ++y) {
      const List list = next;
      next = plane.ListAt(x, y + 1);
#pragma unroll 1
      for (int i = list.end - list.rest(); i < list.end; i += 2)
        sorted.template AddSquares<2>(i, list.end, reader, sums);
      if (list.chunks() > 0) {
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) sorted.AddChunks(list, tap, channels, sums[tap]);
      }
#pragma unroll
      for (int i = 0; i < C::kCount; ++i) sums[0][i] += __shfl_up_sync(kAllLanes, sums[1][i], 1);
      if (Lane() > 0 && y >= tile.y && x < plane.level.width) {
        channels.Store(sums[0], plane.result, plane.Pixel(x, y), sorted.strides());
      }
#pragma unroll
      for (int i = 0; i < C::kCount; ++i) sums[0][i] = sums[2][i], sums[1][i] = sums[3][i], sums[2][i] = sums[3][i] = 0;
    }
  }
}

// These two write `map_count` maps, whose sizes are those in `points`.
template <typename T, typename C>
void Scatter(CudaStream stream, const Points<Wide<T>>& points, const SortedSquares<T>& sorted, TeamShape<C> shape,
             T* maps, int map_count) {
  SumChunks(stream, sorted, shape);
  // Several turns share the wait for the lists, as long as enough blocks are left and a pixel has few squares.
  const int64_t cells = int64_t{map_count} * points.heads * points.pixels;
  int turns = Min(shape.lanes(), kMostTurns);
  while (turns > 1 && cells * shape.lanes() < int64_t{turns} * kEnoughThreads / 2) turns /= 2;

  // Nearly square, so that most lists serve all their pixels from one block, but no larger than a thin map.
  const int area = turns * shape.teams();
  int tallest = 1, widest = 1, width_shift = 0;
  for (int i = 0; i < points.level_count; ++i) {
    tallest = Max(tallest, points.levels[i].height), widest = Max(widest, points.levels[i].width);
  }
  while (4 << 2 * width_shift <= area) ++width_shift;
  while (width_shift > 0 && 1 << (width_shift - 1) >= widest) --width_shift;
  while (area >> (width_shift + 1) >= tallest) ++width_shift;
  const MapTiles tiles(points, map_count * points.heads, 1 << width_shift, area >> width_shift);
  Launch(stream, {tiles.count(), kThreads}, SumPixelsKernel<C>, sorted, shape, tiles, maps, width_shift, turns);
}

template <typename T>
void Scatter(CudaStream stream, const Points<Wide<T>>& points, const SortedSquares<T>& sorted,
             TeamShape<Alone<T>> shape, T* maps, int map_count) {
  SumChunks(stream, sorted, shape);
  const MapTiles tiles(points, map_count * points.heads, kWarpSize - 1, /*height=*/4);
  const Grid grid = {CeilDiv(tiles.count(), kThreads / kWarpSize), kThreads};
  Launch(stream, grid, SumCellsKernel<T>, sorted, tiles, maps);
}

}  // namespace jo::points
