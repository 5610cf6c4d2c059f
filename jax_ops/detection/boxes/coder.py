"""Boxes as offsets from anchors, and clipping. They are `jax.numpy`, which XLA fuses into its neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.jit import jit
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.boxes.scaling import unit_scale

Numbers = ArrayLike | Sequence[ArrayLike]

MAX_LOG_SCALE = math.log(1000 / 16)

_check_encode, _check_decode, _check_clip = (
    BoxChecks("encode_boxes"),
    BoxChecks("decode_boxes"),
    BoxChecks("clip_boxes"),
)


def encode_boxes(
    boxes: ArrayLike, anchors: ArrayLike, *, weights: Numbers = (1, 1, 1, 1), pixel_offset: bool = False
) -> Array:
    """The deltas that take each anchor to its box, as a regression target. `decode_boxes` inverts it.

    Gradients reach the boxes, the anchors and the weights. A row whose box or anchor is empty or inverted, as padding
    is, gives zeros and has a gradient of 0. With `pixel_offset`, a row of zeros is not empty: it is the first pixel.

    Args:
        boxes: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        anchors: `[N, 4]` or `[..., N, 4]`. The axis `N` broadcasts too, so one anchor can serve several rows.
        weights: The factors of the four deltas.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `[..., N, 4]`: the centre's shift along x and y in anchor sizes, and the logs of the ratios of widths and of
        heights; float64 if an input is, else float32.

    Examples:
        >>> jo.encode_boxes(jnp.array([[5, 0, 15, 10]]), jnp.array([[0, 0, 10, 10]]))
        Array([[0.5, 0. , 0. , 0. ]], dtype=float32)
    """
    check = _check_encode
    arrays = check.array("boxes", boxes), check.array("anchors", anchors), check.array("weights", weights)
    return _encode_boxes(*arrays, check.flag("pixel_offset", pixel_offset))


def decode_boxes(
    deltas: ArrayLike,
    anchors: ArrayLike,
    *,
    weights: Numbers = (1, 1, 1, 1),
    max_log_scale: ArrayLike | None = MAX_LOG_SCALE,
    pixel_offset: bool = False,
) -> Array:
    """Moves and resizes each anchor by its deltas. NaN stays NaN.

    Gradients reach the deltas, the anchors, the weights and `max_log_scale`. That of `dw` or `dh` is 0 past the limit,
    though not right on it, and where a size overflows.

    Args:
        deltas: `[..., N, 4]`, as `(dx, dy, dw, dh)`.
        anchors: `[N, 4]` or `[..., N, 4]`. The axis `N` broadcasts too, so one anchor can serve several rows.
        weights: The divisors of the four deltas.
        max_log_scale: The most that `dw` and `dh` count for, once divided. The default, `log(1000 / 16)`, lets a side
            grow 62.5 times. `None` sets no limit.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        Boxes `[..., N, 4]`; float64 if an input is, else float32.

    Examples:
        >>> jo.decode_boxes(jnp.array([[0.5, 0, 0, 0]]), jnp.array([[0, 0, 10, 10]]))
        Array([[ 5.,  0., 15., 10.]], dtype=float32)
    """
    check = _check_decode
    return _decode_boxes(
        check.array("deltas", deltas),
        check.array("anchors", anchors),
        check.array("weights", weights),
        check.optional("max_log_scale", max_log_scale),
        check.flag("pixel_offset", pixel_offset),
    )


def clip_boxes(boxes: ArrayLike, image_size: Numbers, *, pixel_offset: bool = False) -> Array:
    """Moves each coordinate that lies outside the image to its edge. NaN stays NaN.

    A coordinate that is moved has a gradient of 0, and one right on an edge keeps its own. The far edges pass the
    gradient of what they stop to `image_size`.

    Args:
        boxes: `[..., N, 4]`.
        image_size: `(height, width)`, as `[2]` or `[..., 2]`.
        pixel_offset: Whether the last coordinate inside is `width - 1`.

    Returns:
        `[..., N, 4]`; float64 if `boxes` is, else float32.

    Examples:
        >>> jo.clip_boxes(jnp.array([[-5, 10, 70, 90]]), (48, 64))
        Array([[ 0., 10., 64., 48.]], dtype=float32)
    """
    check = _check_clip
    arrays = check.array("boxes", boxes), check.array("image_size", image_size)
    return _clip_boxes(*arrays, check.flag("pixel_offset", pixel_offset))


def _rows_and_anchors(
    check: BoxChecks, name: str, rows: Array, anchors: Array, weights: Array
) -> tuple[BatchShape, list[Array]]:
    """The three operands, brought to one dtype and rank."""
    check.boxes(name, rows)
    batch = BatchShape(check, rows, 2)
    count = anchors.shape[-2] if anchors.ndim > 1 and 1 in (rows.shape[-2], anchors.shape[-2]) else rows.shape[-2]
    batch.array("anchors", anchors, (count, 4), f"{name} {rows.shape}", adds_axes=True)
    dtype = check.float_dtype(**{name: rows}, anchors=anchors)
    weights = batch.vector("weights", weights, dtype, 4)[..., None, :]
    return batch, [jax.lax.broadcast_to_rank(x.astype(dtype), len(batch.shape) + 2) for x in (rows, anchors, weights)]


def _centre_and_size(boxes: Array, pixel_offset: bool) -> tuple[Array, Array]:
    size = boxes[..., 2:] - boxes[..., :2] + int(pixel_offset)
    return boxes[..., :2] + size / 2, size


@jit(static_argnames="pixel_offset")
def _encode_boxes(boxes: Array, anchors: Array, weights: Array, pixel_offset: bool) -> Array:
    _, (boxes, anchors, weights) = _rows_and_anchors(_check_encode, "boxes", boxes, anchors, weights)
    (centre, size), (origin, unit) = _centre_and_size(boxes, pixel_offset), _centre_and_size(anchors, pixel_offset)
    # Empty rows are replaced before any division, or their NaNs would reach the gradient.
    empty = ((size <= 0) | (unit <= 0)).any(-1, keepdims=True)
    shift, size, unit = jnp.where(empty, 0, centre - origin), jnp.where(empty, 1, size), jnp.where(empty, 1, unit)
    scale = unit_scale(unit)
    shift, size, unit = shift * scale, size * scale, unit * scale
    return jnp.concatenate([weights[..., :2] * shift / unit, weights[..., 2:] * jnp.log(size / unit)], -1)


@jit(static_argnames="pixel_offset")
def _decode_boxes(
    deltas: Array, anchors: Array, weights: Array, max_log_scale: Array | None, pixel_offset: bool
) -> Array:
    batch, (deltas, anchors, weights) = _rows_and_anchors(_check_decode, "deltas", deltas, anchors, weights)
    shift, log_scale = jnp.split(deltas / weights, 2, axis=-1)
    if max_log_scale is not None:
        limit = batch.scalar("max_log_scale", max_log_scale, deltas.dtype)
        log_scale = _at_most(log_scale, limit[..., None, None])
    origin, unit = _centre_and_size(anchors, pixel_offset)
    centre, size = shift * unit + origin, fixed_if_infinite(lambda x: jnp.exp(x) * unit, log_scale)
    return jnp.concatenate([centre - size / 2, centre + size / 2 - int(pixel_offset)], -1)


@jit(static_argnames="pixel_offset")
def _clip_boxes(boxes: Array, image_size: Array, pixel_offset: bool) -> Array:
    _check_clip.boxes("boxes", boxes)
    dtype = _check_clip.float_dtype(boxes=boxes)
    height, width = jnp.unstack(BatchShape(_check_clip, boxes, 2).vector("image_size", image_size, dtype, 2), axis=-1)
    edges = jnp.stack([width, height, width, height], -1)[..., None, :] - int(pixel_offset)
    inside = _at_most(boxes.astype(dtype), edges)
    return jnp.where(inside < 0, 0, inside)


def fixed_if_infinite(function: Callable[[Array], Array], x: Array) -> Array:
    """A pointwise `function(x)` whose infinite results are constants. Clipped later, they would give 0 * inf."""
    result = jax.lax.stop_gradient(function(x))
    return jnp.where(jnp.isinf(result), result, function(jnp.where(jnp.isinf(result), 0, x)))


def _at_most(x: Array, limit: Array) -> Array:
    """A minimum as in the kernels: a NaN limit is ignored, and a value right on the limit keeps its whole gradient."""
    limit = jax.lax.broadcast_to_rank(limit, x.ndim)
    return jnp.where(x > limit, limit, x)
