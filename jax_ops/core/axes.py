"""Cutting an axis into equal parts, in ways that JAX can also check for symbolic sizes."""

import jax
import numpy as np
from jax import Array


def resized(x: Array, axis: int, size: int) -> Array:
    """Crops the end of an axis, or pads it with zeros."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis], 0)
    return jax.lax.pad(x, np.zeros((), x.dtype), widths)


def in_parts(x: Array, axis: int, size: int) -> Array:
    """Splits an axis into two, of which the second has this size. Zeros fill up the last part."""
    axis %= x.ndim
    parts = (x.shape[axis] + size - 1) // size
    return resized(x, axis, parts * size).reshape(*x.shape[:axis], parts, size, *x.shape[axis + 1 :])
