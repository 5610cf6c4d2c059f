#include "xla_ffi/call.h"

#include <algorithm>

namespace jo {
namespace {

// What the author of an outside op should change. In our own ops, Python has checked every shape and dtype.
#ifdef JO_BUILD
constexpr bool kAdvises = false;
#else
constexpr bool kAdvises = true;
#endif

std::string Advice(bool is_operand, bool of_dtype) {
  if (!kAdvises) return "";
  if (!is_operand) return ". Make out_shapes give what the handler asks for";
  if (of_dtype) return ". Nothing is promoted, so convert it with astype";
  return ". Check its shape, and that core_ranks counts the axes that the handler reads";
}

int ToInt(int64_t size, const char* what) {
  if (size > INT32_MAX)
    throw std::invalid_argument(std::string(what) + " must be below 2^31, got " + std::to_string(size));
  return static_cast<int>(size);
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : operands_(operands),
      results_(results),
      attributes_(attributes),
      absent_(Attribute<int64_t>("absent")),
      lent_(AttributeOr<int64_t>("lent", 0)) {
  const size_t rank = Attribute<int64_t>("batch_rank");
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands_.size(); ++i) buffers.push_back(*operands_.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results_.size(); ++i) buffers.push_back(OutputBuffer(i));
  for (const ffi::AnyBuffer& buffer : buffers) {
    if (buffer.dimensions().size() < rank) throw std::invalid_argument("a buffer lacks its batch axes");
    batch_shape_.resize(rank, 1);
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t size = buffer.dimensions()[axis];
      if (batch_shape_[axis] == 1) batch_shape_[axis] = size;
      if (size != 1 && size != batch_shape_[axis]) throw std::invalid_argument("the buffers' batch axes differ");
    }
  }
}

int Call::batch() const {
  int64_t batch = 1;
  for (const int64_t size : batch_shape_) batch = ToInt(batch * ToInt(size, "a batch axis"), "the batch size");
  return batch;
}

ffi::AnyBuffer Call::InputBuffer(int operand) const {
  const int position =
      operand - __builtin_popcountll(operand < 64 ? absent_ & ((uint64_t{1} << operand) - 1) : absent_);
  auto buffer = operands_.get<ffi::AnyBuffer>(position);
  if (!Has(operand) || buffer.has_error())
    throw std::invalid_argument("operand " + std::to_string(operand) + " is missing");
  return *buffer;
}

ffi::AnyBuffer Call::OutputBuffer(int result) const {
  auto buffer = results_.get<ffi::AnyBuffer>(result);
  if (buffer.has_error()) throw std::invalid_argument("result " + std::to_string(result) + " is missing");
  return **buffer;
}

int Call::CoreSize(ffi::AnyBuffer buffer, int axis, bool is_operand) const {
  const size_t position = batch_shape_.size() + axis;
  if (position >= buffer.dimensions().size())
    throw std::invalid_argument("a buffer has too few axes" + Advice(is_operand, false));
  return ToInt(buffer.dimensions()[position], "an axis");
}

void Call::Check(ffi::AnyBuffer buffer, Dtype dtype, const Shape& core, const char* role, int number) const {
  const auto shape = buffer.dimensions();
  if (buffer.element_type() == dtype.id &&
      std::equal(core.begin(), core.end(), shape.begin() + batch_shape_.size(), shape.end())) {
    return;
  }
  std::string expected = std::string(dtype.name) + "[...";
  for (const int64_t size : core) expected += ", " + std::to_string(size);
  std::string got = buffer.element_type() == dtype.id ? "[..." : "another dtype [...";
  for (size_t axis = batch_shape_.size(); axis < shape.size(); ++axis) got += ", " + std::to_string(shape[axis]);
  throw std::invalid_argument(std::string(role) + " " + std::to_string(number) + " must be " + expected + "], got " +
                              got + "]" +
                              Advice(role == std::string_view("operand"), buffer.element_type() != dtype.id));
}

void Call::CheckWholeBatch(ffi::AnyBuffer buffer) const {
  if (!std::equal(batch_shape_.begin(), batch_shape_.end(), buffer.dimensions().begin())) {
    throw std::invalid_argument("this kernel cannot sum a result over batch axes");
  }
}

Call::Shape Call::BatchStrides(ffi::AnyBuffer buffer) const {
  Shape strides(batch_shape_.size());
  int64_t stride = 1;
  for (size_t axis = buffer.dimensions().size(); axis-- > 0; stride *= buffer.dimensions()[axis]) {
    if (axis < strides.size() && buffer.dimensions()[axis] != 1) strides[axis] = stride;
  }
  return strides;
}

BatchGroups Call::GroupsOf(ffi::AnyBuffer buffer) const {
  const size_t rank = batch_shape_.size();
  Shape kept(rank), summed(rank), strides(rank);
  int64_t stride = 1, groups = 1, members = 1;
  for (size_t axis = rank; axis-- > 0; stride *= batch_shape_[axis]) {
    strides[axis] = stride;
    groups *= kept[axis] = buffer.dimensions()[axis];
    members *= summed[axis] = kept[axis] == 1 ? batch_shape_[axis] : 1;
  }
  return {ToInt(groups, "the batch size"), ToInt(members, "the batch size"), BatchMap(kept, strides),
          BatchMap(summed, strides)};
}

Scratch Call::Workspace(int result, bool per_item) const {
  const ffi::AnyBuffer buffer = OutputBuffer(result);
  if (per_item) CheckWholeBatch(buffer);
  char* data = static_cast<char*>(buffer.untyped_data());
  const int64_t padding = -reinterpret_cast<uintptr_t>(data) % 16;
  return {data + padding, Max<int64_t>(buffer.size_bytes() - padding, 0) / (per_item ? Max(batch(), 1) : 1) / 16 * 16};
}

Scratch Call::Lent(Loan loan) const {
  if (!(lent_ & loan)) {
    throw std::invalid_argument(loan == kScratch ? "it has no scratch: pass workspace= to define_op"
                                                 : "cuBLAS needs memory: pass define_op a cublas_workspace above 0");
  }
  return Workspace(results_.size() - __builtin_popcountll(lent_ / loan), /*per_item=*/loan == kScratch);
}

bool Call::empty(int scratch) const {
  for (size_t i = 0; i + scratch + __builtin_popcountll(lent_) < results_.size(); ++i) {
    const auto shape = OutputBuffer(i).dimensions();
    if (std::find(shape.begin(), shape.end(), 0) == shape.end()) return false;
  }
  return true;
}

}  // namespace jo
