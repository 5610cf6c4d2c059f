// Linear sum assignment by shortest augmenting paths, after a greedy start.
//
// The side of the matrix with fewer valid entries is the workers, and the other the jobs. Each worker claims its
// cheapest job. Each that lost its claim then runs Dijkstra's search, over the costs less the duals `u` and `v`, for
// the cheapest chain of reassignments that ends at a free job.
//
// There are only float64 sums and comparisons, and every tie has a rule, so all platforms give the same pairs.
// jax_ops/detection/targets/assignment_plain.py makes the same sums in the same order.
#pragma once

#include "csrc/common/batch.h"
#include "csrc/common/device.h"

namespace jo {

template <typename T>
struct AssignmentParams {
  int batch, num_rows, num_cols;
  bool maximize;
  Operand<T> cost;
  Operand<bool> row_valid, col_valid;  // optional
  Scratch scratch;
  int32_t *rows, *cols, *row_to_col, *col_to_row, *count;
  bool* complete;

  JO_HOST_DEVICE int max_pairs() const { return Min(num_rows, num_cols); }

  // An item's scratch holds a `Solver`'s arrays, whichever side is the workers, and then a transposed copy of the
  // costs.
  JO_HOST_DEVICE int64_t solver_bytes() const {
    return CeilDiv(int64_t{24} * Max(num_rows, num_cols) + int64_t{36} * max_pairs(), 16) * 16;
  }

  // The length of a row of that copy. An odd number of 16-byte packs keeps a column clear of bank and cache conflicts.
  JO_HOST_DEVICE int64_t pitch() const { return (CeilDiv(num_rows, kPerPack) | 1) * kPerPack; }

  JO_HOST_DEVICE char* SolverMemory(int item) const { return scratch.data + item * scratch.bytes; }
  JO_HOST_DEVICE T* Transposed(int item) const { return reinterpret_cast<T*>(SolverMemory(item) + solver_bytes()); }
  void RequireScratch() const { scratch.Require(solver_bytes() + num_cols * pitch() * sizeof(T)); }

  static constexpr int kPerPack = 16 / sizeof(T);
};

template <typename T>
void SolveAssignments(const CpuThreads& threads, const AssignmentParams<T>& params);
template <typename T>
void SolveAssignments(CudaStream stream, const AssignmentParams<T>& params);

#define JO_INSTANTIATE_ASSIGNMENT(Device)                                    \
  template void SolveAssignments(Device, const AssignmentParams<int32_t>&);  \
  template void SolveAssignments(Device, const AssignmentParams<uint32_t>&); \
  JO_INSTANTIATE_FOR_FLOATS(SolveAssignments, Device, AssignmentParams)

namespace assignment {

inline constexpr double kFar = INFINITY;
inline constexpr int kNone = -1;
inline constexpr int kWaiting = -2;  // in place of the job of a worker whose search is still to come

// The rows or the columns of one problem.
struct Side {
  JO_HOST_DEVICE Side(int size, const Operand<bool>& mask, int item) : size(size), valid(mask ? mask[item] : nullptr) {}
  JO_HOST_DEVICE bool Has(int i) const { return !valid || valid[i]; }

  int size;
  const bool* valid;
};

// The length of a path that ends with this cost. `base` is the distance to the cost's worker, less that worker's dual.
// It is infinite or NaN for a forbidden pair, and so never less than another. It is never -0.
template <typename T>
JO_HOST_DEVICE double PathLength(double base, T cost, bool maximize, double v) {
  if constexpr (std::is_integral_v<T>) {
    return (base + static_cast<double>(cost) * (maximize ? -1.0 : 1.0)) - v;
  } else {
    const Wide<T> value = Widen(cost) * (maximize ? Wide<T>{-1} : Wide<T>{1});
    return (base + (value > -INFINITY ? value : INFINITY)) - v;
  }
}

// Of jobs at one distance, a search takes the one of lowest rank: a free job first, and then the lowest.
JO_HOST_DEVICE uint32_t RankOf(int job, int owner) { return (owner < 0 ? 0 : 1u << 31) | job; }
JO_HOST_DEVICE int JobOf(uint32_t rank) { return rank & INT32_MAX; }

// Something to choose: the least distance wins, and then the least rank.
struct Choice {
  double distance = kFar;
  uint32_t rank = UINT32_MAX;

  JO_HOST_DEVICE void Consider(Choice other) {
    if ((other.distance < distance) | ((other.distance == distance) & (other.rank < rank))) *this = other;
  }
};

// A worker that a search has reached, through the job that it owns. The first is the searching worker, with no job.
struct Visit {
  double distance, v;
  int job, worker;
};

// The state of one problem. A job that is masked out, or that the current search has visited, has a dual of minus
// infinity. That puts it out of reach, so the loops over jobs need no mask.
struct Solver {
  JO_HOST_DEVICE Solver(Side workers, Side jobs, char* memory)
      : workers(workers),
        jobs(jobs),
        u(reinterpret_cast<double*>(memory)),
        v(u + workers.size),
        distance(v + jobs.size),
        visits(reinterpret_cast<Visit*>(distance + jobs.size)),
        job_of(reinterpret_cast<int*>(visits + Min(workers.size, jobs.size))),
        owner(job_of + workers.size),
        reached_from(owner + jobs.size) {}

  JO_HOST_DEVICE void Clear(int job) const {
    v[job] = jobs.Has(job) ? 0 : -kFar, distance[job] = kFar, owner[job] = kNone;
  }

  // A worker with no allowed job claims none, and never searches.
  JO_HOST_DEVICE void Claim(int worker, Choice cheapest) const {
    u[worker] = cheapest.distance;
    job_of[worker] = cheapest.distance < kFar ? JobOf(cheapest.rank) : kNone;
  }

  JO_HOST_DEVICE void BeginSearch(int worker) const { visits[0] = {0, 0, kNone, worker}; }

  JO_HOST_DEVICE void VisitJob(int number, int job) const {
    visits[number] = {distance[job], v[job], job, owner[job]};
    distance[job] = kFar, v[job] = -kFar;
  }

  // If a search finds no free job, one of the workers that it visited must go without. The least of these says which.
  JO_HOST_DEVICE Choice Eviction(int number) const {
    const Visit visit = visits[number];
    return {visit.distance - u[visit.worker], static_cast<uint32_t>(visit.job + 1)};
  }
  JO_HOST_DEVICE static int EvictedJob(Choice eviction) { return static_cast<int>(eviction.rank) - 1; }

  // `reach` is the last finite distance that the search chose.
  JO_HOST_DEVICE void UpdateDuals(int number, double reach) const {
    const Visit visit = visits[number];
    const double gap = reach - visit.distance;
    u[visit.worker] += gap;
    if (visit.job != kNone) v[visit.job] = visit.v - gap;
  }

  // Hands each job on the path that ends at `job` to the worker that reached it. With no job, the searcher goes
  // without.
  JO_HOST_DEVICE void Augment(int searcher, int job) const {
    job_of[searcher] = kNone;
    if (job != kNone && owner[job] != kNone) job_of[owner[job]] = kNone;
    while (job != kNone) {
      const int worker = reached_from[job], given_up = job_of[worker];
      owner[job] = worker, job_of[worker] = job;
      job = given_up;
    }
  }

  Side workers, jobs;
  double *u, *v, *distance;
  Visit* visits;
  int *job_of, *owner, *reached_from;
};

}  // namespace assignment
}  // namespace jo
