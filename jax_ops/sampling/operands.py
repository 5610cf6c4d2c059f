"""The checks and conversions that the region ops share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ops.core import library
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.limits import MAX_CHANNELS
from jax_ops.core.literals import remembered
from jax_ops.sampling.primitives import Geometry, Terms
from jax_ops.sampling.taps import BYTES

LAYOUTS = ("NHWC", "NCHW")

_KERNEL = "roi_align_grad_features"  # all region kernels take its dtypes


@remembered
def as_output_size(check: Checks, output_size: Any) -> tuple[int, int]:
    is_pair = isinstance(output_size, tuple | list) or getattr(output_size, "ndim", 0) == 1
    if is_pair and isinstance(output_size, Array):  # under `jit`, indexing it would give traced values
        output_size = check.concrete("output_size", output_size)
    sizes = tuple(output_size) if is_pair else (output_size, output_size)
    if len(sizes) != 2:
        check.fail(ValueError, "output_size", "be one integer or (height, width)", output_size)
    height, width = (check.integer("output_size", size, minimum=1) for size in sizes)
    check.count("the number of bins in output_size", height, width, limit=2**24)
    return height, width


def region_terms(
    check: Checks,
    levels: dict[str, Array],
    name: str,
    regions: Array,
    scale: Array,
    image_index: Array | None,
    *,
    region_rank: int,
    geometry: Geometry,
) -> tuple[BatchShape, Terms]:
    """The operands as `RegionPrimitives.pool` takes them. The caller has checked the last `region_rank` axes."""
    check.float_dtype(**{name: regions})
    batch, reason = BatchShape(check, regions, region_rank + 1), f"{name} {regions.shape}"
    layout = LAYOUTS[geometry.channels_first]
    if not (geometry.reads_bytes and all(x.dtype in BYTES for x in levels.values())):
        levels = {label: _floating(check, label, x) for label, x in levels.items()}

    core = [*([] if image_index is None else ["B"]), *layout[1:]]
    for label, x in levels.items():
        if x.ndim < len(core) or not batch.includes(x, x.shape[-len(core) :]):
            form = ", ".join([*map(str, batch.shape), *core])
            stacked = image_index is None and x.ndim == len(batch.shape) + 4
            hint = f"To pool from a stack of images, pass image_index or give the {name} its axis too." * stacked
            check.fail(ValueError, label, f"have shape ({form}) to match {reason}", x.shape, hint)

    stored = jnp.result_type(*(x.dtype for x in levels.values()))
    maps = [(jnp.expand_dims(x, -4) if image_index is None else x).astype(stored) for x in levels.values()]
    sizes = [dict(zip(layout, x.shape[-4:], strict=True)) for x in maps]
    for (label, x), size in zip(levels.items(), sizes, strict=True):
        check.count("the number of pixels in a map", size["H"], size["W"])
        for axis, what in (("C", "channels"), ("N", "images")):
            if size[axis] != sizes[0][axis]:
                hint = _layout_hint(maps, LAYOUTS[not geometry.channels_first]) if axis == "C" else ""
                check.fail(ValueError, label, f"have {sizes[0][axis]} {what} to match the first level", x.shape, hint)
    check.count("the number of channels", sizes[0]["C"], limit=MAX_CHANNELS)

    if image_index is not None:
        batch.array("image_index", image_index, (regions.shape[-region_rank - 1],), reason)
        image_index = as_int32(image_index)
    dtype = library.computed_in(stored)
    scale = batch.scalar("spatial_scale", scale, dtype)
    return batch, {"map": maps, "regions": regions.astype(dtype), "scale": scale, "image_index": image_index}


def _floating(check: Checks, label: str, x: Array) -> Array:
    """An image or a mask is pooled as its numbers in float32."""
    if jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool:
        return x.astype(jnp.float32)
    library.check_dtype(_KERNEL, label, x.dtype, " Integers and bools are taken too.", caller=check.op)
    return x


def _layout_hint(maps: list[Array], other: str) -> str:
    """Only a pyramid shows which axis has the channels: the one that is the same on every level."""
    agree = len({x.shape[other.index("C") - 4] for x in maps}) == 1
    return f"If the channels come {'first' if other == 'NCHW' else 'last'}, pass layout={other!r}." * agree
