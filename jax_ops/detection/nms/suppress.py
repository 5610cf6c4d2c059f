"""Greedy suppression for the plain forms, by the rule of csrc/detection/nms/suppress.h.

Strategy: rounds. Each settles the best `tile` candidates left among themselves, and the next first strikes out all that
the newly kept ones suppress. While `eta` can still lower a threshold, or with a limit for each label, boxes are
kept one at a time instead.
Bound: candidates x tile pairs a round. A tile has a fixed largest size, so memory is linear.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.plain import Form, for_each_item
from jax_ops.detection.nms.rank import take

# A list of numbers, such as a box's corners. Each is an array that broadcasts against those of another shape.
Shape = Sequence[Array]

_LEAST_TILE, _MOST_TILE = 64, 1024
_MOST_PAIRS = 1 << 25  # in the tiles of a whole batch
_SWEEPS = 4  # between two tests for the fixed point, each of which makes a GPU wait for its host


@dataclass(frozen=True)
class Rule:
    """A candidate is dropped when its overlap with a kept one of its label exceeds that label's threshold."""

    exceeds: Callable[[Shape, Shape, Array], Array]  # of the kept one, the other and a threshold
    threshold: Array
    max_output: int
    tile: int
    # With these, boxes may have to be kept one at a time.
    overlap: Callable[[Shape, Shape], Array] | None = None
    eta: Array | float = 1
    max_per_label: int | None = None  # at least 1
    across_labels: bool = False  # whether labels count only for that limit


class _Candidates(NamedTuple):
    shape: Shape
    label: Array | None
    threshold: Array  # that of its label

    def at(self, places: Array) -> "_Candidates":
        return _Candidates(*jax.tree.map(lambda x: take(x, places), self))

    def as_column(self) -> "_Candidates":
        return _Candidates(*jax.tree.map(lambda x: x[:, None], self))


class _Progress(NamedTuple):
    left: Array  # whether each candidate is still to be decided
    kept: Array  # places, padded with -1
    total: Array  # may pass the length of `kept`

    def unfinished(self) -> Array:
        return self.left.any() & (self.total < self.kept.shape[0])


def with_tile(form: Form) -> Form:
    """As `for_each_item`, and gives `form` the `tile` that suits `max_output` and the size of the batch."""

    def batched(*operands: Array | None, batch_rank: int, max_output: int, **params: Any) -> Sequence[Array]:
        batch = jnp.broadcast_shapes(*(x.shape[:batch_rank] for x in operands if x is not None))
        items, tile = math.prod(n for n in batch if _is_static(n)), _MOST_TILE
        wanted = 16 * max_output if _is_static(max_output) else tile
        while tile > _LEAST_TILE and (tile > wanted or items * tile**2 > _MOST_PAIRS):
            tile //= 2
        return for_each_item(form)(*operands, batch_rank=batch_rank, max_output=max_output, tile=tile, **params)

    return batched


def suppress(shapes: Shape, labels: Array | None, live: Array, rule: Rule) -> tuple[Array, Array]:
    """The places of the kept candidates, padded with -1, and their number.

    The candidates come best first, and only those that are `live` take part. Neither they nor the result are empty.
    """
    n = live.shape[0]
    if _is_static(n) and n % 8192 == 0:  # JAX 0.11 did not finish compiling such rounds on 8,192 boxes for an H100
        shapes, labels, live = jax.tree.map(lambda x: jnp.pad(x, (0, 1)), (shapes, labels, live))
    # Without the barriers in this file, XLA would gather and decode a box again for each of its pairs.
    candidates = lax.optimization_barrier(_Candidates(shapes, labels, jnp.broadcast_to(rule.threshold, live.shape)))
    progress = _Progress(live, jnp.full(rule.max_output, -1, np.int32), jnp.zeros((), np.int32))
    if rule.overlap is not None:
        candidates, progress = _one_at_a_time(candidates, progress, rule)
    if rule.max_per_label is None:
        progress = _in_rounds(candidates, progress, rule)
    return progress.kept, jnp.minimum(progress.total, progress.kept.shape[0])


