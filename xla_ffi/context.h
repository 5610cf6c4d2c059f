// What XLA lends a handler to run on: its stream in the CUDA module, its thread pool in the CPU module.
#pragma once

#include <cfenv>

#include "csrc/common/device.h"
#include "xla_ffi/dtypes.h"

namespace jo {

#ifdef JO_CUDA

using XlaContext = ffi::PlatformStream<CUstream_st*>;
using XlaDevice = CUstream_st*;

class Context {
 public:
  explicit Context(XlaDevice stream) : stream_{stream} {}
  CudaStream device() const { return stream_; }
  void WillFill(void*, size_t) const {}

 private:
  CudaStream stream_;
};

#else

using XlaContext = ffi::ThreadPool;
using XlaDevice = ffi::ThreadPool;

// XLA's CPU threads flush subnormals to zero and the GPU does not. Kernels run without flushing, so that
// both platforms select the same boxes.
class IeeeArithmetic {
 public:
  IeeeArithmetic() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~IeeeArithmetic() { std::fesetenv(&saved_); }
  IeeeArithmetic(const IeeeArithmetic&) = delete;

 private:
  std::fenv_t saved_;
};

class Context final : public CpuThreads {
 public:
  explicit Context(XlaDevice pool) : pool_(pool), size_(Max<int>(pool.num_threads(), 1)) {}
  const CpuThreads& device() const { return *this; }

  // Tells the system that this memory is about to be written.
  void WillFill(void* data, size_t bytes) const;

  int size() const override { return size_; }
  void ParallelFor(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& body) const override;

 private:
  mutable ffi::ThreadPool pool_;
  int size_;
  IeeeArithmetic arithmetic_;
};

#endif

}  // namespace jo
