"""The overlaps of rotated boxes that broadcast, for XLA to fuse and JAX to differentiate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_ops.core.primitive import Op
from jax_ops.core.sin_cos import Direction, wrap_angle
from jax_ops.detection.boxes.rotated_plain import RotatedBox, is_real, shared_area
from jax_ops.detection.boxes.scaling import unit_scale
from jax_ops.detection.boxes.smooth import larger, ratio, smaller

_PARALLEL = 1e-9  # sides count as parallel if the sine between them is smaller


class Pair(NamedTuple):
    """Two boxes, in a unit in which their longest side is from 1 to 2. The second's centre is at `(dx, dy)`."""

    dx: Array
    dy: Array
    width_a: Array
    height_a: Array
    angle_a: Array
    width_b: Array
    height_b: Array
    angle_b: Array

    @classmethod
    def of(cls, a: Array, b: Array, reach: float) -> tuple["Pair", Array]:
        """Also says where both are real and within `reach` units. Other pairs get harmless, constant values."""
        real_a, real_b = is_real(a), is_real(b)
        xa, ya, wa, ha, ta = (jnp.where(real_a, x, 1) for x in jnp.unstack(a, axis=-1))
        xb, yb, wb, hb, tb = (jnp.where(real_b, x, 1) for x in jnp.unstack(b, axis=-1))
        scale = unit_scale(larger(larger(wa, ha), larger(wb, hb)))
        dx, dy = (xb - xa) * scale, (yb - ya) * scale
        counts = real_a & real_b & (abs(dx) < reach) & (abs(dy) < reach)
        dx, dy = jnp.where(counts, dx, 0), jnp.where(counts, dy, 0)
        return cls(dx, dy, wa * scale, ha * scale, _wrapped(ta), wb * scale, hb * scale, _wrapped(tb)), counts


def overlap(a: Array, b: Array, kind: str) -> Array:
    """The IoU of boxes `[..., 5]`, or with `"ioa"` their intersection over the area of `a`."""
    pair, near = Pair.of(a, b, reach=3)
    (shared,) = _shared_area(*pair)
    area_a, area_b = pair.width_a * pair.height_a, pair.width_b * pair.height_b
    whole, overlapping = area_a if kind == "ioa" else (area_a + area_b) - shared, near & (shared > 0)
    scale = unit_scale(whole)
    return ratio(jnp.where(overlapping, shared, 0) * scale, jnp.where(overlapping, whole, 0) * scale)


def _wrapped(angle: Array) -> Array:
    fixed = lax.stop_gradient(angle)
    return wrap_angle(fixed) + (angle - fixed)


def _value(*operands: Array, **_: Any) -> list[Array]:
    dx, dy, wa, ha, ta, wb, hb, tb = operands
    origin = jnp.zeros((), dx.dtype)
    a, b = (origin, origin, wa / 2, ha / 2, ta), (dx, dy, wb / 2, hb / 2, tb)
    return [shared_area(RotatedBox(*a, *Direction.of(ta)), RotatedBox(*b, *Direction.of(tb)))]


def _tangent(operands: Sequence[Array], tangents: Sequence[Array | None], **_: Any) -> list[Array]:
    """The value's own formula has wrong derivatives for parallel sides. The area changes as its outline moves."""
    dx, dy, wa, ha, ta, wb, hb, tb = operands
    of_a = _derivatives_for_second(-dx, -dy, wb, hb, tb, wa, ha, ta)
    of_b = _derivatives_for_second(dx, dy, wa, ha, ta, wb, hb, tb)
    # Both boxes' sides give the derivative for their offset. Their mean favours neither where the outlines coincide.
    derivatives = [(of_b[0] - of_a[0]) / 2, (of_b[1] - of_a[1]) / 2, *of_a[2:], *of_b[2:]]
    terms = [derivative * t for derivative, t in zip(derivatives, tangents, strict=True) if t is not None]
    return [sum(terms[1:], terms[0])]


def _derivatives_for_second(
    dx: Array, dy: Array, wa: Array, ha: Array, ta: Array, wb: Array, hb: Array, tb: Array
) -> list[Array]:
    """Of the shared area, for the five numbers of the second box. Each of its sides is clipped to the first."""
    cos_a, sin_a, cos_b, sin_b = jnp.cos(ta), jnp.sin(ta), jnp.cos(tb), jnp.sin(tb)
    per_pair = dx * cos_a + dy * sin_a, dy * cos_a - dx * sin_a, jnp.cos(tb - ta), jnp.sin(tb - ta), wa, ha, wb, hb
    x, y, c, s, wa, ha, wb, hb = (number[..., None] for number in per_pair)
    # The sides are on a last axis, which keeps the program small. (u, v) is the outward normal in the box's own frame.
    u, v = (lax.broadcast_to_rank(np.array(part, x.dtype), x.ndim) for part in ([1, 0, -1, 0], [0, 1, 0, -1]))
    nx, ny, depth, length = u * c - v * s, u * s + v * c, abs(u) * wb + abs(v) * hb, abs(u) * hb + abs(v) * wb

    low, high, weight = -length / 2, length / 2, jnp.ones((), x.dtype)  # of what is inside, from a side's middle
    for middle, rate, limit in ((x + depth / 2 * nx, -ny, wa / 2), (y + depth / 2 * ny, nx, ha / 2)):
        parallel = abs(rate) < _PARALLEL
        rate = jnp.where(parallel, 1, rate)
        limit_ahead = jnp.where(rate < 0, -limit, limit)
        low = jnp.where(parallel, low, larger(low, (-limit_ahead - middle) / rate))
        high = jnp.where(parallel, high, smaller(high, (limit_ahead - middle) / rate))
        inside = lax.stop_gradient(jnp.sign(limit - abs(middle)) + 1) / 2  # a half on the outline itself
        weight = weight * jnp.where(parallel, inside, 1)
    piece, middle = jnp.where(high > low, high - low, 0) * weight, jnp.where(high > low, high + low, 0) / 2

    along, across, *rest = ((piece * factor).sum(-1) for factor in (u, v, abs(u) / 2, abs(v) / 2, -middle))
    return [along * cos_b - across * sin_b, along * sin_b + across * cos_b, *rest]


# It is a primitive because JAX drops a `custom_jvp` when it linearises a loop.
_shared_area = Op(
    "box_iou",
    core_ranks=[0] * len(Pair._fields),
    out_shapes=lambda dx, *_, **__: [ShapeDtypeStruct((), dx.dtype)],
    composed=_value,
    jvp=_tangent,
)
