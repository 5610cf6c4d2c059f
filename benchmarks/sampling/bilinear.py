"""Bilinear sampling in plain JAX, for one image. A tap is one of the pixels that a result is a weighted sum of."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Taps(NamedTuple):
    places: Array  # indices into the flattened pixels of a map
    weights: Array
    axes: tuple[int, int]  # the axes of `places` and `weights` that are summed


Read = Callable[[Array], Array]  # gives the pixels at some places
Blend = Callable[[Read, Taps], Array]


def blend_at_once(read: Read, taps: Taps) -> Array:
    """One gather and a reduction, whose gradient is one scatter."""
    return (read(taps.places) * taps.weights[..., None]).sum(taps.axes)


def blend_by_tap(read: Read, taps: Taps) -> Array:
    """A gather for each tap, which XLA fuses into one pointwise pass."""
    places, weights = (jnp.moveaxis(x, taps.axes, (0, 1)) for x in (taps.places, taps.weights))
    return sum(read(places[tap]) * weights[tap][..., None] for tap in product(*map(range, places.shape[:2])))


def in_float32(op: Callable[..., Array]) -> Callable[..., Array]:
    """Converts the features first. The gradient of a gather adds atomically, which in 16 bits is far slower."""

    def widened(features: Any, regions: Array) -> Array:
        values = op(jax.tree.map(lambda x: x.astype(jnp.float32), features), regions)
        return values.astype(jax.tree.leaves(features)[0].dtype)

    return widened


def reader(features: Array) -> Read:
    pixels = features.reshape(-1, features.shape[-1])
    return lambda places: pixels.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def map_regions(function: Callable[[Any], Array], regions: Any, looped: bool) -> Array:
    """On a CPU, a loop keeps each region's work in the cache."""
    return lax.map(function, regions) if looped else jax.vmap(function)(regions)


def neighbours(x: Array, size: Any) -> tuple[Array, Array]:
    """The two pixels around each coordinate and their weights, on a new last axis."""
    x = jnp.clip(x, 0, size - 1)
    near = x.astype(jnp.int32)
    return jnp.stack([near, jnp.minimum(near + 1, size - 1)], -1), jnp.stack([near + 1 - x, x - near], -1)
