"""Post-processing of heads that predict deltas for anchors, level by level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batched import leaving_out
from jax_ops.core.gather import take_repeatably
from jax_ops.core.jit import jit
from jax_ops.core.plain import Form
from jax_ops.core.primitive import Op
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.boxes.coder import MAX_LOG_SCALE, Numbers, clip_boxes, decode_boxes, fixed_if_infinite
from jax_ops.detection.heads import detections, plain
from jax_ops.detection.heads.detections import Detections
from jax_ops.detection.heads.levels import MAX_LEVELS, Head, as_levels

Levels = ArrayLike | Sequence[ArrayLike]

_check_retinanet, _check_proposals = BoxChecks("retinanet_detection_output"), BoxChecks("generate_proposals")


def retinanet_detection_output(
    deltas: Levels,
    scores: Levels,
    anchors: Levels,
    image_size: Numbers,
    *,
    image_scale: ArrayLike = 1.0,
    score_threshold: Numbers | None = 0.05,
    pre_nms_top_k: int | None = 1000,
    max_output: int = 100,
    iou_threshold: ArrayLike = 0.5,
    eta: ArrayLike = 1.0,
    from_logits: bool = False,
    weights: Numbers = (1, 1, 1, 1),
    max_log_scale: ArrayLike | None = MAX_LOG_SCALE,
    pixel_offset: bool = False,
) -> Detections:
    """Turns a one-stage detector's outputs into detections, in one call that reads the scores once.

    It takes each level's best pairs of anchor and class, decodes and clips their boxes, and suppresses class by class
    over all levels. The result is exact. Equal scores go to the lower anchor and then the lower class, and a NaN score
    is never selected. Gradients reach deltas, anchors and scores through the rows that were kept.

    Args:
        deltas: A list of up to 16 levels, each `[..., A, 4]`. Here and for the next two, one array is one level, or is
            split to match the lists among them.
        scores: For each level, `[..., A, C]`.
        anchors: For each level, `[A, 4]` or `[..., A, 4]`.
        image_size: The `(height, width)` of the network's input, as `[2]` or `[..., 2]`.
        image_scale: The factor by which the original image was resized to that. Boxes come out in the original's
            coordinates. Like `iou_threshold`, `eta` and `max_log_scale`, it may be traced, and may have shape `[...]`.
        score_threshold: Only scores above this take part: a scalar, `[levels]`, `[..., levels]` or `[..., 1]`. `None`
            lets all.
        pre_nms_top_k: Only this many of each level's best scores take part. `None` lets all.
        max_output: The static length `K` of the result.
        iou_threshold: A box is dropped when its IoU with a kept box of its class exceeds this.
        eta: As in `nms`.
        from_logits: Whether `scores` are logits, which saves a pass of `sigmoid` over them. The threshold and the
            returned scores are then probabilities.
        weights: As in `decode_boxes`.
        max_log_scale: As in `decode_boxes`.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `boxes` `[..., K, 4]`; `scores`, `labels` and `indices` `[..., K]`; and `count` `[...]`.

    Examples:
        >>> anchors = jo.generate_anchors((1, 2), 16, 32, 1, offset=0.5)
        >>> scores = jnp.array([[0.0, 0.7], [0.9, 0.0]])
        >>> found = jo.retinanet_detection_output([jnp.zeros((2, 4))], [scores], [anchors], (16, 32), max_output=2)
        >>> found.boxes.tolist(), found.labels.tolist()
        ([[8.0, 0.0, 32.0, 16.0], [0.0, 0.0, 24.0, 16.0]], [0, 1])
    """
    check = _check_retinanet
    return _retinanet(
        as_levels(check, deltas=deltas, scores=scores, anchors=anchors),
        _shared_arrays(check, iou_threshold, eta, image_size, weights, max_log_scale),
        check.array("image_scale", image_scale),
        check.optional("score_threshold", score_threshold),
        top_k=check.limit("pre_nms_top_k", pre_nms_top_k),
        max_output=check.integer("max_output", max_output, minimum=0),
        from_logits=check.flag("from_logits", from_logits),
        pixel_offset=check.flag("pixel_offset", pixel_offset),
    )


def generate_proposals(
    deltas: Levels,
    scores: Levels,
    anchors: Levels,
    image_size: Numbers,
    *,
    pre_nms_top_k: int | None = 2000,
    max_output: int = 1000,
    iou_threshold: ArrayLike = 0.7,
    min_size: ArrayLike = 1e-3,
    eta: ArrayLike = 1.0,
    weights: Numbers = (1, 1, 1, 1),
    pixel_offset: bool = False,
) -> Detections:
    """Turns a region proposal network's outputs into the rois of a second stage.

    It takes each level's best anchors, decodes and clips their boxes, drops the small ones, suppresses within each
    level, and returns the best of all levels. Equal scores go to the lower anchor, and a NaN score is never selected.
    The whole result is a constant under `jax.grad`, so the second stage's loss does not train the proposals.

    Args:
        deltas: `[..., A, 4]`, or a list of up to 16 such levels. Here and for the next two, one array is split to match
            the lists among them.
        scores: `[..., A]`, or a list. Logits will do, since they are only ranked.
        anchors: `[A, 4]` or `[..., A, 4]`, or a list.
        image_size: `(height, width)`, as `[2]` or `[..., 2]`.
        pre_nms_top_k: Only this many of each level's best anchors take part. `None` lets all.
        max_output: The static length `K` of the result.
        iou_threshold: A box is dropped when its IoU with a kept box of its level exceeds this. Like `min_size` and
            `eta`, it may be traced, and may have shape `[...]`.
        min_size: A box is dropped if, once clipped, a side is shorter than this. It still counts in the top-k.
        eta: As in `nms`.
        weights: As in `decode_boxes`.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `boxes` `[..., K, 4]`; `scores`, `labels` (all 0) and `indices` `[..., K]`; and `count` `[...]`.

    Examples:
        >>> anchors = jo.generate_anchors((1, 3), 4, 32, 1)
        >>> scores = jnp.array([2.0, 1.0, 3.0])
        >>> jo.generate_proposals(jnp.zeros((3, 4)), scores, anchors, (64, 64), max_output=3).indices.tolist()
        [2, 0, -1]
    """
    check = _check_proposals
    return _proposals(
        as_levels(check, deltas=deltas, scores=scores, anchors=anchors),
        _shared_arrays(check, iou_threshold, eta, image_size, weights, MAX_LOG_SCALE),
        check.array("min_size", min_size),
        top_k=check.limit("pre_nms_top_k", pre_nms_top_k),
        max_output=check.integer("max_output", max_output, minimum=0),
        pixel_offset=check.flag("pixel_offset", pixel_offset),
    )


def _shared_arrays(
    check: BoxChecks, iou_threshold: Any, eta: Any, image_size: Any, weights: Any, max_log_scale: Any
) -> list[Any]:
    return [
        check.array("iou_threshold", iou_threshold),
        check.array("eta", eta),
        check.array("image_size", image_size),
        check.array("weights", weights),
        check.optional("max_log_scale", max_log_scale),
    ]


def _shared_operands(head: Head, arrays: Sequence[Any]) -> list[Any]:
    iou_threshold, eta, image_size, weights, max_log_scale = arrays
    return [
        head.batch.scalar("iou_threshold", iou_threshold, head.dtype),
        head.batch.scalar("eta", eta, head.dtype),
        head.batch.vector("image_size", image_size, head.dtype, 2),
        head.batch.vector("weights", weights, head.dtype, 4),
        None if max_log_scale is None else head.batch.scalar("max_log_scale", max_log_scale, head.dtype),
    ]


def _detect(op: Op, head: Head, rest: Sequence[Array | None], top_k: int | None, **options: Any) -> Detections:
    gaps = [None] * (MAX_LEVELS - len(head.scores))
    operands = jax.lax.stop_gradient([*head.scores, *gaps, *head.deltas, *gaps, *head.anchors, *gaps, *rest])
    return Detections(*op(*operands, top_k=detections.binding(top_k, max(head.pairs)), **options))


def _joined(levels: Sequence[Array]) -> Sequence[Array]:
    """Levels of one kind as one, whose gradient compiles sooner. Beside that of the scores, the copy costs little."""
    kinds = {(x.shape[:-2], x.dtype, jax.typeof(x).sharding) for x in levels}
    return [jnp.concatenate(levels, -2)] if len(kinds) == 1 else levels


@jit(static_argnames=("top_k", "max_output", "from_logits", "pixel_offset"))
def _retinanet(
    levels: dict[str, Any], arrays: Sequence[Any], image_scale: Array, score_threshold: Array | None, **options: Any
) -> Detections:
    head = Head.of(_check_retinanet, **levels, has_classes=True)
    shared = _shared_operands(head, arrays)
    image_scale = head.batch.scalar("image_scale", image_scale, head.dtype)
    if score_threshold is not None:
        if score_threshold.shape[-1:] in ((), (1,)):
            score_threshold = jnp.repeat(jnp.atleast_1d(score_threshold), len(head.scores), axis=-1)
        hint = "It is one value, or one for each level."
        score_threshold = head.batch.vector("score_threshold", score_threshold, head.dtype, len(head.scores), hint)
    found = _detect(_retinanet_op, head, [*shared, image_scale, score_threshold], **options)

    def gather(found: Detections, scores: Any, deltas: Any, anchors: Any, *rest: Any) -> tuple[Array, Array]:
        (size, weights, max_log_scale, scale), pixel_offset = rest, options["pixel_offset"]

        def take(indices: Array) -> Array:
            parts = [detections.take_from_levels(_joined(x), indices, head.dtype) for x in (deltas, anchors)]
            return jnp.concatenate(parts, -1)

        rows = jnp.split(take_repeatably(take, found.indices), 2, axis=-1)
        boxes = decode_boxes(*rows, weights=weights, max_log_scale=max_log_scale, pixel_offset=pixel_offset)
        edges = jax.lax.round(jnp.stack([x / scale for x in jnp.unstack(size, axis=-1)], -1))  # halves away from zero
        # An image that only pads a batch may have a scale of 0.
        scales = jnp.where(found.valid, jax.lax.broadcast_to_rank(scale[..., None], found.valid.ndim), 1)[..., None]
        boxes = clip_boxes(fixed_if_infinite(lambda x: x / scales, boxes), edges, pixel_offset=pixel_offset)
        return boxes, detections.take_scores(scores, found, options["from_logits"])

    return detections.with_gradients(found, gather, head.scores, head.deltas, head.anchors, *shared[2:], image_scale)


@jit(static_argnames=("top_k", "max_output", "pixel_offset"))
def _proposals(levels: dict[str, Any], arrays: Sequence[Any], min_size: Array, **options: Any) -> Detections:
    head = Head.of(_check_proposals, **levels, has_classes=False)
    rest = [*_shared_operands(head, arrays), head.batch.scalar("min_size", min_size, head.dtype)]
    return _detect(_proposals_op, head, rest, **options)


def _anchored_op(name: str, score_rank: int, own_ranks: Sequence[int], form: Form) -> Op:
    """The operands are those of xla_ffi/detection/heads/head.h."""

    threshold = 3 * MAX_LEVELS  # the first operand after the levels, which has the dtype of the arithmetic

    def workspace(*cores: Any, max_output: int, top_k: int, **_: Any) -> int:
        pairs = [scores.size for scores in cores[:MAX_LEVELS] if scores is not None]
        return detections.scratch_bytes(pairs, cores[threshold].dtype, max_output, top_k_per_level=top_k)

    return Op(
        name,
        core_ranks=(*[score_rank] * MAX_LEVELS, *[2] * (2 * MAX_LEVELS), 0, 0, 1, 1, 0, *own_ranks),
        out_shapes=lambda *cores, max_output, **_: detections.result_shapes(cores[threshold].dtype, max_output),
        workspace=workspace,
        lower=leaving_out("max_output"),
        plain=form,
    )


_retinanet_op = _anchored_op("retinanet_detection_output", 2, (0, 1), plain.retinanet_detection_output)
_proposals_op = _anchored_op("generate_proposals", 1, (0,), plain.generate_proposals)
