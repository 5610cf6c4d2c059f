"""The plain form of `nms`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.rounding import widen
from jax_ops.detection.boxes.plain import corners, shared_and_union
from jax_ops.detection.nms import rank
from jax_ops.detection.nms.suppress import Rule, suppress, with_tile


def iou_rule(threshold: Array, eta: Array, *, max_output: int, tile: int, pixel_offset: bool) -> Rule:
    return Rule(partial(shared_and_union, offset=int(pixel_offset)), threshold, eta, max_output, tile)


@with_tile
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    eta: Array,
    score_threshold: Array | None,
    labels: Array | None,
    valid: Array | None,
    *,
    max_output: int,
    tile: int,
    pixel_offset: bool,
) -> list[Array]:
    if scores.shape[0] == 0 or max_output == 0:
        return [jnp.full(max_output, -1, np.int32), jnp.zeros((), np.int32)]
    keys = rank.above(rank.keys_of(widen(scores, eta.dtype)), score_threshold)
    keys, order = rank.sort(keys if valid is None else rank.only(valid, keys))
    places, count = suppress(
        corners(widen(rank.take(boxes, order), eta.dtype)),
        None if labels is None else rank.take(labels, order),
        keys != rank.dropped(keys),
        iou_rule(iou_threshold, eta, max_output=max_output, tile=tile, pixel_offset=pixel_offset),
    )
    return [jnp.where(places >= 0, rank.take(order, places), -1), count]
