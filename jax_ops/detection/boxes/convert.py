"""Conversions between box formats. They are `jax.numpy`, which XLA fuses into its neighbours."""

from __future__ import annotations

import itertools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.detection.boxes.scaling import unit_scale
from jax_ops.detection.boxes.smooth import larger, smaller

_check = Checks("convert_boxes")
_COLUMNS = {"xyxy": 4, "yxyx": 4, "xywh": 4, "cxcywh": 4, "cxcywha": 5, "cxcywhr": 5, "xyxyxyxy": 8}

Numbers = list[Array]  # a box's columns


def convert_boxes(boxes: ArrayLike, source: str, target: str, *, angle_start: ArrayLike | None = None) -> Array:
    """Rewrites boxes from one format to another.

    The upright formats are `"xyxy"` (two corners, which every other op takes), `"yxyx"` (TensorFlow's order), `"xywh"`
    (COCO's corner and size) and `"cxcywh"` (centre and size). A number that both formats hold is copied exactly.
    Nothing is clamped, so an inverted box gets a negative size. Gradients pass through every conversion.

    The rotated formats are `"cxcywha"` (what `rotated=True` takes, in radians that turn +x towards +y), `"cxcywhr"`
    (torchvision's, in degrees the other way) and `"xyxyxyxy"` (four corners, clockwise on screen from the box's top
    left). An upright target gets the enclosing box. Corners that are not a rectangle get the smallest one around them.

    Args:
        boxes: `[..., 4]`, `[..., 5]` or `[..., 8]`, as the format has it.
        source: The format of `boxes`.
        target: The format of the result.
        angle_start: For the target `"cxcywha"`: the long side comes first, and the angle is from this up to this plus
            pi. Only regression targets need that. It may be traced.

    Returns:
        The boxes; float64 if `boxes` is, else float32.

    Examples:
        >>> jo.convert_boxes(jnp.array([10, 20, 30, 60]), "xyxy", "cxcywh")
        Array([20., 40., 20., 40.], dtype=float32)
    """
    source, target = _check.choice("source", source, _COLUMNS), _check.choice("target", target, _COLUMNS)
    if angle_start is not None and target != "cxcywha":
        _check.fail(ValueError, "target", "be 'cxcywha' if there is an angle_start", repr(target))
    return _convert_boxes(_check.array("boxes", boxes), _check.optional("angle_start", angle_start), source, target)


@jit(static_argnames=("source", "target"))
def _convert_boxes(boxes: Array, angle_start: Array | None, source: str, target: str) -> Array:
    if boxes.shape[-1:] != (_COLUMNS[source],):
        _check.fail(ValueError, "boxes", f"have shape [..., {_COLUMNS[source]}]", boxes.shape)
    boxes = boxes.astype(_check.float_dtype(boxes=boxes))
    if _COLUMNS[source] == _COLUMNS[target] == 4:
        return _upright(boxes, source, target)
    if source == target and angle_start is None:
        return boxes

    box = list(jnp.unstack(_upright(boxes, source, "cxcywh") if _COLUMNS[source] == 4 else boxes, axis=-1))
    if source == "xyxyxyxy" and _COLUMNS[target] == 4:
        (x1, x2), (y1, y2) = _span(box[::2]), _span(box[1::2])
        return _upright(jnp.stack([x1, y1, x2, y2], -1), "xyxy", target)
    if source == "xyxyxyxy":
        box = _smallest_rectangle(box[::2], box[1::2])
    elif source == "cxcywhr":
        box[4] = -jnp.radians(box[4])
    elif source != "cxcywha":
        box.append(jnp.zeros_like(box[0]))

    x, y, width, height, angle = box
    if angle_start is not None:
        start = BatchShape(_check, angle, angle.ndim).scalar("angle_start", angle_start, angle.dtype)
        box[2:] = _long_side_first(width, height, angle, start)
    elif target == "cxcywhr":
        box[4] = 0 - jnp.degrees(angle)
    elif target != "cxcywha":
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        if target != "xyxyxyxy":
            sides = width * abs(cos) + height * abs(sin), width * abs(sin) + height * abs(cos)
            return _upright(jnp.stack([x, y, *sides], -1), "cxcywh", target)
        ends = [(i * width / 2, j * height / 2) for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
        box = [number for u, v in ends for number in (x + (u * cos - v * sin), y + (u * sin + v * cos))]
    return jnp.stack(box, -1)


def _upright(boxes: Array, source: str, target: str) -> Array:
    first, second = jnp.split(boxes, 2, axis=-1)
    if source == "yxyx":
        first, second = jnp.flip(first, -1), jnp.flip(second, -1)

    if source == "cxcywh":
        low, high, centre, size = first - second / 2, first + second / 2, first, second
    else:
        high, size = (first + second, second) if source == "xywh" else (second, second - first)
        low, centre = first, first + size / 2

    pairs = {
        "xyxy": (low, high),
        "yxyx": (jnp.flip(low, -1), jnp.flip(high, -1)),
        "xywh": (low, size),
        "cxcywh": (centre, size),
    }
    return jnp.concatenate(pairs[target], axis=-1)


def _span(values: Numbers) -> tuple[Array, Array]:
    a, b, c, d = values
    return smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))


