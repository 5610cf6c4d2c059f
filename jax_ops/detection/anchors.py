"""Anchor grids."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.checks import Checks

_check = Checks("generate_anchors")


def generate_anchors(
    feature_size: Sequence[int],
    stride: float | Sequence[float],
    sizes: float | Sequence[float],
    aspect_ratios: float | Sequence[float],
    *,
    offset: float = 0.0,
    pixel_offset: bool = False,
) -> Array:
    """The anchors of one feature map: each size in each ratio, around each cell. All arguments are static.

    So the result is a constant under `jax.grad`. Anchors are not clipped to the image.

    Args:
        feature_size: The map's `(H, W)`.
        stride: Pixels from one cell to the next: one number, or `(along y, along x)`.
        sizes: The square roots of the anchors' areas, in pixels.
        aspect_ratios: Heights over widths.
        offset: Where in its cell an anchor is centred. 0 is the corner, as in torchvision, and 0.5 the middle.
        pixel_offset: Whether to round sides as Detectron and PaddlePaddle do, for widths of `x2 - x1 + 1`. Otherwise
            half of each side is a whole number of pixels.

    Returns:
        float32 `[H * W * A, 4]`, ordered by row, column, ratio and size. That is the order of a head's `[H, W, A * 4]`
        output after `reshape(-1, 4)`.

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
    if o:
        width = np.floor(np.sqrt(sx * sy / ratio) + 0.5)
        halves = [(width * size / sx - 1) / 2, (np.floor(width * ratio + 0.5) * size / sy - 1) / 2]
    else:
        halves = [np.rint(size / np.sqrt(ratio) / 2), np.rint(size * np.sqrt(ratio) / 2)]
    half = np.stack(halves, -1).reshape(-1, 2)
    cell = np.hstack([-half, half]) + np.tile(shift * [sx - o, sy - o], 2)
    return _grid(cell.astype(np.float32), np.float32(sy), np.float32(sx), shape)  # type: ignore[no-any-return]


def _numbers(name: str, values: Any, *, positive: bool = True) -> np.ndarray[Any, Any]:
    array = _check.concrete(name, values)
    _check.float_dtype(**{name: array})
    numbers = np.atleast_1d(array).astype(np.float64)
    if numbers.ndim > 1:
        _check.fail(ValueError, name, "be a number or a flat sequence", f"shape {numbers.shape}")
    if not ((numbers > (0 if positive else -math.inf)) & (numbers < math.inf)).all():
        _check.fail(ValueError, name, "be positive and finite" if positive else "be finite", values)
    return np.asarray(numbers)


@partial(jax.jit, static_argnames="shape")
def _grid(cell: Array, sy: Array, sx: Array, shape: tuple[int, int]) -> Array:
    """Built by XLA, so that a jitted caller holds no large constant."""
    y, x = jnp.meshgrid(
        *(jnp.arange(n, dtype=np.float32) * s for n, s in zip(shape, (sy, sx), strict=True)), indexing="ij"
    )
    return (jnp.stack([x, y, x, y], -1)[:, :, None] + cell[None, None]).reshape(math.prod(shape) * len(cell), 4)
