// A custom call's buffers and attributes, checked and turned into what kernels take.
//
// Every call that the primitive factory makes has the same form. All buffers start with `batch_rank` axes, and
// an operand's may have size 1 to be shared. Bit i of `absent` says that optional operand i was left out.
// Scratch, if any, is a last result of bytes. An outside op may have two, which the bits of `lent` tell apart.
// Any mismatch throws, so a kernel can trust its sizes.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "csrc/common/batch.h"
#include "csrc/common/device.h"
#include "csrc/common/floats.h"
#include "xla_ffi/dtypes.h"

namespace jo {

class Call {
 public:
  using Shape = std::vector<int64_t>;

  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  int batch() const;
  int results() const { return results_.size(); }
  const Shape& batch_shape() const { return batch_shape_; }

  template <typename T>
  T Attribute(std::string_view name) const {
    if (!HasAttribute(name)) throw std::invalid_argument("attribute " + std::string(name) + " is missing");
    if constexpr (std::is_same_v<T, double>) {
      if (const auto whole = attributes_.get<int64_t>(name); whole.has_value()) return *whole;
    }
    auto value = attributes_.get<T>(name);
    if (value.has_error()) {
      throw std::invalid_argument("attribute " + std::string(name) + ": " + value.error().message() +
                                  ". Python's bool (PRED), int (S64) and float (F64) are read as bool, int64_t and "
                                  "double: change the value's type, or that of Attribute<T>");
    }
    return *value;
  }

  // For an attribute that programs from before it was added do not have.
  template <typename T>
  T AttributeOr(std::string_view name, T missing) const {
    return HasAttribute(name) ? Attribute<T>(name) : missing;
  }

  bool HasAttribute(std::string_view name) const { return attributes_.contains(name); }
  bool Has(int operand) const { return operand >= 64 || !(absent_ >> operand & 1); }
  ffi::DataType InputType(int operand) const { return InputBuffer(operand).element_type(); }

  // The size of an axis, counted from the first that is not a batch axis.
  int InputSize(int operand, int axis) const { return CoreSize(InputBuffer(operand), axis, true); }
  int OutputSize(int result, int axis) const { return CoreSize(OutputBuffer(result), axis, false); }

  template <typename T>
  Operand<T> Input(int operand, const Shape& core) const {
    const ffi::AnyBuffer buffer = InputBuffer(operand);
    Check<T>(buffer, core, "operand", operand);
    return {static_cast<const T*>(buffer.untyped_data()), BatchMap(batch_shape_, BatchStrides(buffer))};
  }

  // As Input, but bools may stand for bytes.
  template <typename T>
  Operand<T> MapInput(int operand, const Shape& core) const {
    if (!std::is_same_v<T, uint8_t> || InputType(operand) != ffi::PRED) return Input<T>(operand, core);
    const Operand<bool> bools = Input<bool>(operand, core);
    return {reinterpret_cast<const T*>(bools.data), bools.offset};
  }

  template <typename T>
  Operand<T> OptionalInput(int operand, const Shape& core) const {
    return Has(operand) ? Input<T>(operand, core) : Operand<T>{};
  }

  // An operand of type A or of a narrower floating type, from 16 bits up.
  template <typename A>
  FloatOperand<A> FloatInput(int operand, const Shape& core) const {
    const auto as = [](auto typed, Format format) { return FloatOperand<A>{{typed.data, format}, typed.offset}; };
    if (InputType(operand) == ffi::F16) return as(Input<Float16>(operand, core), Format::kFloat16);
    if (InputType(operand) == ffi::BF16) return as(Input<BFloat16>(operand, core), Format::kBFloat16);
    if (InputType(operand) == ffi::F32 && sizeof(A) > 4) return as(Input<float>(operand, core), Format::kFloat32);
    return as(Input<A>(operand, core), Format::kWide);
  }

  // With `groups`, the result may be summed over batch axes, which then have size 1.
  template <typename T>
  T* Output(int result, const Shape& core, BatchGroups* groups = nullptr) const {
    const ffi::AnyBuffer buffer = OutputBuffer(result);
    Check<T>(buffer, core, "result", result);
    groups ? void(*groups = GroupsOf(buffer)) : CheckWholeBatch(buffer);
    return static_cast<T*>(buffer.untyped_data());
  }

  // Unless `per_item`, the bytes are for the whole call, and the buffer needs no batch shape.
  Scratch Workspace(int result, bool per_item = true) const;

  // An outside op's scratch, in the order of the results.
  enum Loan { kScratch = 1, kCublasWorkspace = 2 };
  Scratch Lent(Loan loan) const;

  // True when there is nothing to write, and so no kernel to run. The last `scratch` results do not count.
  bool empty(int scratch = 0) const;

  // For handlers that make their own checks.
  ffi::AnyBuffer InputBuffer(int operand) const;
  ffi::AnyBuffer OutputBuffer(int result) const;
  Shape BatchStrides(ffi::AnyBuffer buffer) const;
  void CheckWholeBatch(ffi::AnyBuffer buffer) const;

  void Check(ffi::AnyBuffer buffer, Dtype dtype, const Shape& core, const char* role, int number) const;

  template <typename T>
  void Check(ffi::AnyBuffer buffer, const Shape& core, const char* role, int number) const {
    Check(buffer, DtypeOf<T>::value, core, role, number);
  }

 private:
  int CoreSize(ffi::AnyBuffer buffer, int axis, bool is_operand) const;
  BatchGroups GroupsOf(ffi::AnyBuffer buffer) const;

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  uint64_t absent_, lent_;
  Shape batch_shape_;
};

}  // namespace jo
