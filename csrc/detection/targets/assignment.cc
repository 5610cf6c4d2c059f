// Assignment on the CPU.
// Strategy: a task takes a problem. A step of a search is two vector passes over the jobs: one shortens their paths
//   and finds the least, and the other settles ties. Where the workers are columns, the valid ones are transposed
//   first.
// Bound: arithmetic in float64.
#include "csrc/detection/targets/assignment.h"

#include <algorithm>

#include "csrc/common/simd.h"
#include "csrc/common/transpose_cpu.h"

namespace jo {
namespace {

using namespace assignment;

int CountValid(Side side) { return side.valid ? std::count(side.valid, side.valid + side.size, true) : side.size; }

template <typename T>
void TransposeValid(const T* cost, int num_rows, Side cols, T* to, int64_t pitch) {
  for (int begin = 0, end; begin < cols.size; begin = end + 1) {
    for (end = begin; end < cols.size && cols.Has(end);) ++end;
    if (end > begin) Transpose(cost + begin, cols.size, num_rows, end - begin, to + begin * pitch, pitch);
  }
}

// Extends the paths through a worker, and gives the least distance of any job.
template <typename T>
double Relax(int jobs, int worker, double base, bool maximize, const T* costs, const double* v, double* distance,
             int* reached_from) {
  double least = kFar;
#pragma omp simd reduction(min : least)
  for (int job = 0; job < jobs; ++job) {
    const double length = PathLength(base, costs[job], maximize, v[job]), old = distance[job];
    reached_from[job] ^= (reached_from[job] ^ worker) & -int{length < old};  // `?:` would become a branch
    least = Min(least, distance[job] = Min(length, old));
  }
  return least;
}

// As `Relax`, and chooses the next job. It is out of line so that its callers share one copy.
template <typename T>
__attribute__((noinline)) Choice Nearest(const Solver& solver, int worker, const T* costs, double base, bool maximize) {
  Choice choice;
  Vectorized([&] {
    const int jobs = solver.jobs.size;
    const double least = Relax(jobs, worker, base, maximize, costs, solver.v, solver.distance, solver.reached_from);
    uint32_t rank = UINT32_MAX;
    for (int job = 0; job < jobs; ++job) {
      rank = Min(rank, RankOf(job, solver.owner[job]) | -uint32_t{solver.distance[job] != least});
    }
    choice = {least, rank};
  });
  return choice;
}

// `nearest(worker, base)` extends the paths through a worker, and chooses the next job.
template <typename Nearest>
void Start(const Solver& solver, const Nearest& nearest) {
  for (int job = 0; job < solver.jobs.size; ++job) solver.Clear(job), solver.reached_from[job] = kNone;
  for (int worker = 0; worker < solver.workers.size; ++worker) {
    if (solver.workers.Has(worker)) std::fill_n(solver.distance, solver.jobs.size, kFar);
    solver.Claim(worker, solver.workers.Has(worker) ? nearest(worker, 0) : Choice{});
  }
  for (int worker = 0; worker < solver.workers.size; ++worker) {
    const int job = solver.job_of[worker];
    if (job == kNone) continue;
    if (solver.owner[job] == kNone) {
      solver.owner[job] = worker;
    } else {
      solver.job_of[worker] = kWaiting;
    }
  }
}

template <typename Nearest>
void Search(const Solver& solver, int searcher, const Nearest& nearest) {
  std::fill_n(solver.distance, solver.jobs.size, kFar);
  solver.BeginSearch(searcher);
  int visited = 1, job;
  double reach = 0;
  for (int worker = searcher;;) {
    const Choice next = nearest(worker, reach - solver.u[worker]);
    if (next.distance == kFar) {
      Choice eviction;
      for (int number = 0; number < visited; ++number) eviction.Consider(solver.Eviction(number));
      job = Solver::EvictedJob(eviction);
      break;
    }
    reach = next.distance, job = JobOf(next.rank), worker = solver.owner[job];
    if (worker == kNone) break;
    solver.VisitJob(visited++, job);
  }
  for (int number = 0; number < visited; ++number) solver.UpdateDuals(number, reach);
  solver.Augment(searcher, job);
}

template <typename T>
void Solve(const AssignmentParams<T>& params, int item) {
  const Side rows(params.num_rows, params.row_valid, item), cols(params.num_cols, params.col_valid, item);
  const int valid_rows = CountValid(rows), valid_cols = CountValid(cols);
  const bool transposed = valid_cols < valid_rows;
  const Solver solver(transposed ? cols : rows, transposed ? rows : cols, params.SolverMemory(item));
  if (transposed) TransposeValid(params.cost[item], rows.size, cols, params.Transposed(item), params.pitch());
  const T* const costs = transposed ? params.Transposed(item) : params.cost[item];
  const int64_t pitch = transposed ? params.pitch() : cols.size;

  const auto nearest = [&](int worker, double base) {
    return Nearest(solver, worker, costs + worker * pitch, base, params.maximize);
  };
  Start(solver, nearest);
  for (int worker = 0; worker < solver.workers.size; ++worker) {
    if (solver.job_of[worker] == kWaiting) Search(solver, worker, nearest);
  }

  const int* const row_to_col = transposed ? solver.owner : solver.job_of;
  std::copy_n(row_to_col, rows.size, params.row_to_col + int64_t{item} * rows.size);
  std::copy_n(transposed ? solver.job_of : solver.owner, cols.size, params.col_to_row + int64_t{item} * cols.size);
  const int64_t first = int64_t{item} * params.max_pairs();
  int count = 0;
  for (int row = 0; row < rows.size; ++row) {
    if (row_to_col[row] != kNone) params.rows[first + count] = row, params.cols[first + count++] = row_to_col[row];
  }
  for (int i = count; i < params.max_pairs(); ++i) params.rows[first + i] = params.cols[first + i] = kNone;
  params.count[item] = count;
  params.complete[item] = count == Min(valid_rows, valid_cols);
}

}  // namespace

template <typename T>
void SolveAssignments(const CpuThreads& threads, const AssignmentParams<T>& params) {
  params.RequireScratch();
  threads.ParallelFor(params.batch, 2.0 * (params.num_rows + 8) * (params.num_cols + 8),
                      [&](int64_t begin, int64_t end) {
                        for (int64_t item = begin; item < end; ++item) Solve(params, item);
                      });
}

JO_INSTANTIATE_ASSIGNMENT(const CpuThreads&);

}  // namespace jo
