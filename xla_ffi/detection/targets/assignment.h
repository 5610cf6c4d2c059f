#pragma once

#include "csrc/detection/targets/assignment.h"
#include "xla_ffi/kernel.h"

namespace jo {

// float32 would round a 32-bit integer, and float64 is not always there to convert it to.
using CostTypes = Types<int32_t, uint32_t, Float16, BFloat16, float, double>;

struct AssignmentHandler {
  enum { kCost, kRowValid, kColValid };

  template <typename T>
  static void Run(const Context& context, const Call& call) {
    AssignmentParams<T> params;
    params.batch = call.batch();
    const int rows = params.num_rows = call.InputSize(kCost, 0);
    const int cols = params.num_cols = call.InputSize(kCost, 1);
    params.maximize = call.Attribute<bool>("maximize");
    params.cost = call.Input<T>(kCost, {rows, cols});
    params.row_valid = call.OptionalInput<bool>(kRowValid, {rows});
    params.col_valid = call.OptionalInput<bool>(kColValid, {cols});
    params.rows = call.Output<int32_t>(0, {params.max_pairs()});
    params.cols = call.Output<int32_t>(1, {params.max_pairs()});
    params.row_to_col = call.Output<int32_t>(2, {rows});
    params.col_to_row = call.Output<int32_t>(3, {cols});
    params.count = call.Output<int32_t>(4, {});
    params.complete = call.Output<bool>(5, {});
    params.scratch = call.Workspace(6);
    if (params.batch > 0) SolveAssignments(context.device(), params);
  }
};

}  // namespace jo
