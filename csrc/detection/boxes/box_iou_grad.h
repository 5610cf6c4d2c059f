// box_iou_grad: the gradient of the all-pairs overlaps of upright boxes, for one of the two sets.
//
// It has the derivatives of `_overlap` in jax_ops/detection/boxes/iou.py, written out. The other set is cut into parts,
// which are summed apart, so that a few boxes beside very many still give every processor work.
#pragma once

#include "csrc/detection/boxes/box_iou.h"

namespace jo {

template <typename T>
struct BoxIouGradParams {
  int batch, num_own, num_others, parts;
  IouKind kind;
  bool own_is_first;
  T offset;
  Operand<T> own, others;
  Operand<T> cotangent;  // with a row for each box of the first set
  T* result;             // [batch, parts, num_own, 4]

  JO_HOST_DEVICE int FirstOf(int part) const { return int64_t{num_others} * part / parts; }

  JO_HOST_DEVICE int64_t Pair(int64_t box, int64_t other) const {
    return own_is_first ? box * num_others + other : other * num_own + box;
  }

  JO_HOST_DEVICE T* ResultAt(int item, int part, int box) const {
    return result + 4 * ((int64_t{item} * parts + part) * num_own + box);
  }
};

template <typename T>
void BoxIouGrad(const CpuThreads& threads, const BoxIouGradParams<T>& params);
template <typename T>
void BoxIouGrad(CudaStream stream, const BoxIouGradParams<T>& params);

template <typename T>
JO_HOST_DEVICE Box<T> Added(const Box<T>& a, const Box<T>& b) {
  return {a.x1 + b.x1, a.y1 + b.y1, a.x2 + b.x2, a.y2 + b.y2};
}

// The power of two that brings |x| to between 1 and 2, or the nearest normal one. Lengths in that unit can be squared.
template <typename T>
JO_HOST_DEVICE T UnitScale(T x) {
  using Int = std::make_signed_t<Bits<sizeof(T)>>;
  constexpr Int kDigits = sizeof(T) == 4 ? 23 : 52, kTwiceBias = sizeof(T) == 4 ? 254 : 2046;
  return BitCast<T>(Max<Int>(kTwiceBias - (BitCast<Int>(std::fabs(x)) >> kDigits), 1) << kDigits);
}

// What a pair of boxes measures along one axis, or the derivatives for those lengths.
template <typename T>
struct Lengths {
  T own, other, shared, hull, between_centres;

  JO_HOST_DEVICE Lengths Times(T x) const { return {own * x, other * x, shared * x, hull * x, between_centres * x}; }
};

// The two boxes' ends along one axis. `low` and `high` are those of `MeasuredBox::ordered`.
template <typename T>
struct Ends {
  struct Of {
    T start, end, low, high;
  } own, other;

  JO_HOST_DEVICE Lengths<T> Measure(T offset) const {
    const T a = own.end - own.start + offset, b = other.end - other.start + offset;
    const T lost = (a - a) + (b - b);  // a NaN that Min and Max might drop
    return {a, b, Min(own.end, other.end) - Max(own.start, other.start) + offset,
            Max(own.high, other.high) - Min(own.low, other.low) + offset + lost,
            (own.start + a / 2) - (other.start + b / 2)};
  }

