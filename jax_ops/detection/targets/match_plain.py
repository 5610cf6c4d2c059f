"""The matching of csrc/detection/targets/match.h in `jax.numpy`.

A loop takes a few ground truths at a time. One pass over the boxes finds the top IoU of each, and a second each box's
best ground truth. The second is unrolled, because XLA would store the IoUs for a reduction over them.

An exactly rounded IoU costs about three times as much as one from XLA's own division. So the first pass only estimates
the tops, and the second estimates too if nobody reads its IoUs. In the rare batch where the last bits of an estimate
could decide a status or a match, both passes run again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.axes import in_parts
from jax_ops.core.plain import map_batch
from jax_ops.core.rounding import to_bits
from jax_ops.detection.boxes import rotated_plain
from jax_ops.detection.boxes.exact import positive_quotient
from jax_ops.detection.boxes.plain import Box, area, corners, shared_area

POSITIVE, NEGATIVE, IGNORED = np.int32(1), np.int32(0), np.int32(-1)

_NEAR = 1e-5  # to a top IoU
_GROUP = 16  # ground truths in one pass over the boxes; more would take longer to compile
_ESTIMATED_GROUP = 32  # the same for estimated IoUs; on a GPU, 16 are a little slower and 64 half as fast

Quotient = Callable[[Array, Array], Array]


class _Shapes(NamedTuple):
    numbers: Box  # the corners, or a `RotatedBox`
    areas: Array

    @classmethod
    def of(cls, boxes: Array, offset: int) -> "_Shapes":
        if boxes.shape[-1] == 5:
            rotated = rotated_plain.RotatedBox.of(boxes)
            return cls(rotated, rotated.area)
        return cls(corners(boxes), area(corners(boxes), offset))


def _shared_and_union(a: _Shapes, b: _Shapes, offset: int) -> tuple[Array, Array]:
    if isinstance(a.numbers, rotated_plain.RotatedBox):
        return rotated_plain.shared_and_union(a.numbers, b.numbers)
    shared = shared_area(a.numbers, b.numbers, offset)
    return shared, (a.areas + b.areas) - shared


def _estimated_quotient(a: Array, b: Array) -> Array:
    """`a / b` to within three units in the last place."""
    return a / b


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


def _find_tops(boxes: _Shapes, takes_part: Array, truths: _Shapes, offset: int, quotient: Quotient) -> Array:
    """Each ground truth's highest IoU. An estimate may be NaN, which puts the boxes that read it in doubt."""
    boxes, truths = lax.optimization_barrier((boxes, truths))  # or XLA would store the overlaps for the second pass
    shared, union = _shared_and_union(boxes, jax.tree.map(lambda x: x[:, None], truths), offset)
    zero, one = union.dtype.type(0), union.dtype.type(1)

    def higher(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.max(quotient(*a), quotient(*b)), jnp.asarray(one)

    # On the CPU, XLA stores the quotients unless the reducer divides, which takes twice the divisions.
    pairs = jnp.where(takes_part, shared, 0), jnp.where(takes_part, union, 1)
    tops: Array = lax.platform_dependent(
        *pairs,
        cpu=lambda *pairs: quotient(*lax.reduce(pairs, (zero, one), higher, (1,))),
        default=lambda *pairs: quotient(*pairs).max(1, initial=0),
    )
    return tops


def _meet(
    boxes: Array,
    takes_part: Array,
    truths: Array,
    is_truth: Array,
    offset: int,
    for_tops: Quotient | None,
    for_pairs: Quotient,
) -> tuple[Array, ...]:
    """Each box's two highest IoUs, the first ground truth with the highest (-1 if 0), and its least gap to a top."""
    count, dtype = truths.shape[0], boxes.dtype
    found = tuple(jnp.full(boxes.shape[0], x) for x in (*[dtype.type(0)] * 2, np.int32(-1), dtype.type(np.inf)))
    if count == 0:
        return found
    # A rotated pair alone has about as much arithmetic as a group, and an estimate far less than an exact quotient.
    most = 1 if boxes.shape[1] == 5 else _GROUP if for_pairs is positive_quotient else _ESTIMATED_GROUP
    size = -(-count // -(-count // most)) if isinstance(count, int) else most
    padded = jnp.where(in_parts(is_truth, 0, size)[..., None], in_parts(truths, 0, size), jnp.nan)
    shapes, groups = lax.optimization_barrier([_Shapes.of(x, offset) for x in (boxes, padded)])
    numbers = lax.iota(np.int32, padded.shape[0] * size).reshape(padded.shape[:2])

    def meet_one(found: tuple[Array, ...], truth: tuple[Any, ...]) -> tuple[tuple[Array, ...], None]:
        (best, second, nearest, gap), (shape, number, top) = found, truth
        iou = for_pairs(*_shared_and_union(shapes, shape, offset))
        iou = jnp.where(iou > 0, iou, 0)
        if top is not None:
            gap = jnp.where(iou > 0, jnp.minimum(gap, top - iou), gap)
        second = jnp.maximum(second, jnp.minimum(best, iou))
        return (jnp.maximum(best, iou), second, jnp.where(iou > best, number, nearest), gap), None

    def meet_group(found: tuple[Array, ...], group: tuple[_Shapes, Array]) -> tuple[tuple[Array, ...], None]:
        tops = for_tops and _find_tops(shapes, takes_part, group[0], offset, for_tops)
        return lax.scan(meet_one, found, (*group, tops), unroll=True)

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
    for_tops: Quotient | None,
    for_pairs: Quotient,
) -> tuple[list[Array], Array]:
    """Also returns whether an error in the estimates' last bits could change a status or a match."""
    takes_part = jnp.ones(boxes.shape[0], bool) if valid is None else valid
    if margin is not None:
        takes_part &= _is_inside(boxes, image_size, margin, offset)
    is_truth = jnp.ones(truths.shape[0], bool) if truth_valid is None else truth_valid
    if is_crowd is not None:
        is_truth &= ~is_crowd
    best, second, nearest, gap = _meet(boxes, takes_part, truths, is_truth, offset, for_tops, for_pairs)

    first_truth = jnp.where(is_truth, lax.iota(np.int32, truths.shape[0]), 2**30).min(initial=2**30)
    is_high, is_low = _compare(jnp.greater_equal, best, positive_iou), _compare(jnp.less, best, negative_iou)
    status = jnp.where(is_high | (gap < _NEAR), POSITIVE, jnp.where(is_low, NEGATIVE, IGNORED))
    status = jnp.where(takes_part, jnp.where(is_truth.any(), status, NEGATIVE), IGNORED)
    matched = jnp.where(status == POSITIVE, jnp.maximum(nearest, first_truth), -1)
    error = 4 * jnp.finfo(gap.dtype).eps
    in_doubt = ~is_high & ~(jnp.abs(gap - _NEAR) > error)
    if for_pairs is not positive_quotient:
        rivals = positive_iou, negative_iou, jnp.where(status == POSITIVE, second, -1)
        for rival, units in zip(rivals, (1, 1, 2), strict=True):
            in_doubt |= (best > 0) & (jnp.abs(best - rival) <= units * error * best)
    return [status, matched, jnp.where(takes_part, best, 0)], (takes_part & in_doubt).any()


def match_boxes(
    *operands: Any, batch_rank: int, keep_best: bool, pixel_offset: bool, with_iou: bool = True, **_: Any
) -> list[Array]:
    def run(for_tops: Quotient | None, for_pairs: Quotient) -> tuple[list[Array], Array]:
        match = partial(_match_image, offset=int(pixel_offset), for_tops=for_tops, for_pairs=for_pairs)
        found, in_doubt = map_batch(match, batch_rank, *operands)
        return found[: 2 + with_iou], in_doubt

    if not keep_best:
        return run(None, positive_quotient)[0]
    found, in_doubt = run(_estimated_quotient, positive_quotient if with_iou else _estimated_quotient)
    return list(lax.cond(in_doubt.any(), lambda: run(positive_quotient, positive_quotient)[0], lambda: found))
