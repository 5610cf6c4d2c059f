// Picks the CPU's widest vector instructions at run time, so that one binary runs on any x86-64.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string_view>

namespace jo {

#if defined(__x86_64__)
namespace simd {

enum class Level { kBaseline, kAvx2, kAvx512 };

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
__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq"), flatten)) void RunAvx512(const F& body) {
  body();
}

template <typename F>
__attribute__((target("avx2"), flatten)) void RunAvx2(const F& body) {
  body();
}

}  // namespace simd
#endif

// Runs `body`, with all that it calls inlined and compiled for this CPU. Its loops are plain C++ that the
// compiler vectorises. Nothing is fused or reordered, so every instruction set gives the same bits.
template <typename F>
void Vectorized(const F& body) {
#if defined(__x86_64__)
  static const simd::Level level = simd::Detect();
  if (level == simd::Level::kAvx512) return simd::RunAvx512(body);
  if (level == simd::Level::kAvx2) return simd::RunAvx2(body);
#endif
  body();
}

}  // namespace jo
