"""The three primitives of a region op, which are closed under differentiation.

All are gradients of one sum (see csrc/sampling/regions.h) that is linear in each of four terms: the maps, the pooled
array, and optional tangents "x" and "y" of the regions, along which that axis's weights are differentiated. A
primitive is given some terms and solves for another, its target. So:

- the tangent of a term replaces that term;
- the tangent of the regions becomes an "x" term plus a "y" term, each only if the sum has none yet, since weights are
  piecewise linear along an axis;
- a transpose swaps the target with the term whose cotangent is wanted.

The term "map" is a list of levels. A level with no pixels adds nothing to the sum, so it stands for zeros at no cost.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat
from jax_ops.core.limits import MAX_BLOCKS, Sizes
from jax_ops.core.plain import Summed
from jax_ops.core.primitive import Linear, Op
from jax_ops.core.stand_in import with_derivatives_of
from jax_ops.sampling.plain import RegionSum
from jax_ops.sampling.taps import BYTES, MapSizes, Placement, sampled_dtype

Terms = dict[str, Any]

_ARRAYS = {"pooled": ("map",), "map": ("pooled",), "x": ("map", "pooled"), "y": ("map", "pooled")}
_BOTH_AXES = 2
_MOST_SCRATCH = 2**14 + 16  # as in csrc/sampling/roi_align/tile_order.cuh, and room to align it


@dataclass(frozen=True)
class Geometry(ABC):
    """What is static in a call, and what differs between the region ops."""

    output_size: tuple[int, int]
    channels_first: bool

    reads_bytes: ClassVar[bool] = False  # whether the op's own kernel takes maps of bools and uint8

    @abstractmethod
    def attributes(self) -> dict[str, Any]:
        """The attributes that only this op's kernels take."""

    @abstractmethod
    def tangent_shape(self) -> tuple[int, ...]:
        """The shape of the term "x" or "y", for one region."""

    @abstractmethod
    def tangents(self, terms: Terms, levels: int, regions_dot: Array | None, scale_dot: Array | None) -> Any:
        """The terms "x" and "y" that these tangents amount to, on a pyramid of so many levels."""

    @abstractmethod
    def place(self, terms: Terms, sizes: MapSizes, target: str) -> Placement:
        """The taps, for the plain form."""

    @abstractmethod
    def cotangent(self, of_bins: Sequence[Array]) -> Array:
        """The plain form's result for "x" or "y", from each bin's part `[..., R, h, w]` under each set of weights."""

    @abstractmethod
    def worth_transposing(self, name: str, target: str, terms: Terms, platform: str) -> bool:
        """Whether XLA should put the channels of the operand "map" or "pooled" last before the kernel reads it."""

    def extra_results(self, regions: ShapeDtypeStruct) -> list[ShapeDtypeStruct]:
        """The results after the pooled array, which `described=True` asks for. They have no gradient."""
        return []

    def sizes(self, array: Any) -> tuple[int, int, int, int]:
        """The count, height, width and channels of a map or pooled array."""
        count, *rest = array.shape[-4:]
        return (count, rest[1], rest[2], rest[0]) if self.channels_first else (count, rest[0], rest[1], rest[2])

    def shape(self, count: int, height: int, width: int, channels: int) -> tuple[int, ...]:
        return (count, channels, height, width) if self.channels_first else (count, height, width, channels)


