"""The arithmetic of csrc/detection/boxes/box.h in `jax.numpy`, bit for bit unless an area or an IoU is subnormal.

A box is its four corners `(x1, y1, x2, y2)` as separate arrays, which broadcast against those of another box.
`offset` is 1 with `pixel_offset` and 0 without.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_ops.core.rounding import divide_normal, multiply
from jax_ops.detection.boxes import rotated_plain
from jax_ops.detection.boxes.exact import positive_quotient

Box = Sequence[Array]


def corners(boxes: Array) -> Box:
    """Splits `[..., 4]`."""
    return jnp.unstack(boxes, axis=-1)


def sides(box: Box, offset: int) -> tuple[Array, Array]:
    """The width and the height, which are negative where the box is inverted."""
    x1, y1, x2, y2 = box
    return (x2 - x1 + offset, y2 - y1 + offset) if offset else (x2 - x1, y2 - y1)


def area(box: Box, offset: int) -> Array:
    return multiply(*sides(box, offset))


def shared_area(a: Box, b: Box, offset: int) -> Array:
    width, height = sides([*map(jnp.maximum, a[:2], b[:2]), *map(jnp.minimum, a[2:], b[2:])], offset)
    return multiply(jnp.maximum(width, 0), jnp.maximum(height, 0))


def shared_and_union(a: Box, b: Box, offset: int) -> tuple[Array, Array]:
    shared = shared_area(a, b, offset)
    return shared, (area(a, offset) + area(b, offset)) - shared


def iou(a: Box, b: Box, offset: int) -> Array:
    """It is 0 for an empty, inverted, NaN or infinite box, and never NaN."""
    return positive_quotient(*shared_and_union(a, b, offset))


def box_iou(first: Array, second: Array, *, kind: str, pixel_offset: bool, rotated: bool, **_: object) -> list[Array]:
    """The plain form of box_iou.h. It overflows where the kernel does, unlike the formula that is differentiated."""
    if rotated:
        return [rotated_plain.box_iou(first, second, kind)]
    a, b, offset = corners(first[..., :, None, :]), corners(second[..., None, :, :]), int(pixel_offset)
    if kind == "ioa":
        return [positive_quotient(jnp.where(area(b, offset) < math.inf, shared_area(a, b, offset), 0), area(a, offset))]
    overlap = iou(a, b, offset)
    if kind == "iou":
        return [overlap]

    p, q = _in_order(a, offset), _in_order(b, offset)
    width, height = sides([*map(jnp.minimum, p[:2], q[:2]), *map(jnp.maximum, p[2:], q[2:])], offset)
    if kind == "giou":
        area_a, area_b = (multiply(*(jnp.maximum(side, 0) for side in sides(box, offset))) for box in (a, b))
        hull = multiply(width, height)
        return [overlap - ratio(hull - ((area_a + area_b) - shared_area(a, b, offset)), hull)]

    dx, dy = ((p[i] + sides(p, offset)[i] / 2) - (q[i] + sides(q, offset)[i] / 2) for i in (0, 1))
    diou = overlap - ratio(dx * dx + dy * dy, width * width + height * height)
    if kind == "diou":
        return [diou]

    angle_a, angle_b = (jnp.arctan2(*map(jnp.abs, sides(box, offset))) for box in (a, b))
    v = 4 / math.pi**2 * (angle_a - angle_b) ** 2
    return [diou - ratio(v, 1 - overlap + v) * v]


def _in_order(box: Box, offset: int) -> Box:
    """The box between the corners, which differs if the box is inverted."""
    inverted = [side < 0 for side in sides(box, offset)]
    return [jnp.where(inverted[i % 2], box[i ^ 2] + (offset if i < 2 else -offset), box[i]) for i in range(4)]


def ratio(top: Array, bottom: Array) -> Array:
    """The quotient, or 0 where `bottom` is 0 and `top` is not NaN."""
    return jnp.where((bottom == 0) & ~jnp.isnan(top), 0, divide_normal(top, bottom))
