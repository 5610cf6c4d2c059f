"""The kernels' `exp`, `log` and sigmoid, from csrc/common/exp_log.h, in `jax.numpy`.

In float64 these take the kernels' steps. For float32 the kernels round a float64 result, which not every back end can
compute. Here a pair of floats, whose sum has about 46 good bits, takes its place, so the same float comes out for all
but about one argument in a million, and otherwise its neighbour.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.rounding import from_bits, halves, multiply, rounded

Pair = tuple[Array, Array]  # a float32 and a small correction to it

_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_REACH = 110  # past float32's underflow and overflow
_STEPS = 1024  # of the table of exponentials, in each unit


def exp(x: Array) -> Array:
    if x.dtype == np.float64:
        return _exp64(x)
    (high, low), exponent = _exp_as_pair(x)
    return _scaled(high + low, exponent)


def log(x: Array) -> Array:
    """For `x >= 0`, or NaN."""
    estimate = jnp.log(x)
    if x.dtype == np.float64:
        closer = _log64(x)
    else:  # one step of Newton's method
        (high, low), exponent = _exp_as_pair(estimate)
        closer = estimate + ((_scaled(x, -exponent) - high) - low) / high
    return jnp.where(jnp.isfinite(estimate), closer, estimate)


def sigmoid(x: Array) -> Array:
    if x.dtype == np.float64:
        return 1 / (1 + _exp64(-x))
    # With e = exp(-|x|), it is e / (1 + e) below 0 and 1 / (1 + e) above.
    (high, low), exponent = _exp_as_pair(-jnp.abs(x))
    bottom, bottom_low = _one_plus(_scaled(high, exponent), _scaled(low, exponent))
    top, top_low = jnp.where(x < 0, high, 1), jnp.where(x < 0, low, 0)
    quotient = rounded(top / bottom)
    back, back_low = _product((bottom, bottom_low), (quotient, jnp.zeros_like(x)))
    return _scaled(quotient + ((top - back) + (top_low - back_low)) / bottom, jnp.where(x < 0, exponent, 0))


def _scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, in two steps because the power may not fit."""
    info = jnp.finfo(x.dtype)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = multiply(x, from_bits((part + (info.maxexp - 1)) << info.nmant))
    return x


def _one_plus(high: Array, low: Array) -> Pair:
    """For `abs(high) <= 1`."""
    total = rounded(1 + high)
    return total, (high - (total - 1)) + low


def _product(a: Pair, b: Pair) -> Pair:
    """Dekker's product. The products of halves are exact, so it does not matter whether they are fused."""
    (a1, a2), (b1, b2), high = halves(a[0]), halves(b[0]), multiply(a[0], b[0])
    return high, ((((a1 * b1 - high) + a1 * b2) + a2 * b1) + a2 * b2) + (a[0] * b[1] + a[1] * b[0])


def _look_up(table: np.ndarray, offset: Array) -> Pair:
    """The entry that is `offset` from the middle of a float64 table."""
    high = table.astype(np.float32)
    pairs = np.stack([high, (table - high).astype(np.float32)], -1)
    found = jnp.take(pairs, offset.astype(np.int32) + len(table) // 2, axis=0, mode="clip")
    return found[..., 0], found[..., 1]


def _exp_as_pair(x: Array) -> tuple[Pair, Array]:
    """A pair near 1, and the power of two that it is to be scaled by. `x` splits exactly into three terms."""
    x = jnp.clip(x, -_REACH, _REACH)
    whole = jnp.rint(x)
    steps = jnp.rint((x - whole) * _STEPS)
    rest = (x - whole) - steps / _STEPS

    def exponent_of(whole: Any) -> Any:
        return whole.astype(np.int32) * 23 >> 4  # 23 / 16 is about 1 / ln 2

    wholes = np.arange(-_REACH, _REACH + 1)
    coarse = _look_up(np.ldexp(np.exp(wholes), -exponent_of(wholes)), whole)
    fine = _look_up(np.exp(np.arange(-_STEPS // 2, _STEPS // 2 + 1) / _STEPS), steps)
    series = _one_plus(rest, rest * rest * (1 / 2 + rest * (1 / 6 + rest / 24)))
    return _product(_product(coarse, fine), series), exponent_of(whole)


def _exp64(x: Array) -> Array:
    x = jnp.clip(x, -750, 750)
    n = jnp.trunc(multiply(x, float.fromhex("0x1.71547652b82fep0")) + jnp.where(x < 0, -0.5, 0.5))
    r = (x - n * _LN2_HIGH) - multiply(n, _LN2_LOW)
    tail = jnp.full_like(x, 1 / math.factorial(13))
    for k in range(12, 1, -1):
        tail = 1 / math.factorial(k) + multiply(r, tail)
    return _scaled(1 + (r + multiply(r * r, tail)), n.astype(np.int64))


def _log64(x: Array) -> Array:
    m, n = jnp.frexp(x)
    small = m < float.fromhex("0x1.6a09e667f3bcdp-1")
    m, n = jnp.where(small, 2 * m, m), (n - small).astype(x.dtype)
    f, s = m - 1, (m - 1) / (m + 1)
    tail = jnp.zeros_like(x)
    for k in range(23, 1, -2):
        tail = multiply(tail + 2 / k, s * s)
    return n * _LN2_HIGH + (f - (multiply(s, f - tail) - multiply(n, _LN2_LOW)))
