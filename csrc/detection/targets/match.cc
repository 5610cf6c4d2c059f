// Matching on the CPU.
// Strategy: a run's anchors are copied into one array for each coordinate, so that comparing them with one ground
//   truth takes a few vector instructions.
// Determinism: each ground truth's best IoU is a maximum, so the order in which threads report does not matter.
#include "csrc/detection/targets/match.h"

#include <mutex>
#include <vector>

#include "csrc/common/simd.h"
#include "csrc/detection/boxes/columns_cpu.h"

namespace jo {
namespace {

template <typename Shape>
class AnchorRun {
  using T = typename Shape::Real;
  using Number = std::make_signed_t<Bits<sizeof(T)>>;  // as wide as T, so that selecting one vectorises

 public:
  AnchorRun(const MatchParams<T>& params, int item, int run)
      : params_(params),
        scratch_(params.ScratchOf(item)),
        rules_(params.RulesOf(item, *scratch_.first_truth)),
        item_(item),
        run_(run),
        first_(Min(run * kAnchorRun, params.num_anchors)),
        count_(Min(kAnchorRun, params.num_anchors - first_)) {
    const T* anchors = params.anchors[item] + int64_t{Shape::kStored} * first_;
    for (int i = 0; i < kAnchorRun; ++i) takes_part_[i] = i < count_;
    for (int i = 0; rules_.valid && i < count_; ++i) takes_part_[i] = rules_.valid[first_ + i];
    for (int i = count_; i < kAnchorRun; ++i) anchors_.Set(i, OrNowhere(Shape{}, false, T(0)));
    const MatchRules<T> rules = rules_;
    for (int i = 0; i < count_; ++i) {
      const Shape anchor = Shape::At(anchors, i);
      takes_part_[i] &= rules.IsInside(anchor);
      anchors_.Set(i, OrNowhere(anchor, takes_part_[i], rules.offset));
    }
  }

  // The first pass. It also updates `tops`, the best IoU of each ground truth so far.
  void Match(T* tops) const {
    const Box<T> bounds = Bounds(anchors_);
    T best[kAnchorRun] = {}, ious[kAnchorRun];
    Number nearest[kAnchorRun];
    for (Number& truth : nearest) truth = rules_.first_truth;
    for (int g = 0; g < params_.num_truths; ++g) {
      if (!MayOverlap(bounds, scratch_.truths[g], rules_.offset)) continue;
      Compare(g, ious);
#pragma omp simd
      for (int i = 0; i < kAnchorRun; ++i) {
        nearest[i] = ious[i] > best[i] ? g : nearest[i];
        best[i] = Max(best[i], ious[i]);
      }
      tops[g] = Max(tops[g], Largest(ious));
    }

    int32_t status[kAnchorRun];
#pragma omp simd
    for (int i = 0; i < kAnchorRun; ++i) {
      status[i] = rules_.Status(takes_part_[i], best[i]);
      ious[i] = status[i] == kPositive ? 0 : best[i];
    }
    scratch_.summaries[run_] = {{bounds}, Largest(ious)};
    for (int word = 0; word < kAnchorRun / 32; ++word) {
      params_.bits.Positives(item_)[WordOf(32 * word)] = BitsWhere(status + 32 * word, 32, kPositive);
      params_.bits.Negatives(item_)[WordOf(32 * word)] = BitsWhere(status + 32 * word, 32, kNegative);
    }
    for (int i = 0; i < count_; ++i) scratch_.nearest[first_ + i] = nearest[i];
    if (!params_.status) return;
    std::memcpy(params_.status + Place(), status, count_ * sizeof(int32_t));
    std::memcpy(params_.iou + Place(), best, count_ * sizeof(T));
    int32_t* matched = params_.matched + Place();
    for (int i = 0; i < count_; ++i) matched[i] = status[i] == kPositive ? nearest[i] : -1;
  }

  // The second pass, for one ground truth.
  void Promote(int g) const {
    T ious[kAnchorRun];
    Compare(g, ious);
    if (!IsNearTop(Largest(ious), scratch_.tops[g].value)) return;
    for (int i = 0; i < count_; ++i) {
      if (!IsNearTop(ious[i], scratch_.tops[g].value)) continue;
      params_.bits.Positives(item_)[WordOf(i)] |= 1u << i % 32;
      params_.bits.Negatives(item_)[WordOf(i)] &= ~(1u << i % 32);
      if (!params_.status) continue;
      params_.status[Place() + i] = kPositive, params_.matched[Place() + i] = scratch_.nearest[first_ + i];
    }
  }

