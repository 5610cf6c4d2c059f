"""Overlap between boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import compat
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op, differentiate
from jax_ops.detection.boxes import plain, upright
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.boxes.probiou import probiou
from jax_ops.detection.boxes.rotated import overlap as rotated_overlap

_check = BoxChecks("box_iou")
KINDS = ("iou", "giou", "diou", "ciou", "ioa", "probiou")  # in the order of the kernel's IouKind


def box_iou(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kind: str = "iou",
    all_pairs: bool = True,
    pixel_offset: bool = False,
    rotated: bool = False,
) -> Array:
    """Intersection over union, or another measure of how boxes overlap.

    An empty, inverted, NaN or infinite box has IoU 0 with everything, itself included, and where the IoU is 0 so is its
    gradient. In GIoU, DIoU and CIoU an inverted box covers no area but reaches as far as its corners, so it never
    scores above 0, and a term whose divisor is 0 is 0. The all-pairs IoU is bit for bit what `nms` tests.

    Args:
        a: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        b: `[..., M, 4]`. The batch axes of the two broadcast.
        kind: `"iou"`, or `"ioa"` for the intersection over the area of `a`. Upright boxes also have `"giou"`, `"diou"`
            and `"ciou"`, whose weight `alpha` is a constant under differentiation. Rotated ones have `"probiou"`.
        all_pairs: If false, compares row with row, as a loss does. `M` and `N` must then broadcast.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.
        rotated: Whether boxes are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y.

    Returns:
        `[..., N, M]`, or `[..., N]` row by row; float64 if an input is, else float32.

    Examples:
        >>> jo.box_iou(jnp.array([[0, 0, 4, 2]]), jnp.array([[0, 0, 2, 2], [4, 0, 6, 2]]))
        Array([[0.5, 0. ]], dtype=float32)
    """
    rotated = _check.rotated(rotated, pixel_offset)
    return _box_iou(
        _check.array("a", a),
        _check.array("b", b),
        kind=check_kind(_check, kind, rotated),
        all_pairs=_check.flag("all_pairs", all_pairs),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
        rotated=rotated,
    )


def check_kind(check: BoxChecks, kind: object, rotated: bool, among: Sequence[str] = KINDS) -> str:
    kind = check.choice("kind", kind, among)
    suitable = [x for x in among if x not in (("giou", "diou", "ciou") if rotated else ("probiou",))]
    if kind not in suitable:
        boxes = "for rotated boxes" if rotated else "unless rotated is True"
        check.fail(ValueError, "kind", f"be one of {', '.join(map(repr, suitable))} {boxes}", repr(kind))
    return kind


@jit(static_argnames=("kind", "all_pairs", "pixel_offset", "rotated"))
def _box_iou(a: Array, b: Array, *, kind: str, all_pairs: bool, pixel_offset: bool, rotated: bool) -> Array:
    for name, boxes in (("a", a), ("b", b)):
        _check.boxes(name, boxes, min_rank=2 if all_pairs else 1, rotated=rotated)
    dtype = _check.float_dtype(a=a, b=b)
    if not all_pairs:
        BatchShape(_check, a, 1).array("b", b, a.shape[-1:], f"a {a.shape} row by row", adds_axes=True)
        a, b = (jax.lax.broadcast_to_rank(x.astype(dtype), max(a.ndim, b.ndim)) for x in (a, b))
        return _overlap(a, b, kind, pixel_offset, rotated)

    BatchShape(_check, a, 2).array("b", b, b.shape[-2:], f"the batch axes of a {a.shape}", adds_axes=True)
    for name, boxes in (("a", a), ("b", b)):
        _check.count(f"the number of boxes in {name}", boxes.shape[-2])
    a, b = a.astype(dtype), b.astype(dtype)
    options: Any = {"kind": kind, "pixel_offset": pixel_offset, "rotated": rotated}
    if kind == "probiou":  # it has no kernel
        return _all_pairs(*(jax.lax.broadcast_to_rank(x, max(a.ndim, b.ndim)) for x in (a, b)), **options)[0]
    return _box_iou_op(a, b, **options)[0]


def _overlap(a: Array, b: Array, kind: str, pixel_offset: bool, rotated: bool) -> Array:
    """For boxes that broadcast."""
    if rotated:
        return probiou(a, b) if kind == "probiou" else rotated_overlap(a, b, kind)
    return upright.overlap(a, b, kind, pixel_offset)


def _all_pairs(a: Array, b: Array, *, kind: str, pixel_offset: bool, rotated: bool, **_: object) -> list[Array]:
    # Under reverse mode the checkpoint saves the boxes, in place of a dozen N x M residuals.
    overlap = jax.checkpoint(
        lambda a, b: _overlap(a[..., :, None, :], b[..., None, :, :], kind, pixel_offset, rotated), prevent_cse=False
    )
    return [overlap(a, b) if rotated else overlap(*(upright.as_the_kernel_sees(x, pixel_offset) for x in (a, b)))]


def _vjp(cotangents: Sequence[Array], boxes: Sequence[Array], wanted: Sequence[Any], **options: Any) -> list[Array]:
    """Rotated boxes have no kernel for it."""
    gradient = _gradient_by_formula if options["rotated"] else _gradient_op
    return [gradient(*boxes, *cotangents, for_a=i == 0, **options)[0] for i, x in enumerate(wanted) if x is not None]


def _gradient_by_formula(a: Array, b: Array, cotangent: Array, *, for_a: bool, **options: Any) -> list[Array]:
    """For each batch item, even where the boxes are shared."""
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, b, cotangent)))
    a, b, cotangent = (_spread(x, batch, cotangent) for x in compat.vary_alike([a, b, cotangent]))
    _, pull_back = jax.vjp(lambda x: _all_pairs(*((x, b) if for_a else (a, x)), **options)[0], a if for_a else b)
    return list(pull_back(cotangent))


def _spread(x: Array, batch: tuple[int, ...], like: Array) -> Array:
    sharding = jax.typeof(like).sharding
    explicit = sharding.update(spec=sharding.spec[: len(batch)]) if any(sharding.spec) else None
    return jnp.broadcast_to(x, (*batch, *x.shape[-2:]), out_sharding=explicit)


def _lower_gradient(
    call: Callable[..., Sequence[Array]],
    a: Array,
    b: Array,
    cotangent: Array,
    *,
    for_a: bool,
    kind: str,
    **options: Any,
) -> list[Array]:
    """The kernel sums parts of the other set apart. They take at most 2 MB in float32, unless there is only one."""
    own, others = (x.shape[-2] for x in ((a, b) if for_a else (b, a)))
    parts = max(min(others // 512, 2**17 // max(own, 1)), 1) if isinstance(own * others, int) and own else 1
    attributes = {"for_a": for_a, "kind": KINDS.index(kind), "pixel_offset": options["pixel_offset"]}
    (sums,) = call(a, b, cotangent, jax_ops_cores=[ShapeDtypeStruct((parts, own, 4), a.dtype)], **attributes)
    return [sums.sum(-3)]


def _transpose_gradient(cotangents: Sequence[Array], operands: Sequence[Any], *, for_a: bool, **options: Any) -> Any:
    return differentiate(_all_pairs)(operands[:2], [*cotangents, None] if for_a else [None, *cotangents], **options)


_gradient_op = Op(
    "box_iou_grad",
    core_ranks=(2, 2, 2),
    out_shapes=lambda a, b, _, *, for_a, **__: [a if for_a else b],
    lower=_lower_gradient,
    plain=_gradient_by_formula,
    jvp=differentiate(_gradient_by_formula),
    transpose=_transpose_gradient,
)
_box_iou_op = Op(
    "box_iou",
    core_ranks=(2, 2),
    out_shapes=lambda a, b, **_: [ShapeDtypeStruct((a.shape[0], b.shape[0]), a.dtype)],
    lower=lambda call, a, b, platform, kind, **options: call(a, b, kind=KINDS.index(kind), **options),
    plain=plain.box_iou,
    jvp=differentiate(_all_pairs),
    vjp=_vjp,
)
