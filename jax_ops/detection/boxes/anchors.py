"""Anchor grids."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit

_check = Checks("generate_anchors")
_Numbers = np.ndarray[Any, Any]


def generate_anchors(
    feature_size: Sequence[int],
    stride: float | Sequence[float],
    sizes: float | Sequence[float],
    aspect_ratios: float | Sequence[float],
    *,
    offset: float = 0.0,
    pixel_offset: bool = False,
    round_sides: bool = True,
    order: str = "ratio_major",
) -> Array:
    """The anchors of one feature map: each size in each ratio, around each cell. All arguments are static.

    So the result is a constant under `jax.grad`. Anchors are not clipped to the image. Arguments that would give an
    empty anchor are refused.

    Args:
        feature_size: The map's `(H, W)`.
        stride: Pixels from one cell to the next: one number, or `(along y, along x)`.
        sizes: The square roots of the anchors' areas, in pixels.
        aspect_ratios: Heights over widths.
        offset: Where in its cell an anchor is centred. 0 is the corner, as in torchvision, and 0.5 the middle.
        pixel_offset: Whether a box's width is `x2 - x1 + 1`.
        round_sides: Whether half of each side is a whole number of pixels, as in torchvision. With `pixel_offset`,
            sides are rounded as in Detectron and PaddlePaddle. If false, areas and ratios are exact, as in detectron2,
            and any unit of length will do.
        order: Of a cell's `A` anchors. `"ratio_major"` lists every size of the first ratio first, as torchvision does.
            `"size_major"` lists every ratio of the first size first, as detectron2 does.

    Returns:
        float32 `[H * W * A, 4]`, ordered by row, by column and then by `order`. That is the order of a head's
        `[H, W, A * 4]` output after `reshape(-1, 4)`.

    Examples:
        >>> jo.generate_anchors((1, 2), 16, 32, (1, 4), offset=0.5).astype(int).tolist()
        [[-8, -8, 24, 24], [0, -24, 16, 40], [8, -8, 40, 24], [16, -24, 32, 40]]
    """
    shape = _check.integer_tuple("feature_size", feature_size, minimum=0)
    if len(shape) != 2:
        _check.fail(ValueError, "feature_size", "be (height, width)", feature_size)
    steps = _numbers("stride", stride)
    if len(steps) not in (1, 2):
        _check.fail(ValueError, "stride", "be one number or two", stride)
    shift = _numbers("offset", offset, positive=False)
    if len(shift) != 1:
        _check.fail(ValueError, "offset", "be one number", offset)
    sy, sx = np.broadcast_to(steps, 2)
    size, ratio = _numbers("sizes", sizes), _numbers("aspect_ratios", aspect_ratios)[:, None]
    _check.count("the number of anchors", *shape, size.size, ratio.size)

    o = _check.flag("pixel_offset", pixel_offset)
    rounded = _check.flag("round_sides", round_sides)
    if not rounded:
        halves = [(size / np.sqrt(ratio) - o) / 2, (size * np.sqrt(ratio) - o) / 2]
    elif o:
        width = np.floor(np.sqrt(sx * sy / ratio) + 0.5)
        halves = [(width * size / sx - 1) / 2, (np.floor(width * ratio + 0.5) * size / sy - 1) / 2]
    else:
        halves = [np.rint(size / np.sqrt(ratio) / 2), np.rint(size * np.sqrt(ratio) / 2)]
    half = np.stack(halves, -1)  # [ratios, sizes, 2]
    centre = shift * [sx - o, sy - o]

    last = [0 if jax.export.is_symbolic_dim(n) else max(n - 1, 0) for n in shape]
    reach = np.abs(centre) + np.multiply(last[::-1], [sx, sy]) + np.abs(half)
    _check_sides(2 * half + o, reach, size, ratio[:, 0], rounded)

    if _check.choice("order", order, ("ratio_major", "size_major")) == "size_major":
        half = half.swapaxes(0, 1)
    cell = np.concatenate([centre - half, centre + half], -1).reshape(-1, 4)
    return _grid(cell.astype(np.float32), np.float32(sy), np.float32(sx), shape)


def _check_sides(sides: _Numbers, reach: _Numbers, sizes: _Numbers, ratios: _Numbers, rounded: bool) -> None:
    """A side must exceed float32's spacing at `reach`, its largest coordinate, or its two ends may be one number."""
    with np.errstate(over="ignore", invalid="ignore"):
        lost = ~(sides > np.spacing(reach.astype(np.float32)))
    if lost.any():
        r, s, axis = np.argwhere(lost)[0]
        side = sides[r, s, axis]
        hint = (
            "Sides are rounded to whole pixels. Pass round_sides=False to keep them exact."
            if rounded and side <= 0
            else f"float32 cannot hold that at a coordinate of {reach[r, s, axis]:g}."
        )
        got = f"a {('width', 'height')[axis]} of {side:g} for size {sizes[s]:g} and ratio {ratios[r]:g}"
        _check.fail(ValueError, "sizes and aspect_ratios", "give anchors that are not empty", got, hint)


def _numbers(name: str, values: Any, *, positive: bool = True) -> _Numbers:
    array = _check.concrete(name, values)
    _check.float_dtype(**{name: array})
    numbers = np.atleast_1d(array).astype(np.float64)
    if numbers.ndim > 1:
        _check.fail(ValueError, name, "be a number or a flat sequence", f"shape {numbers.shape}")
    if not ((numbers > (0 if positive else -math.inf)) & (numbers < math.inf)).all():
        _check.fail(ValueError, name, "be positive and finite" if positive else "be finite", values)
    return np.asarray(numbers)


@jit(static_argnames="shape")
def _grid(cell: Array, sy: Array, sx: Array, shape: tuple[int, int]) -> Array:
    """Built by XLA, so that a jitted caller holds no large constant."""
    y, x = jnp.meshgrid(
        *(jnp.arange(n, dtype=np.float32) * s for n, s in zip(shape, (sy, sx), strict=True)), indexing="ij"
    )
    return (jnp.stack([x, y, x, y], -1)[:, :, None] + cell[None, None]).reshape(math.prod(shape) * len(cell), 4)
