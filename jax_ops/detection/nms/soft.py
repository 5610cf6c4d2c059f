"""Suppression that lowers scores in place of dropping boxes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.checks import as_int32
from jax_ops.core.floats import read_in_place_as_float32
from jax_ops.core.jit import jit
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.heads import detections
from jax_ops.detection.heads.detections import Detections
from jax_ops.detection.nms import soft_plain

_check = BoxChecks("soft_nms")


def soft_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_output: int | None = None,
    decay: str = "gaussian",
    sigma: ArrayLike = 0.5,
    iou_threshold: ArrayLike = 0.0,
    score_threshold: ArrayLike = 1e-3,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    pixel_offset: bool = False,
) -> Detections:
    """Keeps boxes best first. Each kept box lowers the scores of those that overlap it, and the rest are ranked again.

    Equal scores go to the lower index, and a NaN score is never kept. Empty, inverted and NaN boxes overlap nothing.
    The result is the same on CPU and GPU. Gradients reach `boxes` and `scores` through the rows that were kept; the
    order and the factors are constants.

    Args:
        boxes: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        scores: `[..., N]`. Arithmetic is in float64 if boxes or scores are, else in float32.
        max_output: The static length `K` of the result. `None` means `N`. The time grows with the boxes kept.
        decay: `"gaussian"` multiplies a score by `exp(-iou**2 / sigma)`, and `"linear"` by `1 - iou`.
        sigma: The Gaussian's width. From 0 down its factor is 0, as in `nms`. Like both thresholds, it may be traced,
            and may have shape `[...]`.
        iou_threshold: A score decays only when the box's IoU with the kept one exceeds this.
        score_threshold: A box takes part for as long as its score is above this, and above 0.
        labels: Integers `[..., N]`, which are clamped to int32. Only boxes with equal labels affect each other.
        valid: bool `[..., N]`. Only boxes where it is true take part.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `boxes` `[..., K, 4]`; the decayed `scores`, `labels` (0 if none were given) and `indices` `[..., K]`; and
        `count` `[...]`.

    Examples:
        >>> boxes = jnp.array([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
        >>> found = jo.soft_nms(boxes, jnp.array([1.0, 0.75, 0.5]), decay="linear")
        >>> found.indices.tolist(), found.scores.tolist()
        ([0, 2, 1], [1.0, 0.5, 0.375])
    """
    return _soft_nms(
        _check.array("boxes", boxes),
        _check.array("scores", scores),
        _check.array("sigma", sigma),
        _check.array("iou_threshold", iou_threshold),
        _check.array("score_threshold", score_threshold),
        _check.optional_integers("labels", labels),
        _check.optional("valid", valid),
        max_output=None if max_output is None else _check.integer("max_output", max_output, minimum=0),
        gaussian=_check.choice("decay", decay, ("gaussian", "linear")) == "gaussian",
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
    )


@jit(static_argnames=("max_output", "gaussian", "pixel_offset"))
def _soft_nms(
    boxes: Array,
    scores: Array,
    sigma: Array,
    iou_threshold: Array,
    score_threshold: Array,
    labels: Array | None,
    valid: Array | None,
    *,
    max_output: int | None,
    **options: Any,
) -> Detections:
    _check.boxes("boxes", boxes)
    batch, n, reason = BatchShape(_check, boxes, 2), boxes.shape[-2], f"boxes {boxes.shape}"
    _check.count("the number of boxes", n)
    hint = "For a score per class, flatten the pairs and pass labels." * (scores.shape[:-1] == boxes.shape[:-1])
    batch.array("scores", scores, (n,), reason, hint)
    if labels is not None:
        batch.array("labels", labels, (n,), reason)
    batch.mask("valid", valid, (n,), reason)
    dtype = _check.float_dtype(boxes=boxes, scores=scores)
    boxes, scores = (read_in_place_as_float32(x, dtype) for x in (boxes, scores))
    operands = (
        boxes,
        scores,
        batch.scalar("sigma", sigma, dtype),
        batch.scalar("iou_threshold", iou_threshold, dtype),
        batch.scalar("score_threshold", score_threshold, dtype),
        None if labels is None else as_int32(labels),
        valid,
    )
    found = _soft_nms_op(
        *jax.lax.stop_gradient(operands), max_output=n if max_output is None else max_output, **options
    )
    return detections.with_gradients(Detections(*found), _gather, boxes, scores)


def _gather(found: Detections, boxes: Array, scores: Array) -> tuple[Array, Array]:
    boxes, scores = (
        detections.take_from_levels([x], found.indices, found.scores.dtype) for x in (boxes, scores[..., None])
    )
    before = scores[..., 0]
    factor = jnp.where(found.scores == before, 1, found.scores / before)  # an infinite score has no quotient
    return boxes, before * jax.lax.stop_gradient(factor)


_soft_nms_op = Op(
    "soft_nms",
    core_ranks=(2, 1, 0, 0, 0, 1, 1),
    out_shapes=lambda *cores, max_output, **_: detections.result_shapes(cores[2].dtype, max_output),
    # `SoftNmsParams` in csrc/detection/nms/soft_nms.h divides this up.
    workspace=lambda *cores, **_: (5 * cores[2].dtype.itemsize + 12) * (cores[0].shape[0] + 3) + 32,
    lower=leaving_out("max_output"),
    plain=for_each_item(soft_plain.soft_nms),
)