class RegionPrimitives:
    """One op's three primitives.

    Args:
        names: Those of the kernels that solve for the pooled array, the maps, and "x" or "y".
        max_levels: The number of operands that the kernels set aside for the maps.
        ranks: The names and core ranks of the operands after the arrays. They start with "regions", "scale",
            "image_index", "x" and "y".
    """

    def __init__(self, names: tuple[str, str, str], max_levels: int, ranks: dict[str, int]) -> None:
        self._max_levels, self._after_arrays = max_levels, tuple(ranks)
        rules: Any = {"out_shapes": self._shapes, "lower": self._lower, "jvp": self._jvp, "transpose": self._transpose}
        rules |= {"limits": self._limits, "plain": self._plain}
        pool, grad_features, grad_regions = (
            Op(name, core_ranks=(*[4] * arrays, *ranks.values()), extras="described", **rules)
            for name, arrays in zip(names, (max_levels, 1, max_levels + 1), strict=True)
        )
        self._ops = {"pooled": pool, "map": grad_features, "x": grad_regions, "y": grad_regions}

    def pool(self, terms: Terms, geometry: Geometry, *, described: bool = False) -> list[Array]:
        """The op itself, on checked operands. Each level is `[..., B, H, W, C]` or `[..., B, C, H, W]`."""
        dtype = terms["map"][0].dtype
        if dtype not in BYTES and not _rounded_on_each_device(terms):
            return self.solve("pooled", terms, geometry, described=described)

        def in_float32(terms: Terms) -> list[Array]:
            wide = terms | {"map": [level.astype(jnp.float32) for level in terms["map"]]}
            return [self.solve("pooled", wide, geometry)[0].astype(sampled_dtype(dtype))]

        pooled, *extras = self.solve("pooled", jax.lax.stop_gradient(terms), geometry, described=described)
        return [*with_derivatives_of(in_float32, [pooled], terms), *extras]

    def solve(self, target: str, terms: Terms, geometry: Geometry, **params: Any) -> list[Array]:
        """Binds the primitive that solves for `target`."""
        return self._ops[target](*self._operands(target, terms), target=target, geometry=geometry, **params)

    def _operands(self, target: str, terms: Terms) -> list[Any]:
        levels = [] if target == "map" else [*terms["map"], *[None] * (self._max_levels - len(terms["map"]))]
        pooled = [] if target == "pooled" else [terms["pooled"]]
        return [*levels, *pooled, *(None if name == target else terms.get(name) for name in self._after_arrays)]

    def _terms(self, target: str, operands: Sequence[Any], levels: int | None = None) -> Terms:
        """The inverse of `_operands`. For tangents, in which `None` is zero, `levels` says how many there are."""
        room = 0 if target == "map" else self._max_levels
        names = [*([] if target == "pooled" else ["pooled"]), *self._after_arrays]
        maps = [x for x in operands[:room] if x is not None] if levels is None else list(operands[:levels])
        return {"map": maps, **dict(zip(names, operands[room:], strict=True))}

    def _shapes(
        self, *cores: Any, target: str, geometry: Geometry, map_sizes: Any = (), described: bool = False
    ) -> list[ShapeDtypeStruct]:
        regions = self._terms(target, cores)["regions"]
        if target in ("x", "y"):
            return [ShapeDtypeStruct((regions.shape[0], *geometry.tangent_shape()), regions.dtype)]
        sizes = map_sizes if target == "map" else [(regions.shape[0], *geometry.output_size)]
        channels = geometry.sizes(cores[0])[3]
        arrays = [
            ShapeDtypeStruct(geometry.shape(n, h, w, channels), sampled_dtype(cores[0].dtype)) for n, h, w in sizes
        ]
        return arrays + (geometry.extra_results(regions) if described else [])

    def _limits(self, sizes: Sizes, *cores: Any, target: str, geometry: Geometry, **_: Any) -> None:
        """A GPU may spend a block on each edge of a roi, on each bin, or on each of the smallest tiles of a map."""
        regions = (*sizes.batch, self._terms(target, cores)["regions"].shape[0])
        sizes.check.count("the number of regions in a call", *regions, limit=2**29)
        sizes.check.count("the number of bins in a call", *regions, *geometry.output_size, limit=MAX_BLOCKS)
        if target == "map":
            tiles = sum(_count_tiles(shape, geometry) for shape in sizes.results)
            sizes.check.count("the number of tiles of 2 x 4 pixels x 128 channels", tiles, limit=MAX_BLOCKS)

    def _lower(
        self,
        call: Callable[..., Sequence[Array]],
        *operands: Any,
        platform: str,
        target: str,
        geometry: Geometry,
        map_sizes: Any = (),
        described: bool = False,
    ) -> Sequence[Array]:
        terms = self._terms(target, operands)
        worth = partial(geometry.worth_transposing, target=target, terms=terms, platform=platform)
        transposed = [name for name in _ARRAYS[target] if geometry.channels_first and worth(name)]
        for name in transposed:
            terms[name] = [*map(_channels_last, terms[name])] if name == "map" else _channels_last(terms[name])
        launch = partial(
            call,
            *self._operands(target, terms),
            levels=len(map_sizes or terms["map"]),
            map_channels_first=geometry.channels_first and "map" not in transposed,
            pooled_channels_first=geometry.channels_first and "pooled" not in transposed,
            scratch_bytes=_scratch_bytes(terms["pooled"], map_sizes) if target == "map" else None,
            **geometry.attributes(),
        )
        if target not in ("x", "y"):
            return launch(described=described)
        axis = "xy".index(target)
        if terms["x"] is not None or terms["y"] is not None:
            return launch(axis=axis)
        # A gradient for the regions needs both axes. Each asks for both, and XLA merges the two equal calls into one.
        regions = terms["regions"]
        core = ShapeDtypeStruct((regions.shape[terms["scale"].ndim], *geometry.tangent_shape()), regions.dtype)
        return [launch(axis=_BOTH_AXES, jax_ops_cores=[core, core])[axis]]

    def _plain(
        self,
        *operands: Any,
        batch_rank: int,
        summed: Summed,
        target: str,
        geometry: Geometry,
        map_sizes: Any = (),
        described: bool = False,
    ) -> list[Array]:
        terms, channel_axis = self._terms(target, operands), -3 if geometry.channels_first else -1
        batch = jnp.broadcast_shapes(*(x.shape[:batch_rank] for x in operands if x is not None))
        bins = (*batch, terms["regions"].shape[batch_rank], *geometry.output_size)
        sizes = map_sizes or [geometry.sizes(x)[:3] for x in terms["map"]]
        placement = geometry.place(terms, sizes, target)
        total = RegionSum(placement, terms["image_index"], sizes, bins)

        maps = [jnp.moveaxis(x, channel_axis, -1) for x in terms["map"]]
        if target == "pooled":
            pooled = jnp.moveaxis(total.pool(maps)[0].astype(sampled_dtype(maps[0].dtype)), -1, channel_axis)
            return [pooled, *(placement.extra_results if described else [])]
        pooled = jnp.moveaxis(terms["pooled"], channel_axis, -1)
        if target == "map":
            return [jnp.moveaxis(x, -1, channel_axis) for x in total.scatter(pooled, summed)]
        return [geometry.cotangent(total.dot_channels(maps, pooled))]

    def _jvp(
        self,
        operands: Sequence[Any],
        tangents: Sequence[Any],
        *,
        target: str,
        geometry: Geometry,
        described: bool = False,
        **params: Any,
    ) -> list[Array | None]:
        terms = self._terms(target, operands)
        dots = self._terms(target, tangents, len(terms["map"]))
        changes = [{name: dots[name]} for name in ("pooled", "x", "y") if dots.get(name) is not None]
        if any(level is not None for level in dots["map"]):
            pairs = zip(terms["map"], dots["map"], strict=True)
            changes.append({"map": [_no_pixels(x, geometry) if t is None else t for x, t in pairs]})
        if dots["regions"] is not None or dots["scale"] is not None:
            levels = len(params.get("map_sizes") or terms["map"])
            along_axes = geometry.tangents(terms, levels, dots["regions"], dots["scale"])
            changes += [
                {axis: t} for axis, t in zip("xy", along_axes, strict=True) if axis != target and terms[axis] is None
            ]

        parts = [self.solve(target, terms | change, geometry, **params) for change in changes]
        totals = [sum(each[1:], each[0]) for each in zip(*parts, strict=True)]
        nothing = [None] * len(params.get("map_sizes", [target]))
        return [*(totals or nothing), *[None] * len(geometry.extra_results(terms["regions"]) if described else [])]

    def _transpose(
        self, cotangents: Sequence[Array], operands: Sequence[Any], *, target: str, geometry: Geometry, **_: Any
    ) -> list[Array]:
        terms = self._terms(target, operands)
        levels = terms["map"]
        terms[target] = list(cotangents) if target == "map" else cotangents[0]
        if not any(isinstance(x, Linear) for x in levels):
            (wanted,) = [name for name, x in terms.items() if isinstance(x, Linear)]
            return self.solve(wanted, terms, geometry)

        # A map shared by the batch gets its gradient summed in the kernel, never one copy for each batch item.
        summed: Summed = tuple(x.shared if isinstance(x, Linear) else () for x in levels)
        sizes = [geometry.sizes(x.core)[:3] if isinstance(x, Linear) else (x.shape[-4], 0, 0) for x in levels]
        found = self.solve("map", terms, geometry, summed=summed, map_sizes=tuple(sizes))
        return [gradient for gradient, x in zip(found, levels, strict=True) if isinstance(x, Linear)]


