"""Matching boxes to ground truths."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Table
from jax_ops.core.results import result_class
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.targets import match_plain

_check = BoxChecks("match_boxes")

# Boxes, ground truths, two thresholds, `valid`, `gt_valid`, `is_crowd`, the image size and the straddle threshold.
MATCH_RANKS = (2, 2, 0, 0, 1, 1, 1, 1, 0)


@result_class
class Matches(Table):
    """What `match_boxes` made of each box.

    Attributes:
        status: int32 `[..., A]`: 1 for positive, 0 for negative, -1 for ignored.
        matched: int32 `[..., A]`, a positive's ground truth, and -1 elsewhere.
        iou: `[..., A]`, the box's highest IoU with any ground truth; float64 if an input is, else float32.
    """

    status: Array
    matched: Array
    iou: Array

    _COLUMNS, _LISTED_BY = ("status", "matched", "iou"), "matched"


def match_boxes(
    boxes: ArrayLike,
    gt_boxes: ArrayLike,
    *,
    valid: ArrayLike | None = None,
    gt_valid: ArrayLike | None = None,
    positive_iou: ArrayLike = 0.5,
    negative_iou: ArrayLike = 0.4,
    keep_best: bool = True,
    pixel_offset: bool = False,
    rotated: bool = False,
) -> Matches:
    """Gives each anchor or proposal the ground truth that it overlaps most, and labels it by that overlap.

    Equal overlaps go to the lower ground truth. In an image with no valid ground truth, every valid box is negative.
    The result is the same on CPU and GPU, and a constant under `jax.grad`. No matrix of the pairs is made.

    Args:
        boxes: `[A, 4]` or `[..., A, 4]`, as `(x1, y1, x2, y2)`.
        gt_boxes: `[..., G, 4]`.
        valid: bool `[A]` or `[..., A]`. Other boxes may hold anything, and get status -1 and IoU 0.
        gt_valid: bool `[..., G]`. Other ground truths may hold anything, and take no part.
        positive_iou: A box is positive from this IoU up. Like `negative_iou`, it may be traced, and may have shape
            `[...]`.
        negative_iou: A box that is not positive is negative below this IoU, and ignored from it up.
        keep_best: Also makes positive each box within 1e-5 of the highest IoU that some ground truth has, if it
            overlaps that one at all. The box is still matched to the ground truth that it overlaps most.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.
        rotated: Whether both kinds of box are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y.

    Returns:
        `status`, `matched` and `iou`, each `[..., A]`. Gather labels with `take_valid(labels, matched)`.

    Examples:
        >>> anchors = jnp.array([[0, 0, 10, 10], [4, 0, 14, 10], [20, 0, 30, 10]])
        >>> jo.match_boxes(anchors, jnp.array([[0, 0, 10, 10]])).status
        Array([ 1, -1,  0], dtype=int32)
    """
    return _match_boxes(
        _check.array("boxes", boxes),
        _check.array("gt_boxes", gt_boxes),
        _check.array("positive_iou", positive_iou),
        _check.array("negative_iou", negative_iou),
        _check.optional("valid", valid),
        _check.optional("gt_valid", gt_valid),
        keep_best=_check.flag("keep_best", keep_best),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
        rotated=_check.rotated(rotated, pixel_offset),
    )


@jit(static_argnames=("keep_best", "pixel_offset", "rotated"))
def _match_boxes(
    boxes: Array,
    gt_boxes: Array,
    positive_iou: Array,
    negative_iou: Array,
    valid: Array | None,
    gt_valid: Array | None,
    **options: Any,
) -> Matches:
    batch = match_batch(_check, "boxes", boxes, gt_boxes, options["rotated"], gt_valid=gt_valid)
    batch.mask("valid", valid, boxes.shape[-2:-1], f"boxes {boxes.shape}")
    operands = match_operands(_check, batch, "boxes", boxes, gt_boxes, positive_iou, negative_iou)
    return Matches(*_match_op(*operands, valid, gt_valid, None, None, None, **options))


def match_batch(
    check: BoxChecks, name: str, boxes: Array, gt_boxes: Array, rotated: bool | None = None, **gt_masks: Array | None
) -> BatchShape:
    check.boxes(name, boxes, "[A, 4] or [..., A, 4]", rotated=rotated)
    check.boxes("gt_boxes", gt_boxes, "[..., G, 4]", rotated=rotated)
    batch, reason = BatchShape(check, gt_boxes, 2), f"gt_boxes {gt_boxes.shape}"
    batch.array(name, boxes, boxes.shape[-2:], reason, adds_axes=True)
    check.count(f"the number of {name}", boxes.shape[-2])
    check.count("the number of ground truths", gt_boxes.shape[-2])
    for mask_name, mask in gt_masks.items():
        batch.mask(mask_name, mask, gt_boxes.shape[-2:-1], reason)
    return batch


def match_operands(
    check: BoxChecks,
    batch: BatchShape,
    name: str,
    boxes: Array,
    gt_boxes: Array,
    positive_iou: Array,
    negative_iou: Array,
) -> list[Array]:
    """The boxes and thresholds as the kernel takes them."""
    dtype = check.float_dtype(**{name: boxes}, gt_boxes=gt_boxes)
    return [
        boxes.astype(dtype),
        gt_boxes.astype(dtype),
        batch.scalar("positive_iou", positive_iou, dtype),
        batch.scalar("negative_iou", negative_iou, dtype),
    ]


def match_scratch_bytes(boxes: ShapeDtypeStruct, gt_boxes: ShapeDtypeStruct, *_: Any, **__: Any) -> int:
    """The scratch for one image. `MatchScratch` in csrc/detection/targets/match.h divides it up."""
    each, spare = (128, 272) if boxes.shape[1] == 5 else (64, 256)
    size: int = 21 * boxes.shape[0] // 4 + each * gt_boxes.shape[0] + spare
    return size


_match_op = Op(
    "match_boxes",
    core_ranks=MATCH_RANKS,
    out_shapes=lambda boxes, *_, **__: [
        ShapeDtypeStruct(boxes.shape[:1], t) for t in (np.int32, np.int32, boxes.dtype)
    ],
    workspace=match_scratch_bytes,
    plain=match_plain.match_boxes,
    jvp=lambda *_, **__: [None] * 3,
)
