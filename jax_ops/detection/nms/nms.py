"""Non-maximum suppression."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.core.results import result_class
from jax_ops.detection.nms import plain

_check = Checks("nms")


@result_class
class Selection:
    """The boxes that `nms` kept.

    Attributes:
        indices: int32 `[..., K]`, best score first, padded with -1.
        count: int32 `[...]`, the number of indices before the padding.
    """

    indices: Array
    count: Array

    @property
    def valid(self) -> Array:
        """bool `[..., K]`, false on the padding."""
        return self.indices >= 0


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
        None if labels is None else _check.integers("labels", labels),
        _check.optional("valid", valid),
        max_output=None if max_output is None else _check.integer("max_output", max_output, minimum=0),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
    )


@jit(static_argnames=("max_output", "pixel_offset"))
def _nms(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    eta: Array,
    score_threshold: Array | None,
    labels: Array | None,
    valid: Array | None,
    *,
    max_output: int | None,
    pixel_offset: bool,
) -> Selection:
    _check.boxes("boxes", boxes)
    batch, n = BatchShape(_check, boxes, 2), boxes.shape[-2]
    _check.count("the number of boxes", n)
    per_class = scores.shape[:-1] == boxes.shape[:-1]
    for name, x in (("scores", scores), ("labels", labels)):
        if x is not None:
            hint = "For a score per class, use multiclass_nms." if per_class else ""
            batch.array(name, x, (n,), f"boxes {boxes.shape}", hint)
    batch.mask("valid", valid, (n,), f"boxes {boxes.shape}")
    dtype = _check.float_dtype(boxes=boxes, scores=scores)
    read_in_place = (jnp.float16, jnp.bfloat16) if dtype == np.float32 else ()

    indices, count = _nms_op(
        *(x if x.dtype in read_in_place else x.astype(dtype) for x in (boxes, scores)),
        batch.scalar("iou_threshold", iou_threshold, dtype),
        batch.scalar("eta", eta, dtype),
        None if score_threshold is None else batch.scalar("score_threshold", score_threshold, dtype),
        # Unsigned labels wrap, which keeps them distinct.
        None if labels is None else labels.astype(jnp.int64 if labels.dtype.itemsize == 8 else jnp.int32),
        valid,
        max_output=n if max_output is None else max_output,
        pixel_offset=pixel_offset,
    )
    return Selection(indices, count)


_nms_op = Op(
    "nms",
    core_ranks=(2, 1, 0, 0, 0, 1, 1),
    out_shapes=lambda *_, max_output, **__: [ShapeDtypeStruct((max_output,), np.int32), ShapeDtypeStruct((), np.int32)],
    # Each box's two sort keys take up to 32 of these bytes; the GPU sizes its bit mask to the rest.
    workspace=lambda boxes, *_, **__: 56 * boxes.shape[0] + 384,
    lower=leaving_out("max_output"),
    plain=plain.nms,
)
