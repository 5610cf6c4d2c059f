// A parallel-for on XLA's thread pool. The caller works too, and waits only for ranges that another thread has
// already begun, so it cannot deadlock when the pool is busy or is the caller's own.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "xla_ffi/context.h"

namespace jo {
namespace {

class Job {
 public:
  Job(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body)
      : count_(count), grain_(grain), left_(count), body_(body) {}

  void Work() {
    for (int64_t begin; (begin = next_.fetch_add(grain_)) < count_;) {
      const int64_t end = Min(begin + grain_, count_);
      std::exception_ptr failure;
      try {
        body_(begin, end);
      } catch (...) {
        failure = std::current_exception();
      }
      const std::lock_guard lock(mutex_);
      if (failure) failure_ = failure;
      if ((left_ -= end - begin) == 0) finished_.notify_all();
    }
  }

  void Wait() {
    // The last ranges are usually about to end, and waking from sleep would take longer.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (left_ != 0 && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return left_ == 0; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_, grain_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> left_;
  const std::function<void(int64_t, int64_t)>& body_;  // outlives every range, but not every helper
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

// glibc maps a block of this size afresh each time, and faulting it in 4 KiB at a time takes longer than any streaming
// kernel. Huge pages are only advice, which ends when the block is freed.
void Context::WillFill([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) const {
#ifdef MADV_HUGEPAGE
  constexpr size_t kAlwaysMapped = 32 << 20, kHugePage = 2 << 20;
  if (bytes < kAlwaysMapped) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Context::ParallelFor(int64_t count, double cost, const std::function<void(int64_t, int64_t)>& body) const {
  constexpr double kNanosecondsWorthWaking = 30e3;
  constexpr int kRangesPerThread = 8;  // evens out uneven ranges
  if (count <= 0) return;
  const int64_t ranges =
      Min<double>(count * cost / kNanosecondsWorthWaking, Min<int64_t>(count, size_ * kRangesPerThread));
  if (ranges <= 1 || size_ == 1) return body(0, count);

  const auto job = std::make_shared<Job>(count, CeilDiv(count, ranges), body);
  for (int helper = 1; helper < Min<int64_t>(ranges, size_); ++helper) {
    pool_.Schedule([job] {
      const IeeeArithmetic arithmetic;
      job->Work();
    });
  }
  job->Work();
  job->Wait();
}

}  // namespace jo
