"""A region proposal network's training targets: matching and sampling in one kernel call, then encoding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.gather import take_distinct
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Padded
from jax_ops.core.results import result_class
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.boxes.coder import Numbers, encode_boxes
from jax_ops.detection.heads.levels import as_levels
from jax_ops.detection.take import take_valid
from jax_ops.detection.targets import match_plain, sample_plain
from jax_ops.detection.targets.match import MATCH_RANKS, match_batch, match_operands, match_scratch_bytes
from jax_ops.detection.targets.sample import SAMPLE_RANKS, Samples, as_fraction, sample_operands, sample_shapes

_check = BoxChecks("rpn_target_assign")


@result_class
class AnchorSamples(Padded):
    """The sampled positives by rising index, then the negatives likewise. Rows from `count` on are padding.

    Attributes:
        indices: int32 `[..., S]`, each sample's anchor, or -1.
        status: int32 `[..., S]`: 1 for positive, 0 for negative, -1 for padding.
        matched: int32 `[..., S]`, a positive's ground truth, and -1 elsewhere.
        box_targets: `[..., S, 4]`, a positive's deltas, and 0 elsewhere; float64 if an input is, else float32.
        count: int32 `[...]`.
    """

    indices: Array
    status: Array
    matched: Array
    box_targets: Array
    count: Array

    _COLUMNS = ("indices", "status", "matched", "box_targets")


def rpn_target_assign(
    anchors: ArrayLike | Sequence[ArrayLike],
    gt_boxes: ArrayLike,
    image_size: Numbers,
    *,
    key: Array | None,
    gt_valid: ArrayLike | None = None,
    is_crowd: ArrayLike | None = None,
    num_samples: int = 256,
    positive_fraction: ArrayLike = 0.5,
    positive_iou: ArrayLike = 0.7,
    negative_iou: ArrayLike = 0.3,
    straddle_threshold: ArrayLike | None = None,
    weights: Numbers = (1, 1, 1, 1),
    pixel_offset: bool = False,
) -> AnchorSamples:
    """Picks the anchors that a region proposal network trains on, and what each should predict.

    It equals `match_boxes` with `keep_best=True`, `sample_matches` with the same key, and `encode_boxes` on the
    positives. The selection is a constant under `jax.grad`; `box_targets` has the gradients of `encode_boxes`.

    Args:
        anchors: `[A, 4]` or `[..., A, 4]`, or a list of such levels, which are numbered on from each other.
        gt_boxes: `[..., G, 4]`, in the anchors' coordinates.
        image_size: `(height, width)`, as `[2]` or `[..., 2]`. Only `straddle_threshold` uses it.
        key: One key, or keys of shape `[...]`, or `None` for the lowest indices; as in `sample_matches`.
        gt_valid: bool `[..., G]`. Other ground truths may hold anything, and take no part.
        is_crowd: bool `[..., G]`. These take no part either, so anchors on them can be negatives.
        num_samples: The static length `S` of the result.
        positive_fraction: The most of `S` that may be positive. Like the thresholds, it may be traced, and may have
            shape `[...]`.
        positive_iou: An anchor is positive from this IoU up, or if it is some ground truth's best.
        negative_iou: Any other is negative below this IoU.
        straddle_threshold: Anchors that reach further than this out of the image take no part. `None` keeps all.
        weights: The factors of the four deltas.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `indices`, `status` and `matched` `[..., S]`, `box_targets` `[..., S, 4]` and `count` `[...]`. Gather the
        network's predictions with `take_valid`.

    Examples:
        >>> anchors, truth = jnp.array([[20, 0, 30, 10], [0, 0, 10, 10]]), jnp.array([[5, 0, 15, 10]])
        >>> targets = jo.rpn_target_assign(anchors, truth, (10, 30), key=jax.random.key(0), num_samples=3)
        >>> targets.indices, targets.box_targets[0]
        (Array([ 1,  0, -1], dtype=int32), Array([0.5, 0. , 0. , 0. ], dtype=float32))
    """
    return _rpn_target_assign(
        as_levels(_check, anchors=anchors)["anchors"],
        _check.array("gt_boxes", gt_boxes),
        _check.array("image_size", image_size),
        _check.optional("key", key),
        _check.optional("gt_valid", gt_valid),
        _check.optional("is_crowd", is_crowd),
        as_fraction(_check, positive_fraction),
        (_check.array("positive_iou", positive_iou), _check.array("negative_iou", negative_iou)),
        _check.optional("straddle_threshold", straddle_threshold),
        _check.array("weights", weights),
        num_samples=_check.integer("num_samples", num_samples, minimum=0),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
    )


@jit(static_argnames=("num_samples", "pixel_offset"))
def _rpn_target_assign(
    anchors: Array | list[Array],
    gt_boxes: Array,
    image_size: Array,
    key: Array | None,
    gt_valid: Array | None,
    is_crowd: Array | None,
    fraction: Array,
    ious: tuple[Array, Array],
    straddle: Array | None,
    weights: Array,
    *,
    num_samples: int,
    pixel_offset: bool,
) -> AnchorSamples:
    if isinstance(anchors, list):
        anchors = _joined(anchors)
    batch = match_batch(_check, "anchors", anchors, gt_boxes, gt_valid=gt_valid, is_crowd=is_crowd)
    matching = match_operands(_check, batch, "anchors", anchors, gt_boxes, *ious)
    anchors, gt_boxes = (jax.lax.broadcast_to_rank(x, len(batch.shape) + 2) for x in matching[:2])
    dtype = gt_boxes.dtype
    image_size = batch.vector("image_size", image_size, dtype, 2)
    weights = batch.vector("weights", weights, dtype, 4)
    limits = [None] * 2 if straddle is None else [image_size, batch.scalar("straddle_threshold", straddle, dtype)]
    results = _rpn_op(
        *(*matching, None, gt_valid, is_crowd, *limits, *sample_operands(_check, batch, fraction, key)),
        num_samples=num_samples,
        keep_best=True,
        pixel_offset=pixel_offset,
    )
    found = Samples(*results)
    box_targets = _box_targets(found, anchors, gt_boxes, weights, pixel_offset)
    return AnchorSamples(found.indices, found.status, found.matched, box_targets, found.count)


def _joined(levels: list[Array]) -> Array:
    batch = BatchShape(_check, levels[0], 2)
    for i, level in enumerate(levels):
        _check.boxes(f"anchors[{i}]", level, "[..., A, 4]")
        batch.array(f"anchors[{i}]", level, level.shape[-2:], "the first level's batch")
    return jnp.concatenate([jnp.broadcast_to(level, (*batch.shape, *level.shape[-2:])) for level in levels], -2)


def _box_targets(found: Samples, anchors: Array, gt_boxes: Array, weights: Array, pixel_offset: bool) -> Array:
    """Rows that are not positive encode a stand-in box against itself, which keeps NaN out of the gradients."""
    positive = (found.status == 1)[..., None]
    stand_in = jax.lax.broadcast_to_rank(jnp.array([0, 0, 1, 1], anchors.dtype), gt_boxes.ndim)
    pairs = take_valid(gt_boxes, found.matched), take_distinct(anchors, found.indices)
    deltas = encode_boxes(
        *(jnp.where(positive, x, stand_in) for x in pairs), weights=weights, pixel_offset=pixel_offset
    )
    return jnp.where(positive, deltas, 0)


def _plain(*operands: Any, batch_rank: int, num_samples: int, **params: Any) -> Sequence[Array]:
    matching, sampling = operands[: len(MATCH_RANKS)], operands[len(MATCH_RANKS) :]
    status, matched = match_plain.match_boxes(*matching, batch_rank=batch_rank, with_iou=False, **params)
    return sample_plain.sample_matches(
        status, matched, *sampling, batch_rank=batch_rank, summed=(), num_samples=num_samples
    )


_rpn_op = Op(
    "rpn_target_assign",
    core_ranks=(*MATCH_RANKS, *SAMPLE_RANKS),
    out_shapes=sample_shapes,
    workspace=match_scratch_bytes,
    lower=leaving_out("num_samples"),
    plain=_plain,
)
