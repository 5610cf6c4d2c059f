// Assignment on the GPU.
// Strategy: a block takes a problem, and a thread a few of its jobs. A step of a search reads one worker's costs and
//   chooses a job, with one barrier, or with none if the block is one warp. Where the workers are columns, the valid
//   ones are transposed first: into shared memory as far as they fit, and the rest into scratch.
// Bound: latency, since each step needs the job that the last one chose. The start reads the valid costs once.
// Determinism: a choice is the least of a total order, so the order in which threads meet does not matter.
#include "csrc/common/bits.h"
#include "csrc/common/launch.cuh"
#include "csrc/common/pack.cuh"
#include "csrc/common/warp.cuh"
#include "csrc/detection/targets/assignment.h"

namespace jo {
namespace {

using namespace assignment;

constexpr int kMaxThreads = 512, kMaxWarps = kMaxThreads / kWarpSize;
constexpr int kStepLoads = 4;   // jobs that a thread has in flight in a step
constexpr int kStartLoads = 8;  // likewise, as a warp looks for a worker's cheapest job

// A choice as three words in order of significance, since a warp finds the least word in one instruction.
struct alignas(16) Key {
  int high;
  uint32_t low, rank;

  __device__ static Key Of(Choice choice) {
    const int64_t order = Ordered(choice.distance);
    return {static_cast<int>(order >> 32), static_cast<uint32_t>(order), choice.rank};
  }

  __device__ Choice choice() const { return {FromOrdered<double>(static_cast<uint64_t>(high) << 32 | low), rank}; }

  __device__ Key LeastOfWarp() const {
    const int least_high = WarpMin(high);
    const uint32_t least_low = WarpMin(high == least_high ? low : UINT32_MAX);
    return {least_high, least_low, WarpMin(high == least_high && low == least_low ? rank : UINT32_MAX)};
  }
};

// Reductions whose result every thread gets. They write to two buffers in turn, so each needs only one barrier.
class Block {
 public:
  struct Shared {
    Key keys[2][kMaxWarps];
    int counts[2][kMaxWarps];
  };

  struct Count {
    int in_earlier_warps, total;
  };

  __device__ explicit Block(Shared& shared) : shared_(shared) {}
  __device__ static int warps() { return blockDim.x / kWarpSize; }

  __device__ Choice Least(Choice own) {
    const Key of_warp = Key::Of(own).LeastOfWarp();
    if (warps() == 1) return of_warp.choice();
    Key* const keys = shared_.keys[turn_ ^= 1];
    if (Lane() == 0) keys[WarpNumber()] = of_warp;
    __syncthreads();
    const Key of_lane = keys[Min(Lane(), warps() - 1)];
    return of_lane.LeastOfWarp().choice();
  }

  __device__ Count Sum(int own) {
    const int of_warp = WarpSum(own);
    int* const counts = shared_.counts[turn_ ^= 1];
    if (Lane() == 0) counts[WarpNumber()] = of_warp;
    __syncthreads();
    const int of_lane = Lane() < warps() ? counts[Lane()] : 0;
    return {WarpSum(Lane() < WarpNumber() ? of_lane : 0), WarpSum(of_lane)};
  }

