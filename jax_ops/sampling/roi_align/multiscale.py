"""Region pooling from a feature pyramid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.literals import remembered
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.sampling.roi_align.geometry import MAX_PYRAMID_LEVELS, RoiGeometry

_check = BoxChecks("multiscale_roi_align")


def multiscale_roi_align(
    features: Sequence[ArrayLike],
    rois: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    canonical_size: ArrayLike = 224,
    canonical_level: int = 4,
    image_index: ArrayLike | None = None,
    layout: str = "NHWC",
    rotated: bool = False,
) -> Array:
    """`roi_align` on the level of a pyramid that suits each roi's size, in one launch.

    A roi goes to the level whose scale is `2 ** -floor(canonical_level + log2(sqrt(area) / canonical_size) + 1e-6)`,
    or the nearest that there is; one without a positive area goes to the first. The choice is a constant under
    `jax.grad`. The result is differentiable in every level and in the rois, as that of `roi_align` is.

    Args:
        features: Up to 8 levels `[..., H, W, C]`, from fine to coarse. Levels of different dtypes are promoted.
        rois: `[..., R, 4]`, as `(x1, y1, x2, y2)` in pixels of the image.
        output_size: The grid `(h, w)`, or one number for both.
        spatial_scales: One static number a level, each half the one before, such as `(1 / 4, 1 / 8, 1 / 16)`.
        sampling_ratio: Samples a bin, along each axis. 0 (or less) takes as many as the bin is pixels long, rounded up.
        aligned: As in `roi_align`. torchvision's `MultiScaleRoIAlign` has `False`.
        canonical_size: The side of the smallest square that goes to `canonical_level`. It may be traced, and may have
            shape `[...]`.
        canonical_level: That level, as the exponent of its stride.
        image_index: Integers `[..., R]` that give each roi its image, with levels `[..., B, H, W, C]`.
        layout: `"NHWC"`, or `"NCHW"` to put the channels before the two spatial axes in features and result.
        rotated: Whether rois are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y. The grid turns with them.

    Returns:
        `[..., R, h, w, C]`, with the dtype of the features.

    Examples:
        >>> levels = [jnp.zeros((32, 32, 1)), jnp.ones((16, 16, 1))]
        >>> rois = jnp.array([[0, 0, 50, 50], [0, 0, 120, 120]])
        >>> jo.multiscale_roi_align(levels, rois, 1, spatial_scales=(1 / 4, 1 / 8)).ravel().round()
        Array([0., 1.], dtype=float32)
    """
    if not isinstance(features, list | tuple):
        _check.fail(TypeError, "features", "be a list or tuple of levels", type(features).__name__)
    if not 1 <= len(features) <= MAX_PYRAMID_LEVELS:
        _check.fail(ValueError, "features", f"have from 1 to {MAX_PYRAMID_LEVELS} levels", len(features))
    if isinstance(canonical_size, int | float) and not canonical_size > 0:
        _check.fail(ValueError, "canonical_size", "be positive", canonical_size)
    scale = _first_scale(_check, spatial_scales, len(features))
    second_level = math.floor(0.5 - math.log2(scale)) + 1
    steps = second_level - _check.integer("canonical_level", canonical_level, minimum=-32, limit=32)
    return _multiscale_roi_align(
        [_check.array(f"features[{i}]", x) for i, x in enumerate(features)],
        _check.array("rois", rois),
        _check.array("canonical_size", canonical_size),
        _check.optional_integers("image_index", image_index),
        scale=scale,
        area_factor=4.0 ** (steps - 1e-6),
        geometry=RoiGeometry.of(_check, output_size, sampling_ratio, aligned, layout, rotated),
    )


@remembered
def _first_scale(check: Checks, spatial_scales: Any, levels: int) -> float:
    scales = check.concrete("spatial_scales", spatial_scales)
    check.float_dtype(spatial_scales=scales)
    if scales.shape != (levels,):
        check.fail(ValueError, "spatial_scales", f"have one number for each of the {levels} levels", spatial_scales)
    first = float(scales[0])
    halves = all(math.isclose(x, first / 2**i, rel_tol=1e-7) for i, x in enumerate(scales))
    if not (2**-30 <= first <= 2**30 and halves):
        expected = "be positive, and each half the one before"
        check.fail(ValueError, "spatial_scales", expected, spatial_scales, "A level's scale is 1 / its stride.")
    return first


@jit(static_argnames=("scale", "area_factor", "geometry"))
def _multiscale_roi_align(
    features: list[Array],
    rois: Array,
    canonical_size: Array,
    image_index: Array | None,
    *,
    scale: float,
    area_factor: float,
    geometry: RoiGeometry,
) -> Array:
    levels = {f"features[{i}]": x for i, x in enumerate(features)}
    batch, terms = geometry.terms(_check, levels, rois, jnp.asarray(scale), image_index)
    size = batch.scalar("canonical_size", canonical_size, terms["regions"].dtype)
    return geometry.pool(terms | {"second_level_area": size * size * area_factor})
