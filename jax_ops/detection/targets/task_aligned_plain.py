"""The plain form of `task_aligned_assign`, for one image.

A loop takes the truths that are not padding, a few at a time, against all the points. Each point remembers the number
of claims on it, a claimant, and the truth that it overlaps most.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.checks import Checks
from jax_ops.core.rounding import divide
from jax_ops.detection.boxes import plain
from jax_ops.detection.nms import rank
from jax_ops.detection.targets.alignment import alignment, aspect_angle, positive_overlap

_check = Checks("task_aligned_assign")
_CHUNK = 32  # truths at a time


class _Pairs(NamedTuple):
    """A truth for each point, and their measures."""

    truth: Array
    overlap: Array
    alignment: Array

    def where(self, mask: Array, other: "_Pairs") -> "_Pairs":
        return _Pairs(*(jnp.where(mask, x, y) for x, y in zip(self, other, strict=True)))


class _State(NamedTuple):
    done: Array  # the number of truths
    claims: Array
    claimant: _Pairs
    nearest: _Pairs


def assign(
    scores: Array,
    boxes: Array,
    points: Array,
    gt_boxes: Array,
    gt_labels: Array,
    min_size: Array,
    gt_valid: Array | None,
    *,
    top_k: int,
    final_top_k: int,
    kind: str,
    **options: Any,
) -> list[Array]:
    (num_points, classes), num_truths, dtype = map(_check.static, scores.shape), gt_boxes.shape[0], points.dtype
    nothing = _Pairs(jnp.full(num_points, -1, np.int32), *[jnp.zeros(num_points, dtype)] * 2)
    if 0 in (num_points, classes, _check.static(num_truths), top_k):
        return [nothing.truth, nothing.truth, nothing.alignment]

    truths, predictions = plain.corners(gt_boxes), plain.corners(boxes.astype(dtype))
    width, height = plain.sides(truths, 0)
    real = (gt_labels >= 0) & (gt_labels < classes) & (width > 0) & (height > 0) & (width * height < np.inf)
    real = real if gt_valid is None else real & gt_valid
    count, chunk = real.sum(dtype=np.int32), min(_CHUNK, num_truths)
    order = rank.sort((~real).astype(np.int32))[1]
    # As keys, subnormal coordinates keep their order. Keys fall as coordinates rise.
    regions, (x, y) = rank.keys_of(_grown(gt_boxes, min_size)), plain.corners(rank.keys_of(points))
    truth_angles, angles, by_class = aspect_angle(truths), aspect_angle(predictions), scores.T
    indices = jnp.arange(num_points, dtype=np.int32)

    def meet(state: _State) -> _State:
        places = state.done + jnp.arange(chunk, dtype=np.int32)
        chosen = rank.take(order, places)
        x1, y1, x2, y2 = plain.corners(rank.take(regions, chosen)[:, None])
        inside = (places < count)[:, None] & (x < x1) & (x > x2) & (y < y1) & (y > y2)
        truth, angle = plain.corners(rank.take(gt_boxes, chosen)[:, None]), rank.take(truth_angles, chosen)[:, None]
        overlap = jnp.where(inside, positive_overlap(truth, angle, predictions, angles, kind), 0)
        aligned = alignment(rank.take(by_class, rank.take(gt_labels, chosen)).astype(dtype), overlap, **options)
        overlap, aligned = lax.optimization_barrier((overlap, aligned))  # or each reader would compute them again

        keys = rank.keys_of(aligned)
        last_key, last = (x[:, -1:] for x in jax.vmap(lambda row: rank.top_k(row, top_k))(keys))
        claimed = (aligned > 0) & ((keys < last_key) | ((keys == last_key) & (indices <= last)))

        def first_by(measure: Array) -> _Pairs:
            row = lax.argmax(measure, 0, np.int32)
            measures = (jnp.take_along_axis(x, row[None], 0, mode="clip")[0] for x in (overlap, aligned))
            return _Pairs(rank.take(chosen, row), *measures)

        claims, nearest = claimed.sum(0, np.int32), first_by(overlap)
        return _State(
            state.done + chunk,
            state.claims + claims,
            first_by(claimed).where(claims > 0, state.claimant),
            nearest.where(nearest.overlap > state.nearest.overlap, state.nearest),
        )

    start = _State(jnp.int32(0), jnp.zeros(num_points, np.int32), nothing, nothing)
    end = lax.while_loop(lambda state: state.done < count, meet, start)
    pairs = end.nearest.where(end.claims > 1, end.claimant)
    if final_top_k >= 0:
        pairs = pairs.where(_ranks(pairs) < final_top_k, nothing)
    labels = jnp.where(pairs.truth < 0, -1, rank.take(gt_labels, pairs.truth))
    return [pairs.truth, labels, _normalized(pairs, num_truths)]


def _grown(boxes: Array, min_size: Array) -> Array:
    low, high = boxes[:, :2], boxes[:, 2:]
    centre, short = low + (high - low) / 2, high - low < min_size
    return jnp.hstack([jnp.where(short, centre - min_size / 2, low), jnp.where(short, centre + min_size / 2, high)])


def _ranks(pairs: _Pairs) -> Array:
    """Each point's rank by alignment among those of its truth."""
    places = jnp.arange(len(pairs.truth), dtype=np.int32)
    truths, _, points = lax.sort((pairs.truth, rank.keys_of(pairs.alignment), places), num_keys=2, is_stable=True)
    starts = lax.cummax(jnp.where(truths != jnp.roll(truths, 1), places, 0))
    return jnp.zeros_like(places).at[points].set(places - starts, unique_indices=True)


def _normalized(pairs: _Pairs, num_truths: int) -> Array:
    owner = jnp.where(pairs.truth < 0, num_truths, pairs.truth)
    best_overlap, best_alignment = (
        rank.take(jnp.zeros(num_truths, x.dtype).at[owner].max(x, mode="drop"), owner) for x in pairs[1:]
    )
    return divide(pairs.alignment * best_overlap, best_alignment + 1e-9)
