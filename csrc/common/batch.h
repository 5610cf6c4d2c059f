// Operands with batch axes. A kernel numbers its batch items from 0 and never sees the axes themselves.
#pragma once

#include <stdexcept>
#include <vector>

#include "csrc/common/numeric.h"

namespace jo {

// Sends a flat index over some axes to an offset, given a stride for each axis (0 where it is shared).
class BatchMap {
 public:
  BatchMap() = default;

  BatchMap(const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
    int64_t inner = 1;
    for (size_t axis = sizes.size(); axis-- > 0; inner *= sizes[axis]) {
      if (sizes[axis] == 0) return;
      if (sizes[axis] == 1 || strides[axis] == 0) continue;
      Run* last = count_ > 0 ? &runs_[count_ - 1] : nullptr;
      if (last && int64_t{last->inner} * last->size == inner && last->stride * last->size == strides[axis]) {
        last->size *= sizes[axis];
      } else if (count_ < kMaxRuns) {
        runs_[count_++] = {static_cast<uint32_t>(inner), static_cast<uint32_t>(sizes[axis]), strides[axis]};
      } else {
        throw std::invalid_argument("an operand alternates between mapped and unmapped over more than 8 batch axes");
      }
    }
    linear_ = count_ == 0 || (count_ == 1 && runs_[0].size == inner);
  }

  JO_HOST_DEVICE int64_t operator()(uint32_t item) const {
    if (linear_) return item * runs_[0].stride;
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < count_; ++i) offset += item / runs_[i].inner % runs_[i].size * runs_[i].stride;
    return offset;
  }

 private:
  // Neighbouring axes that step through memory as one.
  struct Run {
    uint32_t inner, size;
    int64_t stride;
  };
  static constexpr int kMaxRuns = 4;

  Run runs_[kMaxRuns] = {};
  int count_ = 0;
  bool linear_ = true;
};

// An input. `operand[item]` points at that batch item's array, which is aligned to its element and no further.
template <typename T>
struct Operand {
  const T* data = nullptr;  // null when an optional operand was left out
  BatchMap offset;

  JO_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  JO_HOST_DEVICE const T* operator[](int item) const { return data + offset(item); }
};

// For a result that is summed over some batch axes: each of its `groups` items sums `members` batch items.
struct BatchGroups {
  int groups = 0, members = 0;
  BatchMap first, step;

  JO_HOST_DEVICE int Item(int group, int member) const { return static_cast<int>(first(group) + step(member)); }
};

}  // namespace jo
