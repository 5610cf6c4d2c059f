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
from jax_ops.detection.nms import rank
from jax_ops.detection.targets.alignment import RotatedTargets, UprightTargets, alignment, score_factor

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
    claimant: _Pairs  # which counts only where there is one claim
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
    rotated: bool,
    alpha: float,
    beta: float,
    from_logits: bool,
) -> list[Array]:
    (num_points, classes), num_truths, dtype = map(_check.static, scores.shape), gt_boxes.shape[0], points.dtype
    nothing = _Pairs(jnp.full(num_points, -1, np.int32), *[jnp.zeros(num_points, dtype)] * 2)
    if 0 in (num_points, classes, _check.static(num_truths), top_k):
        return [nothing.truth, nothing.truth, nothing.alignment]

    targets: Any = RotatedTargets if rotated else UprightTargets
    truths, predictions = targets.of(gt_boxes), targets.of(boxes.astype(dtype))
    real = (gt_labels >= 0) & (gt_labels < classes) & truths.is_real()
    real = real if gt_valid is None else real & gt_valid
    count, chunk = real.sum(dtype=np.int32), min(_CHUNK, num_truths)
    order = rank.sort((~real).astype(np.int32))[1]
    x, y = jnp.unstack(points, axis=-1)
    by_class = lax.optimization_barrier(score_factor(scores.T.astype(dtype), alpha, from_logits))

    def meet(state: _State) -> _State:
        places = state.done + jnp.arange(chunk, dtype=np.int32)
        chosen = rank.take(order, places)
        some = jax.tree.map(lambda field: rank.take(field, chosen)[:, None], truths)
        inside = (places < count)[:, None] & some.holds(x, y, min_size)
        overlap = jnp.where(inside, some.overlap(predictions, kind), 0)
        aligned = alignment(rank.take(by_class, rank.take(gt_labels, chosen)), overlap, beta)
        overlap, aligned = lax.optimization_barrier((overlap, aligned))  # or each reader would compute them again

        def pairs_at(row: Array, point: Array) -> _Pairs:
            return _Pairs(rank.take(chosen, row), *(x.at[row, point].get(mode="clip") for x in (overlap, aligned)))

        picks = jax.vmap(lambda row: rank.top_k_of_each([row], top_k, rank.keys_of)[1][0])(aligned)
        picked = pairs_at(lax.broadcasted_iota(np.int32, picks.shape, 0), picks)
        claimed = jnp.where(picked.alignment > 0, picks, num_points)
        nearest = pairs_at(lax.argmax(overlap, 0, np.int32), jnp.arange(num_points, dtype=np.int32))
        return _State(
            state.done + chunk,
            state.claims.at[claimed].add(1, mode="drop"),
            jax.tree.map(lambda old, new: old.at[claimed].set(new, mode="drop"), state.claimant, picked),
            nearest.where(nearest.overlap > state.nearest.overlap, state.nearest),
        )

    start = _State(jnp.int32(0), jnp.zeros(num_points, np.int32), nothing, nothing)
    end = lax.while_loop(lambda state: state.done < count, meet, start)
    pairs = end.nearest.where(end.claims > 1, end.claimant)
    if final_top_k >= 0:
        pairs = pairs.where(_ranks(pairs) < final_top_k, nothing)
    labels = jnp.where(pairs.truth < 0, -1, rank.take(gt_labels, pairs.truth))
    return [pairs.truth, labels, _normalized(pairs, num_truths)]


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
