// What the GPU's kernels share: a thread places a point, and a team of neighbouring threads takes a pixel's channels.
#pragma once

#include "csrc/common/channels.cuh"
#include "csrc/common/divisor.h"
#include "csrc/common/launch.cuh"
#include "csrc/sampling/points/points.h"

namespace jo::points {

inline constexpr int kThreads = 256;
inline constexpr int kMostTurns = 8;            // queries that a team takes one after another
inline constexpr int kEnoughThreads = 1 << 21;  // several waves on a large GPU

// The blocks that should fit on a multiprocessor. Left to itself, the compiler saves registers by not overlapping
// loads.
template <typename T>
inline constexpr int kBlocks = sizeof(T) < 8 ? 4 : 2;

// A thread takes 16 bytes of a pixel, or four channels one at a time. With few channels or channels first, a thread is
// a team by itself, so that neighbouring threads read neighbouring pixels.
template <typename T>
using Packed = Channels<T, 16 / sizeof(T), 16 / sizeof(T)>;
template <typename T>
using Loose = Channels<T, 4, 1>;
template <typename T>
using Alone = Channels<T, 3, 1>;

template <typename C>
inline constexpr bool kIsAlone = std::is_same_v<C, Alone<typename C::Element>>;

template <typename C>
inline constexpr bool kIsPackedFloat = std::is_same_v<C, Packed<float>>;

// A team's size, and the number of slices in which it covers a head's channels.
template <typename C>
class TeamShape {
 public:
  explicit TeamShape(int channels, int least_lanes = 1) {
    while (!kIsAlone<C> && 1 << shift_ < Max(LanesFor<C>(channels), least_lanes)) ++shift_;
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
void WithTeamShape(const Points<Wide<T>>& points, const T* a, const Sampled<T>* b, const F& launch,
                   int least_lanes = 1) {
  const Planes head = {1, 1, 1, points.channels, points.channels_first};
  if constexpr (sizeof(T) == 1) {  // four bytes, which become a pack of floats
    const bool whole = head.IsPacked(b) && Pack<T, 4>::IsAligned(a);
    if (whole) return launch(TeamShape<Channels<T, 4, 4>>(points.channels));
  } else if (head.IsPacked(a) && head.IsPacked(b)) {
    return launch(TeamShape<Packed<T>>(points.channels, least_lanes));
  }
  if (points.channels_first || points.channels <= Alone<T>::kCount) return launch(TeamShape<Alone<T>>(points.channels));
  launch(TeamShape<Loose<T>>(points.channels, least_lanes));
}

template <typename T>
void Clear(CudaStream stream, T* array, int64_t count) {
  CheckCuda(cudaMemsetAsync(array, 0, count * sizeof(T), stream.handle));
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

// A tap that is skipped has some other pixel of the map, so that a load needs no condition.
struct alignas(16) TapPixels {
  int values[4];
};

template <typename A>
struct Placed {
  Square<A> square;
  TapPixels pixels;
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

  __device__ Placed<A> Place(const Points<A>& points, int number) const {
    const Sampler<A>& sampler = points.sampler;
    const Level& on = points.levels[level];
    const auto place = [&](auto usual, int half_x, int half_y, Mode mode, Padding padding) {
      return Square<A>{Axis<A>(sampler, 0, half_x).template Taps<usual>(u, on.width, mode, padding),
                       Axis<A>(sampler, 1, half_y).template Taps<usual>(v, on.height, mode, padding)};
    };
    const Square<A> square = sampler.usual
                                 ? place(std::true_type(), 0, 0, Mode::kBilinear, Padding::kZeros)
                                 : place(std::false_type(), number % 2, number / 2, sampler.mode, sampler.padding);
    const int top = square.Has(0) ? on.first_pixel + square.Pixel(on.width) : 0;
    const int right = square.Has(1), bottom = square.Has(2) ? top + on.width : top;
    return {square, {{top, top + right, bottom, bottom + right}}, factor};
  }
};

// The points of one batch item.
template <typename A>
class PointReader {
 public:
  __device__ PointReader(const Points<A>& points, int item)
      : points_(points),
        coordinates_(points.coordinates[item]),
        weights_(points.weighted() ? points.weights[item] : points.weights.whole) {}

  // A point whose loads may still be under way. Without a number, it is void.
  struct Fetched {
    typename Floats<A>::Raw u = 0, v = 0, factor = 0;
    int number = -1;
  };

  __device__ Fetched Fetch(int query, int head, int number) const {
    const unsigned index = (query * points_.heads + head) * points_.per_query + number;
    const int64_t first = int64_t{2} * index;
    return {coordinates_.Fetch(first), coordinates_.Fetch(first + 1), points_.weighted() ? weights_.Fetch(index) : 0,
            number};
  }

  __device__ Point<A> Decode(const Fetched& fetched) const {
    Point<A> point = {fetched.number < 0 ? A(NAN) : coordinates_.Decode(fetched.u), coordinates_.Decode(fetched.v),
                      points_.weighted() ? weights_.Decode(fetched.factor) : A(1), 0};
    while (fetched.number >= points_.levels[point.level].end_point) ++point.level;
    return point;
  }

 private:
  const Points<A>& points_;
  Floats<A> coordinates_, weights_;
};

// This thread's channels at a square's four taps. All four loads start at once.
template <typename C>
__device__ void LoadTaps(const typename C::Reader& reader, TapPixels pixels, typename C::Values (&values)[4]) {
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) values[tap] = reader.At(pixels.values[tap]);
}

template <typename A, int kCount, typename Values>
__device__ void AddScaled(const Values& values, A weight, A (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fma(weight, values[i], sums[i]);
}

// For more than a few channels the compiler would branch, and start a load only once the one before has been used.
template <typename A, int kCount, typename Values>
__device__ void AddIfKept(const Values& values, A weight, A (&sums)[kCount]) {
  if constexpr (kCount > 4) {
    static_assert(kCount == 8);
    asm("{ .reg .pred p; setp.ne.b32 p, %9, 0x80000000;"
        "@p fma.rn.f32 %0, %8, %10, %0; @p fma.rn.f32 %1, %8, %11, %1; @p fma.rn.f32 %2, %8, %12, %2;"
        "@p fma.rn.f32 %3, %8, %13, %3; @p fma.rn.f32 %4, %8, %14, %4; @p fma.rn.f32 %5, %8, %15, %5;"
        "@p fma.rn.f32 %6, %8, %16, %6; @p fma.rn.f32 %7, %8, %17, %7; }"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]), "+f"(sums[6]),
          "+f"(sums[7])
        : "f"(weight), "r"(BitCast<uint32_t>(weight)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
          "f"(values[4]), "f"(values[5]), "f"(values[6]), "f"(values[7]));
  } else if (IsKept(weight)) {
    AddScaled(values, weight, sums);
  }
}

// For the kernels that go by query. A block takes neighbouring queries of one head, since they read much the same
// pixels; square tiles of an encoder's queries gain nothing more. A team takes one of them, or several in turn: to give
// each of its threads an entry to place, and in a large call to share the cost of starting.
template <typename C>
struct QueryPlan {
  template <typename A>
  QueryPlan(const Points<A>& points, TeamShape<C> shape, int entries_of_query)
      : shape(shape), entries(entries_of_query) {
    // A head's pixel may fill only half the banks of L1. Two neighbouring teams then take two heads.
    pairs_heads = points.channels * sizeof(typename C::Element) == 64 && points.heads % 2 == 0;
    const int at_once = shape.teams() >> head_shift();
    const int64_t threads = int64_t{points.batch} * points.queries * points.heads * shape.lanes();
    const int64_t wanted = Max<int64_t>(shape.lanes() / entries_of_query, threads / kEnoughThreads);
    turns = Clamp<int64_t>(wanted, 1, Clamp(points.queries / at_once, 1, kMostTurns));
    heads = Divisor(points.heads >> head_shift()), tiles = Divisor(CeilDiv(points.queries, turns * at_once));
    grid = {int64_t{points.batch} * tiles.value() * heads.value(), kThreads};
  }

  JO_HOST_DEVICE int head_shift() const { return C::kWidth == 8 && pairs_heads; }

  struct Work {
    int item, head, first_query, step;  // the team's queries are `step` apart
  };

  __device__ Work work() const {
    int block = blockIdx.x;
    const int head = heads.Take(block) << head_shift() | (shape.team() & head_shift()), tile = tiles.Take(block);
    const int place = shape.team() >> head_shift(), at_once = shape.teams() >> head_shift();
    return {block, head, tile * turns * at_once + place, at_once};
  }

  // Starts to load the point of one of a team's entries, of which each point has 2^`shift`.
  template <typename A>
  __device__ auto Fetch(const Points<A>& points, const PointReader<A>& stored, const Work& work, int entry,
                        int shift) const {
    const int own = entries.Take(entry), query = work.first_query + entry * work.step;
    typename PointReader<A>::Fetched fetched;
    if (entry < turns && query < points.queries) fetched = stored.Fetch(query, work.head, own >> shift);
    return fetched;
  }

  __device__ int entries_of_team() const { return turns * entries.value(); }

  TeamShape<C> shape;
  int turns;
  bool pairs_heads;
  Divisor entries, heads, tiles;
  Grid grid;
};

}  // namespace jo::points
