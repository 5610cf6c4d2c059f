"""Random keys cross a program's boundary as their data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def key_kind(x: Any) -> str | None:
    return str(jax.random.key_impl(x)) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else None


def key_data(x: Array) -> Array:
    return x if key_kind(x) is None else jax.random.key_data(x)


def as_key(x: Array, kind: str | None) -> Array:
    return x if kind is None else jax.random.wrap_key_data(x, impl=kind)
