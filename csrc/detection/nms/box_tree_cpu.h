// The candidates of a suppression, arranged by position, so that a kept box meets only those that it may overlap.
//
// They are split at medians of their four bounds, which also sets large boxes apart from small ones. Each 16 make a
// leaf, and each 16 nodes a node of the next level, so that one vector tests a node's children.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "csrc/detection/boxes/columns_cpu.h"
#include "csrc/detection/nms/suppress.h"

namespace jo {

template <typename Shape, typename T = typename Shape::Real>
class BoxTree {
 public:
  static constexpr int kFan = 16;

  struct Entry {
    std::array<T, 4> bounds;
    int position;  // in the order of rank
  };

  static void List(const Shape& box, int position, T offset, std::vector<Entry>& entries) {
    const Box<T> bounds = box.Bounds();
    if (CanOverlap(box, offset)) entries.push_back({{bounds.x1, bounds.y1, bounds.x2, bounds.y2}, position});
  }

  // `box_at` and `label_at` take a position.
  template <typename BoxAt, typename LabelAt>
  void Build(std::vector<Entry>& entries, BoxAt box_at, LabelAt label_at, T offset) {
    if (entries.empty()) return;
    offset_ = offset;
    Arrange(entries.data(), entries.size());
    leaves_.resize(CeilDiv(entries.size(), kFan));
    std::vector<Box<T>> hulls(leaves_.size(), Box<T>::Nowhere());
    for (size_t i = 0; i < leaves_.size() * kFan; ++i) {
      const auto& [bounds, position] = entries[Min(i, entries.size() - 1)];  // the last is repeated to fill its leaf
      const Shape box = box_at(position);
      Leaf& leaf = leaves_[i / kFan];
      leaf.boxes.Set(i % kFan, box);
      leaf.area[i % kFan] = box.Area(offset), leaf.label[i % kFan] = label_at(position),
                    leaf.position[i % kFan] = position;
      hulls[i / kFan] = Hull(hulls[i / kFan], {bounds[0], bounds[1], bounds[2], bounds[3]});
    }
    do {
      auto& level = levels_.emplace_back(CeilDiv(hulls.size(), kFan));
      std::vector<Box<T>> above(level.size(), Box<T>::Nowhere());
      for (size_t i = 0; i < level.size() * kFan; ++i) {
        const Box<T> hull = i < hulls.size() ? hulls[i] : Box<T>::Nowhere();
        level[i / kFan].Set(i % kFan, hull), above[i / kFan] = Hull(above[i / kFan], hull);
      }
      hulls = std::move(above);
    } while (hulls.size() > 1);
  }

  // Raises `most[position]` to the IoU with `box`, for each candidate of its label whose IoU is above `least` >= 0.
  void Raise(const Shape box, int64_t label, T least, T* most) const {
    const T area = box.Area(offset_), offset = offset_;
    if (!CanOverlap(box, offset)) return;
    ForEachNear(box.Bounds(), [&](const Leaf& leaf) {
      const auto iou = [&](int i) { return Iou(box, area, leaf.boxes[i], leaf.area[i], offset); };
      uint32_t hits = 0;
      for (int i = 0; i < kFan; ++i) {
        bool suspect = leaf.label[i] == label;
        if constexpr (kIsUpright<Shape>) {
          suspect &= iou(i) > least;
        } else {
          suspect &= MayExceed(box, leaf.boxes[i], least);
        }
        hits |= uint32_t{suspect} << i;
      }
      for (; hits; hits &= hits - 1) {
        const int i = __builtin_ctz(hits);
        most[leaf.position[i]] = Max(most[leaf.position[i]], iou(i));
      }
    });
  }

  // How many candidates `Raise` would test.
  int Reach(const Shape& box) const {
    int tested = 0;
    ForEachNear(box.Bounds(), [&](const Leaf&) { tested += kFan; });
    return tested;
  }

 private:
  struct alignas(64) Leaf {
    Columns<Shape, kFan> boxes;
    T area[kFan];
    int64_t label[kFan];
    int position[kFan];
  };

  // The first part of each split has a power of two entries, so that every node is one part.
  static void Arrange(Entry* entries, size_t count) {
    if (count <= kFan) return;
    int axis = 0;
    T widest = 0;
    for (int k = 0; k < 4; ++k) {  // the extents are those of a sample
      T low = entries[0].bounds[k], high = low;
      for (size_t i = 0; i < count; i += count / kFan)
        low = Min(low, entries[i].bounds[k]), high = Max(high, entries[i].bounds[k]);
      if (high - low > widest) widest = high - low, axis = k;
    }
    size_t first = kFan;
    while (2 * first < count) first *= 2;
    const auto before = [axis](const Entry& a, const Entry& b) { return a.bounds[axis] < b.bounds[axis]; };
    std::nth_element(entries, entries + first, entries + count, before);
    Arrange(entries, first), Arrange(entries + first, count - first);
  }

  // A hull is intersected as a box is, and rounding is monotonic, so no candidate with a shared area is missed.
  template <typename F>
  void ForEachNear(const Box<T> bounds, F visit) const {
    struct Node {
      int level, number;
    };
    Node waiting[8 * kFan];
    int count = 0;
    if (!levels_.empty()) waiting[count++] = {static_cast<int>(levels_.size()) - 1, 0};
    while (count > 0) {
      const Node node = waiting[--count];
      const Columns<Box<T>, kFan>& children = levels_[node.level][node.number];
      uint32_t near = 0;
      for (int i = 0; i < kFan; ++i) {
        const Box<T> child = children[i], shared = Intersect(bounds, child);
        const bool exists = child.x1 < T(HUGE_VAL);  // and is not padding
        near |= uint32_t(exists & (shared.Width(offset_) >= 0) & (shared.Height(offset_) >= 0)) << i;
      }
      for (; near; near &= near - 1) {
        const int child = node.number * kFan + __builtin_ctz(near);
        node.level == 0 ? visit(leaves_[child]) : void(waiting[count++] = {node.level - 1, child});
      }
    }
  }

  std::vector<Leaf> leaves_;
  std::vector<std::vector<Columns<Box<T>, kFan>>> levels_;  // the hulls of each node's children, lowest level first
  T offset_ = 0;
};

}  // namespace jo
