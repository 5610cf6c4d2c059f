"""Suppression of boxes that have a score for each class."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.floats import read_in_place
from jax_ops.core.gather import take_repeatably
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.detection.boxes.checks import BoxChecks, rotation_hint, transposition_hint
from jax_ops.detection.boxes.plain import corners, sides
from jax_ops.detection.heads import detections, plain
from jax_ops.detection.heads.detections import Detections

_check = BoxChecks("multiclass_nms")


def multiclass_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    max_output: int = 100,
    max_output_per_class: int | None = None,
    score_threshold: ArrayLike | None = 0.05,
    pre_nms_top_k: int | None = None,
    pre_nms_top_k_per_class: int | None = None,
    valid: ArrayLike | None = None,
    min_size: ArrayLike | None = None,
    background_class: int | None = None,
    best_class_only: bool = False,
    class_agnostic: bool = False,
    from_logits: bool = False,
    eta: ArrayLike = 1.0,
    pixel_offset: bool = False,
    rotated: bool = False,
) -> Detections:
    """Turns a table of class scores into detections: thresholds, top-k and `nms` for each class, in one call.

    The result is exact, however many scores pass. Equal scores go to the lower box and then the lower class, and a NaN
    score is never selected. One box may come back under several labels. Gradients reach `boxes` and `scores` through
    the rows that were kept.

    Args:
        boxes: `[..., N, 4]`, or `[..., N, C, 4]` with a box for each class, as `(x1, y1, x2, y2)`.
        scores: `[..., N, C]`.
        iou_threshold: A box is dropped when its IoU with a kept box of its class exceeds this. Like `score_threshold`,
            `min_size` and `eta`, it may be traced, and may have shape `[...]`.
        max_output: The static length `K` of the result.
        max_output_per_class: Once a class has kept this many boxes, its others are skipped and suppress nothing.
        score_threshold: Only scores above this take part. `None` lets all.
        pre_nms_top_k: Only this many of the best scores take part, after the limit for each class.
        pre_nms_top_k_per_class: Only this many of each class's best scores take part.
        valid: bool `[..., N]`. Only boxes where it is true take part.
        min_size: Only boxes whose sides are both at least this long take part.
        background_class: A class that takes no part. Labels still count it.
        best_class_only: Whether each box takes part with its best class alone.
        class_agnostic: Whether boxes of different classes suppress each other too.
        from_logits: Whether `scores` are logits. The threshold and the returned scores are then probabilities.
        eta: As in `nms`.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.
        rotated: Whether boxes, given and returned, are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y.

    Returns:
        `boxes` `[..., K, 4]`; `scores`, `labels` and `indices` `[..., K]`; and `count` `[...]`.

    Examples:
        >>> boxes = jnp.array([[0, 0, 10, 10], [1, 0, 11, 10]])
        >>> found = jo.multiclass_nms(boxes, jnp.array([[0.9, 0.0], [0.8, 0.6]]), 0.5, max_output=3)
        >>> found.indices.tolist(), found.labels.tolist()
        ([0, 1, -1], [0, 1, -1])
    """
    return _multiclass_nms(
        _check.array("boxes", boxes),
        _check.array("scores", scores),
        _check.array("iou_threshold", iou_threshold),
        _check.array("eta", eta),
        _check.optional("score_threshold", score_threshold),
        _check.optional("valid", valid),
        _check.optional("min_size", min_size),
        max_output=_check.integer("max_output", max_output, minimum=0),
        max_per_class=_check.limit("max_output_per_class", max_output_per_class),
        top_k=_check.limit("pre_nms_top_k", pre_nms_top_k),
        top_k_per_class=_check.limit("pre_nms_top_k_per_class", pre_nms_top_k_per_class),
        background_class=None if background_class is None else _check.integer("background_class", background_class),
        best_class_only=_check.flag("best_class_only", best_class_only),
        class_agnostic=_check.flag("class_agnostic", class_agnostic),
        from_logits=_check.flag("from_logits", from_logits),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
        rotated=_check.rotated(rotated, pixel_offset),
    )


_COUNTS = ("max_output", "max_per_class", "top_k", "top_k_per_class", "background_class")


@jit(static_argnames=(*_COUNTS, "best_class_only", "class_agnostic", "from_logits", "pixel_offset", "rotated"))
def _multiclass_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    eta: Array,
    score_threshold: Array | None,
    valid: Array | None,
    min_size: Array | None,
    *,
    max_per_class: int | None,
    top_k: int | None,
    top_k_per_class: int | None,
    background_class: int | None,
    **options: Any,
) -> Detections:
    _check.rank("scores", scores, "N", "C", hint="For one score a box, use nms.")
    batch, (n, classes) = BatchShape(_check, scores, 2), map(_check.static, scores.shape[-2:])
    columns = 5 if options["rotated"] else 4
    cores = [(n, classes, columns), (n, 1, columns)] if boxes.ndim > scores.ndim else [(n, columns)]
    if not any(batch.includes(boxes, core) for core in cores):
        forms = f"{(*batch.shape, n, columns)} or {(*batch.shape, n, classes, columns)}"
        hint = rotation_hint(boxes, options["rotated"]) or transposition_hint(scores, boxes)
        _check.fail(ValueError, "boxes", f"have shape {forms} to match scores {scores.shape}", boxes.shape, hint)
    _check.count("the number of scores in an image", n, classes)
    batch.mask("valid", valid, (n,), f"scores {scores.shape}")
    if background_class is not None and not 0 <= background_class < classes:
        hint = "Pass None if there is no background class."
        _check.fail(ValueError, "background_class", f"be one of the {classes} classes, from 0", background_class, hint)
    dtype = _check.float_dtype(boxes=boxes, scores=scores)
    boxes, scores = (read_in_place(x, dtype) for x in (boxes, scores))
    if score_threshold is not None:
        score_threshold = batch.scalar("score_threshold", score_threshold, dtype)[..., None]

    per_class = boxes.ndim > scores.ndim and boxes.shape[-2] != 1
    boxes = boxes.reshape(*boxes.shape[: -len(cores[0])], n * (classes if per_class else 1), columns)
    ranked = scores
    if min_size is not None:
        least = batch.scalar("min_size", min_size, dtype)
        large = _is_large(jax.lax.broadcast_to_rank(boxes, scores.ndim).astype(dtype), least, options["pixel_offset"])
        if per_class:
            ranked = jnp.where(large.reshape(*large.shape[:-1], n, classes), scores, jnp.nan)
        else:
            valid = large if valid is None else large & jax.lax.broadcast_to_rank(valid, large.ndim)
    operands = (
        ranked,
        boxes,
        batch.scalar("iou_threshold", iou_threshold, dtype),
        batch.scalar("eta", eta, dtype),
        score_threshold,
        valid,
    )
    found = _multiclass_op(
        *jax.lax.stop_gradient(operands),
        max_per_class=detections.binding(max_per_class, n),
        top_k=detections.binding(top_k, n * classes),
        top_k_per_class=detections.binding(top_k_per_class, n),
        background_class=-1 if background_class is None else background_class,
        **options,
    )

    def gather(found: Detections, scores: Array, boxes: Array) -> tuple[Array, Array]:
        take = partial(detections.take_from_levels, [boxes], dtype=dtype)
        rows = take(found.indices * classes + found.labels) if per_class else take_repeatably(take, found.indices)
        return rows, detections.take_scores([scores], found, options["from_logits"])

    return detections.with_gradients(Detections(*found), gather, scores, boxes)


def _is_large(boxes: Array, least: Array, pixel_offset: bool) -> Array:
    width, height = jnp.unstack(boxes, axis=-1)[2:4] if boxes.shape[-1] == 5 else sides(corners(boxes), pixel_offset)
    return jnp.minimum(width, height) >= jax.lax.broadcast_to_rank(least[..., None], width.ndim)


def _workspace(
    scores: ShapeDtypeStruct, _: Any, threshold: ShapeDtypeStruct, *__: Any, max_output: int, top_k: int, **options: Any
) -> int:
    n, classes = scores.shape
    tables = 8 * classes * (options["top_k_per_class"] >= 0) + 12 * n * options["best_class_only"]
    extra = 4 * options["rotated"] + (options["max_per_class"] >= 0)
    return int(tables + detections.scratch_bytes([n * classes], threshold.dtype, max_output, top_k=top_k, extra=extra))


_multiclass_op = Op(
    "multiclass_nms",
    core_ranks=(2, 2, 0, 0, 1, 1),
    out_shapes=lambda *cores, max_output, **_: detections.result_shapes(cores[2].dtype, max_output, cores[1].shape[1]),
    workspace=_workspace,
    lower=leaving_out("max_output"),
    plain=plain.multiclass_nms,
)
