#include "csrc/quantization/amax.h"

#include <algorithm>

#include "csrc/common/simd.h"

namespace jo {
namespace quantize {

// The maximum is taken in the elements' own format, and only it is widened.
template <typename T>
void Amax(const CpuThreads& threads, const AmaxParams<T>& params) {
  using Word = Bits<sizeof(T)>;
  constexpr int64_t kChunk = 1 << 15;
  constexpr Word kAllButSign = static_cast<Word>(~Word{0}) >> 1;
  std::fill_n(params.result, params.batch, 0);
  const int64_t chunks = CeilDiv(params.size, kChunk);
  threads.ParallelFor(chunks * params.batch, 0.05 * Min(kChunk, params.size), [&](int64_t begin, int64_t end) {
    Vectorized([&] {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t item = index / chunks, first = index % chunks * kChunk, count = Min(kChunk, params.size - first);
        const T* x = params.x[item] + first;
        Word largest = 0;
        for (int64_t i = 0; i < count; ++i) largest = Max<Word>(largest, BitCast<Word>(x[i]) & kAllButSign);
        Raise(params.result + item, Magnitude(Widen(BitCast<T>(largest))));
      }
    });
  });
}

template void Amax(const CpuThreads&, const AmaxParams<Float16>&);
template void Amax(const CpuThreads&, const AmaxParams<BFloat16>&);
template void Amax(const CpuThreads&, const AmaxParams<float>&);

}  // namespace quantize
}  // namespace jo
