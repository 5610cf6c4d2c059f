"""Cuts a matrix into strips of whole blocks. A strip is a batch item of the kernel, so sharded rows stay sharded."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core import philox
from jax_ops.core.checks import Checks

_LEAST_ELEMENTS = 2**15  # a smaller strip would leave much of its last tile empty
_FACTORS = (2, 2, 2, 3, 2, 2, 2, 2, 2, 5, 7)  # those of the usual numbers of devices, the likeliest first


def strip_count(check: Checks, x: Array, block_rows: int, *, whole: bool) -> int:
    """`block_rows` is the height that each strip must be a multiple of. With `whole`, there is one strip."""
    rows, columns = x.shape[-2:]
    bands = rows // block_rows if rows % block_rows == 0 and not whole else 1
    down, across = (_shards(x, axis) for axis in (-2, -1))
    if across > 1 or bands % down != 0:
        allowed = "batch axes" if whole else "batch axes, and between rows of blocks"
        hint = "Gather it with jax.sharding.reshard, or use jax.shard_map."
        check.fail(ValueError, "x", f"be sharded only on {allowed}", jax.typeof(x), hint)
    count = down
    for factor in _FACTORS:
        if bands % (count * factor) == 0 and rows * columns >= count * factor * _LEAST_ELEMENTS:
            count *= factor
    return count


def _shards(x: Array, axis: int) -> int:
    """Into how many parts the array's type cuts an axis."""
    sharding = jax.typeof(x).sharding
    names = sharding.spec[axis] or ()
    return math.prod(sharding.mesh.shape[name] for name in (names if isinstance(names, tuple) else (names,)))


def split(x: Array, axis: int, count: int) -> Array:
    """Makes `[count, length / count]` of an axis. One of length 1 is shared by all strips."""
    axis %= x.ndim
    if count == 1 or x.shape[axis] == 1:
        return lax.expand_dims(x, [axis])
    return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])


def joined(x: Array) -> Array:
    """From `[..., strips, rows, columns]`."""
    if x.shape[-1] == 0:  # a result that was not wanted
        return x
    if x.shape[-3] == 1:
        return lax.squeeze(x, [x.ndim - 3])
    return x.reshape(*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1])


def origins(shape: tuple[Any, ...], item_size: int) -> Array:
    """`[*shape, 2]`: the row-major position of each item's first element, as a low and a high word."""
    numbers = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    low, high = philox.multiply_wide(numbers, np.uint32(item_size % 2**32))
    return jnp.stack([low, high + numbers * np.uint32(item_size >> 32)], axis=-1)
