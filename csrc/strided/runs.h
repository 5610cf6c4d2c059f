// A strided layout as a set of runs along its finest axis, and the search for those that cross a stretch of memory.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "csrc/common/divisor.h"

namespace jo {

// Where each element of a dense array of updates goes.
struct Places {
  // An axis, with its strides among the places and in the updates.
  struct Line {
    int64_t size, stride, step;
  };

  std::vector<Line> lines;    // at least two, finest first, with positive strides
  int64_t offset, first = 0;  // the lowest place, and the update that goes there
  int64_t count = 1;

  // No axis longer than 1 has stride 0: the caller sums those first.
  Places(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides, int64_t origin) : offset(origin) {
    if (std::find(shape.begin(), shape.end(), 0) != shape.end()) {
      lines = {{1, 1, 1}, {0, 1, 1}}, offset = count = 0;
      return;
    }
    for (size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) {
      Line line = {shape[axis], strides[axis], count};
      if (line.size == 1) continue;
      if (line.stride == 0) throw std::invalid_argument("a stride is 0");
      if (line.stride < 0) {
        offset += (line.size - 1) * line.stride, first += (line.size - 1) * line.step;
        line.stride = -line.stride, line.step = -line.step;
      }
      lines.push_back(line);
    }
    // Of two equal strides, the one whose updates lie closer together makes the better run, unless it is very short.
    std::stable_sort(lines.begin(), lines.end(), [](const Line& a, const Line& b) {
      return a.stride != b.stride ? a.stride < b.stride : a.size > 8 && b.size <= 8;
    });
    for (size_t i = lines.size(); i-- > 1;) {
      Line& finer = lines[i - 1];
      if (lines[i].stride != finer.size * finer.stride || lines[i].step != finer.size * finer.step) continue;
      finer.size *= lines[i].size;
      lines.erase(lines.begin() + i);
    }
    lines.resize(Max<size_t>(lines.size(), 2), {1, 1, 1});
  }
};

// `Int` must hold twice the number of updates and twice the highest place.
template <typename Int>
class Runs {
 public:
  struct Span {
    Int first, last;
  };

  struct Level {
    Int size;
    BasicDivisor<Int> stride;
    Int step;
    Int reach;  // how far the finer axes extend

    // The indices whose elements may fall in [place, place + width).
    JO_HOST_DEVICE Span Touching(Int place, int width) const {
      const Int end = place + width - 1;
      return {place > reach ? stride.Quotient(place - reach - 1) + 1 : 0,
              end < 0 ? -1 : Min<Int>(size - 1, stride.Quotient(end))};
    }
  };

  explicit Runs(const Places& places) : offset_(places.offset), first_(places.first), rank_(places.lines.size()) {
    if (rank_ > kMaxLevels) throw std::invalid_argument("the layout has too many axes");
    Int reach = 0;
    for (int i = 0; i < rank_; ++i) {
      const Places::Line& line = places.lines[i];
      levels_[i] = {static_cast<Int>(line.size), BasicDivisor<Int>(line.stride), static_cast<Int>(line.step), reach};
      reach += (line.size - 1) * line.stride;
    }
  }

  // The axis along a run, and the one from a run to the next.
  JO_HOST_DEVICE const Level& along() const { return levels_[0]; }
  JO_HOST_DEVICE const Level& between() const { return levels_[1]; }

  // Calls `visit(place, update, count)` for each series of runs that may reach into [begin, begin + width). `place` is
  // how far `begin` lies past the first run's first element, and `update` is that element's index in the updates.
  template <typename F>
  JO_HOST_DEVICE void Crossing(Int begin, int width, F visit) const {
    Int place = begin - offset_, update = first_;
    Int current[kMaxLevels], last[kMaxLevels];
    const auto move = [&](int level, Int by) {
      place -= by * levels_[level].stride.value(), update += by * levels_[level].step;
    };
    for (int level = rank_ - 1;; --level) {
      if (level == 1) {
        const Span span = between().Touching(place, width);
        if (span.first <= span.last) {
          visit(place - span.first * between().stride.value(), update + span.first * between().step,
                span.last - span.first + 1);
        }
      } else if (const Span span = levels_[level].Touching(place, width); span.first <= span.last) {
        current[level] = span.first, last[level] = span.last;
        move(level, span.first);
        continue;
      }
      while (++level < rank_ && current[level] == last[level]) move(level, -current[level]);
      if (level == rank_) return;
      ++current[level];
      move(level, 1);
    }
  }

 private:
  static constexpr int kMaxLevels = sizeof(Int) == 4 ? 30 : 40;  // each has two elements or more

  Int offset_, first_;
  int rank_;
  Level levels_[kMaxLevels];
};

}  // namespace jo
