"""Conversions between box formats. They are `jax.numpy`, which XLA fuses into its neighbours."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit

_check = Checks("convert_boxes")
_FORMATS = ("xyxy", "yxyx", "xywh", "cxcywh")


def convert_boxes(boxes: ArrayLike, source: str, target: str) -> Array:
    """Rewrites boxes from one format to another.

    The formats are `"xyxy"` (two corners, which every other op takes), `"yxyx"` (TensorFlow's order), `"xywh"` (COCO's
    corner and size) and `"cxcywh"` (centre and size). A number that both formats hold is copied exactly.
    Nothing is clamped, so an inverted box gets a negative size. The map is linear, and gradients pass through it.

    Args:
        boxes: `[..., 4]`.
        source: The format of `boxes`.
        target: The format of the result.

    Returns:
        `[..., 4]`; float64 if `boxes` is, else float32.

    Examples:
        >>> jo.convert_boxes(jnp.array([10, 20, 30, 60]), "xyxy", "cxcywh")
        Array([20., 40., 20., 40.], dtype=float32)
    """
    source, target = _check.choice("source", source, _FORMATS), _check.choice("target", target, _FORMATS)
    return _convert_boxes(_check.array("boxes", boxes), source, target)


@jit(static_argnames=("source", "target"))
def _convert_boxes(boxes: Array, source: str, target: str) -> Array:
    _check.boxes("boxes", boxes, "[..., 4]", min_rank=1)
    first, second = jnp.split(boxes.astype(_check.float_dtype(boxes=boxes)), 2, axis=-1)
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
