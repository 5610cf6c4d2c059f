// A thread's part of a tile of `quantize`: some runs of neighbouring elements, which stay in registers from the load to
// the store. They stay in their own type, so that twice as many threads fit when that has 16 bits.
#pragma once

#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/quantization/quantize.h"

namespace jo {
namespace quantize {

inline constexpr int kOwnElements = 64, kThreads = (1 << kTileShift) / kOwnElements;

struct Place {
  int row, column;

  // How many elements from here on lie in the matrix. It may be negative, or more than a run.
  __device__ int Inside(const Tile& tile) const { return row < tile.rows ? tile.columns - column : 0; }

  // How many elements it lies after the tile's corner. Without signs, that is one instruction.
  __device__ int64_t Offset(const Copy& copy) const {
    return uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(copy.columns) + static_cast<uint32_t>(column);
  }
};

// A layout places a thread's runs, which have `kRun` elements.

// Runs follow each other through the tile, thread by thread.
struct InOrder {
  static constexpr int kRun = 1 << kGroupShift, kRuns = kOwnElements / kRun;
  static constexpr bool kTransposed = false;

  __device__ static Place At(const Tile& tile, int run) {
    const int start = (run * kThreads + threadIdx.x) * kRun;
    return {start >> tile.column_shift, start & ((1 << tile.column_shift) - 1)};
  }
};

// Each thread has a square of 8 x 8 elements, and transposes it by reading its registers in another order.
template <bool kTransposed_>
struct InSquares {
  static constexpr bool kTransposed = kTransposed_;
  static constexpr int kRun = 8, kAcross = (1 << kSquareShift) / kRun;

  __device__ static Place At(const Tile&, int run) {
    const int down = threadIdx.x / kAcross * kRun, across = threadIdx.x % kAcross * kRun;
    return kTransposed ? Place{across + run, down} : Place{down + run, across};
  }
};

template <typename T, int kRun>
class Runs {
  static constexpr int kRuns = kOwnElements / kRun, kInWord = 4 / sizeof(T), kWords = kRun / kInWord;

 public:
  // Elements outside the matrix read as 0. Only floats can hold another type than they read.
  template <typename Layout, typename Stored>
  __device__ void Load(const Params& params, const Tile& tile, const Stored* x) {
    if constexpr (std::is_same_v<T, Stored>) {
      const Copy& copy = params.copies[0];
      const T* const corner = x + tile.Position(params, 0, 0);
      const auto each_run = [&](auto load) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const Place place = Layout::At(tile, run);
          load(corner + place.Offset(copy), place.Inside(tile), words_[run]);
        }
      };
      if (copy.columns % kRun == 0 && Pack<T>::IsAligned(x))
        return each_run([](auto&&... args) { LoadAligned(args...); });
      // Without a branch for each run, all the loads are in flight at once.
      if (tile.IsWhole()) return each_run([](const T* from, int, auto& words) { LoadAnywhere(from, kRun, words); });
      each_run([](auto&&... args) { LoadAnywhere(args...); });
    } else {
      Runs<Stored, kRun> stored;
      stored.template Load<Layout>(params, tile, x);
#pragma unroll
      for (int i = 0; i < kOwnElements; ++i) {
        words_[i / kRun][i % kRun] = BitCast<uint32_t>(stored.template At<Layout>(i / kRun, i % kRun));
      }
    }
  }

  template <typename Layout>
  __device__ float At(int run, int i) const {
    const int row = Layout::kTransposed ? i : run, column = Layout::kTransposed ? run : i;
    return InWord(words_[row][column / kInWord], column % kInWord);
  }

  // The largest magnitude in a run.
  __device__ uint32_t Largest(int run) const {
    WordMaxima<T> maxima;
#pragma unroll
    for (uint32_t word : words_[run]) maxima.Add(word);
    return maxima.Overall();
  }

  // That of each run, and of each place in the runs. One pass finds both, so that few magnitudes are held at once.
  __device__ void FindLargest(uint32_t (&of_runs)[kRuns], uint32_t (&of_places)[kRun]) const {
    WordMaxima<T> maxima[kWords];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      of_runs[run] = Largest(run);
#pragma unroll
      for (int i = 0; i < kWords; ++i) maxima[i].Add(words_[run][i]);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) of_places[i] = maxima[i / kInWord][i % kInWord];
  }

  // Makes the compiler forget the widened elements, which would not fit in registers. An empty `asm` does not reach
  // ptxas, so this takes a zero that is not known until the launch.
  __device__ void Refresh(uint32_t zero) {
#pragma unroll
    for (int i = 0; kInWord > 1 && i < kRuns * kWords; ++i) words_[i / kWords][i % kWords] += zero;
  }

 private:
  __device__ static float InWord(uint32_t word, int i) { return BitCast<Pack<T, kInWord>>(word)[i]; }

  __device__ static void LoadAligned(const T* from, int count, uint32_t (&words)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const auto pack = count > 0 ? Pack<uint32_t>::Load(from + i * kInWord) : Pack<uint32_t>{};
      memcpy(words + i, &pack, sizeof pack);
    }
  }

  // A word at a time where it can, though a run of 16-bit values may start in the middle of one.
  __device__ static void LoadAnywhere(const T* from, int count, uint32_t (&words)[kWords]) {
    const auto element = [&](int i) -> uint32_t { return i < count ? BitCast<Bits<sizeof(T)>>(from[i]) : 0; };
    if (kInWord == 1 || count < kRun) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = kInWord == 1 ? element(i) : element(2 * i) | element(2 * i + 1) << 16;
      return;
    }
    const int early = reinterpret_cast<uintptr_t>(from) / 2 % 2;
    const uint32_t* const whole = reinterpret_cast<const uint32_t*>(from - early);
    uint32_t loaded[kWords + 1];
    loaded[0] = element(0), loaded[kWords] = element(early ? kRun - 1 : 1);
#pragma unroll
    for (int i = 1; i < kWords; ++i) loaded[i] = __ldg(whole + i);
    words[0] = loaded[0] | (early ? loaded[1] : loaded[kWords]) << 16;
#pragma unroll
    for (int i = 1; i < kWords; ++i) words[i] = __funnelshift_r(loaded[i], loaded[i + 1], 16 * early);
  }

  uint32_t words_[kRuns][kWords];
};

// Calls `use(random, zero)`, with the type in which a kernel holds the matrix. Random rounding is bound by its
// arithmetic, so it holds every type as floats.
template <typename Use>
void WithHeldType(const Params& params, const Use& use) {
  if (params.key) return use(std::true_type{}, 0.f);
  params.x.whole.Visit([&](const auto* x) { use(std::false_type{}, std::decay_t<decltype(*x)>{}); });
}

template <bool kRandom, typename Layout, typename T>
__device__ Runs<T, Layout::kRun> LoadRuns(const Params& params, const Tile& tile) {
  Runs<T, Layout::kRun> runs;
  const auto load = [&](const auto* x) { runs.template Load<Layout>(params, tile, x); };
  if constexpr (kRandom) {
    params.x[tile.item].Visit(load);
  } else {
    load(static_cast<const T*>(params.x[tile.item].data));
  }
  return runs;
}

}  // namespace quantize
}  // namespace jo