def _smallest_rectangle(xs: Numbers, ys: Numbers) -> Numbers:
    """One of its sides runs through two of the points. Its width is on the axis nearest the line from the first two."""
    x0, y0 = xs[0], ys[0]
    xs, ys = [x - x0 for x in xs], [y - y0 for y in ys]
    scale = unit_scale(sum(map(abs, xs + ys), jnp.zeros_like(x0)))
    xs, ys = [x * scale for x in xs], [y * scale for y in ys]

    def spans(dx: Array, dy: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        points = list(zip(xs, ys, strict=True))
        return _span([x * dx + y * dy for x, y in points]), _span([y * dx - x * dy for x, y in points])

    dx, dy, least = jnp.ones_like(x0), jnp.zeros_like(x0), jnp.full_like(x0, jnp.inf)
    for i, j in itertools.combinations(range(4), 2):
        ex, ey = xs[j] - xs[i], ys[j] - ys[i]
        (u1, u2), (v1, v2) = spans(ex, ey)
        area = lax.stop_gradient((u2 - u1) * (v2 - v1) / (ex * ex + ey * ey))  # NaN if the two points are one
        # A later direction must win by more than rounding, or a true rectangle would get any of its four sides.
        better = area < least * (1 - 16 * jnp.finfo(area.dtype).eps)
        dx, dy, least = jnp.where(better, ex, dx), jnp.where(better, ey, dy), jnp.where(better, area, least)

    along, across = xs[1] * dx + ys[1] * dy, ys[1] * dx - xs[1] * dy
    turned = abs(across) > abs(along)
    backwards = jnp.where(turned, across, along) < 0
    dx, dy = (jnp.where(backwards, -d, d) for d in (jnp.where(turned, -dy, dx), jnp.where(turned, dx, dy)))
    length = jnp.sqrt(dx * dx + dy * dy)
    cos, sin = dx / length, dy / length
    (u1, u2), (v1, v2) = spans(cos, sin)
    u, v = (u1 + u2) / 2, (v1 + v2) / 2
    lengths = [x / scale for x in (u * cos - v * sin, u * sin + v * cos, u2 - u1, v2 - v1)]
    return [x0 + lengths[0], y0 + lengths[1], *lengths[2:], jnp.arctan2(dy, dx)]


def _long_side_first(width: Array, height: Array, angle: Array, start: Array) -> Numbers:
    swap = height > width
    angle = jnp.where(swap, angle + math.pi / 2, angle)
    angle -= math.pi * jnp.floor((angle - start) / math.pi)
    # Rounding can leave an angle just outside either end, which are one direction.
    outside = (angle < start) | (angle >= start + math.pi)
    angle = jnp.where(outside, start + (angle - lax.stop_gradient(angle)), angle)
    return [jnp.where(swap, height, width), jnp.where(swap, width, height), angle]
