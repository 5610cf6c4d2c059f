"""Sums and comparisons of float64 numbers, made of 32-bit integer operations, for back ends that have no float64.

They round as IEEE 754 does, subnormals included, and no setting of the compiler can change an integer's bits. The
shifts rely on XLA's rule that a logical shift by 32 or more gives 0, as does one by a count that wrapped below 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SIGN, _INFINITE, _NAN = np.uint32(1 << 31), np.uint32(0x7FF00000), np.uint32(0x7FF80000)


class Double(NamedTuple):
    """The two uint32 halves of a float64's bits, or in this file of any 64-bit number."""

    high: Any
    low: Any


ZERO, INFINITY = Double(np.uint32(0), np.uint32(0)), Double(_INFINITE, np.uint32(0))


def widen(x: Array) -> Double:
    """The exact value of an int32, a uint32, or a float of 16 to 64 bits. What is not finite stays so."""
    if x.dtype == np.float64:
        halves = lax.bitcast_convert_type(x, np.uint32)
        return Double(halves[..., 1], halves[..., 0])
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _scaled(x < 0, jnp.abs(x).astype(np.uint32), np.uint32(1023))
    info, width = jnp.finfo(x.dtype), 8 * x.dtype.itemsize
    bits = lax.bitcast_convert_type(x, np.dtype(f"uint{width}")).astype(np.uint32)
    exponent, fraction = (bits >> info.nmant) & (2**info.nexp - 1), bits & (2**info.nmant - 1)
    whole = fraction | (jnp.minimum(exponent, 1) << info.nmant)
    value = _scaled(bits >> (width - 1) == 1, whole, jnp.maximum(exponent, 1) + (1022 + info.minexp - info.nmant))
    return Double(jnp.where(exponent == 2**info.nexp - 1, value.high | _INFINITE, value.high), value.low)


def _scaled(negative: Array, whole: Array, exponent: Any) -> Double:
    """`whole * 2 ** (exponent - 1023)`, with a sign."""
    zeros = lax.clz(whole)
    top = whole << zeros  # its leading bit adds 1 to the exponent below
    high = jnp.where(whole == 0, 0, ((exponent + 30 - zeros) << 20) + (top >> 11))
    return Double(high | (negative.astype(np.uint32) << 31), top << 21)


def where(condition: Array, a: Any, b: Any) -> Any:
    """`jnp.where` for numbers, and for any pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


def is_finite(x: Double) -> Array:
    return jnp.less(x.high & ~_SIGN, _INFINITE)


def negative(x: Double) -> Double:
    return Double(x.high ^ _SIGN, x.low)


def less(a: Double, b: Double) -> Array:
    """A total order, in which -0 is below 0, and the NaN that `add` gives is above infinity."""

    def in_order(x: Double) -> Double:
        ones = jnp.negative(x.high >> 31)
        return Double(x.high ^ (ones | _SIGN), x.low ^ ones)

    return _below(in_order(a), in_order(b))


def subtract(a: Double, b: Double) -> Double:
    difference: Double = add(a, negative(b))
    return difference


@jax.jit  # so that it is traced once for each shape
def add(a: Double, b: Double) -> Double:
    """Rounds to nearest, ties to even."""
    swap = _below(Double(a.high & ~_SIGN, a.low), Double(b.high & ~_SIGN, b.low))
    large, small = where(swap, (b, a), (a, b))
    opposite = (a.high ^ b.high) >= _SIGN
    (exponent, augend), (small_exponent, addend) = _unpack(large), _unpack(small)

    # The lowest bit remembers whether any was shifted out, which is all that rounding needs to know of them.
    apart = exponent - small_exponent
    aligned = _shift_right(addend, apart)
    back = _shift_left(aligned, apart)
    aligned = Double(aligned.high, aligned.low | ((back.high != addend.high) | (back.low != addend.low)))
    total = _plus(augend, where(opposite, Double(~aligned.high, ~aligned.low), aligned), opposite)

    # The leading bit goes to the top, unless the sum is subnormal. It then adds 1 to the exponent, as may rounding.
    zeros = jnp.where(total.high == 0, 32 + lax.clz(total.low), lax.clz(total.high))
    shift = jnp.minimum(zeros, exponent)
    total = _shift_left(total, shift)
    kept = _shift_right(total, np.uint32(11))
    rounded = _plus(kept, Double((exponent - shift) << 20, np.uint32(0)), (total.low & 0x7FF) + (kept.low & 1) > 0x400)

    size = where(zeros == 64, ZERO, where((rounded.high >= _INFINITE) | ~is_finite(large), INFINITY, rounded))
    sign = jnp.where(zeros == 64, a.high & b.high, large.high) & _SIGN
    is_nan = _below(INFINITY, Double(large.high & ~_SIGN, large.low)) | (opposite & ~is_finite(small))
    return Double(jnp.where(is_nan, _NAN, size.high | sign), size.low)


def _unpack(x: Double) -> tuple[Array, Double]:
    """The exponent, and the significand with one spare bit above it and ten below."""
    exponent = (x.high >> 20) & 0x7FF
    significand = Double((x.high & 0xFFFFF) | (jnp.minimum(exponent, 1) << 20), x.low)
    return jnp.maximum(exponent, 1), _shift_left(significand, np.uint32(10))


def _below(a: Double, b: Double) -> Array:
    return jnp.where(a.high == b.high, a.low < b.low, a.high < b.high)


def _plus(a: Double, b: Double, carry: Array) -> Double:
    low = a.low + b.low + carry
    return Double(a.high + b.high + jnp.where(carry, low <= a.low, low < a.low), low)


def _shift_left(x: Double, count: Any) -> Double:
    count = jnp.asarray(count)
    return Double((x.high << count) | (x.low >> (32 - count)) | (x.low << (count - 32)), x.low << count)


def _shift_right(x: Double, count: Any) -> Double:
    count = jnp.asarray(count)
    return Double(x.high >> count, (x.low >> count) | (x.high << (32 - count)) | (x.high >> (count - 32)))
