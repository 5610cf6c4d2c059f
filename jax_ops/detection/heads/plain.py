"""The plain forms of the three head ops, which take the steps of csrc/detection/heads/head.h.

A pair is a box and a class. Its number is `box * classes + class`, with boxes counted through the levels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core import exp_log
from jax_ops.core.rounding import divide, multiply, widen
from jax_ops.detection.boxes.plain import corners, sides
from jax_ops.detection.heads.levels import MAX_LEVELS
from jax_ops.detection.nms import rank
from jax_ops.detection.nms.plain import iou_rule, shapes_of
from jax_ops.detection.nms.suppress import Rule, suppress, with_tile

# Gives some pairs' boxes, the groups within which they suppress each other, and whether they are large enough.
Describe = Callable[[Array], tuple[Array, Array | None, Array | bool]]

_MOST_WAVES = 128  # each wave reads all the scores again


class _Kept(NamedTuple):
    """Best first. The padding has dropped keys, and anything in its pairs and boxes."""

    keys: Array
    pairs: Array
    boxes: Array
    total: Array

    @classmethod
    def none(cls, rule: Rule, columns: int = 4) -> "_Kept":
        size, dtype = rule.max_output, rule.threshold.dtype
        keys = rank.keys_of(jnp.full(size, jnp.nan, dtype))
        return cls(keys, jnp.zeros(size, np.int32), jnp.zeros((size, columns), dtype), jnp.zeros((), np.int32))

    def results(self, classes: int, from_logits: bool) -> list[Array]:
        real, scores = self.keys != rank.dropped(self.keys), rank.scores_of(self.keys)
        indices, labels = (jnp.where(real, x, -1) for x in jnp.divmod(self.pairs, max(classes, 1)))
        scores = jnp.where(real, exp_log.sigmoid(scores) if from_logits else scores, 0)
        return [jnp.where(real[:, None], self.boxes, 0), scores, labels, indices, self.total]


@with_tile
def multiclass_nms(
    scores: Array,
    boxes: Array,
    iou_threshold: Array,
    eta: Array,
    score_threshold: Array | None,
    valid: Array | None,
    *,
    top_k: int,
    top_k_per_class: int,
    max_per_class: int,
    background_class: int,
    best_class_only: bool,
    class_agnostic: bool,
    from_logits: bool,
    **options: Any,
) -> list[Array]:
    (n, classes), rule = scores.shape, iou_rule(iou_threshold, eta, **options)
    if 0 in (scores.size, top_k, top_k_per_class, max_per_class, rule.max_output):
        return _Kept.none(rule, boxes.shape[1]).results(classes, from_logits=False)
    if max_per_class > 0:
        rule = replace(rule, max_per_label=max_per_class, across_labels=class_agnostic)

    keys = rank.above(rank.keys_of(widen(scores, eta.dtype)), _least_score(score_threshold, from_logits))
    if valid is not None:
        keys = rank.only(valid[:, None], keys)
    if background_class >= 0:
        keys = rank.only(jnp.arange(classes) != background_class, keys)
    if best_class_only:
        keys = rank.only(jnp.arange(classes) == keys.argmin(1, keepdims=True), keys)
    if top_k_per_class >= 0:
        best, rows = jax.vmap(lambda column: rank.top_k(column, top_k_per_class), 1)(keys)
        keys = rank.only(~rank.comes_after(keys, jnp.arange(n)[:, None], best[:, -1], rows[:, -1]), keys)

    def describe(pairs: Array) -> tuple[Array, Array | None, bool]:
        rows, labels = jnp.divmod(pairs, classes)
        found = rank.take(boxes, rows if len(boxes) == n else pairs)
        return widen(found, eta.dtype), None if class_agnostic and max_per_class < 0 else labels, True

    return _keep_in_waves(keys.ravel(), top_k, describe, rule, boxes.shape[1]).results(classes, from_logits)


@with_tile
def retinanet_detection_output(*operands: Any, from_logits: bool, **options: Any) -> list[Array]:
    *shared, image_scale, score_threshold = operands
    least = _least_score(score_threshold, from_logits)
    return _anchored(shared, image_scale=image_scale, least_scores=least, from_logits=from_logits, **options)


@with_tile
def generate_proposals(*operands: Any, **options: Any) -> list[Array]:
    *shared, min_size = operands
    return _anchored(shared, min_size=min_size, by_level=True, **options)


def _anchored(
    operands: Sequence[Any],
    *,
    top_k: int,
    image_scale: Array | None = None,
    least_scores: Array | None = None,
    min_size: Array | None = None,
    from_logits: bool = False,
    by_level: bool = False,
    **options: Any,
) -> list[Array]:
    iou_threshold, eta, image_size, weights, max_log_scale = operands[3 * MAX_LEVELS :]
    rule, dtype, offset = iou_rule(iou_threshold, eta, **options), eta.dtype, int(options["pixel_offset"])
    classes = 1 if by_level else operands[0].shape[1]
    levels = [i for i, x in enumerate(operands[:MAX_LEVELS]) if x is not None and x.size > 0]
    if 0 in (len(levels), top_k, rule.max_output):
        return _Kept.none(rule).results(classes, from_logits=False)

    scores = [operands[i].ravel() for i in levels]
    starts = np.cumsum([0, *map(len, scores[:-1])], dtype=np.int32)
    deltas, anchors = (
        jnp.concatenate([widen(operands[first + i], dtype) for i in levels]) for first in (MAX_LEVELS, 2 * MAX_LEVELS)
    )

    def describe(pairs: Array) -> tuple[Array, Array, Array | bool]:
        rows, labels = jnp.divmod(pairs, classes)
        boxes = _decode(rank.take(deltas, rows), rank.take(anchors, rows), weights, max_log_scale, offset)
        boxes = _fit_to_image(boxes, image_size, image_scale, offset)
        width, height = sides(corners(boxes), offset)
        groups = (pairs[:, None] >= starts).sum(1, dtype=np.int32) if by_level else labels
        return boxes, groups, True if min_size is None else (width >= min_size) & (height >= min_size)

    def to_keys(scores: Array) -> Array:
        return rank.keys_of(widen(scores, dtype))

    def passing(keys: Sequence[Array]) -> Array:
        least = [None if least_scores is None else least_scores[i] for i in levels]
        return jnp.concatenate([*map(rank.above, keys, least)])

    if top_k < 0:
        return _keep_in_waves(passing([*map(to_keys, scores)]), -1, describe, rule).results(classes, from_logits)
    best, places = rank.top_k_of_each(scores, top_k, to_keys)
    keys, order = rank.sort(passing(jnp.unstack(best)))
    pairs = rank.take((places + starts[:, None]).ravel(), order)
    size = sum(min(len(x), top_k) for x in scores)  # the rest only pad the short levels
    return _keep(keys[:size], pairs[:size], describe, rule).results(classes, from_logits)


def _least_score(threshold: Array | None, from_logits: bool) -> Array | None:
    """What a score must exceed."""
    if threshold is None or not from_logits:
        return threshold
    chance = jnp.clip(threshold, 0, 1)
    logit: Array = lax.optimization_barrier(exp_log.log(divide(chance, 1 - chance)))  # once, not for each score
    return logit


def _decode(deltas: Array, anchors: Array, weights: Array, max_log_scale: Array | None, offset: int) -> Array:
    """As csrc/detection/boxes/coder.h, to the last bit, which `decode_boxes` is not."""
    shift, log_scale = jnp.split(divide(deltas, weights), 2, axis=1)
    if max_log_scale is not None:
        log_scale = jnp.where(log_scale > max_log_scale, max_log_scale, log_scale)
    length = jnp.stack(sides(corners(anchors), offset), axis=1)
    centre = multiply(shift, length) + (anchors[:, :2] + length / 2)
    half = multiply(exp_log.exp(log_scale), length) / 2
    return jnp.concatenate([centre - half, centre + half - offset], axis=1)


def _fit_to_image(boxes: Array, size: Array, scale: Array | None, offset: int) -> Array:
    if scale is not None:
        boxes, size = divide(boxes, scale), lax.round(divide(size, scale))  # halves away from zero
    edges = jnp.tile(size[::-1] - offset if offset else size[::-1], 2)
    boxes = jnp.where(boxes > edges, edges, boxes)
    return jnp.where(boxes < 0, 0, boxes)


def _keep(keys: Array, pairs: Array, describe: Describe, rule: Rule) -> _Kept:
    """Suppresses among pairs that come best first, with dropped ones anywhere."""
    boxes, groups, large_enough = describe(pairs)
    places, total = suppress(shapes_of(boxes), groups, (keys != rank.dropped(keys)) & large_enough, rule)
    keys, pairs, boxes = (rank.take(x, places) for x in (keys, pairs, boxes))
    return _Kept(rank.only(places >= 0, keys), pairs, boxes, total)


def _keep_in_waves(keys: Array, top_k: int, describe: Describe, rule: Rule, columns: int = 4) -> _Kept:
    """Takes the best pairs, up to `top_k` unless that is -1, a wave at a time until the result is full.

    A wave starts with the boxes kept so far, which are kept again, so suppression needs no memory of earlier waves.
    """
    State = tuple[_Kept, Array, Array, Array]  # with the key and the pair that were taken last, and how many were
    budget = len(keys) if top_k < 0 else top_k
    size = max(12 * rule.max_output, 1800, len(keys) // _MOST_WAVES)  # the first two fill most detectors' results
    if budget <= size:
        return _keep(*rank.top_k(keys, budget), describe, rule)

    def goes_on(state: State) -> Array:
        kept, last_key, _, taken = state
        return (kept.total < rule.max_output) & (last_key != rank.dropped(keys)) & (taken < budget)

    def wave(state: State) -> State:
        kept, last_key, last_pair, taken = state
        later = rank.comes_after(keys, jnp.arange(len(keys), dtype=np.int32), last_key, last_pair)
        best, pairs = rank.top_k(rank.only(later, keys), size)
        best = rank.only(jnp.arange(size) < budget - taken, best)
        kept = _keep(jnp.concatenate([kept.keys, best]), jnp.concatenate([kept.pairs, pairs]), describe, rule)
        return kept, best[-1], pairs[-1], taken + size

    zero = jnp.zeros((), np.int32)
    start = _Kept.none(rule, columns), jnp.array(~rank.dropped(keys), keys.dtype), zero, zero
    return lax.while_loop(goes_on, wave, start)[0]
