// The general functor takes several passes over a tile, which a CPU cannot hide behind its memory. So the commonest
// casts, to the nearest value among floats of up to 32 bits, have a loop for each pair of types.
#include "csrc/elementwise/cast.h"

#include "csrc/elementwise/map_cpu.h"

namespace jo {
namespace {

bool IsShortFloat(const Array& array) { return !array.element.is_integer() && array.element.bytes <= 4; }

// Calls `body` with the data of such an array, as a pointer to its own type.
template <typename F>
void WithShortFloats(const Array& array, F body) {
  if (array.element.kind == Kind::kFloat8E4M3) return body(array.At<Float8E4M3>(0));
  if (array.element.kind == Kind::kFloat8E5M2) return body(array.At<Float8E5M2>(0));
  if (array.element.kind == Kind::kFloat16) return body(array.At<Float16>(0));
  if (array.element.kind == Kind::kBFloat16) return body(array.At<BFloat16>(0));
  body(array.At<float>(0));
}

template <typename From, typename To, typename F>
void ConvertAll(const CpuThreads& threads, const From* from, To* to, int64_t count, F convert) {
  constexpr int kBlock = 4096;
  threads.ParallelFor(CeilDiv(count, kBlock), 0.3 * kBlock, [&](int64_t begin, int64_t end) {
    Vectorized([&] {
      for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
        const Count<kBlock> size = {static_cast<int>(Min<int64_t>(kBlock, count - first))};
        Transform(size, to + first, convert, from + first);
      }
    });
  });
}

template <typename From, typename To>
void CastDense(const CpuThreads& threads, const From* from, To* to, int64_t count, bool saturate) {
  const float high = saturate ? FloatFormat::Of(Element::Of<To>().kind).LargestValue() : HUGE_VALF;
  // In this order of arguments, NaN stays NaN.
  const auto cast = [high](From x) { return BitCast<WordOf<To>>(Narrow<To>(Max(-high, Min(high, Widen(x))))); };
  WordOf<To>* const words = reinterpret_cast<WordOf<To>*>(to);
  if constexpr (sizeof(From) == 1) {
    WordOf<To> table[256];
    for (int code = 0; code < 256; ++code) table[code] = cast(From{static_cast<uint8_t>(code)});
    ConvertAll(threads, from, words, count, [&table](From x) { return table[x.bits]; });
  } else {
    ConvertAll(threads, from, words, count, cast);
  }
}

}  // namespace

void Cast(const CpuThreads& threads, const CastParams& params) {
  Loop loop = params.loop;
  loop.Collapse();
  const Array &from = loop.arrays[0], &to = loop.arrays[kResultSlot];
  const bool dense = loop.axes.size() == 1 && loop.axes[0].strides[0] == 1;
  if (!dense || params.rounding != Rounding::kNearestEven || !IsShortFloat(from) || !IsShortFloat(to)) {
    return RunCast(threads, params);
  }
  WithShortFloats(from, [&](const auto* source) {
    WithShortFloats(to, [&](auto* target) { CastDense(threads, source, target, loop.count(), params.saturate); });
  });
}

}  // namespace jo
