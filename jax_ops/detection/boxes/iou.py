"""Overlap between boxes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import compat
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op, differentiate
from jax_ops.detection.boxes import plain
from jax_ops.detection.boxes.probiou import probiou
from jax_ops.detection.boxes.rotated import overlap as rotated_overlap
from jax_ops.detection.boxes.scaling import unit_scale
from jax_ops.detection.boxes.smooth import larger, ratio, smaller

_check = Checks("box_iou")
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


def check_kind(check: Checks, kind: object, rotated: bool, among: Sequence[str] = KINDS) -> str:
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


class _Lengths(NamedTuple):
    """What a pair of boxes measures along one axis."""

    a: Array  # negative where the box is inverted
    b: Array
    shared: Array  # negative where the boxes are apart
    hull: Array
    between_centres: Array

    def times(self, factor: Array) -> "_Lengths":
        return _Lengths(*(length * factor for length in self))


def _lengths(a: Sequence[Array], b: Sequence[Array], axis: int, offset: int) -> _Lengths:
    a1, a2, b1, b2 = (box[i] for box in (a, b) for i in (axis, axis + 2))
    side_a, side_b = a2 - a1 + offset, b2 - b1 + offset
    shared = smaller(a2, b2) - larger(a1, b1) + offset
    between_centres = (a1 + side_a / 2) - (b1 + side_b / 2)
    (a1, a2), (b1, b2) = _in_order(a1, a2, side_a, offset), _in_order(b1, b2, side_b, offset)
    return _Lengths(side_a, side_b, shared, larger(a2, b2) - smaller(a1, b1) + offset, between_centres)


def _in_order(start: Array, end: Array, side: Array, offset: int) -> tuple[Array, Array]:
    return jnp.where(side < 0, end + offset, start), jnp.where(side < 0, start - offset, end)


def _area(width: Array, height: Array) -> Array:
    return jnp.where(width < 0, 0, width) * jnp.where(height < 0, 0, height)


def _shared_and_union(x: _Lengths, y: _Lengths) -> tuple[Array, Array]:
    shared = jnp.where(x.shared > 0, x.shared, 0) * jnp.where(y.shared > 0, y.shared, 0)
    return shared, (_area(x.a, y.a) + _area(x.b, y.b)) - shared


def _covered(x: _Lengths, y: _Lengths) -> Array:
    """The part of the first box that the second covers."""
    overlapping = (x.shared > 0) & (y.shared > 0) & (x.a + x.b < math.inf) & (y.a + y.b < math.inf)
    x, y = jax.tree.map(lambda length: jnp.where(overlapping, length, 0), (x, y))
    x, y = x.times(unit_scale(x.a)), y.times(unit_scale(y.a))
    return ratio(x.shared * y.shared, x.a * y.a)


def _angle(width: Array, height: Array) -> Array:
    width, height = (jnp.where(side < 0, -side, side) for side in (width, height))
    scale, point = unit_scale(larger(width, height)), (width == 0) & (height == 0)
    return jnp.arctan2(jnp.where(point, 0, width * scale), jnp.where(point, 1, height * scale))


def _overlap(a: Array, b: Array, kind: str, pixel_offset: bool, rotated: bool) -> Array:
    """The formulas of the kernel's box_iou.h on boxes that broadcast, for XLA to fuse and JAX to differentiate."""
    if rotated:
        return probiou(a, b) if kind == "probiou" else rotated_overlap(a, b, kind)
    corners = plain.corners(a), plain.corners(b)
    along_x, along_y = (_lengths(*corners, axis, int(pixel_offset)) for axis in (0, 1))

    if kind == "ioa":
        return _covered(along_x, along_y)

    # For a ratio of areas, each axis may have its own unit.
    x, y = (d.times(unit_scale(d.hull if kind == "giou" else d.a + d.b)) for d in (along_x, along_y))
    shared, union = _shared_and_union(x, y)

    # Pairs without overlap are replaced before their lengths meet, or their NaNs would reach the gradient.
    overlapping = (shared > 0) & (union < math.inf)
    iou = ratio(*_shared_and_union(*jax.tree.map(lambda length: jnp.where(overlapping, length, 0), (x, y))))
    if kind == "iou":
        return iou
    if kind == "giou":
        return iou - ratio(x.hull * y.hull - union, x.hull * y.hull)

    scale = unit_scale(larger(along_x.hull, along_y.hull))
    x, y = along_x.times(scale), along_y.times(scale)
    diou = iou - ratio(x.between_centres**2 + y.between_centres**2, x.hull**2 + y.hull**2)
    if kind == "diou":
        return diou

    v = 4 / math.pi**2 * (_angle(along_x.a, along_y.a) - _angle(along_x.b, along_y.b)) ** 2
    return diou - jax.lax.stop_gradient(ratio(v, 1 - iou + v)) * v


def _all_pairs(a: Array, b: Array, *, kind: str, pixel_offset: bool, rotated: bool, **_: object) -> list[Array]:
    def as_the_kernel_sees(boxes: Array) -> Array:
        """The kernel, like nms, treats a box whose area overflows as infinite."""
        area = _area(*jnp.split(boxes[..., 2:] - boxes[..., :2] + int(pixel_offset), 2, axis=-1))
        return jnp.where(area == math.inf, math.inf, boxes)

    # Under reverse mode the checkpoint saves the boxes, in place of a dozen N x M residuals.
    overlap = jax.checkpoint(
        lambda a, b: _overlap(a[..., :, None, :], b[..., None, :, :], kind, pixel_offset, rotated), prevent_cse=False
    )
    return [overlap(a, b) if rotated else overlap(as_the_kernel_sees(a), as_the_kernel_sees(b))]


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
