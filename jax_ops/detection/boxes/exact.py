"""Arithmetic with the kernels' bits on every back end, for results that feed a comparison.

XLA may fuse a product into the sum that follows it, and its float32 division on a GPU is off by up to two units in the
last place (ulps). Either can move an IoU across a threshold. XLA may also flush subnormal results to 0, which stands.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def to_bits(x: Array) -> Array:
    """The bits of a float, as a signed integer."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def rounded(x: Array) -> Array:
    """`x`, kept apart from the next operation: compilers neither fuse nor reorder arithmetic across a selection."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def widen(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x.astype(dtype)`, which keeps float32's subnormals on their way to float64."""
    if x.dtype == dtype or dtype != np.float64:
        return x.astype(dtype)
    x = x.astype(np.float32)
    magnitude = to_bits(x) & 0x7FFFFFFF
    subnormal = magnitude.astype(dtype) * jnp.where(to_bits(x) < 0, -(2.0**-149), 2.0**-149)
    return jnp.where(magnitude < 1 << 23, subnormal, x.astype(dtype))


def multiply(a: Array, b: Array | float) -> Array:
    """`a * b`, rounded before it is added to anything."""
    return rounded(a * b)


def divide(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded unless that is subnormal. Both are scaled up first if one of them is subnormal."""
    info = jnp.finfo(a.dtype)
    unit = 1 << info.nmant
    magnitudes = [to_bits(jnp.abs(x)) for x in (a, b)]
    scaled = jnp.minimum(*magnitudes) < unit
    a, b = (
        jnp.where(m < unit, jnp.copysign(m.astype(x.dtype) * info.tiny, x), x * jnp.where(scaled, unit, 1))
        for x, m in zip((a, b), magnitudes, strict=True)
    )
    return nearest_quotient(a / b, a, b)


def nearest_quotient(estimate: Array, a: Array, b: Array) -> Array:
    """Corrects an estimate of `a / b` that is within three ulps. It stays as it is unless all three are normal."""
    info = jnp.finfo(estimate.dtype)
    unit, one = 1 << info.nmant, (info.maxexp - 1) << info.nmant
    infinity = 2 * one + unit
    top, bottom, guess = (to_bits(jnp.abs(x)) for x in (a, b, estimate))
    normal = (jnp.minimum(top, bottom) >= unit) & (guess >= unit + 4) & (guess < infinity - 4)

    # Long division of the significands gives the last three bits. The products wrap, but the remainder is small.
    exponent = (top - bottom + one) & -unit
    top, bottom = ((x & (unit - 1)) | unit for x in (top, bottom))
    top = jnp.where(top < bottom, 2 * top, top)
    remainder = top * unit - (guess - 4 - exponent + unit) * bottom + (bottom >> 1)  # the half rounds to nearest
    bits = to_bits(estimate) - 4
    for step in (4, 2, 1):
        fits = remainder >= step * bottom
        bits, remainder = jnp.where(fits, bits + step, bits), jnp.where(fits, remainder - step * bottom, remainder)
    return jnp.where(normal, lax.bitcast_convert_type(bits, estimate.dtype), estimate)


def positive_quotient(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded, where that is above 0. Elsewhere, and in place of NaN, it is 0."""
    quotient = nearest_quotient(a / b, a, b)
    return jnp.where(quotient > 0, quotient, 0)


def quotient_exceeds(a: Array, b: Array, threshold: Array) -> Array:
    """`positive_quotient(a, b) > threshold` in a third of the operations. `b` must be positive or NaN where `a` is."""
    info = jnp.finfo(a.dtype)
    unit, margin = 1 << info.nmant, 4 * float(info.eps)
    top, bottom, limit = to_bits(a), to_bits(b), to_bits(threshold)

    # A quotient rounds above the threshold if it passes the point halfway to the next float. Within the margin, the
    # two sides of that test differ so little that their low bits, as integers, tell which is larger.
    halfway = 2 * ((limit & (unit - 1)) | unit) + 1
    shift = (top >> info.nmant) - (bottom >> info.nmant) + (info.maxexp + info.nmant - (limit >> info.nmant))
    passes = (top << shift) - halfway * ((bottom & (unit - 1)) | unit) > 0
    above = (a > rounded(threshold * (1 + margin)) * b) | ((a > rounded(threshold * (1 - margin)) * b) & passes)

    negative = (limit > np.iinfo(limit.dtype).min) & (limit <= -unit)  # from the least subnormal to minus infinity
    return (above & (a > 0)) | negative
