"""Pasting in plain JAX. The thresholded forms round as csrc/detection/masks/paste.h does, step for step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.rounding import divide, multiply, rounded
from jax_ops.sampling.taps import bilinear

# The usual 32 channels must take more than one pass. Without a loop, XLA on a CPU sums them again for each pixel.
_CHANNELS_IN_A_PASS = 16


class _Samples(NamedTuple):
    """Where each pixel of one axis of the image reads the map. All are `[..., N, pixels]`."""

    covered: Array
    cell: Array
    near: Array
    far: Array

    @classmethod
    def at(cls, position: Array, covered: Array, cells: int) -> "_Samples":
        return cls(covered, *bilinear(position, covered, jnp.asarray(cells, jnp.int32), 1, None))


def _centres(pixels: int, like: Array) -> Array:
    return lax.broadcasted_iota(like.dtype, (*[1] * (like.ndim - 1), pixels), like.ndim - 1) + 0.5


def _edges(boxes: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Along y and along x, each with an axis for the pixels."""
    return (boxes[..., 1:2], boxes[..., 3:]), (boxes[..., :1], boxes[..., 2:3])


def _pasted_axis(low: Array, high: Array, cells: int, pixels: int, *, exact: bool) -> _Samples:
    """The map is the mask inside a border of zeros. If `exact`, it rounds as the kernel does and has no derivative."""

    def position(offset: Array, length: Array) -> Array:
        count = jnp.asarray(cells, low.dtype)
        return (multiply(divide(offset, length), count) if exact else offset / length * count) + 0.5

    offset, length = _centres(pixels, low) - low, high - low
    found = position(offset, length)
    covered = (length > 0) & jnp.isfinite(length) & (found > 0) & (found < jnp.asarray(cells + 1, low.dtype))
    # Without the selections, a box that is not finite would make its gradient NaN.
    return _Samples.at(position(jnp.where(covered, offset, 0), jnp.where(covered, length, 1)), covered, cells + 2)


def _cropped_axis(low: Array, high: Array, cells: int, pixels: int) -> _Samples:
    centres = _centres(pixels, low)
    covered = jnp.isfinite(low) & jnp.isfinite(high) & (centres >= low) & (centres < high)
    position = divide(multiply(centres, jnp.asarray(cells, low.dtype)), jnp.full_like(centres, pixels))
    return _Samples.at(rounded(position) - 0.5, covered, cells)


def _resize(maps: Array, rows: _Samples, columns: _Samples) -> Array:
    """Maps `[N, h, w]` become `[N, H, W]`, with NaN, which passes no threshold, where a pixel is not covered."""

    def along(axis: int, values: Array, samples: _Samples) -> Array:
        covered, near, far = (jnp.expand_dims(x, 1 - axis) for x in (samples.covered, samples.near, samples.far))
        cells = samples.cell, samples.cell + (samples.far != 0)
        lines = jnp.moveaxis(values, axis, 0).at
        first, second = (
            jnp.moveaxis(lines[cell].get(mode="promise_in_bounds", wrap_negative_indices=False), 0, axis)
            for cell in cells
        )
        blend = multiply(near, first) + multiply(far, jnp.where(far != 0, second, 0))
        return jnp.where(covered, blend, jnp.nan)

    # The barriers keep XLA from working out the samples and the pass along x again for each pixel.
    maps, rows, columns = lax.optimization_barrier((maps, rows, columns))
    wide = jax.vmap(lambda *args: along(1, *args))(maps, columns)
    wide = lax.optimization_barrier(wide.ravel()).reshape(wide.shape)  # flat, or XLA on a GPU stores it transposed
    return jax.vmap(lambda *args: along(0, *args))(wide, rows)


def paste(boxes: Array, masks: Array, threshold: Array, *, image_size: tuple[int, int]) -> list[Array]:
    if 0 in masks.shape:
        return [jnp.zeros((boxes.shape[0], *image_size), bool)]
    axes = zip(_edges(boxes), masks.shape[1:], image_size, strict=True)
    rows, columns = (_pasted_axis(*edges, cells, pixels, exact=True) for edges, cells, pixels in axes)
    return [_resize(jnp.pad(masks.astype(boxes.dtype), ((0, 0), (1, 1), (1, 1))), rows, columns) >= threshold]


def assemble(boxes: Array, prototypes: Array, coefficients: Array, *, image_size: tuple[int, int]) -> list[Array]:
    if 0 in prototypes.shape:
        return [jnp.zeros((boxes.shape[0], *image_size), bool)]

    # A matrix product would sum in an order of its own, and so change the sign of a logit near 0.
    def add_channel(total: Array, channel: tuple[Array, Array]) -> tuple[Array, None]:
        return total + multiply(channel[0].astype(total.dtype), channel[1][:, None, None]), None

    zeros = jnp.zeros((boxes.shape[0], *prototypes.shape[:2]), boxes.dtype)
    unroll = _CHANNELS_IN_A_PASS if isinstance(prototypes.shape[2], int) else 1
    logits, _ = lax.scan(add_channel, zeros, (jnp.moveaxis(prototypes, 2, 0), coefficients.T), unroll=unroll)
    axes = zip(_edges(boxes), prototypes.shape[:2], image_size, strict=True)
    return [_resize(logits, *(_cropped_axis(*edges, cells, pixels) for edges, cells, pixels in axes)) > 0]


def pasted_values(boxes: Array, masks: Array, image_size: tuple[int, int]) -> Array:
    """`paste_masks` without a threshold, for operands of one dtype that have as many batch axes.

    It is two matrix products, because the gradient of a gather is a scatter, which has no fixed order on a GPU.
    """

    def matrix(edges: tuple[Array, Array], cells: int, pixels: int) -> tuple[Array, Array]:
        covered, cell, near, far = (x[..., None] for x in _pasted_axis(*edges, cells, pixels, exact=False))
        distance = lax.broadcasted_iota(jnp.int32, (*[1] * boxes.ndim, cells), boxes.ndim) + 1 - cell
        return covered, jnp.where(distance == 0, near, jnp.where(distance == 1, far, 0))

    (in_rows, down), (in_columns, across) = map(matrix, _edges(boxes), masks.shape[-2:], image_size)
    used = in_rows.any(-2, keepdims=True) & in_columns.any(-2, keepdims=True)  # the mask of padding may hold NaN
    wide = jnp.matmul(jnp.where(used, masks, 0), across.mT, precision="highest")
    return jnp.where(in_rows & in_columns.mT, jnp.matmul(down, wide, precision="highest"), 0)