  __device__ int CountValid(Side side) {
    if (!side.valid) return side.size;
    int own = 0;
    for (int i = threadIdx.x; i < side.size; i += blockDim.x) own += side.valid[i];
    return Sum(own).total;
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

// Each worker's costs, as a row. Those of the first `num_near` workers are in shared memory.
template <typename T>
struct Rows {
  T *near, *far;
  int num_near;
  int64_t pitch;

  __device__ T* operator[](int worker) const { return (worker < num_near ? near : far) + worker * pitch; }
};

// A warp takes a tile. Each lane reads down one column, so loads coalesce, and writes it out 16 bytes at a time.
template <typename T>
__device__ void TransposeValid(const T* cost, int num_rows, Side cols, Rows<T> to) {
  constexpr int kWidth = 16 / sizeof(T), kPacks = sizeof(T) == 2 ? 4 : 8, kDepth = kPacks * kWidth;
  for (int col = Lane(), group = 0; col < cols.size; col += kWarpSize, ++group) {
    if (!cols.Has(col)) continue;
    const int first = (WarpNumber() + group) % Block::warps();  // so that short columns still occupy every warp
    for (int top = first * kDepth; top < num_rows; top += Block::warps() * kDepth) {
      const T* from = cost + int64_t{top} * cols.size + col;
      Pack<T> packs[kPacks] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (top + i < num_rows) packs[i / kWidth].values[i % kWidth] = from[int64_t{i} * cols.size];
      }
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (top + i * kWidth >= num_rows) break;
        // Through a pointer that may be to either memory, the compiler would store a value at a time.
        const int64_t place = col * to.pitch + top + i * kWidth;
        if (col < to.num_near) {
          packs[i].StoreForReuse(to.near + place);
        } else {
          __stcg(reinterpret_cast<uint4*>(to.far + place), BitCast<uint4>(packs[i]));
        }
      }
    }
  }
}

// For one warp.
template <typename T>
__device__ Choice Cheapest(const Solver& solver, const T* costs, bool maximize) {
  Choice best;
  for (int first = Lane(); first < solver.jobs.size; first += kStartLoads * kWarpSize) {
    T cost[kStartLoads];
    double v[kStartLoads];
#pragma unroll
    for (int i = 0; i < kStartLoads; ++i) {
      const int job = first + i * kWarpSize;
      cost[i] = T{}, v[i] = -kFar;
      if (job < solver.jobs.size) cost[i] = costs[job], v[i] = solver.v[job];
    }
#pragma unroll
    for (int i = 0; i < kStartLoads; ++i) {
      const double length = PathLength(0, cost[i], maximize, v[i]);
      if (length < best.distance) best = {length, RankOf(first + i * kWarpSize, kNone)};
    }
  }
  return Key::Of(best).LeastOfWarp().choice();
}

// Ends with a barrier.
template <typename T>
__device__ void Start(const Solver& solver, Rows<const T> costs, bool maximize) {
  for (int job = threadIdx.x; job < solver.jobs.size; job += blockDim.x) solver.Clear(job);
  for (int worker = threadIdx.x; worker < solver.workers.size; worker += blockDim.x) {
    solver.job_of[worker] = solver.workers.Has(worker) ? kWaiting : kNone;
  }
  __syncthreads();
  for (int worker = WarpNumber(); worker < solver.workers.size; worker += Block::warps()) {
    if (solver.job_of[worker] == kNone) continue;
    const Choice cheapest = Cheapest(solver, costs[worker], maximize);
    __syncwarp();
    if (Lane() != 0) continue;
    solver.Claim(worker, cheapest);
    // As an unsigned number, `kNone` is above every worker.
    if (cheapest.distance < kFar) atomicMin(reinterpret_cast<unsigned*>(solver.owner + JobOf(cheapest.rank)), worker);
  }
  __syncthreads();
  for (int worker = threadIdx.x; worker < solver.workers.size; worker += blockDim.x) {
    const int job = solver.job_of[worker];
    if (job != kNone && solver.owner[job] != worker) solver.job_of[worker] = kWaiting;
  }
  __syncthreads();
}

// Extends the paths to this thread's jobs through a worker, and gives the nearest of them. The loads come first, since
// the compiler would not move them above a store.
template <typename T>
__device__ Choice Relax(const Solver& solver, int worker, const T* costs, double base, bool maximize) {
  Choice best;
  for (int first = WarpNumber() * kStepLoads * kWarpSize + Lane(); first < solver.jobs.size;
       first += kStepLoads * blockDim.x) {
    T cost[kStepLoads];
    double v[kStepLoads];
    Choice own[kStepLoads];
#pragma unroll
    for (int i = 0; i < kStepLoads; ++i) {
      const int job = first + i * kWarpSize;
      cost[i] = T{}, v[i] = -kFar;
      if (job >= solver.jobs.size) continue;
      cost[i] = costs[job], v[i] = solver.v[job];
      own[i] = {solver.distance[job], RankOf(job, solver.owner[job])};
    }
#pragma unroll
    for (int i = 0; i < kStepLoads; ++i) {
      const int job = first + i * kWarpSize;
      const double length = PathLength(base, cost[i], maximize, v[i]);
      if (length < own[i].distance) solver.distance[job] = own[i].distance = length, solver.reached_from[job] = worker;
      best.Consider(own[i]);
    }
  }
  return best;
}

// Until the path is found, a thread writes only to its own jobs. Ends with the distances reset, and a barrier.
template <typename T>
__device__ void Search(Block& block, const Solver& solver, int searcher, Rows<const T> costs, bool maximize) {
  if (threadIdx.x == 0) solver.BeginSearch(searcher);
  int visited = 1, job, worker = searcher;
  double reach = 0;
  while (true) {
    const Choice own = Relax(solver, worker, costs[worker], reach - solver.u[worker], maximize);
    const Choice next = block.Least(own);
    if (next.distance == kFar) break;
    reach = next.distance, job = JobOf(next.rank), worker = solver.owner[job];
    if (worker == kNone) break;
    if (own.rank == next.rank) solver.VisitJob(visited, job);
    ++visited;
  }
  __syncthreads();
  if (worker != kNone) {
    Choice eviction;
    for (int number = threadIdx.x; number < visited; number += blockDim.x) eviction.Consider(solver.Eviction(number));
    job = Solver::EvictedJob(block.Least(eviction));
  }
  for (int number = threadIdx.x; number < visited; number += blockDim.x) solver.UpdateDuals(number, reach);
  for (int i = threadIdx.x; i < solver.jobs.size; i += blockDim.x) solver.distance[i] = kFar;
  if (threadIdx.x == blockDim.x - 1) solver.Augment(searcher, job);
  __syncthreads();
}

// Lists the pairs by rising row, and gives their number. Each warp takes a stretch of the rows.
__device__ int ListPairs(Block& block, const int* row_to_col, int num_rows, int32_t* rows, int32_t* cols) {
  const int stretch = CeilDiv(num_rows, Block::warps());
  const int begin = WarpNumber() * stretch, end = Min(begin + stretch, num_rows);
  int own = 0;
  for (int row = begin + Lane(); row < end; row += kWarpSize) own += row_to_col[row] != kNone;
  const Block::Count count = block.Sum(own);
  for (int first = begin, listed = count.in_earlier_warps; first < end; first += kWarpSize) {
    const int row = first + Lane(), col = row < end ? row_to_col[row] : kNone;
    const uint32_t matched = __ballot_sync(kAllLanes, col != kNone);
    const int place = listed + LanesBelow(matched);
    if (col != kNone) rows[place] = row, cols[place] = col;
    listed += __popc(matched);
  }
  return count.total;
}

// Dynamic shared memory holds the solver's arrays if `kSolverIsShared`, and then `num_near` transposed columns.
template <typename T, bool kSolverIsShared>
__global__ void __launch_bounds__(kMaxThreads)
    AssignmentKernel(const __grid_constant__ AssignmentParams<T> params, int num_near) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Block::Shared shared;
  Block block(shared);
  const int item = blockIdx.x;
  const Side rows(params.num_rows, params.row_valid, item), cols(params.num_cols, params.col_valid, item);
  const int valid_rows = block.CountValid(rows), valid_cols = block.CountValid(cols);
  const bool transposed = valid_cols < valid_rows;
  const Solver solver(transposed ? cols : rows, transposed ? rows : cols,
                      kSolverIsShared ? memory : params.SolverMemory(item));

