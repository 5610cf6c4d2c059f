// Task-aligned assignment on the CPU.
// Strategy: tasks take images, and within an image its truths. A truth gathers the points inside it, computes their
//   overlaps in vectors, and keeps its best points in a heap.
// Bound: arithmetic, for each pair of a truth and a point inside it.
#include "csrc/detection/targets/task_aligned.h"

#include <algorithm>
#include <vector>

#include "csrc/common/simd.h"
#include "csrc/detection/boxes/columns_cpu.h"

namespace jo {
namespace {

using namespace task_aligned;

// The first `count` of the keys that it is offered, which must be at least 1.
template <typename T>
class BestKeys {
 public:
  explicit BestKeys(int count) : count_(count) {}
  const std::vector<RankKey<T>>& keys() const { return heap_; }

  void Offer(RankKey<T> key) {
    if (!(key < bar_)) return;
    if (heap_.size() == count_) std::pop_heap(heap_.begin(), heap_.end()), heap_.pop_back();
    heap_.push_back(key), std::push_heap(heap_.begin(), heap_.end());
    if (heap_.size() == count_) bar_ = heap_.front();
  }

 private:
  size_t count_;
  std::vector<RankKey<T>> heap_;
  RankKey<T> bar_ = RankKey<T>::AfterAll();
};

// Some points that are inside a truth, with their predictions.
template <typename Shape, typename T = typename Shape::Real>
struct Insiders {
  int count = 0, points[kRun];
  Columns<Shape, kRun> boxes = {};
  T scores[kRun], overlaps[kRun];

  template <typename Overlap>
  void Measure(const Overlap& overlap) {
    Vectorized([this, overlap] {
      for (int i = 0; i < kRun; ++i) overlaps[i] = overlap(boxes[i]);
    });
  }
};

template <typename Shape, typename T>
void ClaimPoints(const TaskAlignedParams<T>& params, const Image<Shape>& image, int index) {
  const Truth<Shape> truth = image.truths[index];
  BestKeys<T> best(params.top_k);
  Insiders<Shape> in;
  const auto offer = [&] {
    truth.target.WithOverlap(params.kind, [&](const auto& overlap) { in.Measure(overlap); });
    for (int i = 0; i < in.count; ++i) best.Offer(image.ClaimKey(in.points[i], in.scores[i], in.overlaps[i]));
    in.count = 0;
  };
  for (int run = 0, runs = params.num_runs(); run < runs; ++run) {
    if (!truth.Meets(image.runs[run])) continue;
    for (int point = run * kRun; point < (run + 1) * kRun; ++point) {
      if (!truth.Holds(image.PointAt(point))) continue;
      const int i = in.count++;
      in.points[i] = point, in.scores[i] = image.ScoreAt(point, truth.label);
      in.boxes.Set(i, image.BoxAt(point));
      if (in.count == kRun) offer();
    }
  }
  offer();
  for (const RankKey<T> key : best.keys()) image.Claim(key.index, index);
}

template <typename Shape, typename T>
void Trim(const TaskAlignedParams<T>& params, const Image<Shape>& image) {
  std::vector<BestKeys<T>> best(params.num_truths, BestKeys<T>(params.final_top_k));
  for (int point = 0; point < params.num_points; ++point) {
    if (const int truth = image.matched[point]; truth != kNone) best[truth].Offer(image.TrimKey(point, truth));
  }
  for (int truth = 0; truth < params.num_truths; ++truth) {
    for (const RankKey<T> key : best[truth].keys()) image.Keep(key.index, truth);
  }
}

template <typename Shape, typename T>
void Assign(const CpuThreads& threads, const TaskAlignedParams<T>& params, int item) {
  const Image<Shape> image(params, item);
  std::vector<int> real;
  for (int truth = 0; truth < params.num_truths; ++truth) {
    image.PrepareTruth(truth);
    if (image.truths[truth].label != kNone && params.top_k > 0) real.push_back(truth);
  }
  for (int run = 0; run < params.num_runs(); ++run) {
    Box<T> bounds = Box<T>::Nowhere();
    for (int i = 0; i < kRun; ++i) bounds = Hull(bounds, image.PointAt(run * kRun + i));
    image.runs[run] = {bounds};
  }
  for (int point = 0; point < params.num_points; ++point) image.PreparePoint(point);

  threads.ParallelFor(real.size(), params.num_points, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ClaimPoints(params, image, real[i]);
  });
  for (int point = 0; point < params.num_points; ++point) {
    const int truth = image.matched[point];
    if (truth != kNone) image.Settle(point, truth == kContested ? image.BestTruth(point, 0, 1).index : truth);
  }
  if (params.final_top_k > 0) Trim(params, image);
  for (int point = 0; point < params.num_points; ++point) image.Normalize(point);
}

template <typename Shape, typename T>
void AssignAll(const CpuThreads& threads, const TaskAlignedParams<T>& params) {
  params.template RequireScratch<Shape>();
  const double cost = 20.0 * params.num_points + 500.0 * params.num_truths;
  threads.ParallelFor(params.batch, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) Assign<Shape>(threads, params, item);
  });
}

}  // namespace

template <typename T>
void TaskAlignedAssign(const CpuThreads& threads, const TaskAlignedParams<T>& params) {
  params.rotated ? AssignAll<RotatedBox<T>>(threads, params) : AssignAll<Box<T>>(threads, params);
}

template void TaskAlignedAssign(const CpuThreads&, const TaskAlignedParams<float>&);
template void TaskAlignedAssign(const CpuThreads&, const TaskAlignedParams<double>&);

}  // namespace jo
