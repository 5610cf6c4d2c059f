"""Region pooling from one map."""

from __future__ import annotations

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.jit import jit
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.sampling.roi_align.geometry import RoiGeometry

_check = BoxChecks("roi_align")


def roi_align(
    features: ArrayLike,
    rois: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scale: ArrayLike = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    image_index: ArrayLike | None = None,
    layout: str = "NHWC",
    rotated: bool = False,
) -> Array:
    """Cuts each region into a grid of bins, and averages bilinear samples of the features in each bin.

    Samples more than a pixel off the map count as 0. A region gives zeros, and gets and passes on no gradient, if its
    image index is out of range or one of its scaled coordinates is NaN or beyond 2^20. The result is differentiable in
    the features, the rois and the scale, to any order. Every gradient is repeatable bit for bit, except the plain JAX
    form's for the features on a GPU.

    An empty or inverted box, such as padding, gives zeros with the default `sampling_ratio` and `aligned`. With others
    it is sampled like any box, so mask those rows.

    Args:
        features: `[..., H, W, C]`; float16, bfloat16, float32 or float64. Integers and bools give float32, and
            bool and uint8 are read in place.
        rois: `[..., R, 4]`, as `(x1, y1, x2, y2)`. Coordinates and sums are float64 if the features are, else float32.
        output_size: The grid `(h, w)`, or one number for both.
        spatial_scale: Multiplies the rois to give pixels of the map, such as `1 / 16`. It may be traced, and may have
            shape `[...]`.
        sampling_ratio: Samples a bin, along each axis. 0 (or less) takes as many as the bin is pixels long, rounded up.
        aligned: If true, pixel `i` covers `[i, i + 1)`. If false, it is centred on `i` and regions are at least one
            pixel wide, which is torchvision's default.
        image_index: Integers `[..., R]` that give each roi its image, with features `[..., B, H, W, C]`.
        layout: `"NHWC"`, or `"NCHW"` to put the channels before the two spatial axes in features and result.
        rotated: Whether rois are `(cx, cy, w, h, angle)`, in radians that turn +x towards +y. The grid turns with them.

    Returns:
        `[..., R, h, w, C]`, with the dtype of the features.

    Examples:
        >>> features = jnp.arange(16.0).reshape(4, 4, 1)
        >>> jo.roi_align(features, jnp.array([[0, 0, 4, 4]]), 2)[0, :, :, 0]
        Array([[ 2.5,  4.5],
               [10.5, 12.5]], dtype=float32)
    """
    return _roi_align(
        _check.array("features", features),
        _check.array("rois", rois),
        _check.array("spatial_scale", spatial_scale),
        _check.optional_integers("image_index", image_index),
        geometry=RoiGeometry.of(_check, output_size, sampling_ratio, aligned, layout, rotated),
    )


@jit(static_argnames="geometry")
def _roi_align(
    features: Array, rois: Array, scale: Array, image_index: Array | None, *, geometry: RoiGeometry
) -> Array:
    _, terms = geometry.terms(_check, {"features": features}, rois, scale, image_index)
    return geometry.pool(terms)
