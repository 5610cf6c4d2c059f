"""Positive normal numbers, which no back end flushes to 0."""

import jax.numpy as jnp
from jax import Array


def positive_normal(x: Array) -> Array:
    """`x` if it is positive and not subnormal, and otherwise 0, as in csrc/common/normal.h."""
    return jnp.where(x >= jnp.finfo(x.dtype).tiny, x, 0)
