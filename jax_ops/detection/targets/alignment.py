"""The arithmetic of csrc/detection/targets/alignment.h in `jax.numpy`, which takes the same steps."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ops.core import exp_log
from jax_ops.core.rounding import divide_normal, multiply, positive_normal, rounded, square_root
from jax_ops.detection.boxes import plain, rotated_plain
from jax_ops.detection.boxes.exact import positive_quotient
from jax_ops.detection.boxes.plain import Box, ratio
from jax_ops.detection.boxes.rotated_plain import RotatedBox
from jax_ops.detection.nms.rank import keys_of


class UprightTargets(NamedTuple):
    """Ground truths or predictions, as csrc's `Target`. The fields of two broadcast."""

    box: Box
    angle: Array

    @classmethod
    def of(cls, boxes: Array) -> "UprightTargets":
        return cls(plain.corners(boxes), aspect_angle(plain.corners(boxes)))

    def is_real(self) -> Array:
        width, height = plain.sides(self.box, 0)
        return (width > 0) & (height > 0) & (width * height < math.inf)

    def holds(self, x: Array, y: Array, least: Array) -> Array:
        def between(at: Array, low: Array, high: Array) -> Array:
            centre, short = low + (high - low) / 2, high - low < least
            low, high = jnp.where(short, centre - least / 2, low), jnp.where(short, centre + least / 2, high)
            # As keys, subnormal coordinates keep their order. Keys fall as coordinates rise.
            return (keys_of(at) < keys_of(low)) & (keys_of(at) > keys_of(high))

        return between(x, *self.box[::2]) & between(y, *self.box[1::2])

    def overlap(self, other: "UprightTargets", kind: str) -> Array:
        return positive_overlap(*self, *other, kind)


class RotatedTargets(NamedTuple):
    box: RotatedBox

    @classmethod
    def of(cls, boxes: Array) -> "RotatedTargets":
        return cls(RotatedBox.of(boxes))

    def is_real(self) -> Array:
        return ~jnp.isnan(self.box.x)

    def holds(self, x: Array, y: Array, least: Array) -> Array:
        box, grown = self.box, jnp.minimum(least, rotated_plain.longest_side(least)) / 2
        along, across = (jnp.where(half < least / 2, grown, half) for half in (box.half_width, box.half_height))
        dx, dy = x - box.x, y - box.y
        return (abs(box.direction.along(dx, dy)) <= along) & (abs(box.direction.across(dx, dy)) <= across)

    def overlap(self, other: "RotatedTargets", kind: str) -> Array:
        if kind == "iou":
            return positive_normal(positive_quotient(*rotated_plain.shared_and_union(self.box, other.box)))
        return _probiou(self.box, other.box)


def aspect_angle(box: Box) -> Array:
    """`atan(width / height)`, for a box with a positive, finite area."""
    width, height = plain.sides(box, 0)
    low, high = jnp.minimum(width, height), jnp.maximum(width, height)
    squarish = low > (math.sqrt(2) - 1) * high
    x = divide_normal(jnp.where(squarish, high - low, low), jnp.where(squarish, high + low, high))
    z, terms = multiply(x, x), 8 if x.dtype.itemsize == 4 else 19
    tail = jnp.full_like(x, 1 / (2 * terms + 1))
    for k in range(terms - 1, 0, -1):
        tail = 1 / (2 * k + 1) - multiply(z, tail)
    small = x - multiply(x, z * tail)
    angle = jnp.where(squarish, math.pi / 4 - small, small)
    return jnp.where(width > height, math.pi / 2 - angle, angle)


def positive_overlap(a: Box, angle_a: Array, b: Box, angle_b: Array, kind: str) -> Array:
    """`box_iou` of this kind, or 0 unless both it and the IoU are positive."""
    _, union = plain.shared_and_union(a, b, 0)
    overlap = iou = plain.iou(a, b, 0)
    width, height = plain.sides([*map(jnp.minimum, a[:2], b[:2]), *map(jnp.maximum, a[2:], b[2:])], 0)
    if kind == "giou":
        overlap = iou - ratio(multiply(width, height) - union, multiply(width, height))
    if kind in ("diou", "ciou"):
        dx, dy = ((a[i] + plain.sides(a, 0)[i] / 2) - (b[i] + plain.sides(b, 0)[i] / 2) for i in (0, 1))
        overlap = iou - ratio(multiply(dx, dx) + multiply(dy, dy), multiply(width, width) + multiply(height, height))
    if kind == "ciou":
        v = multiply(multiply(angle_a - angle_b, angle_a - angle_b), 4 / (math.pi * math.pi))
        overlap = overlap - multiply(ratio(v, rounded(1 - iou) + v), v)
    return jnp.where(iou > 0, positive_normal(overlap), 0)


def _probiou(a: RotatedBox, b: RotatedBox) -> Array:
    def square(x: Array) -> Array:
        return multiply(x, x)

    unit = divide_normal(jnp.ones_like(a.half_width), a.half_width + a.half_height)
    lengths = b.x - a.x, b.y - a.y, a.half_width, a.half_height, b.half_width, b.half_height
    dx, dy, wa, ha, wb, hb = (multiply(x, unit) for x in lengths)
    from_a, from_b = (
        square(h * box.direction.along(dx, dy)) + square(w * box.direction.across(dx, dy))
        for box, w, h in ((a, wa, ha), (b, wb, hb))
    )
    c, s = a.direction.along(b.cos, b.sin), a.direction.across(b.cos, b.sin)
    area_a, area_b = multiply(wa, ha), multiply(wb, hb)
    shapes = square(c * (multiply(wa, hb) - multiply(ha, wb))) + square(s * (multiply(wa, wb) - multiply(ha, hb)))
    base = multiply(multiply(area_a, area_b), 4)
    total = base + (square(area_a - area_b) + shapes)
    exponential = exp_log.exp(multiply(divide_normal(from_a + from_b, total), -0.75))
    coefficient = jnp.minimum(
        positive_normal(exponential * square_root(positive_normal(divide_normal(base, total)))), 1 - 1e-7
    )
    return positive_normal(divide_normal(coefficient, 1 + square_root(1 - coefficient)))


def score_factor(score: Array, alpha: float, from_logits: bool) -> Array:
    """`score**alpha`, or 0 unless the score is positive."""
    score = positive_normal(exp_log.sigmoid(score) if from_logits else score)
    return jnp.where(score > 0, _power(score, alpha), 0)


def alignment(factor: Array, overlap: Array, beta: float) -> Array:
    """`factor * overlap**beta`, which is finite, or 0 unless both are positive."""
    product = jnp.minimum(positive_normal(factor * _power(overlap, beta)), jnp.finfo(factor.dtype).max)
    return jnp.where(overlap > 0, product, 0)


def _power(x: Array, exponent: float) -> Array:
    if exponent > 16 or 2 * exponent % 1:
        return positive_normal(exp_log.exp(multiply(rounded(exp_log.log(x)), exponent)))
    product, whole = square_root(x) if exponent % 1 else jnp.ones_like(x), int(exponent)
    while whole:
        product, x, whole = product * x if whole % 2 else product, x * x, whole // 2
    return positive_normal(product)
