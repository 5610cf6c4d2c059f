"""The three kernels of csrc/sampling/points/ in plain JAX: each tap is a gather of its own, which XLA fuses."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import library
from jax_ops.core.plain import Summed, for_each_item, map_batch
from jax_ops.sampling.points.sampler import Sampler
from jax_ops.sampling.taps import sampled_dtype

_HUGE = 1e30  # finite after scaling
_FARTHEST_REFLECTED = 2**20
_FEW_CHANNELS, _MOST_GATHERS = 4, 64

# Each tap's weight as a polynomial in x - floor(x), highest power first, by the polynomial's degree.
_BASES: dict[int, list[list[float]]] = {
    0: [[1]],
    1: [[-1, 1], [1, 0]],
    3: [[-0.75, 1.5, -0.75, 0], [1.25, -2.25, 0, 1], [-1.25, 1.5, 0.75, 0], [0.75, -0.75, 0, 0]],
}


class _AxisTap(NamedTuple):
    pixel: Array
    kept: Array
    weight: Array
    slope: Array


def _pad(x: Array, size: Array, sampler: Sampler) -> tuple[Array, Array]:
    """Where the padding moves a coordinate, and the derivative of that."""
    direction = jnp.ones_like(x)
    if sampler.padding == "zeros":
        return x, direction
    if sampler.padding == "reflection":
        margin, span = (0, size - 1) if sampler.align_corners else (0.5, size)
        period = jnp.maximum(2 * span, 1)
        phase = jnp.fmod(abs(x + margin), period)
        direction = jnp.where((x + margin < 0) == (phase < span), -direction, direction)
        x = jnp.minimum(phase, period - phase) - margin
    return jnp.clip(x, 0, size - 1), jnp.where((x > 0) & (x < size - 1), direction, 0)


def _axis_taps(u: Array, size: Array, order: int, sampler: Sampler) -> list[_AxisTap]:
    size = size.astype(u.dtype)
    live, x, scale = ~jnp.isnan(u), jnp.clip(u, -_HUGE, _HUGE), jnp.ones_like(size)
    if sampler.coordinates != "pixel":
        signed = sampler.coordinates == "signed"
        scale = (size - 1 if sampler.align_corners else size) * (0.5 if signed else 1)
        # The clip keeps XLA from fusing the product with the sum, which could move a point into the next cell.
        x = jnp.clip((x + 1 if signed else x) * scale, -_HUGE, _HUGE)
        x += 0.5 if sampler.mode == "discrete" else 0 if sampler.align_corners else -0.5
    if sampler.padding == "reflection":
        live &= abs(x) <= _FARTHEST_REFLECTED
    else:
        x = jnp.clip(x, -4, size + 4)
    x = jnp.where(live, x, 0)

    if sampler.mode == "bicubic":
        whole, rate = jnp.floor(x), scale
        pixels = [_pad(whole + tap, size, sampler)[0] for tap in (-1, 0, 1, 2)]
    else:
        x, direction = _pad(x, size, sampler)
        whole, rate = jnp.round(x) if sampler.mode == "nearest" else jnp.floor(x), scale * direction
        pixels = [whole + tap for tap in range(sampler.degree + 1)]

    def derivative(basis: list[float], order: int) -> Array:
        total = jnp.zeros_like(x)
        for coefficient in np.polyder([0] * order + basis, order).tolist():
            total = total * (x - whole) + coefficient
        return total * rate**order

    return [
        _AxisTap(i.astype(np.int32), live & (i >= 0) & (i < size), derivative(tap, order), derivative(tap, order + 1))
        for i, tap in zip(pixels, _BASES[sampler.degree], strict=True)
    ]


class _Tap(NamedTuple):
    """One of the taps of every point."""

    y: _AxisTap
    x: _AxisTap
    pixel: Array  # -1 if it is skipped

    def weight(self, factors: Array | None) -> Array:
        row = self.y.weight if factors is None else factors.astype(self.y.weight.dtype) * self.y.weight
        return jnp.where(self.pixel >= 0, row * self.x.weight, 0)


def _taps(coordinates: Array, size: tuple[int, int], sampler: Sampler) -> list[_Tap]:
    if sampler.levels:
        heights, widths, counts = np.array(sampler.levels, np.int32).T
        starts = np.cumsum(heights * widths, dtype=np.int32) - heights * widths
        height, width, start = (jnp.asarray(np.repeat(x, counts)) for x in (heights, widths, starts))
    else:
        height, width, start = (jnp.asarray(x, np.int32) for x in (*size, 0))
    across = _axis_taps(coordinates[..., 0], width, sampler.order[0], sampler)
    down = _axis_taps(coordinates[..., 1], height, sampler.order[1], sampler)
    return [_Tap(y, x, jnp.where(y.kept & x.kept, start + y.pixel * width + x.pixel, -1)) for y in down for x in across]


def _read(features: Array, pixel: Array, sampler: Sampler) -> Array:
    """`[Q, M, K, D]`, widened, with 0 for a skipped tap."""
    height, width, heads, channels = sampler.map_sizes(features.shape)
    wide = library.computed_in(features.dtype)
    if 0 in features.shape or 0 in pixel.shape:
        return jnp.zeros((*pixel.shape, channels), wide)
    table = jnp.moveaxis(features, (0, 1), (2, 3)) if sampler.channels_first else features
    rows = jnp.maximum(pixel, 0) * heads + jnp.arange(heads, dtype=np.int32)[:, None]
    table = table.reshape(height * width * heads, channels)
    values = table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(pixel[..., None] >= 0, values.astype(wide), 0)


def _total(terms: Iterable[Array]) -> Array:
    return reduce(jnp.add, terms)


@for_each_item
def sample(features: Array, coordinates: Array, weights: Array | None, *, sampler: Sampler) -> list[Array]:
    wide = library.computed_in(features.dtype)
    height, width, _, channels = sampler.map_sizes(features.shape)
    taps = [(tap.pixel, tap.weight(weights)) for tap in _taps(coordinates.astype(wide), (height, width), sampler)]
    count = coordinates.shape[2]
    if isinstance(count, int) and 0 < count * len(taps) <= _MOST_GATHERS:  # XLA's reduction takes three times as long
        taps = [(pixel[..., k : k + 1], weight[..., k : k + 1]) for k in range(count) for pixel, weight in taps]
    if not isinstance(channels, int) or channels > _FEW_CHANNELS:
        taps = jax.lax.optimization_barrier(taps)  # or XLA places each point again for each channel
    samples = _total(_read(features, pixel, sampler) * weight[..., None] for pixel, weight in taps).sum(2)
    return [(jnp.moveaxis(samples, 0, -1) if sampler.channels_first else samples).astype(sampled_dtype(features.dtype))]


@for_each_item
def grad_points(
    features: Array, samples: Array, coordinates: Array, weights: Array | None, *, sampler: Sampler, for_weights: bool
) -> list[Array]:
    wide = library.computed_in(features.dtype)
    taps = _taps(coordinates.astype(wide), sampler.map_sizes(features.shape)[:2], sampler)
    samples = (jnp.moveaxis(samples, -1, 0) if sampler.channels_first else samples).astype(wide)[:, :, None]
    dots = [
        (tap, jnp.where(tap.pixel >= 0, (_read(features, tap.pixel, sampler) * samples).sum(-1), 0)) for tap in taps
    ]
    along_x = _total(dot * tap.x.slope * tap.y.weight for tap, dot in dots)
    along_y = _total(dot * tap.x.weight * tap.y.slope for tap, dot in dots)
    slopes = jnp.stack([along_x, along_y], -1)
    if weights is not None:
        slopes *= jnp.where(reduce(jnp.maximum, (tap.pixel for tap in taps)) >= 0, weights.astype(wide), 0)[..., None]
    return [slopes, _total(dot * tap.x.weight * tap.y.weight for tap, dot in dots)][: 1 + for_weights]


def _scatter(samples: Array, pixel: Array, weights: Array, *, pixels: int) -> Array:
    """The operands may have leading axes, which are summed. It takes one of a query's points at a time, since XLA
    stores the updates, and all at once would be many times as large as the samples."""
    heads, channels = samples.shape[-2:]
    head = jnp.arange(heads, dtype=np.int32)[:, None]

    def add(total: Array, point: tuple[Array, Array]) -> tuple[Array, None]:
        updates = point[1][..., None] * samples[..., None, :].astype(total.dtype)
        pixel = jnp.broadcast_to(point[0], updates.shape[:-1])
        return total.at[pixel, head].add(updates, mode="drop", wrap_negative_indices=False), None

    points = jnp.moveaxis(pixel, -2, 0), jnp.moveaxis(weights, -2, 0)
    return jax.lax.scan(add, jnp.zeros((pixels, heads, channels), weights.dtype), points)[0]


def grad_map(
    samples: Array,
    coordinates: Array,
    weights: Array | None,
    *,
    batch_rank: int,
    summed: Summed,
    sampler: Sampler,
    size: tuple[int, int],
) -> list[Array]:
    """Batch items that share a map are added into that one map."""
    taps = _taps(coordinates.astype(library.computed_in(samples.dtype)), size, sampler)
    pixel, shares = jnp.stack([tap.pixel for tap in taps], -1), jnp.stack([tap.weight(weights) for tap in taps], -1)
    shared = summed[0] if summed else ()
    kept = batch_rank - len(shared)
    operands = (jnp.moveaxis(x, shared, range(kept, batch_rank)) for x in (samples, pixel, shares))
    maps = jnp.expand_dims(map_batch(partial(_scatter, pixels=size[0] * size[1]), kept, *operands), shared)
    return [maps.reshape(*maps.shape[:-3], *size, *maps.shape[-2:]).astype(samples.dtype), jnp.zeros((), np.int32)]
