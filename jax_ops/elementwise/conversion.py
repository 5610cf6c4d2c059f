"""Any dtype to any other with one rounding, in plain JAX. It gives the bits that csrc/elementwise/cast.h gives.

XLA's own conversion serves where it is exact on every back end. Elsewhere it may round twice or flush subnormals, so
those casts work on the bits.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.library import computed_in
from jax_ops.core.rounding import rounded, widen
from jax_ops.elementwise import narrow
from jax_ops.elementwise.float_bits import NEAREST, Format, Rule, is_zero, rounded_code


def converted(
    x: Array, dtype: np.dtype[Any], rule: Rule = NEAREST, saturate: bool = False, imaginary_rule: Rule = NEAREST
) -> Array:
    """`x` as `dtype`. A real target other than bool gets the real part."""
    if x.dtype == dtype and not saturate:
        return x
    if dtype == np.bool_:
        return _is_nonzero(x)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        part = jnp.finfo(dtype).dtype
        real = converted(x, part, rule, saturate)
        imaginary = converted(x.imag, part, imaginary_rule, saturate) if jnp.iscomplexobj(x) else jnp.zeros_like(real)
        return lax.complex(*jnp.broadcast_arrays(real, imaginary))
    x = x.real if jnp.iscomplexobj(x) else x.astype(np.uint8) if x.dtype == np.bool_ else x
    from_integer = jnp.issubdtype(x.dtype, jnp.integer)
    if dtype in narrow.INTEGERS:
        whole = converted(x, np.dtype(np.int8), rule, saturate)
        info = jnp.iinfo(dtype)
        return (whole if from_integer and not saturate else jnp.clip(whole, int(info.min), int(info.max))).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return _between_integers(x, dtype, saturate) if from_integer else _to_integer(x, dtype, rule)
    target, wide = Format(dtype), computed_in(dtype)
    if from_integer and 8 * x.dtype.itemsize > jnp.finfo(wide).nmant:
        x, rule = _round_integer(x, target, rule), NEAREST if rule.rounding == "stochastic" else rule
    else:
        x = x.astype(wide) if from_integer else _widened(x, wide)
    x = _clamped(x, target) if saturate else x
    return narrow.narrowed(x, target, rule, saturate) if dtype in narrow.FLOATS else _narrowed(x, target, rule)


def widened(x: Array, dtype: np.dtype[Any]) -> Array:
    """An operand in the precision in which a result of `dtype` is computed. A real one stays real."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return x.astype(np.uint32 if dtype == np.bool_ else dtype)
    wide = computed_in(dtype)
    return converted(x, wide if jnp.iscomplexobj(x) else jnp.finfo(wide).dtype)


def _is_nonzero(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return _is_nonzero(x.real) | _is_nonzero(x.imag)
    return ~is_zero(x) if jnp.issubdtype(x.dtype, jnp.floating) else x != 0


def _between_integers(x: Array, dtype: np.dtype[Any], saturate: bool) -> Array:
    if saturate:
        source, target = np.iinfo(x.dtype), np.iinfo(dtype)
        x = lax.clamp(x.dtype.type(max(source.min, target.min)), x, x.dtype.type(min(source.max, target.max)))
    return x.astype(dtype)


def _to_integer(x: Array, dtype: np.dtype[Any], rule: Rule) -> Array:
    """XLA's conversion truncates, clamps, and takes NaN to 0."""
    x = _widened(x, np.dtype(np.float32))
    if rule.rounding == "nearest_even":
        x = jnp.rint(x)
    elif rule.draw is not None:
        whole = jnp.floor(jnp.abs(x))
        up = ((jnp.abs(x) - whole) * 2.0**32).astype(np.uint32) > rule.draw()
        x = jnp.copysign(whole + up, x)
    return x.astype(dtype)


def _round_integer(x: Array, target: Format, rule: Rule) -> Array:
    """An integer with the target's digits, as a float32 or float64. It may still be beyond the target's range."""
    wide, width = Format(computed_in(target.dtype)), 8 * x.dtype.itemsize
    if rule == NEAREST and x.dtype.itemsize == target.dtype.itemsize:
        return x.astype(target.dtype)
    magnitude = jnp.abs(x).astype(f"uint{width}")
    shift = jnp.maximum(width - lax.clz(magnitude), target.fraction_bits + 1) - (target.fraction_bits + 1)
    size = rule.shift_right(magnitude, shift).astype(wide.dtype) * wide.power_of_two(shift)
    return jnp.where(x < 0, -size, size)


def _widened(x: Array, least: np.dtype[Any]) -> Array:
    """The same values as float32 or float64, whichever is the narrowest that holds both `x` and `least`."""
    if x.dtype == jnp.bfloat16:
        x = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint16).astype(np.uint32) << 16, np.float32)
    elif x.dtype.itemsize < 4:
        return x.astype(np.float32).astype(least)
    return x if x.dtype.itemsize >= least.itemsize else widen(x, least)


def _clamped(x: Array, target: Format) -> Array:
    source = Format(x.dtype)
    magnitude, limit = source.magnitude(x), source.code(float(jnp.finfo(target.dtype).max))
    return source.with_sign_of(x, jnp.where(magnitude > source.overflow, magnitude, jnp.minimum(magnitude, limit)))


def _narrowed(x: Array, target: Format, rule: Rule) -> Array:
    """The result is made from its code, since XLA drops a conversion that a neighbour converts back."""
    if x.dtype == target.dtype:
        return x
    if rule == NEAREST and x.dtype == np.float32 and target.width == 16:
        return rounded(x.astype(np.float16)) if target.dtype == np.float16 else _nearest_bfloat16(x)
    source = Format(x.dtype)
    magnitude = source.magnitude(x)
    overflows = magnitude == source.overflow if rule.rounding == "toward_zero" else True
    code = jnp.minimum(rounded_code(x, target, rule), jnp.where(overflows, target.overflow, target.largest))
    return target.with_sign_of(x, jnp.where(magnitude > source.overflow, ~target.sign, code))


def _nearest_bfloat16(x: Array) -> Array:
    """Some CPUs' own conversion flushes subnormals. No step here is read twice, so a GPU can fuse a transposition."""
    # After this rounding, only a NaN has bits in its lower half. They are carried into the upper half, which might
    # otherwise read as infinity, and the minima leave room for the carry.
    bits = jnp.minimum(lax.bitcast_convert_type(lax.reduce_precision(x, 8, 7), np.int32), 0x7FFF0000)
    code = (jnp.minimum(bits.astype(np.uint32), np.uint32(0xFFFF0000)) + 0xFFFF) >> 16
    return lax.bitcast_convert_type(code.astype(np.uint16), jnp.bfloat16)
