"""The matching of csrc/detection/targets/match.h in `jax.numpy`.

One pass finds each ground truth's top IoU, and a second each box's best ground truth. Both are reductions that compute
their IoUs as they go, since that is cheaper than storing them.

An exactly rounded IoU costs about three times as much as one from XLA's own division. So the first pass only estimates
the tops. In the rare batch where their last bits could decide whether a box is near one, both passes run again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.axes import in_parts
from jax_ops.core.plain import map_batch
from jax_ops.detection.boxes.exact import to_bits
from jax_ops.detection.boxes.plain import Box, corners, iou, shared_and_union

POSITIVE, NEGATIVE, IGNORED = np.int32(1), np.int32(0), np.int32(-1)

_NEAR = 1e-5  # to a top IoU
_GROUP = 31  # ground truths at a time; from 32 on, XLA spreads each box's reduction over a warp of the GPU

Overlap = Callable[[Box, Box, int], Array]


def _estimated_iou(a: Box, b: Box, offset: int) -> Array:
    """Within three units in the last place, but it may be negative or NaN where the IoU is 0."""
    return jnp.divide(*shared_and_union(a, b, offset))


def _compare(relation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Compares floats by their bits, because XLA may read a subnormal as 0."""

    def ordered(x: Array) -> Array:
        bits = to_bits(x)
        return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)

    return relation(ordered(a), ordered(b)) & ~jnp.isnan(a) & ~jnp.isnan(b)


def _is_inside(boxes: Array, image_size: Array, margin: Array, offset: int) -> Array:
    starts = _compare(jnp.greater_equal, boxes[:, :2], -margin)
    ends = _compare(jnp.less if offset else jnp.less_equal, boxes[:, 2:], image_size[::-1] + margin)
    return (starts & ends).all(1)


def _merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    """Each is an IoU, its ground truth, and the least gap to a top. Equal IoUs go to the lower ground truth."""
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1]), lax.min(a[2], b[2])


def _row_maxima(table: Array, counted: Array) -> Array:
    """It reduces two arrays at once, because XLA's CPU backend stores the operand of a long reduction of one."""
    start = np.zeros((), table.dtype), np.False_
    maxima, some = lax.reduce(
        (jnp.where(counted, table, 0), counted), start, lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1]), (1,)
    )
    return jnp.where(some, maxima, 0)


def _meet(
    boxes: Array, takes_part: Array, truths: Array, is_truth: Array, offset: int, for_tops: Overlap | None
) -> tuple[Array, ...]:
    """Reduces each box's IoUs with `_merge`. Where all are 0, the ground truth is -1."""
    count, dtype = truths.shape[0], boxes.dtype
    start = (np.zeros((), dtype), np.int32(-1), np.array(np.inf, dtype))
    found = tuple(jnp.full(boxes.shape[0], x) for x in start)
    if count == 0:
        return found
    size = -(-count // -(-count // _GROUP)) if isinstance(count, int) else _GROUP
    groups = jnp.where(in_parts(is_truth, 0, size)[..., None], in_parts(truths, 0, size), jnp.nan)
    numbers = lax.iota(np.int32, groups.shape[0] * size).reshape(groups.shape[:2])

    def meet_group(found: tuple[Array, ...], group: tuple[Array, Array]) -> tuple[tuple[Array, ...], None]:
        truths, numbers = group
        ious = iou(corners(boxes[:, None]), corners(truths), offset)
        gaps = jnp.full_like(ious, jnp.inf)
        if for_tops is not None:
            table = for_tops(corners(boxes), corners(truths[:, None]), offset)
            gaps = jnp.where(ious > 0, _row_maxima(table, takes_part & (table > 0)) - ious, gaps)
        return _merge(found, lax.reduce((ious, jnp.broadcast_to(numbers, ious.shape), gaps), start, _merge, (1,))), None

    return lax.scan(meet_group, found, (groups, numbers))[0]


def _match_image(
    boxes: Array,
    truths: Array,
    positive_iou: Array,
    negative_iou: Array,
    valid: Array | None,
    truth_valid: Array | None,
    is_crowd: Array | None,
    image_size: Any,
    margin: Array | None,
    *,
    offset: int,
    for_tops: Overlap | None,
) -> tuple[list[Array], Array]:
    """Also returns whether an error in the tops' last bits could change a status."""
    takes_part = jnp.ones(boxes.shape[0], bool) if valid is None else valid
    if margin is not None:
        takes_part &= _is_inside(boxes, image_size, margin, offset)
    is_truth = jnp.ones(truths.shape[0], bool) if truth_valid is None else truth_valid
    if is_crowd is not None:
        is_truth &= ~is_crowd
    best, nearest, gap = _meet(boxes, takes_part, truths, is_truth, offset, for_tops)

    first_truth = jnp.where(is_truth, lax.iota(np.int32, truths.shape[0]), 2**30).min(initial=2**30)
    is_high, is_low = _compare(jnp.greater_equal, best, positive_iou), _compare(jnp.less, best, negative_iou)
    status = jnp.where(is_high | (gap < _NEAR), POSITIVE, jnp.where(is_low, NEGATIVE, IGNORED))
    status = jnp.where(takes_part, jnp.where(is_truth.any(), status, NEGATIVE), IGNORED)
    matched = jnp.where(status == POSITIVE, jnp.maximum(nearest, first_truth), -1)
    in_doubt = takes_part & ~is_high & (jnp.abs(gap - _NEAR) <= 4 * jnp.finfo(gap.dtype).eps)
    return [status, matched, jnp.where(takes_part, best, 0)], in_doubt.any()


def match_boxes(*operands: Any, batch_rank: int, keep_best: bool, pixel_offset: bool, **_: Any) -> list[Array]:
    def run(for_tops: Overlap | None) -> Any:
        return map_batch(partial(_match_image, offset=int(pixel_offset), for_tops=for_tops), batch_rank, *operands)

    found, in_doubt = run(_estimated_iou if keep_best else None)
    return list(lax.cond(in_doubt.any(), lambda: run(iou)[0], lambda: found) if keep_best else found)