def _one_at_a_time(candidates: _Candidates, progress: _Progress, rule: Rule) -> tuple[_Candidates, _Progress]:
    """Keeps one box a step. A threshold never rises, so a candidate can be dropped as soon as it is over its own."""
    # With each candidate's threshold, its largest overlap with a kept rival, and how many its label has kept.
    State = tuple[_Progress, Array, Array, Array]
    places = _places(progress.left)

    def goes_on(state: State) -> Array:
        progress, threshold, *_ = state
        if rule.max_per_label is not None:
            return progress.unfinished()
        return (rule.eta < 1) & progress._replace(left=progress.left & (threshold > 0.5)).unfinished()

    def keep_best(state: State) -> State:
        assert rule.overlap is not None
        (left, kept, total), threshold, largest, of_label = state
        place = lax.argmax(left, 0, np.int32)
        best = candidates.at(place)
        alike = _are_alike(candidates, best)
        rival = rule.across_labels or alike
        largest = jnp.where(rival, jnp.maximum(largest, rule.overlap(best.shape, candidates.shape)), largest)
        threshold = jnp.where(rival & (rule.eta < 1) & (threshold > 0.5), threshold * rule.eta, threshold)
        left &= (places > place) & ~(largest > threshold)
        if rule.max_per_label is not None:
            of_label += alike
            left &= of_label < rule.max_per_label
        return _Progress(left, jnp.where(_places(kept) == total, place, kept), total + 1), threshold, largest, of_label

    start = progress, candidates.threshold, jnp.full_like(candidates.threshold, -jnp.inf), jnp.zeros_like(places)
    progress, threshold, *_ = lax.while_loop(goes_on, keep_best, start)
    return candidates._replace(threshold=threshold), progress


def _in_rounds(candidates: _Candidates, progress: _Progress, rule: Rule) -> _Progress:
    State = tuple[_Progress, _Candidates, Array]  # with the last round's tile, and which of it were kept
    places, n = _places(progress.left), progress.left.shape[0]

    def settle(progress: _Progress, tile: _Candidates, chosen: Array, live: Array) -> State:
        won = _survivors(tile, live, rule)
        left, kept = progress.left & (places > chosen.max()), _append(progress.kept, progress.total, chosen, won)
        return _Progress(left, kept, progress.total + won.sum(dtype=np.int32)), tile, won

    def settle_next(progress: _Progress) -> State:
        chosen = _append(jnp.full(rule.tile, -1, np.int32), 0, places, progress.left)
        return settle(progress, lax.optimization_barrier(candidates.at(chosen)), chosen, chosen >= 0)

    def next_round(state: State) -> State:
        progress, tile, won = state
        struck = (_suppresses(tile, candidates.as_column(), rule) & won).any(1)
        return settle_next(progress._replace(left=progress.left & ~struck))

    if _is_static(n) and n <= rule.tile:
        return settle(progress, candidates, places, progress.left)[0]
    # The first round is outside the loop, so that no striking is done before it or after the last.
    return lax.while_loop(lambda state: state[0].unfinished(), next_round, settle_next(progress))[0]


def _survivors(tile: _Candidates, live: Array, rule: Rule) -> Array:
    """Repeats "kept unless a kept box suppresses it" until nothing changes. Each sweep settles at least one more."""
    earlier = _places(live) < _places(live)[:, None]
    suppressed_by = lax.optimization_barrier(_suppresses(tile, tile.as_column(), rule) & earlier)

    def sweeps(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = state[0]
        for _ in range(_SWEEPS):
            before, kept = kept, live & ~(suppressed_by & kept).any(1)
        return kept, (kept != before).any()

    return lax.while_loop(lambda state: state[1], sweeps, (live, jnp.array(True)))[0]


def _suppresses(kept: _Candidates, other: _Candidates, rule: Rule) -> Array:
    return rule.exceeds(kept.shape, other.shape, other.threshold) & _are_alike(kept, other)


def _are_alike(a: _Candidates, b: _Candidates) -> Array | bool:
    return True if a.label is None else a.label == b.label


def _append(listed: Array, length: Array | int, values: Array, chosen: Array) -> Array:
    """Writes the chosen values after the first `length` of `listed`, as far as there is room."""
    slots = jnp.where(chosen, length + jnp.cumsum(chosen, dtype=np.int32) - 1, listed.shape[0])
    return listed.at[slots].set(values, mode="drop")


def _places(x: Array) -> Array:
    return lax.iota(np.int32, x.shape[0])


def _is_static(size: Any) -> bool:
    return not jax.export.is_symbolic_dim(size)
