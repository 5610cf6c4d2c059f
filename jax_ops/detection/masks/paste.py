"""From a mask head's output to masks of the image's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.floats import read_in_place
from jax_ops.core.jit import jit
from jax_ops.core.limits import MAX_BLOCKS, MAX_CHANNELS, Sizes
from jax_ops.core.literals import remembered
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.detection.masks import paste_plain
from jax_ops.detection.masks.operands import check_sides

_paste_check, _assemble_check = BoxChecks("paste_masks"), BoxChecks("assemble_masks")


def paste_masks(
    masks: ArrayLike, boxes: ArrayLike, image_size: Sequence[int], *, threshold: ArrayLike | None = 0.5
) -> Array:
    """Resizes each small mask to its box, and draws it in an image of its own. This is Mask R-CNN's last step.

    A pixel is a bilinear sample of the mask, with zeros beyond the mask's edges, so values reach half a cell past the
    box. Pixels further out are false whatever the threshold. Boxes are not rounded or clipped. An empty, inverted or
    non-finite box gives false or 0 everywhere, so padded detections need no care.

    Only `threshold=None` has gradients, for the masks and the boxes. There, a NaN or infinity in a mask spreads over
    its whole box.

    Args:
        masks: Probabilities `[..., N, h, w]`. Integers and bools become float32.
        boxes: `[..., N, 4]`, as `(x1, y1, x2, y2)` in pixels of the image.
        image_size: The static `(H, W)`.
        threshold: A pixel is true if its sample is at least this. It may be traced, and may have shape `[...]`.
            `None` gives the samples themselves.

    Returns:
        bool `[..., N, H, W]`, or with `threshold=None` that shape in the dtype of the masks.

    Examples:
        >>> masks, boxes = jnp.ones((1, 2, 2)), jnp.array([[2, 2, 6, 6]])
        >>> jo.paste_masks(masks, boxes, (8, 8))[0, 4].astype(int).tolist()
        [0, 0, 1, 1, 1, 1, 0, 0]
        >>> jo.paste_masks(masks, boxes, (8, 8), threshold=None)[0, 4].tolist()
        [0.0, 0.25, 0.75, 1.0, 1.0, 0.75, 0.25, 0.0]
    """
    check = _paste_check
    return _paste_masks(
        check.array("masks", masks),
        check.array("boxes", boxes),
        check.optional("threshold", threshold),
        image_size=_as_image_size(check, image_size),
    )


@jit(static_argnames="image_size")
def _paste_masks(masks: Array, boxes: Array, threshold: Array | None, *, image_size: tuple[int, int]) -> Array:
    check = _paste_check
    masks = masks.astype(np.float32) if masks.dtype == bool else masks
    dtype = check.float_dtype(masks=masks, boxes=boxes)
    check.rank("masks", masks, "N", "h", "w")
    check_sides(check, "masks", masks.shape[-2:])
    batch = _batch_of(check, boxes)
    core = (boxes.shape[-2], *masks.shape[-2:])
    if not batch.includes(masks, core):
        form = ", ".join([*map(str, (*batch.shape, core[0])), "h", "w"])
        hint = "If it has an axis of classes, pick each box's own mask first." * (masks.ndim == boxes.ndim + 2)
        check.fail(ValueError, "masks", f"have shape ({form}) to match boxes {boxes.shape}", masks.shape, hint)
    boxes = boxes.astype(dtype)
    if threshold is None:
        aligned = lax.expand_dims(masks, range(boxes.ndim + 1 - masks.ndim)).astype(dtype)
        values = paste_plain.pasted_values(boxes, aligned, image_size)
        return values.astype(masks.dtype) if jnp.issubdtype(masks.dtype, jnp.floating) else values
    operands = boxes, read_in_place(masks, dtype), batch.scalar("threshold", threshold, dtype)
    return _paste_op(*operands, image_size=image_size)[0]


def assemble_masks(
    prototypes: ArrayLike, coefficients: ArrayLike, boxes: ArrayLike, image_size: Sequence[int]
) -> Array:
    """Mixes prototypes into a mask for each detection, and crops it to the box. This is YOLO's segmentation head.

    A pixel is true if its centre is in the box, and `prototypes @ coefficients[n]`, resized bilinearly to the image, is
    above 0 there. Only pixels in a box are computed. An empty, inverted or non-finite box gives false everywhere, so
    padded detections need no care. The result is a constant under `jax.grad`.

    Args:
        prototypes: `[..., h, w, P]`, which span the whole image.
        coefficients: `[..., N, P]`.
        boxes: `[..., N, 4]`, as `(x1, y1, x2, y2)` in pixels of the image. A box has its low edges, not its high ones.
        image_size: The static `(H, W)`.

    Returns:
        bool `[..., N, H, W]`.

    Examples:
        >>> prototypes = jnp.array([[[1.0], [-1.0]]])  # positive on the left half
        >>> jo.assemble_masks(prototypes, jnp.ones((1, 1)), jnp.array([[1, 0, 6, 1]]), (1, 6)).astype(int).tolist()
        [[[0, 1, 1, 0, 0, 0]]]
    """
    check = _assemble_check
    return _assemble_masks(
        check.array("prototypes", prototypes),
        check.array("coefficients", coefficients),
        check.array("boxes", boxes),
        image_size=_as_image_size(check, image_size),
    )


@jit(static_argnames="image_size")
def _assemble_masks(prototypes: Array, coefficients: Array, boxes: Array, *, image_size: tuple[int, int]) -> Array:
    check = _assemble_check
    dtype = check.float_dtype(prototypes=prototypes, coefficients=coefficients, boxes=boxes)
    check.rank("prototypes", prototypes, "h", "w", "P")
    check_sides(check, "prototypes", prototypes.shape[-3:-1])
    check.count("the number of prototypes", prototypes.shape[-1], limit=MAX_CHANNELS)
    batch = _batch_of(check, boxes)
    batch.array("prototypes", prototypes, prototypes.shape[-3:], f"boxes {boxes.shape}")
    hint = "The prototypes' channels must come last." * (coefficients.shape[-1:] == prototypes.shape[-3:-2])
    reason = f"boxes {boxes.shape} and prototypes {prototypes.shape}"
    batch.array("coefficients", coefficients, (boxes.shape[-2], prototypes.shape[-1]), reason, hint)
    operands = boxes.astype(dtype), read_in_place(prototypes, dtype), coefficients.astype(dtype)
    return _assemble_op(*operands, image_size=image_size)[0]


@remembered
def _as_image_size(check: BoxChecks, image_size: Any) -> tuple[int, int]:
    sizes = check.integer_tuple("image_size", image_size, minimum=0)
    if len(sizes) != 2:
        check.fail(ValueError, "image_size", "be (height, width)", image_size)
    check_sides(check, "image_size", sizes)
    return sizes[0], sizes[1]


def _batch_of(check: BoxChecks, boxes: Array) -> BatchShape:
    check.boxes("boxes", boxes)
    check.count("the number of boxes", boxes.shape[-2])
    return BatchShape(check, boxes, 2)


def _out_shapes(boxes: ShapeDtypeStruct, *_: Any, image_size: tuple[int, int]) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((boxes.shape[0], *image_size), bool)]


def _limits(sizes: Sizes, boxes: ShapeDtypeStruct, *_: Any, image_size: tuple[int, int]) -> None:
    """A thread block takes one row at least."""
    sizes.check.count("the number of rows in a call", *sizes.batch, boxes.shape[0], image_size[0], limit=MAX_BLOCKS)


_shared: dict[str, Any] = {"out_shapes": _out_shapes, "limits": _limits, "lower": leaving_out("image_size")}
_paste_op = Op("paste_masks", core_ranks=(2, 3, 0), plain=for_each_item(paste_plain.paste), **_shared)
_assemble_op = Op("assemble_masks", core_ranks=(2, 3, 2), plain=for_each_item(paste_plain.assemble), **_shared)
