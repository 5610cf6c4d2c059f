// Converts blocks of float16 with the CPU's own instructions. This is apart from simd.h since <immintrin.h> is large.
#pragma once

#include "csrc/common/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jo {

#if defined(__x86_64__)
namespace simd {

__attribute__((target(JO_AVX512))) inline void Widen16(Isa<Level::kAvx512>, const Float16* from, float* to) {
  _mm512_storeu_ps(to, _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}

__attribute__((target(JO_AVX2))) inline void Widen16(Isa<Level::kAvx2>, const Float16* from, float* to) {
  for (int i = 0; i < 16; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
}

}  // namespace simd
#endif

// Compilers do not find the float16 instructions by themselves.
template <typename Isa, int kCount>
void WidenBlock(Isa isa, const Float16* from, float (&to)[kCount]) {
#if defined(__x86_64__)
  if constexpr (Isa::value != simd::Level::kBaseline && kCount % 16 == 0) {
    for (int i = 0; i < kCount; i += 16) simd::Widen16(isa, from + i, to + i);
    return;
  }
#endif
#pragma omp simd
  for (int i = 0; i < kCount; ++i) to[i] = Widen(from[i]);
}

}  // namespace jo
