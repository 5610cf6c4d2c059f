"""Arithmetic with the kernels' bits on every back end, for results that feed a comparison.

XLA may fuse a product into the sum that follows it, and its float32 division on a GPU is off by up to two units in the
last place (ulps). Either can move an IoU across a threshold. XLA may also flush subnormals, which is not undone here.
"""

import jax.numpy as jnp
from jax import Array, lax


def to_bits(x: Array) -> Array:
    """The bits of a float, as a signed integer."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def multiply(a: Array, b: Array) -> Array:
    """`a * b`, rounded before it is added to anything. Compilers do not fuse a multiply-add across the selection."""
    product = a * b
    return jnp.where(product == product, product, jnp.nan)


def divide(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded."""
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
