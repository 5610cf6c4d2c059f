"""From the largest magnitudes of blocks to their scales, in plain JAX. It follows csrc/quantization/quantize.h.

A magnitude is the bits of a float32's absolute value. Those have the order of the values, and NaN's is the greatest.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.axes import in_parts
from jax_ops.core.rounding import divide, from_bits, multiply, to_bits
from jax_ops.elementwise import narrow
from jax_ops.elementwise.conversion import converted
from jax_ops.quantization.formats import E4M3, E8M0, WHOLE, Block, Recipe

NVFP4_RANGE = 448.0 * 6.0  # the largest scale times the largest value
_INFINITY, _FRACTION, _NAN = 0x7F800000, 0x7FFFFF, np.float32(np.nan)


class Scales(NamedTuple):
    """A block's values are its elements times `multiplier`, and they come back times `stored`."""

    multiplier: Array
    stored: Array


def block_magnitudes(x: Array, block: Block) -> Array:
    """The largest in each block of `[..., R, C]`."""
    magnitudes = to_bits(x.astype(np.float32)) & 0x7FFFFFFF
    for axis, side in zip((x.ndim - 1, x.ndim - 2), reversed(block), strict=True):
        if side == WHOLE:
            magnitudes = magnitudes.max(axis, keepdims=True, initial=0)
        elif side > 1:
            magnitudes = in_parts(magnitudes, axis, side).max(axis + 1)
    return magnitudes


def for_each_element(scales: Array, block: Block, shape: tuple[int, ...]) -> Array:
    """Repeats each block's entry, so that they broadcast with a matrix of this shape."""
    for axis, side in zip((-2, -1), block, strict=True):
        if side > 1 and scales.shape[axis] > 1:
            copies = jnp.expand_dims(scales, axis)
            copies = jnp.broadcast_to(copies, (*copies.shape[:axis], side, *copies.shape[copies.ndim + axis + 1 :]))
            merged = lax.collapse(copies, scales.ndim + axis, scales.ndim + axis + 2)
            scales = lax.slice_in_dim(merged, 0, shape[axis], axis=axis)
    return scales


def reciprocal(x: Array) -> Array:
    return divide(jnp.ones_like(x), x)


def multiplier_for(largest: float, magnitude: Array) -> Array:
    """What takes a magnitude to `largest`. It is NaN for one that is not finite."""
    size = from_bits(magnitude)
    quotient = jnp.minimum(divide(jnp.full_like(size, largest), size), 2.0**126)
    return jnp.where(magnitude >= _INFINITY, _NAN, jnp.where(magnitude == 0, 1, quotient))


def nvfp4_factors(multiplier: Array, tensor_scale: Array) -> Array:
    """`[..., 2]`: what takes a block's largest magnitude to its scale, and the tensor's scale."""
    return jnp.stack([multiply(multiplier, 1 / 6), tensor_scale], axis=-1)


def scales_for(recipe: Recipe, magnitude: Array, factors: Array | None = None) -> Scales:
    finite = magnitude < _INFINITY
    if recipe.rule == "exact":
        multiplier = multiplier_for(recipe.largest, magnitude)
        return Scales(multiplier, reciprocal(multiplier))
    if factors is not None:
        stored = converted(jnp.where(finite, from_bits(magnitude) * factors[0], _NAN), E4M3, saturate=True)
        scale, top = stored.astype(np.float32), np.finfo(np.float32).max
        return Scales(jnp.where(scale == 0, 0, jnp.clip(reciprocal(multiply(scale, factors[1])), -top, top)), stored)

    limit = int(np.float32(recipe.largest).view(np.int32))
    exponent = (magnitude >> 23) - (limit >> 23)
    if recipe.rule != "mx_floor":
        exponent += (magnitude & _FRACTION > limit & _FRACTION).astype(np.int32)
    exponent = jnp.maximum(exponent, -126 if recipe.rule == "ceil" else -127)
    multiplier = jnp.where(finite, from_bits((127 - exponent) << 23), _NAN)
    if recipe.rule == "ceil":
        return Scales(multiplier, jnp.where(finite, from_bits((127 + exponent) << 23), _NAN))
    return Scales(multiplier, narrow.from_codes(jnp.where(finite, 127 + exponent, 255), E8M0))


def scaled_back(values: Array, scales: Array, tensor_scale: Array, block: Block) -> Array:
    """`values * scales * tensor_scale`, in that order and in float32 at least."""
    values, wide = narrow.widened(values), narrow.widened(scales)
    dtype = np.float64 if np.float64 in (values.dtype, wide.dtype) else np.float32
    values, wide = values.astype(dtype), for_each_element(wide.astype(dtype), block, values.shape)
    if scales.dtype == E8M0:  # XLA may read its least value, 2**-127, as 0
        least = to_bits(wide) < 1 << 23
        values, wide = jnp.where(least, values * 0.5, values), jnp.where(least, 2.0**-126, wide)
    return values * wide * lax.expand_dims(tensor_scale.astype(dtype), (-2, -1))
