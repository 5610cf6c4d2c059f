"""The plain form of `soft_nms`, for one image. It takes the steps of csrc/detection/nms/soft_nms.h."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core import exp_log
from jax_ops.core.rounding import divide, positive_normal, to_bits
from jax_ops.detection.boxes import plain
from jax_ops.detection.nms import rank

_STEPS = 128  # at most, between tests of whether any candidate is left, for each of which a GPU waits on the host
_UNROLL = 10  # steps for each launch from the host; more would take longer to compile

_State = tuple[Array, Array, Array, Array]  # the next row, the current scores, and the kept scores and indices


def soft_nms(
    boxes: Array,
    scores: Array,
    sigma: Array,
    iou_threshold: Array,
    score_threshold: Array,
    labels: Array | None,
    valid: Array | None,
    *,
    max_output: int,
    gaussian: bool,
    pixel_offset: bool,
) -> list[Array]:
    dtype = sigma.dtype
    # One more box, which takes no part, stands in for the padding.
    boxes, scores = jnp.pad(boxes.astype(dtype), ((0, 1), (0, 0))), jnp.pad(scores.astype(dtype), (0, 1))
    classes = jnp.zeros(scores.shape, np.int32) if labels is None else jnp.pad(labels, (0, 1))
    rows = jnp.arange(max_output, dtype=np.int32)  # the last steps may run past them
    corners, places = plain.corners(boxes), jnp.arange(scores.shape[0], dtype=np.int32)

    def unless_dropped(scores: Array) -> Array:
        return jnp.where(scores > score_threshold, positive_normal(scores), 0)

    def step(_: Array, state: _State) -> _State:
        row, scores, kept_scores, indices = state
        top, best = lax.reduce((scores, places), (jnp.zeros((), dtype), jnp.int32(2**31 - 1)), _better, [0])
        iou = plain.iou(plain.corners(rank.take(boxes, best)), corners, int(pixel_offset))
        factor = _bell(iou, sigma) if gaussian else 1 - iou
        decays = rank.above(rank.keys_of(iou), iou_threshold) != rank.dropped(to_bits(iou))
        if labels is not None:
            decays &= classes == rank.take(classes, best)
        return (
            row + 1,
            jnp.where(places == best, 0, jnp.where(decays, unless_dropped(scores * factor), scores)),
            jnp.where(rows == row, top, kept_scores),
            jnp.where(rows == row, best, indices),
        )

    scores = unless_dropped(scores if valid is None else jnp.where(jnp.pad(valid, (0, 1)), scores, 0))
    start = jnp.int32(0), scores, jnp.zeros(max_output, dtype), jnp.zeros(max_output, np.int32)
    kept_scores, indices = _repeat(step, start, max_output)[2:]
    real = kept_scores > 0
    return [
        rank.take(boxes, jnp.where(real, indices, places[-1])),
        kept_scores,
        jnp.where(real, rank.take(classes, indices), -1),
        jnp.where(real, indices, -1),
        real.sum(dtype=np.int32),
    ]


def _repeat(step: Callable[[Array, _State], _State], state: _State, count: int) -> _State:
    """Takes at least `count` steps, unless no candidate is left."""
    if not isinstance(count, int):
        steps = _UNROLL
    elif count <= _STEPS:
        state = lax.fori_loop(0, count, step, state, unroll=_UNROLL)
        return state
    else:
        steps = math.ceil(count / math.ceil(count / _STEPS))  # even shares, so that few run past the last row
    return lax.while_loop(
        lambda state: (state[0] < count) & (state[1] > 0).any(),
        lambda state: lax.fori_loop(0, steps, step, state, unroll=_UNROLL),
        state,
    )


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two scores, each with its place."""
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])


def _bell(iou: Array, sigma: Array) -> Array:
    return jnp.where(sigma > 0, positive_normal(exp_log.exp(divide(-(iou * iou), sigma))), 0)
