"""Which floats a kernel reads in place, and which are converted for it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def read_in_place(x: Array, dtype: np.dtype[Any]) -> Array:
    """For a kernel that computes in `dtype`, and widens floats of 16 or 32 bits as it reads them."""
    return x if x.dtype in (jnp.float16, jnp.bfloat16, np.float32) else x.astype(dtype)


def read_in_place_as_float32(x: Array, dtype: np.dtype[Any]) -> Array:
    """For a kernel that computes in float64 only if that is what it reads."""
    return read_in_place(x, dtype) if dtype == np.float32 else x.astype(dtype)
