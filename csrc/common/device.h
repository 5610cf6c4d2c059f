// Where a kernel runs. Each kernel is overloaded on these two types, and reports failure by throwing.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

struct CUstream_st;

namespace jo {

struct CudaStream {
  CUstream_st* handle;
};

class CpuThreads {
 public:
  virtual ~CpuThreads() = default;
  virtual int size() const = 0;

  // Calls `body(begin, end)` on ranges that cover [0, count) and returns when all are done. `cost` is a
  // guess at the nanoseconds that one index takes: small jobs stay on the calling thread. Calls may nest.
  virtual void ParallelFor(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& body) const = 0;
};

// Uninitialised memory that the caller lends for one call: `bytes` for each batch item, in order.
// Each item's part is aligned to 16 bytes.
struct Scratch {
  char* data = nullptr;
  int64_t bytes = 0;

  void Require(int64_t needed) const {
    if (needed <= bytes) return;
    throw std::invalid_argument("needs " + std::to_string(needed) + " bytes of scratch, got " + std::to_string(bytes));
  }
};

}  // namespace jo
