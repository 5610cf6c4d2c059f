// What the GPU's kernels share: a thread places a point, and a team of neighbouring threads takes a pixel's channels.
#pragma once

#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/sampling/points/points.h"

namespace jo::points {

// None of these has been tuned on a GPU yet.
inline constexpr int kThreads = 256;
inline constexpr int kMostQueriesOfTeam = 8;  // where a query has fewer points than a team has threads

// A thread takes 16 bytes of a pixel, or one channel of it. With few channels or channels first, a thread is a team by
// itself, so that neighbouring threads read neighbouring pixels.
template <typename T>
using Packed = Channels<T, 16 / sizeof(T), 16 / sizeof(T)>;
template <typename T>
using Single = Channels<T, 1, 1>;
template <typename T>
using Alone = Channels<T, 3, 1>;

template <typename C>
inline constexpr bool kIsAlone = std::is_same_v<C, Alone<typename C::Element>>;

// A team's size, and the number of slices in which it covers a head's channels.
template <typename C>
class TeamShape {
 public:
  explicit TeamShape(int channels) {
    while (!kIsAlone<C> && 1 << shift_ < LanesFor<C>(channels)) ++shift_;
    slices_ = CeilDiv(channels, lanes() * C::kCount);
  }

  JO_HOST_DEVICE int shift() const { return kIsAlone<C> ? 0 : shift_; }
  JO_HOST_DEVICE int lanes() const { return 1 << shift(); }
  JO_HOST_DEVICE int slices() const { return slices_; }
  JO_HOST_DEVICE int teams() const { return kThreads >> shift(); }  // in a block

  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }
  __device__ int team() const { return threadIdx.x >> shift(); }
  __device__ C Slice(int slice, int channels) const { return C(slice, lane(), lanes(), channels); }

  // The place in shared memory of what a lane of this team holds. A warp's teams read neighbouring places at once.
  __device__ int Slot(int lane) const {
    return WarpNumber() * kWarpSize + lane * (kWarpSize >> shift()) + (Lane() >> shift());
  }

 private:
  int shift_ = 0, slices_;
};

// Calls `launch` with the TeamShape that suits these arrays.
template <typename T, typename F>
void WithTeamShape(const Points<Wide<T>>& points, const T* a, const T* b, const F& launch) {
  const Planes head = {1, 1, 1, points.channels, points.channels_first};
  if (head.IsPacked(a) && head.IsPacked(b)) return launch(TeamShape<Packed<T>>(points.channels));
  if (points.channels_first || points.channels <= Alone<T>::kCount) return launch(TeamShape<Alone<T>>(points.channels));
  launch(TeamShape<Single<T>>(points.channels));
}

// A tap that is skipped has the weight -0, and no other does.
template <typename A>
struct alignas(16) TapWeights {
  A values[4];
};

template <typename A>
__device__ bool IsKept(A weight) {
  return BitCast<Bits<sizeof(A)>>(weight) != BitCast<Bits<sizeof(A)>>(-A(0));
}

// The pixels of a square's taps 0 and 2.
struct alignas(8) TapRows {
  int top, bottom;
};

template <typename A>
struct Placed {
  Square<A> square;
  TapRows rows;
  A factor;

  __device__ TapWeights<A> weights() const {
    const auto of = [&](int tap) { return square.Has(tap) ? square.Weight(tap, factor) + A(0) : -A(0); };
    return {{of(0), of(1), of(2), of(3)}};
  }
};

// A point as it is stored.
template <typename A>
struct Point {
  A u, v, factor;
  int level;

  __device__ static Point Void() { return {A(NAN), A(NAN), 0, 0}; }

  __device__ static Point Load(const Points<A>& points, int item, int query, int head, int number) {
    const int64_t index = points.Index(query, head, number);
    Point point = {0, 0, points.weighted() ? points.weights[item][index] : A(1), 0};
    points.coordinates[item].Visit(
        [&](const auto* from) { point.u = Widen(from[2 * index]), point.v = Widen(from[2 * index + 1]); });
    while (number >= points.levels[point.level].end_point) ++point.level;
    return point;
  }

  __device__ Placed<A> Place(const Points<A>& points, int number) const {
    const Sampler<A>& sampler = points.sampler;
    const Level& on = points.levels[level];
    const Square<A> square = {Axis<A>(sampler, 0, number % 2).Taps(u, on.width, sampler.mode, sampler.padding),
                              Axis<A>(sampler, 1, number / 2).Taps(v, on.height, sampler.mode, sampler.padding)};
    const int pixel = on.first_pixel + square.Pixel(on.width);
    return {square, {pixel, pixel + on.width}, factor};
  }
};

// This thread's channels at a square's four taps, with zeros for one that is skipped. All four loads start at once.
template <typename C, typename Kept>
__device__ void LoadTaps(const typename C::Reader& reader, TapRows rows, const Kept& kept,
                         typename C::Values (&values)[4]) {
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    values[tap] = {};
    if (kept(tap)) values[tap] = reader.At((tap < 2 ? rows.top : rows.bottom) + tap % 2);
  }
}

template <typename A, int kCount, typename Values>
__device__ void AddScaled(const Values& values, A weight, A (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fma(weight, values[i], sums[i]);
}

// For the kernels that go by query. A block takes neighbouring queries of one head, since they read much the same
// pixels. A team takes one of them, or several in turn if that gives more of its threads an entry to place.
template <typename C>
struct QueryPlan {
  template <typename A>
  QueryPlan(const Points<A>& points, TeamShape<C> shape, int entries_of_query)
      : shape(shape),
        turns(Clamp(shape.lanes() / entries_of_query, 1, kMostQueriesOfTeam)),
        entries(entries_of_query),
        heads(points.heads),
        tiles(CeilDiv(points.queries, turns * shape.teams())),
        grid{int64_t{points.batch} * tiles.value() * points.heads, kThreads} {}

  struct Work {
    int item, head, first_query;
  };

  __device__ Work work() const {
    int block = blockIdx.x;
    const int head = heads.Take(block), tile = tiles.Take(block);
    return {block, head, tile * turns * shape.teams() + shape.team()};
  }

  __device__ int Query(const Work& work, int turn) const { return work.first_query + turn * shape.teams(); }
  __device__ int entries_of_team() const { return turns * entries.value(); }

  TeamShape<C> shape;
  int turns;
  Divisor entries, heads, tiles;
  Grid grid;
};

}  // namespace jo::points
