"""The overlaps and the boxes of masks. They are plain `jax.numpy`, with no kernel."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.detection.boxes.exact import positive_quotient
from jax_ops.detection.masks.operands import check_bitmaps

_iou_check, _boxes_check = Checks("mask_iou"), Checks("masks_to_boxes")


def mask_iou(a: ArrayLike, b: ArrayLike, *, kind: str = "iou", all_pairs: bool = True) -> Array:
    """The intersection over union of masks, from exact counts of their pixels.

    It is 0 where both masks are empty, and a constant under `jax.grad`.

    Args:
        a: bool or uint8 `[..., N, H, W]`. Any value but 0 counts as 1.
        b: Likewise, `[..., M, H, W]`.
        kind: `"iou"`, or `"ioa"` for the intersection over the area of `a`, which is COCO's rule if `b` is a crowd.
        all_pairs: If false, masks `[..., H, W]` are compared one to one, and their other axes broadcast.

    Returns:
        float32 `[..., N, M]`, or `[...]` without `all_pairs`.

    Examples:
        >>> masks = jnp.array([[[1, 1, 1, 0]], [[0, 1, 1, 1]]], bool)
        >>> jo.mask_iou(masks, masks).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    check = _iou_check
    kind, all_pairs = check.choice("kind", kind, ("iou", "ioa")), check.flag("all_pairs", all_pairs)
    return _mask_iou(check.array("a", a), check.array("b", b), kind=kind, all_pairs=all_pairs)


@jit(static_argnames=("kind", "all_pairs"))
def _mask_iou(a: Array, b: Array, *, kind: str, all_pairs: bool) -> Array:
    check = _iou_check
    check_bitmaps(check, "a", a, *["N"] * all_pairs, "H", "W")
    check_bitmaps(check, "b", b, *["M"] * all_pairs, "H", "W")
    core = (*b.shape[-3:-2] * all_pairs, *a.shape[-2:])
    BatchShape(check, a, len(core)).array("b", b, core, f"a {a.shape}", adds_axes=True)

    rank = max(a.ndim, b.ndim)
    a, b = (lax.collapse(lax.expand_dims(x.astype(bool), range(rank - x.ndim)), -2) for x in (a, b))
    area_a, area_b = (x.sum(-1, np.int32) for x in (a, b))
    if all_pairs:
        shared, area_a, area_b = _shared_pixels(a, b), area_a[..., None], area_b[..., None, :]
    else:
        shared = (a & b).sum(-1, np.int32)
    whole = area_a if kind == "ioa" else area_a - shared + area_b
    return positive_quotient(shared.astype(np.float32), whole.astype(np.float32))


def _shared_pixels(a: Array, b: Array) -> Array:
    """For each pair of flat masks. A GPU multiplies bfloat16 on its tensor cores, but a CPU is faster in float32."""
    if not isinstance(a.shape[-1], int) or a.shape[-1] > 2**24:  # float32 could not count them
        return (a[..., :, None, :] & b[..., None, :, :]).sum(-1, np.int32)

    def product(dtype: DTypeLike) -> Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype).mT, preferred_element_type=np.float32).astype(np.int32)

    shared: Array = lax.platform_dependent(cpu=lambda: product(np.float32), default=lambda: product(jnp.bfloat16))
    return shared


def masks_to_boxes(masks: ArrayLike, *, pixel_offset: bool = False) -> Array:
    """The smallest box around each mask. An empty mask gives zeros. The result is a constant under `jax.grad`.

    Args:
        masks: bool or uint8 `[..., H, W]`. Any value but 0 counts as 1.
        pixel_offset: If true, `x2` and `y2` are the last column and row, as in torchvision, rather than one more.

    Returns:
        float32 `[..., 4]`, as `(x1, y1, x2, y2)`.

    Examples:
        >>> jo.masks_to_boxes(jnp.zeros((3, 4), bool).at[1, 2].set(True)).tolist()
        [2.0, 1.0, 3.0, 2.0]
    """
    check = _boxes_check
    return _masks_to_boxes(check.array("masks", masks), pixel_offset=check.flag("pixel_offset", pixel_offset))


@jit(static_argnames="pixel_offset")
def _masks_to_boxes(masks: Array, *, pixel_offset: bool) -> Array:
    check_bitmaps(_boxes_check, "masks", masks, "H", "W")

    def extent(used: Array) -> tuple[Array, Array]:
        places = lax.broadcasted_iota(np.float32, (*[1] * (used.ndim - 1), used.shape[-1]), used.ndim - 1)
        first = jnp.where(used, places, jnp.inf).min(-1, initial=jnp.inf)
        end = jnp.where(used, places + int(not pixel_offset), 0).max(-1, initial=0)
        return jnp.minimum(first, end), end

    (x1, x2), (y1, y2) = (extent(masks.astype(bool).any(axis)) for axis in (-2, -1))
    return jnp.stack([x1, y1, x2, y2], -1)
