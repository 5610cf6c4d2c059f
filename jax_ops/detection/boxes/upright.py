"""The overlap of upright boxes, as formulas for XLA to fuse and JAX to differentiate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.detection.boxes import plain
from jax_ops.detection.boxes.scaling import unit_scale
from jax_ops.detection.boxes.smooth import larger, ratio, smaller


class _Lengths(NamedTuple):
    """What a pair of boxes measures along one axis."""

    a: Array  # negative where the box is inverted
    b: Array
    shared: Array  # negative where the boxes are apart
    hull: Array
    between_centres: Array

    def times(self, factor: Array) -> "_Lengths":
        return _Lengths(*(length * factor for length in self))


def _lengths(a: Sequence[Array], b: Sequence[Array], axis: int, offset: int) -> _Lengths:
    a1, a2, b1, b2 = (box[i] for box in (a, b) for i in (axis, axis + 2))
    side_a, side_b = a2 - a1 + offset, b2 - b1 + offset
    shared = smaller(a2, b2) - larger(a1, b1) + offset
    between_centres = (a1 + side_a / 2) - (b1 + side_b / 2)
    (a1, a2), (b1, b2) = _in_order(a1, a2, side_a, offset), _in_order(b1, b2, side_b, offset)
    return _Lengths(side_a, side_b, shared, larger(a2, b2) - smaller(a1, b1) + offset, between_centres)


def _in_order(start: Array, end: Array, side: Array, offset: int) -> tuple[Array, Array]:
    return jnp.where(side < 0, end + offset, start), jnp.where(side < 0, start - offset, end)


def _area(width: Array, height: Array) -> Array:
    return jnp.where(width < 0, 0, width) * jnp.where(height < 0, 0, height)


def _shared_and_union(x: _Lengths, y: _Lengths) -> tuple[Array, Array]:
    shared = jnp.where(x.shared > 0, x.shared, 0) * jnp.where(y.shared > 0, y.shared, 0)
    return shared, (_area(x.a, y.a) + _area(x.b, y.b)) - shared


def _covered(x: _Lengths, y: _Lengths) -> Array:
    """The part of the first box that the second covers."""
    overlapping = (x.shared > 0) & (y.shared > 0) & (x.a + x.b < math.inf) & (y.a + y.b < math.inf)
    x, y = jax.tree.map(lambda length: jnp.where(overlapping, length, 0), (x, y))
    x, y = x.times(unit_scale(x.a)), y.times(unit_scale(y.a))
    return ratio(x.shared * y.shared, x.a * y.a)


def _angle(width: Array, height: Array) -> Array:
    width, height = (jnp.where(side < 0, -side, side) for side in (width, height))
    scale, point = unit_scale(larger(width, height)), (width == 0) & (height == 0)
    return jnp.arctan2(jnp.where(point, 0, width * scale), jnp.where(point, 1, height * scale))


def overlap(a: Array, b: Array, kind: str, pixel_offset: bool) -> Array:
    """The formulas of the kernel's box_iou.h, on boxes that broadcast."""
    corners = plain.corners(a), plain.corners(b)
    along_x, along_y = (_lengths(*corners, axis, int(pixel_offset)) for axis in (0, 1))

    if kind == "ioa":
        return _covered(along_x, along_y)

    # For a ratio of areas, each axis may have its own unit.
    x, y = (d.times(unit_scale(d.hull if kind == "giou" else d.a + d.b)) for d in (along_x, along_y))
    shared, union = _shared_and_union(x, y)

    # Pairs without overlap are replaced before their lengths meet, or their NaNs would reach the gradient.
    overlapping = (shared > 0) & (union < math.inf)
    iou = ratio(*_shared_and_union(*jax.tree.map(lambda length: jnp.where(overlapping, length, 0), (x, y))))
    if kind == "iou":
        return iou
    if kind == "giou":
        return iou - ratio(x.hull * y.hull - union, x.hull * y.hull)

    scale = unit_scale(larger(along_x.hull, along_y.hull))
    x, y = along_x.times(scale), along_y.times(scale)
    diou = iou - ratio(x.between_centres**2 + y.between_centres**2, x.hull**2 + y.hull**2)
    if kind == "diou":
        return diou

    v = 4 / math.pi**2 * (_angle(along_x.a, along_y.a) - _angle(along_x.b, along_y.b)) ** 2
    return diou - jax.lax.stop_gradient(ratio(v, 1 - iou + v)) * v


def as_the_kernel_sees(boxes: Array, pixel_offset: bool) -> Array:
    """The kernel, like nms, treats a box whose area overflows as infinite."""
    area = _area(*jnp.split(boxes[..., 2:] - boxes[..., :2] + int(pixel_offset), 2, axis=-1))
    return jnp.where(area == math.inf, math.inf, boxes)
