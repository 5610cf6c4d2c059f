"""Steps whose derivatives stay finite, for the formulas of overlaps."""

import jax.numpy as jnp
from jax import Array


def ratio(top: Array, bottom: Array) -> Array:
    """The quotient, or 0 with a zero gradient where `bottom` is 0."""
    zero = bottom == 0
    return jnp.where(zero, 0, top) / jnp.where(zero, 1, bottom)


# jnp.maximum's derivative fails on an explicitly sharded operand beside a shared one. As there, a tie splits it.
def larger(p: Array, q: Array) -> Array:
    return jnp.where(p > q, p, jnp.where(p < q, q, p / 2 + q / 2))


def smaller(p: Array, q: Array) -> Array:
    return -larger(-p, -q)
