// What XLA lends a handler to run on: its stream in a CUDA library, its thread pool in a CPU library, and scratch.
#pragma once

#include <cfenv>
#include <optional>

#include "csrc/common/device.h"
#include "xla_ffi/call.h"
#include "xla_ffi/cublas.h"

namespace jo {

#ifdef JO_CUDA

using XlaContext = ffi::PlatformStream<CUstream_st*>;
using XlaDevice = CUstream_st*;

class Context {
 public:
  Context(XlaDevice stream, const Call& call) : stream_{stream}, call_(call) {}
  CudaStream device() const { return stream_; }
  CUstream_st* stream() const { return stream_.handle; }
  Scratch scratch() const { return call_.Lent(Call::kScratch); }
  void WillFill(void*, size_t) const {}

  // On this call's device and stream, until the handler returns.
  cublasContext* cublas_handle() const {
    if (!cublas_) cublas_.emplace(stream_, call_.Lent(Call::kCublasWorkspace));
    return cublas_->handle();
  }

 private:
  CudaStream stream_;
  const Call& call_;
  mutable std::optional<CublasLease> cublas_;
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
  Context(XlaDevice pool, const Call& call) : pool_(pool), size_(Max<int>(pool.num_threads(), 1)), call_(call) {}
  const CpuThreads& device() const { return *this; }
  Scratch scratch() const { return call_.Lent(Call::kScratch); }

  cublasContext* cublas_handle() const {
    throw std::runtime_error("there is no cuBLAS on the CPU: call cublas_handle() only under #ifdef JO_CUDA");
  }

  // Tells the system that this memory is about to be written.
  void WillFill(void* data, size_t bytes) const;

  int size() const override { return size_; }
  void ParallelFor(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& body) const override;

 private:
  mutable ffi::ThreadPool pool_;
  int size_;
  const Call& call_;
  IeeeArithmetic arithmetic_;
};

#endif

}  // namespace jo
