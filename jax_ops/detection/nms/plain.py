"""The plain forms of `nms` and `nms_from_iou`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.rounding import widen
from jax_ops.detection.boxes import plain, rotated_plain
from jax_ops.detection.boxes.exact import positive_quotient, quotient_exceeds
from jax_ops.detection.nms import rank
from jax_ops.detection.nms.suppress import Rule, Shape, suppress, with_tile


def iou_rule(
    threshold: Array, eta: Array, *, max_output: int, tile: int, pixel_offset: bool, rotated: bool = False
) -> Rule:
    def areas(kept: Shape, other: Shape) -> tuple[Array, Array]:
        if rotated:
            return rotated_plain.shared_and_union(kept, other)
        return plain.shared_and_union(other, kept, int(pixel_offset))

    def exceeds(kept: Shape, other: Shape, threshold: Array) -> Array:
        return quotient_exceeds(*areas(kept, other), threshold)

    return Rule(exceeds, threshold, max_output, tile, lambda *pair: positive_quotient(*areas(*pair)), eta)


def shapes_of(boxes: Array) -> Shape:
    """For an `iou_rule`."""
    return rotated_plain.RotatedBox.of(boxes) if boxes.shape[-1] == 5 else plain.corners(boxes)


@with_tile
def nms(boxes: Array, scores: Array, threshold: Array, eta: Array, *masks: Any, **options: Any) -> list[Array]:
    rule = iou_rule(threshold, eta, **options)
    return _select(lambda order: shapes_of(widen(rank.take(boxes, order), eta.dtype)), rule, scores, *masks)


@with_tile
def nms_from_iou(iou: Array, scores: Array, threshold: Array, _: None, *masks: Any, **options: Any) -> list[Array]:
    def exceeds(kept: Shape, other: Shape, threshold: Array) -> Array:
        keys = rank.keys_of(widen(iou.at[kept[0], other[0]].get(mode="promise_in_bounds"), threshold.dtype))
        return rank.above(keys, threshold) != rank.dropped(keys)

    return _select(lambda order: [order], Rule(exceeds, threshold, **options), scores, *masks)


def _select(
    shapes: Callable[[Array], Sequence[Array]],
    rule: Rule,
    scores: Array,
    score_threshold: Array | None,
    labels: Array | None,
    valid: Array | None,
) -> list[Array]:
    if scores.shape[0] == 0 or rule.max_output == 0:
        return [jnp.full(rule.max_output, -1, np.int32), jnp.zeros((), np.int32)]
    keys = rank.above(rank.keys_of(widen(scores, rule.threshold.dtype)), score_threshold)
    keys, order = rank.sort(keys if valid is None else rank.only(valid, keys))
    labels = None if labels is None else rank.take(labels, order)
    places, count = suppress(shapes(order), labels, keys != rank.dropped(keys), rule)
    return [jnp.where(places >= 0, rank.take(order, places), -1), count]
