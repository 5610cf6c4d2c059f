"""Arithmetic that rounds as the kernels' does on every back end, for the plain forms.

XLA may fuse a product into the sum that follows it, regroup a chain of operations, and divide by a constant through
its reciprocal. On a GPU, its float32 division is off by up to two units in the last place (ulps). Any of those can move
an IoU across a threshold, or a point across a pixel. XLA may also flush subnormal results to 0, which stands.

These work on bits, so their derivatives are 0. A formula that is differentiated must not use them.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def to_bits(x: Array) -> Array:
    """The bits of a float, as a signed integer."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def from_bits(bits: Array) -> Array:
    """The IEEE float that has the width and the bits of an integer."""
    return lax.bitcast_convert_type(bits, jnp.dtype(f"float{8 * bits.dtype.itemsize}"))


def rounded(x: Array) -> Array:
    """The same values, but XLA can no longer rewrite what made them together with what reads them. It still fuses.

    That rules out a multiply-add, `(a / b) / c` as `a / (b * c)`, and dropping a conversion that a neighbour undoes.
    In a float of 16 bits or more, the minimum only swaps one NaN for another. A `reduce_precision` that changes nothing
    would not do, since the GPU's compiler removes it first.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(rounded(x.real), rounded(x.imag))
    word = np.dtype(f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.min(lax.bitcast_convert_type(x, word), ~word.type(1)), x.dtype)


def halves(x: Array) -> tuple[Array, Array]:
    """Two numbers with half the digits each, whose sum is `x`. Their products are exact, fused or not.

    The first is `x` rounded, so it overflows if `x` is within that rounding of the largest float.
    """
    cut = jnp.finfo(x.dtype).nmant // 2 + 1
    high = from_bits((to_bits(x) + (1 << (cut - 1))) & -(1 << cut))
    return high, x - high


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


def divide(a: Array, b: ArrayLike) -> Array:
    """`a / b`, correctly rounded unless that is subnormal. Both are scaled up first if one of them is subnormal."""
    info = jnp.finfo(a.dtype)
    unit = 1 << info.nmant
    operands = a, jnp.asarray(b, a.dtype)
    magnitudes = [to_bits(jnp.abs(x)) for x in operands]
    scaled = jnp.minimum(*magnitudes) < unit
    top, bottom = (
        jnp.where(m < unit, jnp.copysign(m.astype(x.dtype) * info.tiny, x), x * jnp.where(scaled, unit, 1))
        for x, m in zip(operands, magnitudes, strict=True)
    )
    return divide_normal(top, bottom)


def divide_normal(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded where all three are normal."""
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
    return jnp.where(normal, from_bits(bits), estimate)


def square_root(x: Array) -> Array:
    """Correctly rounded for a positive normal number, which a back end's own need not be."""
    return nearest_root(jnp.sqrt(x), x)


def nearest_root(estimate: Array, x: Array) -> Array:
    """Corrects an estimate of `sqrt(x)` that is within three ulps. It stays as it is unless `x` is normal."""
    info = jnp.finfo(x.dtype)
    unit, one = 1 << info.nmant, (info.maxexp - 1) << info.nmant
    bits = to_bits(x)
    exponent = ((bits >> 1) + (one >> 1)) & -unit
    square = ((bits & (unit - 1)) | unit) * jnp.where(bits & unit, unit, 2 * unit)

    # A significand `r` is not too large if `(r - 1/2)**2 < square`. The products wrap, but their difference is small.
    root = to_bits(estimate) - 4 - exponent + unit
    for step in (4, 2, 1):
        root = jnp.where(square - (root + step) * (root + step - 1) > 0, root + step, root)
    return jnp.where(jnp.isfinite(x) & (bits >= unit), from_bits(root - unit + exponent), estimate)


def positive_normal(x: Array) -> Array:
    """`x` if it is positive and not subnormal, and otherwise 0, as in csrc/common/normal.h."""
    return jnp.where(x >= jnp.finfo(x.dtype).tiny, x, 0)
