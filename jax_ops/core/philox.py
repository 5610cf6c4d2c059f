"""Philox4x32-7 for the plain forms, with the same bits as csrc/common/philox.h. It needs no 64-bit type.

A key is `[..., length]` uint32 words, of which the first four count. Its leading axes broadcast with the counters. A
64-bit number is a pair of uint32 arrays, low word first.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_ROUNDS = 7
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def philox(key: Array, counter_low: ArrayLike, counter_high: ArrayLike) -> list[Array]:
    """The four words of the block at each counter."""
    key_0, key_1, c, d = (key[..., i] if i < key.shape[-1] else jnp.uint32(0) for i in range(4))
    a, b = jnp.asarray(counter_low, np.uint32), jnp.asarray(counter_high, np.uint32)
    for _ in range(_ROUNDS):
        left_low, left_high = multiply_wide(a, _MULTIPLIERS[0])
        right_low, right_high = multiply_wide(c, _MULTIPLIERS[1])
        a, b, c, d = right_high ^ b ^ key_0, right_low, left_high ^ d ^ key_1, left_low
        key_0, key_1 = key_0 + _KEY_STEPS[0], key_1 + _KEY_STEPS[1]
    return [a, b, c, d]


def word_at(key: Array, position_low: ArrayLike, position_high: ArrayLike = 0) -> Array:
    """Word `p % 4` of block `p // 4`, for each position `p`. It computes a whole block for each."""
    low, high = jnp.asarray(position_low, np.uint32), jnp.asarray(position_high, np.uint32)
    a, b, c, d = philox(key, low >> 2 | high << 30, high >> 2)
    odd = low & 1 != 0
    return jnp.where(low & 2 != 0, jnp.where(odd, d, c), jnp.where(odd, b, a))


def multiply_wide(x: Array, y: Array | np.uint32) -> tuple[Array, Array]:
    """The whole product of two uint32 numbers, from their 16-bit halves. No partial sum can overflow."""
    x_low, x_high, y_low, y_high = x & 0xFFFF, x >> 16, y & 0xFFFF, y >> 16
    first = x_high * y_low + (x_low * y_low >> 16)
    second = x_low * y_high + (first & 0xFFFF)
    return x * y, x_high * y_high + (first >> 16) + (second >> 16)


def add_wide(x: tuple[Array, Array], y: tuple[Array, Array | np.uint32]) -> tuple[Array, Array]:
    """The sum of two 64-bit numbers."""
    low = x[0] + y[0]
    return low, x[1] + y[1] + (low < y[0]).astype(np.uint32)
