// Picks the CPU's widest vector instructions at run time, so that one binary runs on any x86-64.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "csrc/common/numeric.h"

#if defined(__x86_64__)
#define JO_AVX2 "avx2,f16c,fma"  // every CPU with the first has the others
#define JO_AVX512 JO_AVX2 ",avx512f,avx512vl,avx512bw,avx512dq"
#endif

namespace jo {
namespace simd {

enum class Level { kBaseline, kAvx2, kAvx512 };

template <Level kLevel>
using Isa = std::integral_constant<Level, kLevel>;

// The size of a vector register.
template <typename Isa>
constexpr int kBytes = 16 << static_cast<int>(Isa::value);

template <Level kLevel, typename F>
void Call(const F& body) {
  if constexpr (std::is_invocable_v<F>) {
    body();
  } else {
    body(Isa<kLevel>());
  }
}

#if defined(__x86_64__)

inline Level Detect() {
  const char* setting = std::getenv("JAX_OPS_MAX_CPU_ISA");
  const std::string_view limit = setting && *setting ? setting : "avx512";
  if (limit != "baseline" && limit != "avx2" && limit != "avx512") {
    throw std::invalid_argument("JAX_OPS_MAX_CPU_ISA must be baseline, avx2 or avx512");
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (avx512 && limit == "avx512") return Level::kAvx512;
  return __builtin_cpu_supports("avx2") && limit != "baseline" ? Level::kAvx2 : Level::kBaseline;
}

template <typename F>
__attribute__((target(JO_AVX512), flatten)) void RunAvx512(const F& body) {
  Call<Level::kAvx512>(body);
}

template <typename F>
__attribute__((target(JO_AVX2), flatten)) void RunAvx2(const F& body) {
  Call<Level::kAvx2>(body);
}

// Only processors from before AVX2 (2013) run this copy. `cold` optimises it for size, which takes about a quarter off
// the build. It makes most kernels 1.2 to 3 times slower on those processors.
template <typename F>
__attribute__((cold, noinline, flatten)) void RunBaseline(const F& body) {
  Call<Level::kBaseline>(body);
}

#endif

}  // namespace simd

// Runs `body`, with all that it calls inlined and compiled for this CPU. Its loops are plain C++ that the
// compiler vectorises. Nothing is fused or reordered, so every instruction set gives the same bits.
// `body` may take the instruction set as an argument, to pass on to WidenBlock.
//
// Everything that `body` calls is compiled three times over for each caller, so keep set-up outside it. A loop that
// several kernels share belongs in a JO_OUT_OF_LINE function with a Vectorized of its own.
template <typename F>
void Vectorized(const F& body) {
#if defined(__x86_64__)
  static const simd::Level level = simd::Detect();
  if (level == simd::Level::kAvx512) return simd::RunAvx512(body);
  if (level == simd::Level::kAvx2) return simd::RunAvx2(body);
  simd::RunBaseline(body);
#else
  simd::Call<simd::Level::kBaseline>(body);
#endif
}

// Starts to fetch some bytes, which need not exist.
inline void Prefetch(const void* base, int64_t offset, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + i), 0, 2);
    asm volatile("");  // GCC deletes a call to a function that only prefetches
  }
}

}  // namespace jo
