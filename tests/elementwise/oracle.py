"""Casts in exact arithmetic. A long double holds every value of every dtype, and each step here is exact in it."""

import jax.numpy as jnp
import numpy as np

IS_EXACT = np.finfo(np.longdouble).nmant >= 63


def philox(key, counter, rounds=7):
    """Philox4x32 of two key words and four arrays of counter words."""
    (k0, k1), (a, b, c, d) = map(int, key), (np.asarray(x, np.uint64) for x in counter)
    for _ in range(rounds):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (q >> 32) ^ b ^ np.uint64(k0), q % 2**32, (p >> 32) ^ d ^ np.uint64(k1), p % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return np.stack(np.broadcast_arrays(a, b, c, d))


def draws(key, positions, imaginary=False):
    positions = np.asarray(positions, np.uint64) + np.uint64(2**63 * imaginary)
    block, words = positions // 4, [*np.asarray(key), 0, 0]
    return np.choose((positions % 4).astype(int), philox(words[:2], [block % 2**32, block >> 32, *words[2:4]]))


def exact(x):
    """The real and imaginary parts."""
    x = np.asarray(x)
    with np.errstate(invalid="ignore"):
        wide = x if x.dtype.kind in "biuc" else x.astype(np.float64)
        return wide.real.astype(np.longdouble), wide.imag.astype(np.longdouble)


def _whole(steps, rounding, draw):
    below = np.floor(steps)
    if rounding == "stochastic":
        return below + (np.floor((steps - below) * 2**32) > draw)
    return below if rounding == "toward_zero" else np.rint(steps)


@np.errstate(all="ignore")
def round_part(x, dtype, rounding, saturate, draw=None):
    """Exact values `x` as a float or integer `dtype`, again as exact values."""
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        whole = np.copysign(_whole(np.abs(x), rounding, draw), x)
        return np.nan_to_num(whole.clip(np.longdouble(info.min), np.longdouble(info.max))) + 0
    info = jnp.finfo(dtype)
    largest = np.longdouble(float(info.max))
    x = x.clip(-largest, largest) if saturate else x
    spacing = np.ldexp(np.longdouble(1), np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
    size = _whole(np.abs(x) / spacing, rounding, draw) * spacing
    if rounding == "toward_zero":
        size = np.where(np.isfinite(x), np.minimum(size, largest), size)
    return np.copysign(np.where(size > largest, np.nan if dtype == jnp.float8_e4m3fn else np.inf, size), x)


def cast(x, dtype, rounding, saturate=False, draw=(None, None)):
    """The result's exact real and imaginary parts."""
    real, imaginary = exact(x)
    if dtype == np.bool_:
        return exact((real != 0) | (imaginary != 0))
    if x.dtype.kind in "biu" and jnp.issubdtype(dtype, jnp.integer) and not saturate:
        return exact(x.astype(dtype))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return tuple(round_part(p, dtype, rounding, saturate, d) for p, d in zip((real, imaginary), draw, strict=True))
    return round_part(real, dtype, rounding, saturate, draw[0]), np.zeros_like(real)
