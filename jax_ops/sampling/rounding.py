"""Arithmetic that rounds as the kernels' does, for the steps that decide which pixels a point reads.

XLA fuses a product into the sum that follows it, divides by a constant through its reciprocal, and on a GPU divides
only to two units in the last place. Any of those would move a point that lies right on a pixel or on the map's border.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def rounded(x: Array) -> Array:
    """The same value, behind a selection that no compiler fuses a multiply-add through."""
    return lax.select(lax.eq(x, x), x, lax.neg(x))


def quotient(a: Array, b: ArrayLike) -> Array:
    """`a / b`, correctly rounded unless it is within a millionth of a unit in the last place of a tie."""
    a, divisor = jnp.broadcast_arrays(rounded(a), jnp.asarray(b, a.dtype))
    guess = rounded(a / divisor)
    return _corrected(guess, _remainder(a, guess, divisor) / divisor)


def root(a: Array) -> Array:
    """The square root, rounded as `quotient` is."""
    guess = rounded(jnp.sqrt(a))
    return _corrected(guess, _remainder(a, guess, guess) / (guess + guess))


def _corrected(guess: Array, correction: Array) -> Array:
    return lax.select(lax.is_finite(correction), guess + correction, guess)


def _remainder(a: Array, b: Array, c: Array) -> Array:
    """`a - b * c` where the two nearly cancel, by Dekker's method: products of half-length numbers are exact."""
    (b_high, b_low), (c_high, c_low) = _halves(b), _halves(c)
    return a - b_high * c_high - b_high * c_low - b_low * c_high - b_low * c_low


def _halves(x: Array) -> tuple[Array, Array]:
    word = np.dtype(f"int{8 * x.dtype.itemsize}")
    mask = word.type(-1 << (jnp.finfo(x.dtype).nmant // 2 + 1))
    high = lax.bitcast_convert_type(lax.bitwise_and(lax.bitcast_convert_type(x, word), mask), x.dtype)
    return high, x - high
