"""Exact rescaling, for formulas that do not depend on the unit of length."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.core.rounding import to_bits


def unit_scale(x: Array) -> Array:
    """The power of two that brings `abs(x)` to between 1 and 2, or the nearest normal one. It is a finite constant.

    The derivative of a quotient or an angle squares its operands, so it can overflow or underflow where the gradient
    itself fits. Multiplying the operands by this first prevents that, and rounds nothing.
    """
    info = jnp.finfo(x.dtype)
    bits = to_bits(jnp.abs(jax.lax.stop_gradient(x)))
    twice_bias = 2 * (info.maxexp - 1)
    exponent = jnp.maximum(twice_bias - (bits >> info.nmant), 1)
    return jax.lax.bitcast_convert_type(exponent << info.nmant, x.dtype)
