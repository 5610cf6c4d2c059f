"""The narrow types that no kernel has. Casts to them always run as plain JAX, which XLA fuses with its neighbours."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.elementwise.float_bits import Format, Rule, rounded_code

FLOAT4, POWERS_OF_TWO = np.dtype(jnp.float4_e2m1fn), np.dtype(jnp.float8_e8m0fnu)
_WITH_INFINITY = (np.dtype(jnp.float8_e3m4), np.dtype(jnp.float8_e4m3))
_WITH_ONE_ZERO = (np.dtype(jnp.float8_e4m3fnuz), np.dtype(jnp.float8_e4m3b11fnuz), np.dtype(jnp.float8_e5m2fnuz))
FLOATS = (FLOAT4, POWERS_OF_TWO, *_WITH_INFINITY, *_WITH_ONE_ZERO)
INTEGERS = (np.dtype(jnp.int4), np.dtype(jnp.uint4))
DTYPES = FLOATS + INTEGERS


def widened(x: Array) -> Array:
    """The same values in a type that the kernels read. An array that has one already is returned as it is."""
    if x.dtype == POWERS_OF_TWO:  # whose least value is subnormal in float32, so XLA may flush it
        code = lax.bitcast_convert_type(x, np.uint8).astype(np.uint32)
        bits = jnp.where((code == 0) | (code == 255), code << 23 | 1 << 22, code << 23)
        return lax.bitcast_convert_type(bits, np.float32)
    return x.astype(np.float32) if x.dtype in FLOATS else x.astype(np.int8) if x.dtype in INTEGERS else x


def from_codes(codes: Array, dtype: np.dtype[np.generic]) -> Array:
    """The floats whose bits are these unsigned integers."""
    return lax.bitcast_convert_type(codes.astype(jnp.uint4 if dtype == FLOAT4 else np.uint8), dtype)


def narrowed(x: Array, target: Format, rule: Rule, saturate: bool) -> Array:
    """A float32 or float64 array as one of `FLOATS`. For saturation, it has been clamped to the largest magnitude."""
    source = Format(x.dtype)
    magnitude, negative = source.magnitude(x), lax.bitcast_convert_type(x, source.word) >= source.sign
    is_nan, largest = magnitude > source.overflow, int(target.largest)
    code = _exponent_code(x, rule) if target.dtype == POWERS_OF_TWO else rounded_code(x, target, rule)
    if rule.rounding == "toward_zero":
        code = jnp.where(magnitude < source.overflow, jnp.minimum(code, largest), code)
    sign = negative.astype(code.dtype) << (target.width - 1)

    if target.dtype == FLOAT4:  # it has nothing beyond 6, and NaN becomes -0, as a positive one does in ml_dtypes
        code = jnp.where(is_nan, 8, sign | jnp.minimum(code, largest))
    elif target.dtype == POWERS_OF_TWO:
        below = negative | (magnitude == 0)
        code = jnp.where(is_nan, 255, jnp.where(below, 0 if saturate else 255, jnp.minimum(code, 255)))
    elif target.dtype in _WITH_ONE_ZERO:  # NaN has the code of -0
        code = jnp.where(code > largest, 128, jnp.where(code == 0, 0, sign | code))
    else:
        code = sign | jnp.where(is_nan, 127, jnp.minimum(code, largest + 1))
    return from_codes(code, target.dtype)


def _exponent_code(x: Array, rule: Rule) -> Array:
    """The code of `abs(x)` among the powers of two from 2**-127. A tie goes up."""
    source = Format(x.dtype)
    magnitude, one = source.magnitude(x), 1 << source.fraction_bits
    least = source.code(2.0**-127)
    magnitude = jnp.maximum(magnitude, least)
    if least < one:  # the first step lies among the subnormals, whose digits are one place lower
        magnitude = jnp.where(magnitude < one, 2 * (magnitude - least), magnitude)
    up = rule.shift_right(magnitude & (one - 1) | one, source.fraction_bits) - 1
    return (magnitude >> source.fraction_bits) - (source.bias - 127) + up
