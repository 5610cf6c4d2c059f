"""The arithmetic of csrc/detection/boxes/rotated_box.h in `jax.numpy`, bit for bit unless a step is subnormal.

It needs no test of the boxes' circles, which only saves the kernels time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.rounding import divide_normal, multiply
from jax_ops.core.sin_cos import Direction, wrap_angle
from jax_ops.detection.boxes.exact import positive_quotient


class RotatedBox(NamedTuple):
    """Its fields broadcast against those of another box. A void one has an `x` of NaN."""

    x: Array
    y: Array
    half_width: Array
    half_height: Array
    angle: Array
    cos: Array
    sin: Array

    @classmethod
    def of(cls, boxes: Array) -> "RotatedBox":
        """Splits `[..., 5]`."""
        x, y, width, height, angle = jnp.unstack(boxes, axis=-1)
        angle = wrap_angle(angle)
        return cls(jnp.where(is_real(boxes), x, jnp.nan), y, width / 2, height / 2, angle, *Direction.of(angle))

    @property
    def direction(self) -> Direction:
        return Direction(self.cos, self.sin)

    @property
    def area(self) -> Array:
        return multiply(multiply(self.half_width, self.half_height), 4)


def longest_side(like: Array) -> float:
    """A box with a side this long is void, since its area could overflow."""
    return 2.0 ** (62 if like.dtype.itemsize == 4 else 510)


def is_real(boxes: Array) -> Array:
    """Whether each of `[..., 5]` is not void."""
    x, y, width, height, angle = jnp.unstack(boxes, axis=-1)
    sides_fit = (width > 0) & (width < longest_side(boxes)) & (height > 0) & (height < longest_side(boxes))
    return sides_fit & jnp.isfinite(x) & jnp.isfinite(y) & jnp.isfinite(angle)


def shared_area(a: RotatedBox, b: RotatedBox) -> Array:
    dx, dy, w, h = b.x - a.x, b.y - a.y, a.half_width, a.half_height
    x, y, turn = a.direction.along(dx, dy), a.direction.across(dx, dy), Direction.of(b.angle - a.angle)
    c, s = abs(turn.cos), abs(turn.sin)
    ux, uy = multiply(b.half_width, turn.cos), multiply(b.half_width, turn.sin)
    vx, vy = -multiply(b.half_height, turn.sin), multiply(b.half_height, turn.cos)
    overlap = (abs(x) < w + (abs(ux) + abs(vx))) & (abs(y) < h + (abs(uy) + abs(vy)))
    overlap &= abs(turn.along(x, y)) < b.half_width + (multiply(w, c) + multiply(h, s))
    overlap &= abs(turn.across(x, y)) < b.half_height + (multiply(w, s) + multiply(h, c))

    def edge(p: Sequence[Array], q: Sequence[Array], run: Array, rise: Array) -> Array:
        y0, y1, low, high = _clamp(p[1], -h, h), _clamp(q[1], -h, h), jnp.minimum(p[0], q[0]), jnp.maximum(p[0], q[0])
        x0, x1 = (_clamp(end[0] + multiply(cut - end[1], run), low, high) for end, cut in ((p, y0), (q, y1)))
        c0, c1, height = _clamp(x0, -w, w), _clamp(x1, -w, w), y1 - y0
        inside = _clamp((c1 - c0) * rise, jnp.minimum(height, 0), jnp.maximum(height, 0))
        return multiply(height, c0 + c1) + multiply(inside, (x0 - c0) + (x1 - c1))

    tan, cot = _slope(turn.sin, turn.cos), _slope(turn.cos, turn.sin)
    p0, p1 = ((x - ux) - vx, (y - uy) - vy), ((x + ux) - vx, (y + uy) - vy)
    p2, p3 = ((x + ux) + vx, (y + uy) + vy), ((x - ux) + vx, (y - uy) + vy)
    twice = (edge(p0, p1, cot, tan) + edge(p2, p3, cot, tan)) + (edge(p1, p2, -tan, -cot) + edge(p3, p0, -tan, -cot))
    return jnp.where(overlap & (twice > 0), jnp.minimum(twice / 2, jnp.minimum(a.area, b.area)), 0)


def shared_and_union(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array]:
    a, b = RotatedBox(*first), RotatedBox(*second)
    shared = shared_area(a, b)
    return shared, (a.area + b.area) - shared


def box_iou(first: Array, second: Array, kind: str) -> Array:
    # Without the barrier, XLA would work out a box's sine again for each of its pairs.
    a, b = lax.optimization_barrier((RotatedBox.of(first[..., :, None, :]), RotatedBox.of(second[..., None, :, :])))
    shared, union = shared_and_union(a, b)
    return positive_quotient(shared, union if kind == "iou" else a.area)


def _clamp(x: Array, low: Array, high: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def _slope(top: Array, bottom: Array) -> Array:
    bottom = jnp.where(abs(bottom) < 1e-18, 1e-18, bottom)
    return divide_normal(top, bottom)
