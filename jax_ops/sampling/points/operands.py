"""The checks and conversions that the point ops share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import library
from jax_ops.core.checks import Checks
from jax_ops.core.limits import MAX_CHANNELS
from jax_ops.sampling.points.sampler import MAX_SIDE


def as_map(check: Checks, name: str, x: Array) -> Array:
    """An image or a mask is sampled as its numbers in float32."""
    if jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool:
        return x.astype(np.float32)
    library.check_dtype("sample_points_grad_map", name, x.dtype, " Integers and bools are taken too.", caller=check.op)
    return x.astype(x.dtype)  # no longer weak


def as_numbers(check: Checks, name: str, x: Array, features: Array) -> Array:
    """Coordinates or weights. The kernels read any float from 16 bits up to the type that they compute in."""
    check.float_dtype(**{name: x})
    wide = library.computed_in(features.dtype)
    readable = jnp.issubdtype(x.dtype, jnp.floating) and 2 <= x.dtype.itemsize <= wide.itemsize
    return x.astype(x.dtype if readable else wide)


def with_core(check: Checks, x: Array, rank: int, *core: int) -> Array:
    """Reshapes the last `rank` axes. JAX cannot tell by itself that the others keep an explicit sharding."""
    batch, sharding = x.shape[: x.ndim - rank], jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(*batch, *core)
    spec = tuple(sharding.spec)
    if any(spec[len(batch) :]):
        check.fail(
            ValueError,
            "each operand",
            "have only its batch axes sharded",
            jax.typeof(x),
            "Gather it with jax.sharding.reshard.",
        )
    kept = jax.NamedSharding(sharding.mesh, jax.P(*spec[: len(batch)], *[None] * len(core)))
    return jax.lax.reshape(x, (*batch, *core), out_sharding=kept)


def check_sizes(check: Checks, sides: Any, pixels: int, heads: int, channels: int) -> None:
    """`channels` are those of one head."""
    for side in sides:
        check.count("the height or width of a map", side, limit=MAX_SIDE)
    check.count("the number of pixels in all heads of a map", pixels, heads)
    check.count("the number of channels", heads, channels, limit=MAX_CHANNELS)
