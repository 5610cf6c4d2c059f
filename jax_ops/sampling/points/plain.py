"""The three kernels of csrc/sampling/points/ in plain JAX: one gather or scatter over all of a point's taps."""

from functools import partial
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

# Each tap's weight as a polynomial in x - floor(x), highest power first, by the polynomial's degree.
_BASES: dict[int, list[list[float]]] = {
    0: [[1]],
    1: [[-1, 1], [1, 0]],
    3: [[-0.75, 1.5, -0.75, 0], [1.25, -2.25, 0, 1], [-1.25, 1.5, 0.75, 0], [0.75, -0.75, 0, 0]],
}


class _AxisTaps(NamedTuple):
    """Each field has a last axis for the taps."""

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


def _axis_taps(u: Array, size: Array, order: int, sampler: Sampler) -> _AxisTaps:
    u, size = u[..., None], size.astype(u.dtype)[..., None]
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

    taps = np.arange(sampler.degree + 1, dtype=u.dtype)
    if sampler.mode == "bicubic":
        whole, rate = jnp.floor(x), scale
        pixel = _pad(whole + (taps - 1), size, sampler)[0]
    else:
        x, direction = _pad(x, size, sampler)
        whole, rate = jnp.round(x) if sampler.mode == "nearest" else jnp.floor(x), scale * direction
        pixel = whole + taps

    def derivative(order: int) -> Array:
        powers = np.array([np.polyder([0] * order + tap, order) for tap in _BASES[sampler.degree]], u.dtype).T
        total = jnp.zeros_like(pixel)
        for coefficients in powers:
            total = total * (x - whole) + coefficients
        return total * rate**order

    kept = live & (pixel >= 0) & (pixel < size)
    return _AxisTaps(pixel.astype(np.int32), kept, derivative(order), derivative(order + 1))


class _Taps:
    """The taps of points `[..., K, 2]`, with two more axes for their rows and columns."""

    def __init__(self, coordinates: Array, size: tuple[int, int], sampler: Sampler) -> None:
        if sampler.levels:
            heights, widths, counts = np.array(sampler.levels, np.int32).T
            starts = np.cumsum(heights * widths, dtype=np.int32) - heights * widths
            height, width, start = (jnp.asarray(np.repeat(x, counts)) for x in (heights, widths, starts))
        else:
            height, width, start = (jnp.asarray(x, np.int32) for x in (*size, 0))
        self.x = _axis_taps(coordinates[..., 0], width, sampler.order[0], sampler)
        self.y = _axis_taps(coordinates[..., 1], height, sampler.order[1], sampler)
        self.kept = self.y.kept[..., None] & self.x.kept[..., None, :]
        pixel = (start[..., None] + self.y.pixel * width[..., None])[..., None] + self.x.pixel[..., None, :]
        self.pixel = jnp.where(self.kept, pixel, size[0] * size[1])  # past the end, so it is filled in or dropped

    def weights(self, factors: Array | None) -> Array:
        rows = self.y.weight if factors is None else factors.astype(self.y.weight.dtype)[..., None] * self.y.weight
        return jnp.where(self.kept, rows[..., None] * self.x.weight[..., None, :], 0)


def _read(features: Array, pixel: Array, sampler: Sampler) -> Array:
    """`[Q, M, K, rows, columns, D]`, widened, with 0 for a skipped tap."""
    height, width, heads, channels = sampler.map_sizes(features.shape)
    wide = library.computed_in(features.dtype)
    if 0 in features.shape or 0 in pixel.shape:
        return jnp.zeros((*pixel.shape, channels), wide)
    table = jnp.moveaxis(features, (0, 1), (2, 3)) if sampler.channels_first else features
    head = jnp.arange(heads, dtype=np.int32)[:, None, None, None]
    table = table.reshape(height * width, heads, channels)
    return table.at[pixel, head].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(wide)


@for_each_item
def sample(features: Array, coordinates: Array, weights: Array | None, *, sampler: Sampler) -> list[Array]:
    wide = library.computed_in(features.dtype)
    taps = _Taps(coordinates.astype(wide), sampler.map_sizes(features.shape)[:2], sampler)
    samples = (_read(features, taps.pixel, sampler) * taps.weights(weights)[..., None]).sum((2, 3, 4))
    return [(jnp.moveaxis(samples, 0, -1) if sampler.channels_first else samples).astype(sampled_dtype(features.dtype))]


@for_each_item
def grad_points(
    features: Array, samples: Array, coordinates: Array, weights: Array | None, *, sampler: Sampler, for_weights: bool
) -> list[Array]:
    wide = library.computed_in(features.dtype)
    taps = _Taps(coordinates.astype(wide), sampler.map_sizes(features.shape)[:2], sampler)
    samples = (jnp.moveaxis(samples, -1, 0) if sampler.channels_first else samples).astype(wide)
    dots = jnp.where(taps.kept, (_read(features, taps.pixel, sampler) * samples[:, :, None, None, None]).sum(-1), 0)

    def total(across: Array, down: Array) -> Array:
        return ((dots * across[..., None, :]).sum(-1) * down).sum(-1)

    slopes = jnp.stack([total(taps.x.slope, taps.y.weight), total(taps.x.weight, taps.y.slope)], -1)
    if weights is not None:
        slopes *= jnp.where(taps.kept.any((-2, -1)), weights.astype(wide), 0)[..., None]
    return [slopes, total(taps.x.weight, taps.y.weight)][: 1 + for_weights]


def _scatter(samples: Array, pixel: Array, weights: Array, *, pixels: int) -> Array:
    """The operands may have leading axes, which are summed. It takes one of a query's points at a time, since XLA
    stores the updates, and all at once would be many times as large as the samples."""
    heads, channels = samples.shape[-2:]
    head = jnp.arange(heads, dtype=np.int32)[:, None, None]

    def add(total: Array, point: tuple[Array, Array]) -> tuple[Array, None]:
        updates = point[1][..., None] * samples[..., None, None, :].astype(total.dtype)
        pixel = jnp.broadcast_to(point[0], updates.shape[:-1])
        return total.at[pixel, head].add(updates, mode="drop", wrap_negative_indices=False), None

    points = jnp.moveaxis(pixel, -3, 0), jnp.moveaxis(weights, -3, 0)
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
    taps = _Taps(coordinates.astype(library.computed_in(samples.dtype)), size, sampler)
    shared = summed[0] if summed else ()
    kept = batch_rank - len(shared)
    operands = (jnp.moveaxis(x, shared, range(kept, batch_rank)) for x in (samples, taps.pixel, taps.weights(weights)))
    maps = jnp.expand_dims(map_batch(partial(_scatter, pixels=size[0] * size[1]), kept, *operands), shared)
    return [maps.reshape(*maps.shape[:-3], *size, *maps.shape[-2:]).astype(samples.dtype), jnp.zeros((), np.int32)]
