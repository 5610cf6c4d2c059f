"""The arithmetic of csrc/detection/boxes/box.h in `jax.numpy`, bit for bit unless an area or an IoU is subnormal.

A box is its four corners `(x1, y1, x2, y2)` as separate arrays, which broadcast against those of another box.
`offset` is 1 with `pixel_offset` and 0 without.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_ops.detection.boxes.exact import divide, multiply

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


def iou(a: Box, b: Box, offset: int) -> Array:
    """It is 0 for an empty, inverted, NaN or infinite box, and never NaN."""
    shared = shared_area(a, b, offset)
    ratio = divide(shared, (area(a, offset) + area(b, offset)) - shared)
    return jnp.where(ratio > 0, ratio, 0)