  Rows<const T> costs = {nullptr, params.cost[item], 0, cols.size};
  if (transposed) {
    T* const near = reinterpret_cast<T*>(memory + (kSolverIsShared ? params.solver_bytes() : 0));
    TransposeValid(costs.far, rows.size, cols, Rows<T>{near, params.Transposed(item), num_near, params.pitch()});
    costs = {near, params.Transposed(item), num_near, params.pitch()};
  }
  Start(solver, costs, params.maximize);
  for (int first = 0; first < solver.workers.size; first += kWarpSize) {
    const int worker = first + Lane();
    uint32_t waiting = __ballot_sync(kAllLanes, worker < solver.workers.size && solver.job_of[worker] == kWaiting);
    for (; waiting; waiting &= waiting - 1) Search(block, solver, first + __ffs(waiting) - 1, costs, params.maximize);
  }

  const int* const row_to_col = transposed ? solver.owner : solver.job_of;
  const int* const col_to_row = transposed ? solver.job_of : solver.owner;
  for (int i = threadIdx.x; i < rows.size; i += blockDim.x)
    params.row_to_col[int64_t{item} * rows.size + i] = row_to_col[i];
  for (int i = threadIdx.x; i < cols.size; i += blockDim.x)
    params.col_to_row[int64_t{item} * cols.size + i] = col_to_row[i];
  const int64_t first = int64_t{item} * params.max_pairs();
  const int count = ListPairs(block, row_to_col, rows.size, params.rows + first, params.cols + first);
  for (int i = count + threadIdx.x; i < params.max_pairs(); i += blockDim.x) {
    params.rows[first + i] = params.cols[first + i] = kNone;
  }
  if (threadIdx.x == 0) params.count[item] = count, params.complete[item] = count == Min(valid_rows, valid_cols);
}

}  // namespace

template <typename T>
void SolveAssignments(CudaStream stream, const AssignmentParams<T>& params) {
  params.RequireScratch();
  const int width = Max(params.num_rows, params.num_cols);
  const int threads = Clamp(CeilDiv(width, kStepLoads * kWarpSize), 1, kMaxWarps) * kWarpSize;

  constexpr int kReservedBytes = 1024;  // what CUDA keeps for itself, for each block
  const int most_bytes = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - sizeof(Block::Shared);
  const bool solver_is_shared = params.solver_bytes() <= most_bytes;
  int64_t bytes = solver_is_shared ? params.solver_bytes() : 0, num_near = 0;
  if (params.col_valid || params.num_cols < params.num_rows) {
    // Transposed columns get only the memory that leaves room for as many blocks as could otherwise run together.
    const int together =
        Min(CeilDiv(params.batch, DeviceAttribute(cudaDevAttrMultiProcessorCount)), kMaxThreads / threads);
    const int share = most_bytes / together - (together > 1 ? kReservedBytes + sizeof(Block::Shared) : 0);
    const int64_t column_bytes = params.pitch() * sizeof(T);
    num_near = Clamp<int64_t>((share - bytes) / column_bytes, 0, params.num_cols);
    bytes += num_near * column_bytes;
  }

  const auto kernel = solver_is_shared ? AssignmentKernel<T, true> : AssignmentKernel<T, false>;
  // Every call asks for the most, so that one cannot lower the limit under another thread's launch.
  if (bytes + sizeof(Block::Shared) > kDefaultSharedBytes)
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
  Launch(stream, {params.batch, threads, static_cast<size_t>(bytes)}, kernel, params, static_cast<int>(num_near));
}

JO_INSTANTIATE_ASSIGNMENT(CudaStream);

}  // namespace jo
