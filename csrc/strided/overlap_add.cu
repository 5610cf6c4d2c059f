// fold and as_strided_add on the GPU, as a gather.
// A thread sums a few neighbouring elements of the result in registers, loading from several runs at once.
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/strided/overlap_add.h"

namespace jo {
namespace {

// Folding 128 x 2,998 x 400 at step 160 on an H100, in float32 and bfloat16: 32 bytes of sums and two runs at once take
// 288 and 212 us; 16 bytes and three runs, 283 and 283.
constexpr int kThreads = 256, kRuns = 2;
template <typename T>
constexpr int kStretch = 32 / sizeof(T);

// The bits of the additive identity: 0, or for floats -0.
template <typename Word>
__device__ Word Neutral(Element element) {
  const uint64_t sign = element.is_integer() ? 0 : uint64_t{1} << (8 * element.part().bytes - 1);
  if constexpr (sizeof(Word) == 16) {
    if (element.bytes == 16) return {sign, sign};
  }
  return Resize<Word>(element.is_complex() ? sign | sign << 32 : sign);
}

// `kCount` neighbouring elements of a result.
template <typename T, int kCount>
struct Stretch {
  using Word = WordOf<T>;

  template <typename Stored>
  using Packed = Pack<Stored, (kCount < 16 / sizeof(Stored) ? kCount : 16 / sizeof(Stored))>;

  // Element i is `step * i` from `data`. Only those in [first, end) are read.
  template <typename Stored, typename Int>
  __device__ static void Load(const Stored* data, Int step, Int first, Int end, Stored (&to)[kCount]) {
    constexpr int kLanes = sizeof(Packed<Stored>) / sizeof(Stored);
    if (step == 1 && first <= 0 && end >= kCount && Packed<Stored>::IsAligned(data)) {
#pragma unroll
      for (int i = 0; i < kCount; i += kLanes) {
        const auto pack = Packed<Stored>::Load(data + i);
#pragma unroll
        for (int j = 0; j < kLanes; ++j) to[i + j] = pack.values[j];
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first <= i && i < end) to[i] = Pack<Stored, 1>::Load(data + i * step).values[0];
    }
  }

  // The same for a run with gaps, which starts `place` before the stretch.
  template <typename Stored, typename Level, typename Int>
  __device__ static void LoadSparse(const Stored* run, const Level& along, Int place, Stored (&to)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Int index = place + i;
      if (index >= 0 && along.stride.Take(index) == 0 && index < along.size) to[i] = run[index * along.step];
    }
  }

  // Adds `kMany` stretches of `array` to the sums, in order. `load(r, data, to)` overwrites what stretch r has.
  template <int kMany, typename F>
  __device__ static void Add(const Array& array, T (&sums)[kCount], F load) {
    Word words[kMany * kCount];
    WithBits<sizeof(T)>(array.element.bytes, [&](auto zero) {
      using Stored = decltype(zero);
      Stored stored[kMany][kCount];
#pragma unroll
      for (int r = 0; r < kMany; ++r) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) stored[r][i] = Resize<Stored>(Neutral<Word>(array.element));
        load(r, array.At<const Stored>(0), stored[r]);
      }
#pragma unroll
      for (int i = 0; i < kMany * kCount; ++i) words[i] = Resize<Word>(stored[i / kCount][i % kCount]);
    });
    WithDecoder<T>(array.element, [&](auto decode) {
#pragma unroll
      for (int i = 0; i < kMany * kCount; ++i) sums[i % kCount] = sums[i % kCount] + decode(words[i]);
    });
  }

  // A whole stretch is aligned.
  template <typename Int>
  __device__ static void Store(const T (&sums)[kCount], const Array& array, int64_t offset, Int first, Int end) {
    Word words[kCount];
    Encode(Count<kCount>(), array.element, sums, words);
    WithBits<sizeof(T)>(array.element.bytes, [&](auto zero) {
      using Stored = decltype(zero);
      constexpr int kLanes = sizeof(Packed<Stored>) / sizeof(Stored);
      Stored* data = array.At<Stored>(offset);
      if (first <= 0 && end >= kCount) {
#pragma unroll
        for (int i = 0; i < kCount; i += kLanes) {
          Packed<Stored> pack;
#pragma unroll
          for (int j = 0; j < kLanes; ++j) pack.values[j] = Resize<Stored>(words[i + j]);
          pack.Store(data + i);
        }
        return;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first <= i && i < end) Pack<Stored, 1>{Resize<Stored>(words[i])}.Store(data + i);
      }
    });
  }
};

