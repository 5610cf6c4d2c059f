"""Non-maximum suppression."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.floats import read_in_place_as_float32
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Padded
from jax_ops.core.results import result_class
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.nms import plain

_check, _matrix_check = BoxChecks("nms"), BoxChecks("nms_from_iou")


@result_class
class Selection(Padded):
    """The boxes that `nms` kept.

    Attributes:
        indices: int32 `[..., K]`, best score first, padded with -1.
        count: int32 `[...]`, the number of indices before the padding.
    """

    indices: Array
    count: Array

    _COLUMNS = ("indices",)


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    max_output: int | None = None,
    labels: ArrayLike | None = None,
    score_threshold: ArrayLike | None = None,
    valid: ArrayLike | None = None,
    eta: ArrayLike = 1.0,
    pixel_offset: bool = False,
    rotated: bool = False,
) -> Selection:
    """Keeps boxes best first, dropping each one that overlaps a kept box too much.

    Equal scores go to the lower index. A NaN score is never kept, and `-inf` is an ordinary score. Empty, inverted and
    NaN boxes overlap nothing. The result is the same on CPU and GPU, and a constant under `jax.grad`.

    Args:
        boxes: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        scores: `[..., N]`. Arithmetic is in float64 if boxes or scores are, else in float32.
        iou_threshold: A box is dropped when its `box_iou` with a kept box exceeds this. Like `score_threshold` and
            `eta`, it may be traced, and may have shape `[...]`.
        max_output: The static length `K` of the result. `None` means `N`. A smaller one saves time.
        labels: Integers `[..., N]`. Only boxes with equal labels suppress each other.
        score_threshold: Only boxes that score above this take part.
        valid: bool `[..., N]`. Only boxes where it is true take part.
        eta: Below 1, each kept box multiplies its label's threshold by this, as long as that exceeds 0.5.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.
        rotated: Whether boxes are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y.

    Returns:
        `indices` `[..., K]`, padded with -1, and `count` `[...]`. Gather with `take_valid`.

    Examples:
        >>> boxes = jnp.array([[0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]])
        >>> jo.nms(boxes, jnp.array([0.8, 0.9, 0.7]), 0.5).indices
        Array([ 1,  2, -1], dtype=int32)
    """
    return _nms(
        _check.array("boxes", boxes),
        _check.array("scores", scores),
        _check.array("iou_threshold", iou_threshold),
        _check.array("eta", eta),
        _check.optional("score_threshold", score_threshold),
        _check.optional_integers("labels", labels),
        _check.optional("valid", valid),
        max_output=None if max_output is None else _check.integer("max_output", max_output, minimum=0),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
        rotated=_check.rotated(rotated, pixel_offset),
    )


def nms_from_iou(
    iou: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    max_output: int | None = None,
    labels: ArrayLike | None = None,
    score_threshold: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> Selection:
    """`nms` with overlaps that you have computed, such as those of masks, keypoints or boxes in 3D.

    As there, the result is a constant under `jax.grad`.

    Args:
        iou: `[..., N, N]`. A kept `i` drops a later `j` if `iou[i, j]` exceeds the threshold. It need not be symmetric,
            its diagonal has no effect, and NaN drops nothing.
        scores: `[..., N]`. Comparisons are in float64 if these or `iou` are, else in float32.
        iou_threshold: Like `score_threshold`, it may be traced, and may have shape `[...]`.
        max_output: The static length `K` of the result. `None` means `N`.
        labels: Integers `[..., N]`. Only candidates with equal labels suppress each other.
        score_threshold: Only candidates that score above this take part.
        valid: bool `[..., N]`. Only candidates where it is true take part.

    Returns:
        `indices` `[..., K]`, padded with -1, and `count` `[...]`.

    Examples:
        >>> masks = jnp.array([[[1, 1, 1, 0]], [[1, 1, 1, 1]], [[0, 0, 0, 1]]], bool)
        >>> jo.nms_from_iou(jo.mask_iou(masks, masks), jnp.array([0.8, 0.9, 0.7]), 0.5).indices
        Array([ 1,  2, -1], dtype=int32)
    """
    check = _matrix_check
    return _nms_from_iou(
        check.array("iou", iou),
        check.array("scores", scores),
        check.array("iou_threshold", iou_threshold),
        None,
        check.optional("score_threshold", score_threshold),
        check.optional_integers("labels", labels),
        check.optional("valid", valid),
        max_output=None if max_output is None else check.integer("max_output", max_output, minimum=0),
    )


@jit(static_argnames=("max_output", "pixel_offset", "rotated"))
def _nms(boxes: Array, scores: Array, *rest: Any, rotated: bool, **options: Any) -> Selection:
    _check.boxes("boxes", boxes, rotated=rotated)
    _check.count("the number of boxes", boxes.shape[-2])
    hint = "For a score per class, use multiclass_nms." * (scores.shape[:-1] == boxes.shape[:-1])
    return _select(_check, _nms_op, "boxes", hint, boxes, scores, *rest, rotated=rotated, **options)


@jit(static_argnames="max_output")
def _nms_from_iou(iou: Array, *rest: Any, max_output: int | None) -> Selection:
    if iou.ndim < 2 or iou.shape[-2] != iou.shape[-1]:
        _matrix_check.fail(ValueError, "iou", "have shape [..., N, N]", iou.shape)
    return _select(_matrix_check, _matrix_op, "iou", "", iou, *rest, max_output=max_output)


def _select(
    check: BoxChecks,
    op: Op,
    name: str,
    hint: str,
    rows: Array,
    scores: Array,
    iou_threshold: Array,
    eta: Array | None,
    score_threshold: Array | None,
    labels: Array | None,
    valid: Array | None,
    *,
    max_output: int | None,
    **options: Any,
) -> Selection:
    """`rows` are the boxes or the overlaps, which the user knows as `name`. The hint is for a wrong shape of scores."""
    batch, n, reason = BatchShape(check, rows, 2), rows.shape[-2], f"{name} {rows.shape}"
    batch.array("scores", scores, (n,), reason, hint)
    if labels is not None:
        batch.array("labels", labels, (n,), reason)
    batch.mask("valid", valid, (n,), reason)
    dtype = check.float_dtype(**{name: rows}, scores=scores)

    indices, count = op(
        *(read_in_place_as_float32(x, dtype) for x in (rows, scores)),
        batch.scalar("iou_threshold", iou_threshold, dtype),
        None if eta is None else batch.scalar("eta", eta, dtype),
        None if score_threshold is None else batch.scalar("score_threshold", score_threshold, dtype),
        # Unsigned labels wrap, which keeps them distinct.
        None if labels is None else labels.astype(jnp.int64 if labels.dtype.itemsize == 8 else jnp.int32),
        valid,
        max_output=n if max_output is None else max_output,
        **options,
    )
    return Selection(indices, count)


_nms_op, _matrix_op = (
    Op(
        name,
        core_ranks=(2, 1, 0, 0, 0, 1, 1),
        out_shapes=lambda *_, max_output, **__: [ShapeDtypeStruct(shape, np.int32) for shape in ((max_output,), ())],
        # Each box's two sort keys take up to 32 of these bytes; the GPU sizes its bit mask to the rest.
        workspace=lambda rows, *_, **__: 56 * rows.shape[0] + 384,
        lower=leaving_out("max_output"),
        plain=form,
    )
    for name, form in (("nms", plain.nms), ("nms_from_iou", plain.nms_from_iou))
)
