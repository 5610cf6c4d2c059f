#pragma once

#include "csrc/quantization/quantize.h"
#include "xla_ffi/kernel.h"

namespace jo {
namespace quantize {

using SourceTypes = Types<Float16, BFloat16, float>;

struct AmaxHandler {
  template <typename T>
  static void Run(const Context& context, const Call& call) {
    const int rows = call.InputSize(0, 0), columns = call.InputSize(0, 1);
    uint32_t* result = reinterpret_cast<uint32_t*>(call.Output<int32_t>(0, {}));
    Amax(context.device(),
         AmaxParams<T>{call.batch(), int64_t{rows} * columns, call.Input<T>(0, {rows, columns}), result});
  }
};

// The results are `amax`, and then the values and the scales of each copy. Those that are not wanted are empty.
struct Handler : Untyped {
  enum { kX, kGivenRowwise, kGivenColwise, kFactors, kKey, kOrigin };

  static void Run(const Context& context, const Call& call) {
    Params params = {};
    const int rows = call.InputSize(kX, 0), columns = call.InputSize(kX, 1);
    if (rows == 0 || columns == 0) throw std::invalid_argument("the matrix must not be empty");
    params.batch = call.batch();
    params.x = call.FloatInput<float>(kX, {rows, columns});
    params.type = Choice(call, "value_type", ValueType::kE2M1);
    params.rule = Choice(call, "scale_rule", ScaleRule::kNvfp4);
    params.block_row_shift = Shift(call, "block_rows", 0);
    params.block_column_shift = Shift(call, "block_columns", kGroupShift);
    params.both = call.Attribute<bool>("both"), params.fake = call.Attribute<bool>("fake");
    if (params.both && params.fake) throw std::invalid_argument("only one copy can be scaled back");
    if (params.rule == ScaleRule::kNvfp4) params.factors = call.Input<float>(kFactors, {2});
    if (call.Has(kKey)) {
      params.key_length = call.InputSize(kKey, 0);
      if (params.key_length < 1) throw std::invalid_argument("a key must have a word");
      params.key = call.Input<uint32_t>(kKey, {params.key_length});
      params.origin = call.Input<uint32_t>(kOrigin, {2});
    }
    if (call.OutputSize(0, 0) != 0) params.amax = reinterpret_cast<uint32_t*>(call.Output<float>(0, {1}));
    params.copies[0] = ReadCopy(call, params, 0, rows, columns);
    if (params.both) params.copies[1] = ReadCopy(call, params, 1, columns, rows);
    Quantize(context.device(), params);
  }

 private:
  template <typename Enum>
  static Enum Choice(const Call& call, std::string_view name, Enum last) {
    const int64_t number = call.Attribute<int64_t>(name);
    if (number < 0 || number > static_cast<int>(last)) throw std::invalid_argument("unknown " + std::string(name));
    return static_cast<Enum>(number);
  }

  // The logarithm of a block's side.
  static int Shift(const Call& call, std::string_view name, int least) {
    const int64_t side = call.Attribute<int64_t>(name);
    if (side == -1) return kWholeAxis;
    for (int shift = least; shift <= kSquareShift; ++shift) {
      if (side == 1 << shift) return shift;
    }
    throw std::invalid_argument("unknown " + std::string(name));
  }

  static void* Output(const Call& call, int result, Dtype dtype, const Call::Shape& core) {
    const ffi::AnyBuffer buffer = call.OutputBuffer(result);
    call.Check(buffer, dtype, core, "result", result);
    call.CheckWholeBatch(buffer);
    return buffer.untyped_data();
  }

  // XLA packs float4 in pairs. Rows of odd length would share bytes, so their codes come as uint8.
  static Dtype ValuesDtype(const Call& call, const Params& params, int columns) {
    if (params.fake) return {call.InputType(kX), "as operand 0"};
    if (params.type == ValueType::kE4M3) return DtypeOf<Float8E4M3>::value;
    if (params.type == ValueType::kE5M2) return DtypeOf<Float8E5M2>::value;
    return columns % 2 != 0 ? DtypeOf<uint8_t>::value : Dtype{ffi::F4E2M1FN, "float4_e2m1fn"};
  }

  static Copy ReadCopy(const Call& call, const Params& params, int number, int rows, int columns) {
    const int down = ((rows - 1) >> params.block_row_shift) + 1;
    const int across = ((columns - 1) >> params.block_column_shift) + 1;
    Copy copy = {rows, columns, down, across};
    const Dtype values = ValuesDtype(call, params, columns);
    copy.values = Output(call, 1 + 2 * number, values, {rows, columns});
    copy.packed = values.id == ffi::F4E2M1FN;
    if (params.rule == ScaleRule::kGiven) {
      copy.given = call.Input<float>(kGivenRowwise + number, {down, across, 2});
    } else if (!params.fake) {
      const Dtype scales = params.rule <= ScaleRule::kCeil    ? DtypeOf<float>::value
                           : params.rule == ScaleRule::kNvfp4 ? DtypeOf<Float8E4M3>::value
                                                              : Dtype{ffi::F8E8M0FNU, "float8_e8m0fnu"};
      copy.scales = Output(call, 2 + 2 * number, scales, {down, across});
    }
    return copy;
  }
};

}  // namespace quantize
}  // namespace jo