template <typename T, typename Int>
__global__ void __launch_bounds__(kThreads, ResidentBlocks(kThreads, sizeof(Int) == 4 ? 5 : 4))
    OverlapAddKernel(const __grid_constant__ OverlapAddArrays arrays, const __grid_constant__ Runs<Int> runs,
                     const BasicDivisor<Int> stretches) {
  constexpr int kCount = kStretch<T>;
  using Io = Stretch<T, kCount>;
  Int item = static_cast<Int>(blockIdx.x) * kThreads + threadIdx.x;
  const Int stretch = stretches.Take(item);
  if (item >= arrays.batch) return;

  // Stretches start at aligned addresses, so an item's first may start before the item does.
  const int64_t start = item * arrays.length;
  const int64_t address = reinterpret_cast<uintptr_t>(arrays.result.data) >> (__ffs(arrays.result.element.bytes) - 1);
  const Int begin = stretch * kCount - static_cast<Int>((address + start) & (kCount - 1));
  const Int left = static_cast<Int>(arrays.length) - begin;

  T sums[kCount] = {};
  if (arrays.base.data) {
    const int64_t offset = arrays.base_offset(item) + begin;
    Transform(Count<kCount>(), sums, [](T zero) { return -zero; }, &sums[0]);
    Io::template Add<1>(arrays.base, sums,
                        [&](int, auto data, auto& to) { Io::Load(data + offset, Int{1}, -begin, left, to); });
  }
  const auto &along = runs.along(), &between = runs.between();
  const int64_t updates = arrays.updates_offset(item);
  runs.Crossing(begin, kCount, [&](Int place, Int update, Int count) {
    const Int batch = along.stride.value() == 1 ? kRuns : 1;
    for (; count > 0; count -= batch, place -= batch * between.stride.value(), update += batch * between.step) {
      if (along.stride.value() != 1) {
        Io::template Add<1>(arrays.updates, sums, [&](int, auto data, auto& to) {
          Io::LoadSparse(data + updates + update, along, place, to);
        });
        continue;
      }
      Io::template Add<kRuns>(arrays.updates, sums, [&](int r, auto data, auto& to) {
        if (r >= count) return;
        const Int at = place - r * between.stride.value();
        Io::Load(data + updates + (update + r * between.step + at * along.step), along.step, -at, along.size - at, to);
      });
    }
  });
  Io::Store(sums, arrays.result, start + begin, -begin, left);
}

template <typename T, typename Int>
void Run(CudaStream stream, const OverlapAddArrays& arrays, const Places& places) {
  const BasicDivisor<Int> stretches(CeilDiv(arrays.length + kStretch<T> - 1, kStretch<T>));
  Launch(stream, {CeilDiv(int64_t{arrays.batch} * stretches.value(), kThreads), kThreads}, OverlapAddKernel<T, Int>,
         arrays, Runs<Int>(places), stretches);
}

}  // namespace

void OverlapAdd(CudaStream stream, const OverlapAddArrays& arrays, const Places& places) {
  // With room for a stretch or two past either end.
  const bool small =
      Max(places.count, arrays.length) < INT32_MAX / 16 && arrays.batch * (arrays.length / 2 + 2) < INT32_MAX / 2;
  WithComputeType(arrays.result.element, [&](auto zero) {
    using T = decltype(zero);
    small ? Run<T, int>(stream, arrays, places) : Run<T, int64_t>(stream, arrays, places);
  });
}

}  // namespace jo
