"""Overlap between boxes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op, differentiate
from jax_ops.detection.boxes import plain
from jax_ops.detection.boxes.scaling import unit_scale

_check = Checks("box_iou")
_KINDS = ("iou", "giou", "diou", "ciou")  # in the order of the kernel's IouKind


def box_iou(
    a: ArrayLike, b: ArrayLike, *, kind: str = "iou", all_pairs: bool = True, pixel_offset: bool = False
) -> Array:
    """Intersection over union, or its generalised, distance or complete form.

    An empty, inverted, NaN or infinite box has IoU 0 with everything, itself included, and where the IoU is 0 so is its
    gradient. In the other kinds an inverted box covers no area but reaches as far as its corners, so it never scores
    above 0, and a term whose divisor is 0 is 0. The all-pairs IoU is bit for bit what `nms` tests.

    Args:
        a: `[..., N, 4]`, as `(x1, y1, x2, y2)`.
        b: `[..., M, 4]`. The batch axes of the two broadcast.
        kind: `"iou"`, `"giou"`, `"diou"` or `"ciou"`. CIoU's weight `alpha` is a constant under differentiation.
        all_pairs: If false, compares row with row, as a loss does. `M` and `N` must then broadcast.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.

    Returns:
        `[..., N, M]`, or `[..., N]` row by row; float64 if an input is, else float32.

    Examples:
        >>> jo.box_iou(jnp.array([[0, 0, 4, 2]]), jnp.array([[0, 0, 2, 2], [4, 0, 6, 2]]))
        Array([[0.5, 0. ]], dtype=float32)
    """
    return _box_iou(
        _check.array("a", a),
        _check.array("b", b),
        kind=_check.choice("kind", kind, _KINDS),
        all_pairs=_check.flag("all_pairs", all_pairs),
        pixel_offset=_check.flag("pixel_offset", pixel_offset),
    )


@jit(static_argnames=("kind", "all_pairs", "pixel_offset"))
def _box_iou(a: Array, b: Array, *, kind: str, all_pairs: bool, pixel_offset: bool) -> Array:
    for name, boxes in (("a", a), ("b", b)):
        _check.boxes(name, boxes, min_rank=2 if all_pairs else 1)
    dtype = _check.float_dtype(a=a, b=b)
    if not all_pairs:
        BatchShape(_check, a, 1).array("b", b, (4,), f"a {a.shape} row by row", adds_axes=True)
        a, b = (jax.lax.broadcast_to_rank(x.astype(dtype), max(a.ndim, b.ndim)) for x in (a, b))
        return _overlap(a, b, kind, pixel_offset)

    BatchShape(_check, a, 2).array("b", b, b.shape[-2:], f"the batch axes of a {a.shape}", adds_axes=True)
    for name, boxes in (("a", a), ("b", b)):
        _check.count(f"the number of boxes in {name}", boxes.shape[-2])
    return _box_iou_op(a.astype(dtype), b.astype(dtype), kind=kind, pixel_offset=pixel_offset)[0]


def _ratio(top: Array, bottom: Array) -> Array:
    """The quotient, or 0 with a zero gradient where `bottom` is 0."""
    zero = bottom == 0
    return jnp.where(zero, 0, top) / jnp.where(zero, 1, bottom)


# jnp.maximum's derivative fails on an explicitly sharded operand beside a shared one. As there, a tie splits it.
def _larger(p: Array, q: Array) -> Array:
    return jnp.where(p > q, p, jnp.where(p < q, q, p / 2 + q / 2))


def _smaller(p: Array, q: Array) -> Array:
    return -_larger(-p, -q)


class _Lengths(NamedTuple):
    """What a pair of boxes measures along one axis."""

    a: Array  # negative where the box is inverted
    b: Array
    shared: Array  # negative where the boxes are apart
    hull: Array
    between_centres: Array

    def times(self, factor: Array) -> "_Lengths":
        return _Lengths(*(length * factor for length in self))


def _lengths(a: Array, b: Array, axis: int, offset: int) -> _Lengths:
    a1, a2, b1, b2 = (box[..., i] for box in (a, b) for i in (axis, axis + 2))
    side_a, side_b = a2 - a1 + offset, b2 - b1 + offset
    shared = _smaller(a2, b2) - _larger(a1, b1) + offset
    between_centres = (a1 + side_a / 2) - (b1 + side_b / 2)
    (a1, a2), (b1, b2) = _in_order(a1, a2, side_a, offset), _in_order(b1, b2, side_b, offset)
    return _Lengths(side_a, side_b, shared, _larger(a2, b2) - _smaller(a1, b1) + offset, between_centres)


def _in_order(start: Array, end: Array, side: Array, offset: int) -> tuple[Array, Array]:
    return jnp.where(side < 0, end + offset, start), jnp.where(side < 0, start - offset, end)


def _area(width: Array, height: Array) -> Array:
    return jnp.where(width < 0, 0, width) * jnp.where(height < 0, 0, height)


def _shared_and_union(x: _Lengths, y: _Lengths) -> tuple[Array, Array]:
    shared = jnp.where(x.shared > 0, x.shared, 0) * jnp.where(y.shared > 0, y.shared, 0)
    return shared, (_area(x.a, y.a) + _area(x.b, y.b)) - shared


def _angle(width: Array, height: Array) -> Array:
    width, height = (jnp.where(side < 0, -side, side) for side in (width, height))
    scale, point = unit_scale(_larger(width, height)), (width == 0) & (height == 0)
    return jnp.arctan2(jnp.where(point, 0, width * scale), jnp.where(point, 1, height * scale))


def _overlap(a: Array, b: Array, kind: str, pixel_offset: bool) -> Array:
    """The formulas of the kernel's box_iou.h on boxes that broadcast, for XLA to fuse and JAX to differentiate."""
    along_x, along_y = (_lengths(a, b, axis, int(pixel_offset)) for axis in (0, 1))

    # For a ratio of areas, each axis may have its own unit.
    x, y = (d.times(unit_scale(d.hull if kind == "giou" else d.a + d.b)) for d in (along_x, along_y))
    shared, union = _shared_and_union(x, y)

    # Pairs without overlap are replaced before their lengths meet, or their NaNs would reach the gradient.
    overlapping = (shared > 0) & (union < math.inf)
    iou = _ratio(*_shared_and_union(*jax.tree.map(lambda length: jnp.where(overlapping, length, 0), (x, y))))
    if kind == "iou":
        return iou
    if kind == "giou":
        return iou - _ratio(x.hull * y.hull - union, x.hull * y.hull)

    scale = unit_scale(_larger(along_x.hull, along_y.hull))
    x, y = along_x.times(scale), along_y.times(scale)
    diou = iou - _ratio(x.between_centres**2 + y.between_centres**2, x.hull**2 + y.hull**2)
    if kind == "diou":
        return diou

    v = 4 / math.pi**2 * (_angle(along_x.a, along_y.a) - _angle(along_x.b, along_y.b)) ** 2
    return diou - jax.lax.stop_gradient(_ratio(v, 1 - iou + v)) * v


def _all_pairs(a: Array, b: Array, *, kind: str, pixel_offset: bool, **_: object) -> list[Array]:
    def as_the_kernel_sees(boxes: Array) -> Array:
        """The kernel, like nms, treats a box whose area overflows as infinite."""
        area = _area(*jnp.split(boxes[..., 2:] - boxes[..., :2] + int(pixel_offset), 2, axis=-1))
        return jnp.where(area == math.inf, math.inf, boxes)

    # Under reverse mode the checkpoint saves the boxes, in place of a dozen N x M residuals.
    overlap = jax.checkpoint(
        lambda a, b: _overlap(a[..., :, None, :], b[..., None, :, :], kind, pixel_offset), prevent_cse=False
    )
    return [overlap(as_the_kernel_sees(a), as_the_kernel_sees(b))]


_box_iou_op = Op(
    "box_iou",
    core_ranks=(2, 2),
    out_shapes=lambda a, b, **_: [ShapeDtypeStruct((a.shape[0], b.shape[0]), a.dtype)],
    lower=lambda call, a, b, kind, pixel_offset, **_: call(a, b, kind=_KINDS.index(kind), pixel_offset=pixel_offset),
    plain=plain.box_iou,
    jvp=differentiate(_all_pairs),
)