 private:
  int WordOf(int i) const { return run_ * (kAnchorRun / 32) + i / 32; }
  int64_t Place() const { return int64_t{item_} * params_.num_anchors + first_; }

  static Box<T> Bounds(const Columns<Box<T>, kAnchorRun>& boxes) {
    return {-Largest(boxes.x1, -1), -Largest(boxes.y1, -1), Largest(boxes.x2), Largest(boxes.y2)};
  }

  static Box<T> Bounds(const Columns<RotatedBox<T>, kAnchorRun>& boxes) {
    Columns<Box<T>, kAnchorRun> each;
    for (int i = 0; i < kAnchorRun; ++i) each.Set(i, boxes[i].Bounds());
    return Bounds(each);
  }

  // Compilers vectorise a maximum of integers, but not of floats.
  static T Largest(const T (&values)[kAnchorRun], T sign = 1) {
    Number largest = Ordered(T(-HUGE_VAL));
    for (const T value : values) largest = Max(largest, Ordered(sign * value));
    return FromOrdered<T>(largest);
  }

  void Compare(int g, T (&ious)[kAnchorRun]) const {
    const Shape truth = scratch_.template Truth<Shape>(g);
    const T offset = rules_.offset, area = truth.Area(offset);
#pragma omp simd
    for (int i = 0; i < kAnchorRun; ++i) ious[i] = IouWith(i, truth, area, offset);
  }

  T IouWith(int i, const Shape& truth, T area, T offset) const {
    const Shape anchor = anchors_[i];
    return Iou(anchor, anchor.Area(offset), truth, area, offset);
  }

  const MatchParams<T>& params_;
  const MatchScratch<T> scratch_;
  const MatchRules<T> rules_;
  const int item_, run_, first_, count_;
  Columns<Shape, kAnchorRun> anchors_;
  Number takes_part_[kAnchorRun];
};

// Calls `body(item, first_run, last_run)` in parallel, on pieces that cover all runs.
template <typename T, typename F>
void ForRuns(const CpuThreads& threads, const MatchParams<T>& params, double cost, const F& body) {
  const int64_t runs = params.runs();
  threads.ParallelFor(params.batch * runs, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin / runs; item * runs < end; ++item)
      body(item, Max<int64_t>(begin - item * runs, 0), Min(end - item * runs, runs));
  });
}

template <typename Shape, typename T>
void MatchShapes(const CpuThreads& threads, const MatchParams<T>& params) {
  const int truths = params.num_truths;
  threads.ParallelFor(params.batch, 10.0 + 5.0 * truths, [&](int64_t begin, int64_t end) {
    for (int item = begin; item < end; ++item) {
      int first = -1;
      for (int g = truths - 1; g >= 0; --g) {
        params.template PrepareTruth<Shape>(item, g);
        if (params.IsTruth(item, g)) first = g;
      }
      *params.ScratchOf(item).first_truth = first;
    }
  });

  std::mutex mutex;
  ForRuns(threads, params, 150.0 + 5.0 * truths, [&](int item, int begin, int end) {
    std::vector<T> tops(truths);
    Vectorized([&] {
      for (int run = begin; run < end; ++run) AnchorRun<Shape>(params, item, run).Match(tops.data());
    });
    const std::lock_guard lock(mutex);
    TopIou<T>* all = params.ScratchOf(item).tops;
    for (int g = 0; g < truths; ++g) all[g].value = Max(all[g].value, tops[g]);
  });

  if (!params.keep_best) return;
  ForRuns(threads, params, 10.0 + 2.0 * truths, [&](int item, int begin, int end) {
    const MatchScratch<T> scratch = params.ScratchOf(item);
    Vectorized([&] {
      for (int run = begin; run < end; ++run) {
        const RunSummary<T> summary = scratch.summaries[run];
        const auto next = [&](int g) {
          while (g < truths && !summary.MayHoldBest(scratch.truths[g], scratch.tops[g].value, params.offset)) ++g;
          return g;
        };
        int g = summary.highest > 0 ? next(0) : truths;
        if (g == truths) continue;
        const AnchorRun<Shape> anchors(params, item, run);
        for (; g < truths; g = next(g + 1)) anchors.Promote(g);
      }
    });
  });
}

}  // namespace

template <typename T>
void MatchBoxes(const CpuThreads& threads, const MatchParams<T>& params) {
  params.RequireScratch();
  if (params.runs() == 0) return;
  params.rotated ? MatchShapes<RotatedBox<T>>(threads, params) : MatchShapes<Box<T>>(threads, params);
}

template void MatchBoxes(const CpuThreads&, const MatchParams<float>&);
template void MatchBoxes(const CpuThreads&, const MatchParams<double>&);

}  // namespace jo
