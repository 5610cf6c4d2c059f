"""The three primitives of `roi_align`, which are closed under differentiation.

All are gradients of one sum (see csrc/detection/roi_align.h) that is linear in each of four terms: the map, the pooled
array, and optional tangents "x" and "y" of the rois' edges, along which that axis's weights are differentiated. A
primitive is given some terms and solves for another, its target. So:

- the tangent of a term replaces that term;
- the tangent of the rois becomes an "x" term plus a "y" term, each only if the sum has none yet, since weights are
  piecewise linear in an axis's edges;
- a transpose swaps the target with the term whose cotangent is wanted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_ops.core.primitive import Linear, Op
from jax_ops.core.sharding import Shard, Summed


@dataclass(frozen=True)
class Geometry:
    """What is static in a call."""

    map_size: tuple[int, int, int]  # images, height, width
    output_size: tuple[int, int]
    sampling_ratio: int
    aligned: bool
    channels_first: bool


def pool(features: Array, rois: Array, scale: Array, image_index: Array | None, geometry: Geometry) -> Array:
    """`roi_align` on checked operands, with features `[..., B, H, W, C]` or `[..., B, C, H, W]`."""
    return _solve("pooled", {"map": features, "rois": rois, "scale": scale, "image_index": image_index}, geometry)


_ARRAYS = {"pooled": ("map",), "map": ("pooled",), "x": ("map", "pooled"), "y": ("map", "pooled")}
_AFTER_ARRAYS = {"rois": 2, "scale": 0, "image_index": 1, "x": 2, "y": 2}  # with their core ranks


def _named(target: str, operands: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((*_ARRAYS[target], *_AFTER_ARRAYS), operands, strict=True))


def _solve(target: str, terms: dict[str, Any], geometry: Geometry, summed: Summed = ()) -> Array:
    operands = [None if name == target else terms.get(name) for name in (*_ARRAYS[target], *_AFTER_ARRAYS)]
    return _OPS[target](*operands, summed=summed, target=target, geometry=geometry)[0]


def _out_shapes(*cores: ShapeDtypeStruct, target: str, geometry: Geometry) -> list[ShapeDtypeStruct]:
    rois = _named(target, cores)["rois"]
    if target in ("x", "y"):
        return [ShapeDtypeStruct((rois.shape[0], 2), rois.dtype)]
    count, *size = geometry.map_size if target == "map" else (rois.shape[0], *geometry.output_size)
    shape = (count, cores[0].shape[1], *size) if geometry.channels_first else (count, *size, cores[0].shape[3])
    return [ShapeDtypeStruct(shape, cores[0].dtype)]


def _lower(
    call: Callable[..., Sequence[Array]], *operands: Any, shard: Shard, target: str, geometry: Geometry
) -> Sequence[Array]:
    terms = _named(target, operands)
    channels_first = dict.fromkeys(("map", "pooled"), geometry.channels_first)
    for name in _ARRAYS[target]:
        if geometry.channels_first and _worth_transposing(name, terms, geometry, shard.platform):
            terms[name], channels_first[name] = _channels_last(terms[name]), False
    return call(
        *terms.values(),
        map_channels_first=channels_first["map"],
        pooled_channels_first=channels_first["pooled"],
        sampling_ratio=geometry.sampling_ratio,
        aligned=geometry.aligned,
        **({"axis": "xy".index(target)} if target in ("x", "y") else {}),
    )


def _channels_last(x: Array) -> Array:
    """Moves bits, since XLA's CPU backend would convert 16-bit floats to float32 and back."""
    return jnp.moveaxis(x.view(f"uint{8 * x.dtype.itemsize}"), -3, -1).view(x.dtype)


def _worth_transposing(name: str, terms: dict[str, Any], geometry: Geometry, platform: str) -> bool:
    """Kernels write either layout at speed, but read many channels fast only when they are last.

    So XLA turns such an operand first, unless it is a map of which the rois read little, or a pooled array on the
    CPU, where a region's bins stay in the cache.
    """
    if name == "pooled" and platform == "cpu":
        return False
    array = terms[name]
    bins = terms["rois"].size // 4 * geometry.output_size[0] * geometry.output_size[1]
    if not isinstance(array.size * bins, int):  # symbolic
        return True
    channels = array.shape[-3]
    return channels > 8 and (name == "pooled" or 16 * bins * channels > array.size)


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, summed: Summed, target: str, geometry: Geometry
) -> list[Array | None]:
    terms, moved = _named(target, operands), _named(target, tangents)
    changes = {name: moved[name] for name in (*_ARRAYS[target], "x", "y") if moved[name] is not None}
    solve = partial(_solve, target, geometry=geometry, summed=summed)
    parts = [solve(terms | {name: tangent}) for name, tangent in changes.items()]

    if moved["rois"] is not None or moved["scale"] is not None:
        # A void roi has a zero cotangent, which must not meet a NaN on its way to the scale.
        rois, scale = (jnp.where(jnp.isfinite(terms[name]), terms[name], 0) for name in ("rois", "scale"))
        rates = [moved["rois"] * scale[..., None, None]] if moved["rois"] is not None else []
        rates += [rois * moved["scale"][..., None, None]] if moved["scale"] is not None else []
        corners = sum(rates[1:], rates[0]).reshape(*rates[0].shape[:-1], 2, 2)
        for axis, edges in zip("xy", jnp.unstack(corners, axis=-1), strict=True):
            if axis != target and terms[axis] is None:
                parts.append(solve(terms | {axis: edges}))
    return [sum(parts[1:], parts[0]) if parts else None]


def _transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, target: str, geometry: Geometry) -> list[Array]:
    terms = _named(target, operands)
    ((wanted, linear),) = [(name, x) for name, x in terms.items() if isinstance(x, Linear)]
    # A map shared by the batch gets its gradient summed in the kernel, never one copy for each batch item.
    return [_solve(wanted, terms | {target: cotangents[0]}, geometry, (linear.shared,) if wanted == "map" else ())]


def _declare(name: str, *, arrays: int) -> Op:
    ranks = (*[4] * arrays, *_AFTER_ARRAYS.values())
    return Op(name, core_ranks=ranks, out_shapes=_out_shapes, lower=_lower, jvp=_jvp, transpose=_transpose)


_OPS = {
    "pooled": _declare("roi_align", arrays=1),
    "map": _declare("roi_align_grad_features", arrays=1),
    **dict.fromkeys("xy", _declare("roi_align_grad_rois", arrays=2)),
}
