"""How the plain form of a region op says which pixels it reads. A tap is a pixel and its weight in a bin.

Bilinear weights are separable, so each axis has taps of its own, and a bin reads every pair of a row and a column.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

BYTES = (np.bool_, np.uint8)  # the dtypes of maps that some kernels read in place, as whole numbers

MapSizes = Sequence[tuple[int, int, int]]  # the images, height and width of each level


class Taps(NamedTuple):
    """`K` taps of each bin, along one axis. Either axis of the bins may have size 1."""

    pixels: Array  # [..., R, h, w, K], always on the map
    weights: Array  # [E, ..., R, h, w, K]; a gradient for the regions has `E` sets of weights, and all else has one


# `walk(visit, state)` folds `visit(taps, state) -> state` over all the taps of an axis, a few at a time.
Walk = Callable[[Callable[[Taps, Any], Any], Any], Any]


# `fold(visit, state)` folds `visit(rows, columns, state) -> state` over taps whose pairs are all that the bins read.
Fold = Callable[[Callable[[Taps, Taps, Any], Any], Any], Any]


class Placement(NamedTuple):
    """Where the regions read. A void region has only weights of 0."""

    level: Array  # [..., R]
    fold: Fold
    weight_sets: int = 1
    extra_results: Sequence[Array] = ()


def every_pair(rows: Walk, columns: Walk) -> Fold:
    return lambda visit, state: rows(lambda some, state: columns(lambda *rest: visit(some, *rest), state), state)


def sampled_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """That of the samples from a map."""
    return np.dtype(np.float32) if dtype in BYTES else dtype


def walk_table(table: Taps, step: int) -> Walk:
    """Walks taps that are all at hand. `step` divides their number, or exceeds it."""
    count = table.pixels.shape[-1]

    def walk(visit: Callable[[Taps, Any], Any], state: Any) -> Any:
        def visit_some(i: Array, state: Any) -> Any:
            return visit(Taps(*(lax.dynamic_slice_in_dim(x, i * step, step, -1) for x in table)), state)

        return visit(table, state) if count <= step else lax.fori_loop(0, count // step, visit_some, state)

    return walk


def repeat_up_to(ends: Array, body: Callable[[Array, Any], Any], state: Any, step: int = 1) -> Any:
    """As `fori_loop` from 0 to the largest of `ends`. Devices that share those exchange only a flag."""
    start = jnp.int32(0), state
    return lax.while_loop(lambda loop: (loop[0] < ends).any(), lambda loop: (loop[0] + step, body(*loop)), start)[1]


def bilinear(x: Array, counts: Array, size: Array, share: ArrayLike, rate: Array | None) -> tuple[Array, Array, Array]:
    """The pixel at or before each point, and the weights on it and the next, as in csrc/sampling/bilinear.h.

    They add up to `share` where the point `counts`, and are 0 elsewhere. With a `rate` at which the point moves, they
    are the weights' derivatives.
    """
    last = jnp.maximum(size - 1, 0).astype(x.dtype)
    inside = jnp.clip(jnp.where(counts, x, 0), 0, last)
    pixel = jnp.floor(inside)
    if rate is None:
        fraction, share = inside - pixel, jnp.where(counts, jnp.asarray(share, x.dtype), 0)
        return pixel.astype(jnp.int32), (1 - fraction) * share, fraction * share
    derivative = jnp.where(counts & (x >= 0) & (x < last), rate * share, 0)
    return pixel.astype(jnp.int32), -derivative, derivative


def is_usable(coordinates: Array) -> Array:
    """A region with any other scaled coordinate is void."""
    return abs(coordinates) <= 2**20


def has_image(image_index: Array | None, sizes: MapSizes) -> Array:
    image = jnp.int32(0) if image_index is None else image_index
    return (image >= 0) & (image < jnp.asarray(sizes[0][0], jnp.int32))


def of_level(level: Array, values: Sequence[Any]) -> Array:
    """Each region's entry in a list that has one for each level."""
    return lax.select_n(level, *(jnp.broadcast_to(jnp.asarray(x, jnp.int32), level.shape) for x in values))
