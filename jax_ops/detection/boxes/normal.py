"""Exact arithmetic on positive normal numbers, which no back end flushes to 0."""

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.detection.boxes.exact import to_bits


def positive_normal(x: Array) -> Array:
    """`x` if it is positive and not subnormal, and otherwise 0, as in csrc/common/normal.h."""
    return jnp.where(x >= jnp.finfo(x.dtype).tiny, x, 0)


def square_root(x: Array) -> Array:
    """Correctly rounded for a positive normal number, which a back end's own need not be."""
    return nearest_root(jnp.sqrt(x), x)


def nearest_root(estimate: Array, x: Array) -> Array:
    """Corrects an estimate of `sqrt(x)` that is within three units in the last place."""
    info = jnp.finfo(x.dtype)
    unit, one = 1 << info.nmant, (info.maxexp - 1) << info.nmant
    bits = to_bits(x)
    exponent = ((bits >> 1) + (one >> 1)) & -unit
    square = ((bits & (unit - 1)) | unit) * jnp.where(bits & unit, unit, 2 * unit)

    # A significand `r` is not too large if `(r - 1/2)**2 < square`. The products wrap, but their difference is small.
    root = to_bits(estimate) - 4 - exponent + unit
    for step in (4, 2, 1):
        root = jnp.where(square - (root + step) * (root + step - 1) > 0, root + step, root)
    return jnp.where(jnp.isfinite(x) & (x > 0), lax.bitcast_convert_type(root - unit + exponent, x.dtype), estimate)
