// nms on the CPU: batch items in parallel, each sorted and then suppressed.
#include "csrc/detection/nms/nms.h"

#include "csrc/detection/nms/suppress_cpu.h"

namespace jo {

template <typename T>
void Nms(const CpuThreads& threads, const NmsParams<T>& params) {
  const int n = params.num_boxes;
  params.scratch.Require(2 * sizeof(RankKey<T>) * n);
  threads.ParallelFor(params.batch, 50.0 * n + params.max_output, [&](int64_t begin, int64_t end) {
    for (int item = begin; item < end; ++item) {
      const NmsCandidates<T> candidates(params, item);
      auto* keys = reinterpret_cast<RankKey<T>*>(params.scratch.data + item * params.scratch.bytes);
      int count = 0;
      for (int i = 0; i < n; ++i) {
        const RankKey<T> key = candidates.KeyAt(i);
        if (!key.dropped()) keys[count++] = key;
      }
      int32_t* indices = params.indices + int64_t{item} * params.max_output;
      const int kept = Suppress(threads, candidates, RuleOf(params, item), keys, keys + n, count, indices);
      std::fill(indices + kept, indices + params.max_output, -1);
      params.counts[item] = kept;
    }
  });
}

template void Nms(const CpuThreads&, const NmsParams<float>&);
template void Nms(const CpuThreads&, const NmsParams<double>&);

}  // namespace jo
