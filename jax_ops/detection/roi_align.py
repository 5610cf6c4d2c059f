"""Region pooling: the public function and its checks. The primitives are in `roi_primitives`."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.checks import Checks
from jax_ops.detection import roi_primitives

_check = Checks("roi_align")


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
) -> Array:
    """Cuts each region into a grid of bins, and averages bilinear samples of the features in each bin.

    Samples more than a pixel off the map count as 0. A region gives zeros, and gets and passes on no gradient, if its
    image index is out of range or one of its scaled coordinates is NaN or beyond 2^20. The result is differentiable in
    the features, the rois and the scale, to any order, and every gradient is repeatable bit for bit.

    Args:
        features: `[..., H, W, C]`; float16, bfloat16, float32 or float64.
        rois: `[..., R, 4]`, as `(x1, y1, x2, y2)`. Coordinates and sums are float64 if the features are, else float32.
        output_size: The grid `(h, w)`, or one number for both.
        spatial_scale: Multiplies the rois to give pixels of the map, such as `1 / 16`. It may be traced, and may have
            shape `[...]`.
        sampling_ratio: Samples a bin, along each axis. 0 (or less) takes as many as the bin is pixels long, rounded up.
        aligned: If true, pixel `i` covers `[i, i + 1)`. If false, it is centred on `i` and regions are at least one
            pixel wide, which is torchvision's default.
        image_index: Integers `[..., R]` that give each roi its image, with features `[..., B, H, W, C]`.
        layout: `"NHWC"`, or `"NCHW"` to put the channels before the two spatial axes in features and result.

    Returns:
        `[..., R, h, w, C]`, with the dtype of the features.

    Examples:
        >>> features = jnp.arange(16.0).reshape(4, 4, 1)
        >>> jo.roi_align(features, jnp.array([[0, 0, 4, 4]]), 2)[0, :, :, 0]
        Array([[ 2.5,  4.5],
               [10.5, 12.5]], dtype=float32)
    """
    is_pair = isinstance(output_size, tuple | list) or getattr(output_size, "ndim", 0) == 1
    sizes = tuple(output_size) if is_pair else (output_size, output_size)  # type: ignore[arg-type]
    if len(sizes) != 2:
        _check.fail(ValueError, "output_size", "be one integer or (height, width)", output_size)
    return _roi_align(  # type: ignore[no-any-return]
        _check.array("features", features),
        _check.array("rois", rois),
        _check.array("spatial_scale", spatial_scale),
        None if image_index is None else _check.integers("image_index", image_index),
        output_size=tuple(_check.integer("output_size", size, minimum=1) for size in sizes),
        sampling_ratio=max(_check.integer("sampling_ratio", sampling_ratio, limit=2**20), 0),
        aligned=_check.flag("aligned", aligned),
        layout=_check.choice("layout", layout, ("NHWC", "NCHW")),
    )


@partial(jax.jit, static_argnames=("output_size", "sampling_ratio", "aligned", "layout"))
def _roi_align(
    features: Array,
    rois: Array,
    scale: Array,
    image_index: Array | None,
    *,
    output_size: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
    layout: str,
) -> Array:
    library.check_dtype("roi_align", "features", features.dtype, " Convert them with .astype(jnp.float32).")
    indexed = "For torchvision's [R, 5], pass rois[:, 1:] and image_index=rois[:, 0].astype(int)."
    _check.boxes("rois", rois, "[..., R, 4]", hint=indexed if rois.shape[-1:] == (5,) else "")
    _check.float_dtype(rois=rois)
    batch, dtype = rois.shape[:-2], _check.float_dtype(features=features)

    core = [*([] if image_index is None else ["B"]), *layout[1:]]
    if features.ndim != len(batch) + len(core) or features.shape[: len(batch)] != batch:
        form = ", ".join([*map(str, batch), *core])
        stacked = image_index is None and features.ndim == len(batch) + 4
        hint = "To pool from a stack of images, pass image_index or give the rois its axis too." if stacked else ""
        _check.fail(ValueError, "features", f"have shape ({form}) to match rois {rois.shape}", features.shape, hint)
    if image_index is None:
        features = jnp.expand_dims(features, -4)
    else:
        _check.shape("image_index", image_index, rois.shape[:-1], f"rois {rois.shape}")
        if image_index.dtype.itemsize == 8:  # out of range must not wrap into range
            image_index = jnp.clip(image_index.astype(jnp.int64), -1, 2**31 - 1)
        image_index = image_index.astype(jnp.int32)

    size = dict(zip(layout, features.shape[-4:], strict=True))
    _check.count("the number of pixels in a map", size["H"], size["W"])
    _check.count("the number of channels", size["C"], limit=2**24)
    _check.count("the number of bins in output_size", *output_size, limit=2**24)
    _check.count("the number of rois", *rois.shape[:-1])

    geometry = roi_primitives.Geometry(
        (size["N"], size["H"], size["W"]), output_size, sampling_ratio, aligned, channels_first=layout == "NCHW"
    )
    scale = _check.scalar("spatial_scale", scale, dtype, batch)
    return roi_primitives.pool(features, rois.astype(dtype), scale, image_index, geometry)
