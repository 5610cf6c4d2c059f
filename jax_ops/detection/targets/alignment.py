"""The arithmetic of csrc/detection/targets/alignment.h in `jax.numpy`, which takes the same steps."""

import math

import jax.numpy as jnp
from jax import Array

from jax_ops.core.rounding import multiply, nearest_quotient, rounded, square_root
from jax_ops.detection.boxes import exp_log, plain
from jax_ops.detection.boxes.normal import positive_normal
from jax_ops.detection.boxes.plain import Box


def aspect_angle(box: Box) -> Array:
    """`atan(width / height)`, for a box with a positive, finite area."""
    width, height = plain.sides(box, 0)
    low, high = jnp.minimum(width, height), jnp.maximum(width, height)
    squarish = low > (math.sqrt(2) - 1) * high
    x = _divide(jnp.where(squarish, high - low, low), jnp.where(squarish, high + low, high))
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
        overlap = iou - _ratio(multiply(width, height) - union, multiply(width, height))
    if kind in ("diou", "ciou"):
        dx, dy = ((a[i] + plain.sides(a, 0)[i] / 2) - (b[i] + plain.sides(b, 0)[i] / 2) for i in (0, 1))
        overlap = iou - _ratio(multiply(dx, dx) + multiply(dy, dy), multiply(width, width) + multiply(height, height))
    if kind == "ciou":
        v = multiply(multiply(angle_a - angle_b, angle_a - angle_b), 4 / (math.pi * math.pi))
        overlap = overlap - multiply(_ratio(v, rounded(1 - iou) + v), v)
    return jnp.where(iou > 0, positive_normal(overlap), 0)


def alignment(score: Array, overlap: Array, *, alpha: float, beta: float, from_logits: bool) -> Array:
    """`score**alpha * overlap**beta`, which is finite, or 0 unless both are positive."""
    score = positive_normal(exp_log.sigmoid(score) if from_logits else score)
    product = jnp.minimum(positive_normal(_power(score, alpha) * _power(overlap, beta)), jnp.finfo(score.dtype).max)
    return jnp.where((score > 0) & (overlap > 0), product, 0)


def _power(x: Array, exponent: float) -> Array:
    if exponent > 16 or 2 * exponent % 1:
        return positive_normal(exp_log.exp(multiply(rounded(exp_log.log(x)), exponent)))
    product, whole = square_root(x) if exponent % 1 else jnp.ones_like(x), int(exponent)
    while whole:
        product, x, whole = product * x if whole % 2 else product, x * x, whole // 2
    return positive_normal(product)


def _divide(a: Array, b: Array) -> Array:
    return nearest_quotient(a / b, a, b)


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom == 0, 0, _divide(top, bottom))
