"""Sampling a map at a grid or a list of points."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.sampling.operands import LAYOUTS
from jax_ops.sampling.points.operands import as_map, as_numbers, check_sizes, with_core
from jax_ops.sampling.points.primitives import sample
from jax_ops.sampling.points.sampler import COORDINATES, PADDINGS, Sampler
from jax_ops.sampling.taps import BYTES

_check = Checks("grid_sample")


def grid_sample(
    features: ArrayLike,
    grid: ArrayLike,
    *,
    mode: str = "bilinear",
    padding: str = "zeros",
    align_corners: bool = False,
    coordinates: str = "signed",
    layout: str = "NHWC",
) -> Array:
    """Reads a map at any points, as torch's `grid_sample` does.

    A point with a NaN coordinate is void: its value and its gradients are 0. So is a point that reflection would bring
    back from more than 2^20 pixels away. The result is differentiable in the features and the grid, to any order, and
    every gradient is repeatable bit for bit. On a whole pixel, the slope is that of the cell to the right or below.

    Args:
        features: `[..., H, W, C]`; float16, bfloat16, float32 or float64. Integers and bools give float32, and
            bool and uint8 are read in place.
        grid: `[..., *points, 2]`, as `(x, y)`. It starts with as many batch axes as the features have, and on either
            side one of size 1 is shared. Any number of axes of points may follow. Coordinates and sums are float64 if
            the features are, else float32. Keep the grid in float32, since 16 bits cannot place a point on a large map.
        mode: `"bilinear"`, `"nearest"`, which rounds halves to even, or `"bicubic"`.
        padding: What lies beyond the map: `"zeros"`, its `"border"` or its `"reflection"`.
        align_corners: If true, the ends of the coordinates' range are the centres of the outermost pixels. If false,
            they are those pixels' outer edges. Reflection mirrors at the same places.
        coordinates: `"signed"` spans the map from -1 to 1, and `"unit"` from 0 to 1. With `"pixel"`, pixel `(i, j)` is
            at `(j, i)`.
        layout: `"NHWC"`, or `"NCHW"` for features `[..., C, H, W]` and a result `[..., C, *points]`.

    Returns:
        `[..., *points, C]`, with the dtype of the features.

    Examples:
        >>> features = jnp.array([[10.0, 20.0], [30.0, 40.0]])[..., None]
        >>> jo.grid_sample(features, jnp.array([[0.5, 0], [1, 1], [1.5, 1]]), coordinates="pixel").ravel()
        Array([15., 40., 20.], dtype=float32)
    """
    sampler = Sampler(
        _check.choice("mode", mode, ("bilinear", "nearest", "bicubic")),
        _check.choice("padding", padding, PADDINGS),
        _check.choice("coordinates", coordinates, COORDINATES),
        _check.flag("align_corners", align_corners),
        _check.choice("layout", layout, LAYOUTS) == "NCHW",
    )
    return _grid_sample(_check.array("features", features), _check.array("grid", grid), sampler=sampler)


@jit(static_argnames="sampler")
def _grid_sample(features: Array, grid: Array, *, sampler: Sampler) -> Array:
    _check.rank("features", features, *LAYOUTS[sampler.channels_first][1:])
    rank = features.ndim - 3
    if grid.ndim <= rank or grid.shape[-1] != 2:
        reason = f", starting with the batch axes of features {features.shape}" * (rank > 0)
        _check.fail(ValueError, "grid", f"have shape [..., *points, 2]{reason}", grid.shape)
    BatchShape(_check, features, 3).array("grid", grid, grid.shape[rank:], f"features {features.shape}")
    features = features if features.dtype in BYTES else as_map(_check, "features", features)
    features = jnp.expand_dims(features, -4 if sampler.channels_first else -2)
    height, width, _, channels = sampler.map_sizes(features.shape)
    check_sizes(_check, (height, width), height * width, 1, channels)

    points = grid.shape[rank:-1]
    grid = with_core(_check, as_numbers(_check, "grid", grid, features), len(points) + 1, math.prod(points), 1, 1, 2)
    core = (channels, *points) if sampler.channels_first else (*points, channels)
    return with_core(_check, sample(features, grid, None, sampler), 3, *core)