def _rounded_on_each_device(terms: Terms) -> bool:
    """Whether `shard_map` would add up 16-bit gradients of a map that its devices share."""
    every = compat.varying_axes(*jax.tree.leaves(terms))
    return any(level.dtype.itemsize < 4 and compat.varying_axes(level) != every for level in terms["map"])


def _scratch_bytes(pooled: Array, map_sizes: Sequence[tuple[int, int, int]]) -> int:
    """Room for the GPU to sort the maps' tiles, most crowded first. It skips the sort where this is too little."""
    pixels = math.prod(pooled.shape[:-4]) * sum(map(math.prod, map_sizes))
    return min(pixels // 2, _MOST_SCRATCH) if isinstance(pixels, int) else _MOST_SCRATCH


def _count_tiles(shape: tuple[int, ...], geometry: Geometry) -> int:
    tile = geometry.shape(1, 2, 4, 128)
    return math.prod((*shape[:-4], *(-(-size // side) for size, side in zip(shape[-4:], tile, strict=True))))


def _no_pixels(level: Array, geometry: Geometry) -> Array:
    count, _, _, channels = geometry.sizes(level)
    return jnp.zeros(geometry.shape(count, 0, 0, channels), level.dtype)


def _channels_last(x: Array) -> Array:
    """Moves bits, since XLA's CPU backend would convert 16-bit floats to float32 and back."""
    return jnp.moveaxis(x.view(f"uint{8 * x.dtype.itemsize}"), -3, -1).view(x.dtype)