  // From the derivatives for the lengths to those for the own box's ends. A tie splits a derivative.
  JO_HOST_DEVICE void Differentiate(const Lengths<T>& d, T side, T& start, T& end) const {
    const auto if_above = [](T a, T b, T x) { return a > b ? x : a < b ? T(0) : x / 2; };
    const T high = if_above(own.high, other.high, d.hull), low = -if_above(other.low, own.low, d.hull);
    start = (d.between_centres / 2 - d.own) - if_above(own.start, other.start, d.shared) + (side < 0 ? high : low);
    end = (d.between_centres / 2 + d.own) + if_above(other.end, own.end, d.shared) + (side < 0 ? low : high);
  }
};

// The gradient of one pair's overlap for the corners of `own`, times `cotangent`. It has no branches.
template <typename T, IouKind kKind>
JO_HOST_DEVICE Box<T> OverlapGradient(Overlap<T, kKind> overlap, const MeasuredBox<T>& own, const MeasuredBox<T>& other,
                                      bool own_is_first, T cotangent) {
  const Box<T>&a = own.box, &p = own.ordered, &b = other.box, &q = other.ordered;
  // GCC would keep constant structures in memory, and not vectorise.
  Ends<T> across = {{a.x1, a.x2, p.x1, p.x2}, {b.x1, b.x2, q.x1, q.x2}};
  Ends<T> down = {{a.y1, a.y2, p.y1, p.y2}, {b.y1, b.y2, q.y1, q.y2}};
  Lengths<T> along_x = across.Measure(overlap.offset), along_y = down.Measure(overlap.offset);
  const auto positive = [](T x) { return x < 0 ? T(0) : x; };
  const auto reciprocal = [](T x) { return x == 0 ? T(0) : 1 / x; };

  // For a ratio of areas, each axis may have its own unit.
  const auto unit = [&](const Lengths<T>& d) {
    return UnitScale(kKind == IouKind::kIoa    ? own_is_first ? d.own : d.other
                     : kKind == IouKind::kGiou ? d.hull
                                               : d.own + d.other);
  };
  const T x_unit = unit(along_x), y_unit = unit(along_y);
  Lengths<T> x = along_x.Times(x_unit), y = along_y.Times(y_unit);
  const T meeting = Min(x.shared, y.shared) > 0 ? x.shared * y.shared : T(0);
  const T shared = own.area + other.area * 0 < T(HUGE_VAL) ? meeting : T(0);  // 0 unless both areas are finite
  const T area = positive(x.own) * positive(y.own), other_area = positive(x.other) * positive(y.other);
  const T whole = kKind != IouKind::kIoa ? (area + other_area) - shared : own_is_first ? area : other_area;
  const T per_whole = reciprocal(whole), iou = shared > 0 ? shared * per_whole : T(0);

  const T of_shared = shared > 0 ? cotangent * per_whole : T(0);
  T d_whole = -of_shared * iou, d_hull = 0;
  if constexpr (kKind == IouKind::kGiou) {
    const T per_hull = reciprocal(x.hull * y.hull);
    d_whole += cotangent * per_hull, d_hull = -cotangent * per_hull * (whole * per_hull);
  }
  const T d_shared = kKind == IouKind::kIoa ? of_shared : of_shared - d_whole;
  const T d_area = kKind == IouKind::kIoa && !own_is_first ? T(0) : d_whole;
  const auto from_areas = [=](Lengths<T> d, Lengths<T> beside, T scale) {
    const T of_own = d.own < 0 ? T(0) : d_area * positive(beside.own) * scale;
    return Lengths<T>{kKind == IouKind::kGiou || shared > 0 ? of_own : T(0), 0,
                      shared > 0 ? d_shared * beside.shared * scale : T(0),
                      kKind == IouKind::kGiou ? d_hull * beside.hull * scale : T(0), 0};
  };
  Lengths<T> dx = from_areas(x, y, x_unit), dy = from_areas(y, x, y_unit);

  if constexpr (kKind == IouKind::kDiou || kKind == IouKind::kCiou) {
    const T scale = UnitScale(Max(along_x.hull, along_y.hull));
    Lengths<T> u = along_x.Times(scale), v = along_y.Times(scale);
    const T per_diagonal = reciprocal(u.hull * u.hull + v.hull * v.hull), factor = 2 * cotangent * per_diagonal;
    const T distance = (u.between_centres * u.between_centres + v.between_centres * v.between_centres) * per_diagonal;
    dx.between_centres = -factor * u.between_centres * scale, dx.hull = factor * distance * u.hull * scale;
    dy.between_centres = -factor * v.between_centres * scale, dy.hull = factor * distance * v.hull * scale;
  }
  if constexpr (kKind == IouKind::kCiou) {
    const T gap = own.angle - other.angle, v = T(4 / (M_PI * M_PI)) * (gap * gap);
    const T scale = UnitScale(Max(std::fabs(along_x.own), std::fabs(along_y.own)));
    const T width = std::fabs(along_x.own) * scale, height = std::fabs(along_y.own) * scale;
    const T d_angle = -cotangent * (v * reciprocal(1 - iou + v)) * T(8 / (M_PI * M_PI)) * gap;
    const T factor = d_angle * reciprocal(width * width + height * height);
    dx.own += factor * (along_x.own < 0 ? -height : height) * scale;
    dy.own -= factor * (along_y.own < 0 ? -width : width) * scale;
  }

  Box<T> gradient;
  across.Differentiate(dx, along_x.own, gradient.x1, gradient.x2);
  down.Differentiate(dy, along_y.own, gradient.y1, gradient.y2);
  return gradient;
}

}  // namespace jo
