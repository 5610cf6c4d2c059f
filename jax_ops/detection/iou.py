"""Overlap between boxes."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks
from jax_ops.core.primitive import Op, differentiate

_check = Checks("box_iou")
_KINDS = ("iou", "giou", "diou", "ciou")  # in the order of the kernel's IouKind


def box_iou(
    a: ArrayLike, b: ArrayLike, *, kind: str = "iou", all_pairs: bool = True, pixel_offset: bool = False
) -> Array:
    """Intersection over union, or its generalised, distance or complete form.

    An empty, inverted, NaN or infinite box has IoU 0 with everything, itself included, and where the IoU is 0 so is its
    gradient. In the other kinds a term whose divisor is 0 is 0. The all-pairs IoU is bit for bit what `nms` tests.

    Args:
        a: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        b: `[..., M, 4]`. Either set may leave out the batch axes, to be shared by the whole batch.
        kind: `"iou"`, `"giou"`, `"diou"` or `"ciou"`. CIoU's weight `alpha` is a constant under differentiation.
        all_pairs: If false, compares row with row, as a loss does. `M` must then equal `N`.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `[..., N, M]`, or `[..., N]` row by row; float64 if an input is, else float32.

    Examples:
        >>> jo.box_iou(jnp.array([[0, 0, 4, 2]]), jnp.array([[0, 0, 2, 2], [4, 0, 6, 2]]))
        Array([[0.5, 0. ]], dtype=float32)
    """
    return _box_iou(  # type: ignore[no-any-return]
        _check.array("a", a),
        _check.array("b", b),
        kind=_check.choice("kind", kind, _KINDS),
        all_pairs=_check.flag("all_pairs", all_pairs),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
    )


@partial(jax.jit, static_argnames=("kind", "all_pairs", "pixel_offset"))
def _box_iou(a: Array, b: Array, *, kind: str, all_pairs: bool, pixel_offset: bool) -> Array:
    for name, boxes in (("a", a), ("b", b)):
        _check.boxes(name, boxes, min_rank=2 if all_pairs else 1)
    dtype = _check.float_dtype(a=a, b=b)
    batch = a.shape[:-2] if a.ndim > 2 and b.ndim > 2 else b.shape[:-2]
    if not all_pairs:
        _check.shape("b", b, (*batch, *a.shape[-2:]), f"a {a.shape} row by row")
        a, b = (jax.lax.broadcast_to_rank(x.astype(dtype), max(a.ndim, b.ndim)) for x in (a, b))
        return _overlap(a, b, kind, pixel_offset)

    _check.shape("b", b, (*batch, *b.shape[-2:]), f"the batch axes of a {a.shape}")
    for name, boxes in (("a", a), ("b", b)):
        _check.count(f"the number of boxes in {name}", boxes.shape[-2])
    return _box_iou_op(a.astype(dtype), b.astype(dtype), kind=kind, pixel_offset=pixel_offset)[0]


def _ratio(top: Array, bottom: Array) -> Array:
    """0 where `bottom` is, with a zero gradient."""
    zero = bottom == 0
    return jnp.where(zero, 0, top) / jnp.where(zero, 1, bottom)


# jnp.maximum's derivative fails on an explicitly sharded operand beside a shared one. As there, a tie splits it.
def _larger(p: Array, q: Array) -> Array:
    return jnp.where(p > q, p, jnp.where(p < q, q, p / 2 + q / 2))


def _smaller(p: Array, q: Array) -> Array:
    return -_larger(-p, -q)


def _overlap(a: Array, b: Array, kind: str, pixel_offset: bool) -> Array:
    """The formulas of csrc/detection/box_iou.h on boxes that broadcast, for XLA to fuse and JAX to differentiate."""
    offset = int(pixel_offset)
    first, second = jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-1)

    def size(box: Sequence[Array]) -> tuple[Array, Array]:
        return box[2] - box[0] + offset, box[3] - box[1] + offset

    def areas(p: Sequence[Array], q: Sequence[Array]) -> tuple[Array, Array]:
        width, height = size([*map(_larger, p[:2], q[:2]), *map(_smaller, p[2:], q[2:])])
        shared = jnp.where(width > 0, width, 0) * jnp.where(height > 0, height, 0)
        return shared, (jnp.multiply(*size(p)) + jnp.multiply(*size(q))) - shared

    # Pairs without overlap are replaced before any arithmetic, or their NaNs would reach the gradient.
    shared, union = areas(first, second)
    overlapping = _ratio(shared, union) > 0
    iou = _ratio(*areas(*([jnp.where(overlapping, x, 0) for x in box] for box in (first, second))))
    iou = jnp.where(overlapping, iou, 0)
    if kind == "iou":
        return iou

    width, height = size([*map(_smaller, first[:2], second[:2]), *map(_larger, first[2:], second[2:])])
    if kind == "giou":
        return iou - _ratio(width * height - union, width * height)

    dx, dy = ((first[i] + size(first)[i] / 2) - (second[i] + size(second)[i] / 2) for i in (0, 1))
    diou = iou - _ratio(dx * dx + dy * dy, width * width + height * height)
    if kind == "diou":
        return diou

    def angle(box: Sequence[Array]) -> Array:
        w, h = size(box)
        point = (w == 0) & (h == 0)
        return jnp.arctan2(jnp.where(point, 0, w), jnp.where(point, 1, h))

    v = 4 / math.pi**2 * (angle(first) - angle(second)) ** 2
    return diou - jax.lax.stop_gradient(_ratio(v, 1 - iou + v)) * v


def _all_pairs(a: Array, b: Array, *, kind: str, pixel_offset: bool, **_: object) -> list[Array]:
    # Under reverse mode the checkpoint saves the boxes, in place of a dozen N x M residuals.
    overlap = jax.checkpoint(
        lambda a, b: _overlap(a[..., :, None, :], b[..., None, :, :], kind, pixel_offset), prevent_cse=False
    )
    return [overlap(a, b)]


_box_iou_op = Op(
    "box_iou",
    core_ranks=(2, 2),
    out_shapes=lambda a, b, **_: [ShapeDtypeStruct((a.shape[0], b.shape[0]), a.dtype)],
    lower=lambda call, a, b, kind, pixel_offset, **_: call(a, b, kind=_KINDS.index(kind), pixel_offset=pixel_offset),
    jvp=differentiate(_all_pairs),
)
