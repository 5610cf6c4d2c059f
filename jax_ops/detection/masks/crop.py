"""The targets of a mask head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.checks import as_int32
from jax_ops.core.jit import jit
from jax_ops.core.limits import MAX_BLOCKS, Sizes
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.masks.operands import check_bitmaps
from jax_ops.sampling.plain import RegionSum
from jax_ops.sampling.roi_align.geometry import RoiGeometry
from jax_ops.sampling.roi_align.plain import place_rois

_check = BoxChecks("crop_masks")


def crop_masks(
    masks: ArrayLike,
    rois: ArrayLike,
    matched: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scale: ArrayLike = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Array:
    """Crops each roi from the mask that it was matched with, and resizes it. These are Mask R-CNN's mask targets.

    It is `roi_align` of one-channel maps of zeros and ones, but it reads the masks in place. The kernels give the same
    bits on CPU and GPU, so a threshold on the result gives the same targets. It is a constant under `jax.grad`.

    Args:
        masks: bool or uint8 `[..., G, H, W]`. Any value but 0 counts as 1.
        rois: `[..., R, 4]`, as `(x1, y1, x2, y2)`. They are converted to float32.
        matched: Integers `[..., R]`, each roi's mask. One outside `0` to `G - 1` gives zeros, so `Samples.matched` can
            be passed as it is.
        output_size: The grid `(h, w)`, or one number for both.
        spatial_scale: Multiplies the rois to give pixels of the masks. It may be traced, and may have shape `[...]`.
        sampling_ratio: As in `roi_align`.
        aligned: As in `roi_align`.

    Returns:
        float32 `[..., R, h, w]`, the share of each bin that the mask covers.

    Examples:
        >>> masks = jnp.array([[[True, True, True, False]] * 2])
        >>> jo.crop_masks(masks, jnp.array([[0, 0, 4, 2]] * 2), jnp.array([0, -1]), (1, 2)).tolist()
        [[[1.0, 0.5]], [[0.0, 0.0]]]
    """
    return _crop_masks(
        _check.array("masks", masks),
        _check.array("rois", rois),
        _check.integers("matched", matched),
        _check.array("spatial_scale", spatial_scale),
        geometry=RoiGeometry.of(_check, output_size, sampling_ratio, aligned, "NHWC"),
    )


@jit(static_argnames="geometry")
def _crop_masks(masks: Array, rois: Array, matched: Array, scale: Array, *, geometry: RoiGeometry) -> Array:
    check_bitmaps(_check, "masks", masks, "G", "H", "W")
    _check.float_dtype(rois=rois)
    _check.boxes("rois", rois, "[..., R, 4]")
    batch, reason, dtype = BatchShape(_check, rois, 2), f"rois {rois.shape}", np.dtype(np.float32)
    batch.array("masks", masks, masks.shape[-3:], reason)
    batch.array("matched", matched, rois.shape[-2:-1], reason)
    rois, scale = lax.stop_gradient((rois.astype(dtype), batch.scalar("spatial_scale", scale, dtype)))
    return _crop_op(masks, rois, as_int32(matched), scale, output_size=geometry.output_size, **geometry.attributes())[0]


def _plain(
    masks: Array,
    rois: Array,
    matched: Array,
    scale: Array,
    *,
    output_size: tuple[int, int],
    sampling_ratio: int,
    aligned: bool,
) -> list[Array]:
    terms = {"regions": rois, "scale": scale, "image_index": matched} | dict.fromkeys(("x", "y", "second_level_area"))
    sizes = [(masks.shape[0], masks.shape[1], masks.shape[2])]
    placement = place_rois(terms, sizes, "pooled", output_size, sampling_ratio, aligned)
    (pooled,) = RegionSum(placement, matched, sizes, (rois.shape[0], *output_size)).pool(
        [masks.astype(bool)[..., None]]
    )
    return [pooled[..., 0]]


def _out_shapes(
    masks: ShapeDtypeStruct, rois: ShapeDtypeStruct, *_: Any, output_size: tuple[int, int], **__: Any
) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((rois.shape[0], *output_size), np.float32)]


def _limits(sizes: Sizes, *_: Any, **__: Any) -> None:
    sizes.check.count("the number of bins in a call", *sizes.results[0], limit=MAX_BLOCKS)


_crop_op = Op(
    "crop_masks",
    core_ranks=(3, 2, 1, 0),
    out_shapes=_out_shapes,
    limits=_limits,
    lower=leaving_out("output_size"),
    plain=for_each_item(_plain),
)
