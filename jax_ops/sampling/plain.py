"""The three gradients of a region op's sum (see primitives.py) in plain JAX, for any `Placement` of its taps.

Arrays have their channels last. Every function takes the whole batch, so that a shared map and its gradient exist
once. As in the kernels, a weight of 0 hides any value, and sums are in float32 at least.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.plain import Summed
from jax_ops.sampling.taps import MapSizes, Placement, Taps, of_level, walk_table

# A back end that does not fuse a scatter with its updates holds this many copies of the pooled array.
_TAPS_IN_A_SCATTER = 4


@dataclass(frozen=True)
class RegionSum:
    """The sum for one call, whose bins have the shape `(*batch, R, h, w)`."""

    placement: Placement
    image_index: Array | None
    sizes: MapSizes
    bins: tuple[int, ...]

    def pool(self, maps: Sequence[Array]) -> list[Array]:
        """The pooled array for each set of weights, not yet rounded to the maps' dtype.

        Each tap is a gather of its own, because XLA fuses a chain of those into one pass. It reads every level and
        keeps one, which costs less than joining the levels: the other reads go to a first pixel that stays cached.
        """
        channels, dtype = maps[0].shape[-1], jnp.promote_types(maps[0].dtype, jnp.float32)
        zeros = jnp.zeros((self.placement.weight_sets, *self.bins, channels), dtype)
        levels = {i: x for i, x in enumerate(maps) if 0 not in x.shape}
        if not levels:
            return list(zeros)
        level = self.placement.level[..., None, None, None]
        own_axes = {i: [a for a, n in enumerate(x.shape[:-4]) if n != 1] for i, x in levels.items()}
        pixels = {
            i: x.reshape(self._list_shape(own_axes[i], math.prod(x.shape[-3:-1]), channels)) for i, x in levels.items()
        }

        def spread(x: Array) -> Array:
            return jnp.broadcast_to(x, zeros.shape[1:])

        def add(rows: Taps, columns: Taps, earlier: Array) -> Array:
            places, weights = self._pairs(rows, columns)
            sums = list(zeros)
            on_level = {i: spread(level == i) for i in levels}
            if len(maps) > 1:
                # Or else XLA stores each gather's indices, and then has more operands than one fused pass can take.
                places = lax.optimization_barrier(places)
            for tap in range(places.shape[-1]):
                values, place = None, lax.index_in_dim(places, tap, -1)
                for i in levels:
                    indices = self._indices(place if len(maps) == 1 else place * (level == i))
                    read = _gather(pixels[i], own_axes[i], jnp.squeeze(indices, -2))
                    values = read if values is None else lax.select(on_level[i], read, values)
                assert values is not None
                each = (spread(lax.index_in_dim(x, tap, -1)) for x in weights)
                sums = [total + _weigh(x, values.astype(dtype)) for total, x in zip(sums, each, strict=True)]
            return earlier + jnp.stack(sums)  # one array, or XLA would store each gather that two results read

        return list(self.placement.fold(add, zeros))

    def dot_channels(self, maps: Sequence[Array], pooled: Array) -> list[Array]:
        """For each set of weights, each bin's dot product with `pooled`. One reduction shares the gathers."""
        terms = [_weigh(x, jnp.broadcast_to(pooled.astype(x.dtype), x.shape)) for x in self.pool(maps)]
        zeros = [jnp.zeros((), x.dtype) for x in terms]
        return list(lax.reduce(terms, zeros, lambda a, b: [*map(lax.add, a, b)], [len(self.bins)]))

    def scatter(self, pooled: Array, summed: Summed) -> list[Array]:
        """The transpose of `pool`. Levels share a list of pixels where they can, so that a tap is scattered once."""
        batch, channels, dtype = self.bins[:-3], pooled.shape[-1], jnp.promote_types(pooled.dtype, jnp.float32)
        summed = summed or ((),) * len(self.sizes)
        shapes = [
            (*(1 if a in axes else n for a, n in enumerate(batch)), *size, channels)
            for axes, size in zip(summed, self.sizes, strict=True)
        ]
        gradients = [jnp.zeros(shape, pooled.dtype) for shape in shapes]
        for axes, starts, length in _joined_levels(self.sizes, summed):
            own_axes = [a for a in range(len(batch)) if a not in axes]
            start = of_level(self.placement.level, [starts.get(i, -1) for i in range(len(shapes))])
            zeros = jnp.zeros(self._list_shape(own_axes, length, channels), dtype)
            sums = self._scatter_into(zeros, own_axes, start[..., None, None, None], pooled)
            for i, first in starts.items():
                part = lax.slice_in_dim(sums, first, first + math.prod(self.sizes[i][1:]), axis=-2)
                gradients[i] = part.reshape(shapes[i]).astype(pooled.dtype)
        return gradients

    def _scatter_into(self, zeros: Array, own_axes: Sequence[int], start: Array, pooled: Array) -> Any:
        """`start` is where each region's level begins in the list, or -1 if it is in another."""

        def add(rows: Taps, columns: Taps, sums: Array) -> Array:
            places, (weights,) = self._pairs(rows, columns)
            indices = self._indices(jnp.where((weights != 0) & (start >= 0), start + places, -1))
            updates = weights[..., None] * pooled[..., None, :].astype(sums.dtype)
            return _scatter(sums, own_axes, indices, jnp.broadcast_to(updates, (*indices.shape[:-1], sums.shape[-1])))

        def add_by_rows(rows: Taps, columns: Taps, sums: Array) -> Any:
            walk = walk_table(rows, _TAPS_IN_A_SCATTER // columns.pixels.shape[-1])
            return walk(lambda some, sums: add(some, columns, sums), sums)

        return self.placement.fold(add_by_rows, zeros)

    def _pairs(self, rows: Taps, columns: Taps) -> tuple[Array, list[Array]]:
        """The place in its image of each pair of a row and a column, and each set of their weights."""
        width = of_level(self.placement.level, [size[2] for size in self.sizes])[..., None, None, None, None]
        places = rows.pixels[..., None] * width + columns.pixels[..., None, :]
        down, across = rows.weights[..., None], columns.weights[..., None, :]
        weights = jnp.where((down != 0) & (across != 0), down * across, 0)  # either may be a NaN tangent
        return lax.collapse(places, -2), list(lax.collapse(weights, -2))

    def _list_shape(self, own_axes: Sequence[int], pixels: int, channels: int) -> tuple[int, ...]:
        """A list of pixels has the batch axes on which it is not shared, and an axis of images if they are indexed."""
        images = [] if self.image_index is None else [self.sizes[0][0]]
        return (*(self.bins[a] for a in own_axes), *images, pixels, channels)

    def _indices(self, places: Array) -> Array:
        """Indices into a list of pixels, on a new last axis. The image is apart, so that 32 bits always suffice."""
        parts = [places]
        if self.image_index is not None:
            last = jnp.asarray(self.sizes[0][0] - 1, jnp.int32)
            parts.insert(0, jnp.clip(self.image_index, 0, last)[..., None, None, None])
        return jnp.stack([jnp.broadcast_to(x, (*self.bins, places.shape[-1])) for x in parts], -1)


def _weigh(weights: Array, values: Array) -> Array:
    zeros = lax.full_like(values, 0)
    return lax.select(lax.ne(weights, zeros), lax.mul(weights, values), zeros)


def _joined_levels(sizes: MapSizes, summed: Summed) -> list[tuple[tuple[int, ...], dict[int, int], int]]:
    """Groups the levels that have pixels. A group has its summed axes, each member's first pixel, and its length."""
    groups: list[tuple[tuple[int, ...], dict[int, int], int]] = []
    for level, (size, axes) in enumerate(zip(sizes, summed, strict=True)):
        if 0 in size:
            continue
        pixels = size[1] * size[2]
        last_axes, starts, length = groups[-1] if groups else (None, {}, 0)
        if last_axes == axes and isinstance(length + pixels, int) and length + pixels < 2**31:
            groups[-1] = axes, starts | {level: length}, length + pixels
        else:
            groups.append((axes, {level: 0}, pixels))
    return groups


def _gather(pixels: Array, own_axes: Sequence[int], indices: Array) -> Array:
    batching, indexed = tuple(range(len(own_axes))), tuple(range(len(own_axes), pixels.ndim - 1))
    numbers = lax.GatherDimensionNumbers((indices.ndim - 1,), indexed, indexed, batching, tuple(own_axes))
    return lax.gather(pixels, indices, numbers, (*[1] * (pixels.ndim - 1), pixels.shape[-1]), mode="promise_in_bounds")


def _scatter(pixels: Array, own_axes: Sequence[int], indices: Array, updates: Array) -> Array:
    """Drops an update whose index is -1."""
    batching, indexed = tuple(range(len(own_axes))), tuple(range(len(own_axes), pixels.ndim - 1))
    numbers = lax.ScatterDimensionNumbers((indices.ndim - 1,), indexed, indexed, batching, tuple(own_axes))
    return lax.scatter_add(pixels, indices, updates, numbers, mode="drop")
