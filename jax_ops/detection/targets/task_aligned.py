"""Targets for an anchor-free detector, chosen by how well its own predictions fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import MAX_COUNT, Checks, as_int32
from jax_ops.core.floats import read_in_place_as_float32
from jax_ops.core.jit import jit
from jax_ops.core.literals import remembered
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Table
from jax_ops.core.results import result_class
from jax_ops.detection.boxes.checks import BoxChecks, rotation_hint, transposition_hint
from jax_ops.detection.boxes.iou import KINDS, check_kind
from jax_ops.detection.targets import task_aligned_plain

_check = BoxChecks("task_aligned_assign")
_KINDS = ("iou", "giou", "diou", "ciou", "probiou")
_MAX_EXPONENT = 1000


@result_class
class PointTargets(Table):
    """What `task_aligned_assign` made of each point.

    Attributes:
        matched: int32 `[..., A]`, the point's ground truth, or -1 for background.
        labels: int32 `[..., A]`, that ground truth's label, or -1.
        scores: `[..., A]`, the score that the point should predict for that label, or 0; float64 if an input is, else
            float32.
    """

    matched: Array
    labels: Array
    scores: Array

    _COLUMNS, _LISTED_BY = ("matched", "labels", "scores"), "matched"


def task_aligned_assign(
    scores: ArrayLike,
    boxes: ArrayLike,
    points: ArrayLike,
    gt_boxes: ArrayLike,
    gt_labels: ArrayLike,
    *,
    gt_valid: ArrayLike | None = None,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    kind: str | None = None,
    min_size: ArrayLike = 0.0,
    final_top_k: int | None = None,
    from_logits: bool = False,
    rotated: bool = False,
) -> PointTargets:
    """Gives each ground truth the points inside it whose predictions fit it best, as YOLOv8 and its successors train.

    A point's alignment with a ground truth that holds it is `score**alpha * overlap**beta`, or 0 unless both are
    positive. Each ground truth claims its `top_k` best aligned points, of those above 0. A point with several claims
    goes to the ground truth that it overlaps most, of all that hold it. Ties go to the lower index. The result is the
    same on CPU and GPU, and a constant under `jax.grad`. No array of ground truths by points is made.

    Args:
        scores: `[..., A, C]`, each point's predicted probabilities.
        boxes: `[..., A, 4]`, each point's predicted box, as `(x1, y1, x2, y2)`.
        points: `[A, 2]` or `[..., A, 2]`, as `(x, y)` in the boxes' units. It is fastest if neighbours are in order.
        gt_boxes: `[..., G, 4]`. One that is empty, inverted or not finite takes no part.
        gt_labels: Integers `[..., G]`. A ground truth whose label is not in `0..C-1` takes no part.
        gt_valid: bool `[..., G]`. Other ground truths may hold anything, and take no part.
        top_k: The number of points that a ground truth claims.
        alpha: The score's exponent, a static number that is at least 0.
        beta: The overlap's exponent, likewise.
        kind: The overlap, as in `box_iou`. `None` means `"ciou"`, or `"probiou"` for rotated boxes.
        min_size: To decide which points a ground truth holds, shorter sides grow to this about the centre. It may be
            traced, and may have shape `[...]`.
        final_top_k: If given, each ground truth keeps only this many of the points that it ends up with, by alignment.
        from_logits: Whether `scores` are logits.
        rotated: Whether both kinds of box are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y. A ground
            truth then also holds the points on its outline.

    Returns:
        `matched`, `labels` and `scores`, each `[..., A]`. A score is the point's alignment, scaled so that the highest
        of its ground truth is that one's highest overlap. Gather boxes with `take_valid(gt_boxes, matched)`.

    Examples:
        >>> points = jnp.array([[2, 2], [6, 2], [10, 2]])
        >>> boxes = jnp.array([[0, 0, 4, 4], [0, 0, 8, 4], [0, 0, 8, 4]])
        >>> found = jo.task_aligned_assign(jnp.ones((3, 2)), boxes, points, [[0, 0, 8, 4]], [1], top_k=1)
        >>> found.matched.tolist(), found.labels.tolist(), found.scores.tolist()
        ([-1, 0, -1], [-1, 1, -1], [0.0, 1.0, 0.0])
    """
    final_top_k, rotated = _check.limit("final_top_k", final_top_k), _check.rotated(rotated)
    usual_kind = "probiou" if rotated else "ciou"
    return _task_aligned_assign(
        _check.array("scores", scores),
        _check.array("boxes", boxes),
        _check.array("points", points),
        _check.array("gt_boxes", gt_boxes),
        _check.integers("gt_labels", gt_labels),
        _check.array("min_size", min_size),
        _check.optional("gt_valid", gt_valid),
        top_k=min(_check.static(_check.integer("top_k", top_k, minimum=0, limit=np.inf)), MAX_COUNT),
        final_top_k=-1 if final_top_k is None else min(final_top_k, MAX_COUNT),
        alpha=_exponent(_check, "alpha", alpha),
        beta=_exponent(_check, "beta", beta),
        kind=check_kind(_check, usual_kind if kind is None else kind, rotated, _KINDS),
        from_logits=_check.flag("from_logits", from_logits),
        rotated=rotated,
    )


@remembered
def _exponent(check: Checks, name: str, value: Any) -> float:
    """It is static because it chooses the arithmetic: the usual ones take only a square root and a few products."""
    number = check.concrete(name, value)
    if np.ndim(number) != 0 or np.iscomplexobj(number) or not 0 <= number <= _MAX_EXPONENT:
        check.fail(ValueError, name, f"be a number from 0 to {_MAX_EXPONENT}", value)
    return float(number)


@jit(static_argnames=("top_k", "final_top_k", "alpha", "beta", "kind", "from_logits", "rotated"))
def _task_aligned_assign(
    scores: Array,
    boxes: Array,
    points: Array,
    gt_boxes: Array,
    gt_labels: Array,
    min_size: Array,
    gt_valid: Array | None,
    **options: Any,
) -> PointTargets:
    _check.rank("scores", scores, "A", "C")
    _check.boxes("gt_boxes", gt_boxes, "[..., G, 4]", rotated=options["rotated"])
    batch, num_points, num_truths = BatchShape(_check, scores, 2), scores.shape[-2], gt_boxes.shape[-2]
    columns = gt_boxes.shape[-1]
    _check.count("the number of scores in an image", *scores.shape[-2:])
    _check.count("the number of points", num_points)
    _check.count("the number of ground truths", num_truths)
    batch.array(
        "boxes",
        boxes,
        (num_points, columns),
        f"scores {scores.shape}",
        rotation_hint(boxes, options["rotated"]) or transposition_hint(scores, boxes),
    )
    batch.array("points", points, (num_points, 2), f"scores {scores.shape}")
    batch.array("gt_boxes", gt_boxes, (num_truths, columns), f"the batch axes of scores {scores.shape}")
    batch.array("gt_labels", gt_labels, (num_truths,), f"gt_boxes {gt_boxes.shape}")
    batch.mask("gt_valid", gt_valid, (num_truths,), f"gt_boxes {gt_boxes.shape}")
    dtype = _check.float_dtype(scores=scores, boxes=boxes, points=points, gt_boxes=gt_boxes)
    found = _task_aligned_op(
        *(read_in_place_as_float32(x, dtype) for x in (scores, boxes)),
        points.astype(dtype),
        gt_boxes.astype(dtype),
        as_int32(gt_labels),
        batch.scalar("min_size", min_size, dtype),
        gt_valid,
        **options,
    )
    return PointTargets(*found)


def _out_shapes(*cores: ShapeDtypeStruct, **_: Any) -> list[ShapeDtypeStruct]:
    points = cores[2]
    return [ShapeDtypeStruct(points.shape[:1], dtype) for dtype in (np.int32, np.int32, points.dtype)]


def _scratch_bytes(*cores: ShapeDtypeStruct, **_: Any) -> int:
    """The scratch for one image. `TaskAlignedParams` in csrc/detection/targets/task_aligned.h divides it up."""
    points, gt_boxes = cores[2:4]
    each = 20 if gt_boxes.shape[1] == 5 else 12
    size: int = points.dtype.itemsize * (each * gt_boxes.shape[0] + 9 * points.shape[0] // 8 + 4) + 32
    return size


def _lower(call: Callable[..., Sequence[Array]], *operands: Any, platform: str, kind: str, **options: Any) -> Any:
    return call(*operands, kind=KINDS.index(kind), **options)


_task_aligned_op = Op(
    "task_aligned_assign",
    core_ranks=(2, 2, 2, 2, 1, 0, 1),
    out_shapes=_out_shapes,
    workspace=_scratch_bytes,
    lower=_lower,
    plain=for_each_item(task_aligned_plain.assign),
    jvp=lambda *_, **__: [None] * 3,
)
