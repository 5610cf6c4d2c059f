"""What `roi_align` and `multiscale_roi_align` share: their primitives, and the rules particular to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.primitive import differentiate
from jax_ops.detection.boxes.checks import BoxChecks
from jax_ops.sampling.operands import LAYOUTS, as_output_size, region_terms
from jax_ops.sampling.primitives import Geometry, RegionPrimitives, Terms
from jax_ops.sampling.roi_align.plain import choose_levels, place_rois
from jax_ops.sampling.roi_align.rotated_plain import place_rotated_rois
from jax_ops.sampling.taps import MapSizes, Placement

MAX_PYRAMID_LEVELS = 8  # as in csrc/sampling/roi_align/roi_align.h

_MOST_ROTATED_SAMPLES = 4096  # as in csrc/sampling/roi_align/rotated.h

upright_primitives, rotated_primitives = (
    RegionPrimitives(
        (name, f"{name}_grad_features", f"{name}_grad_rois"),
        max_levels=MAX_PYRAMID_LEVELS,
        ranks={"regions": 2, "scale": 0, "image_index": 1, "x": 2, "y": 2, "second_level_area": 0},
    )
    for name in ("roi_align", "rotated_roi_align")
)


@dataclass(frozen=True)
class RoiGeometry(Geometry):
    sampling_ratio: int
    aligned: bool

    rotated: ClassVar[bool] = False
    reads_bytes: ClassVar[bool] = True

    @staticmethod
    def of(
        check: BoxChecks, output_size: Any, sampling_ratio: Any, aligned: Any, layout: Any, rotated: Any = False
    ) -> "RoiGeometry":
        size, ratio = (
            as_output_size(check, output_size),
            max(check.integer("sampling_ratio", sampling_ratio, limit=2**20), 0),
        )
        if check.rotated(rotated):
            name = "a side of output_size times sampling_ratio, for rotated rois,"
            check.count(name, max(size), max(ratio, 1), limit=_MOST_ROTATED_SAMPLES)
        channels_first = check.choice("layout", layout, LAYOUTS) == "NCHW"
        return (RotatedGeometry if rotated else RoiGeometry)(
            size, channels_first, ratio, check.flag("aligned", aligned)
        )

    def terms(
        self, check: BoxChecks, levels: dict[str, Array], rois: Array, scale: Array, image_index: Array | None
    ) -> tuple[BatchShape, Terms]:
        indexed = "For torchvision's [R, 5], pass rois[:, 1:] and image_index=rois[:, 0].astype(int)."
        indexed += " Its channels-first features also need layout='NCHW'." * (not self.channels_first)
        check.boxes("rois", rois, "[..., R, 4]", hint=indexed * (rois.shape[-1:] == (5,)), rotated=self.rotated)
        return region_terms(check, levels, "rois", rois, scale, image_index, region_rank=1, geometry=self)

    def pool(self, terms: Terms) -> Array:
        return (rotated_primitives if self.rotated else upright_primitives).pool(terms, self)[0]

    def attributes(self) -> dict[str, Any]:
        return {"sampling_ratio": self.sampling_ratio, "aligned": self.aligned}

    def tangent_shape(self) -> tuple[int, ...]:
        return (2,)

    def tangents(self, terms: Terms, levels: int, regions_dot: Array | None, scale_dot: Array | None) -> Any:
        # A roi that is not finite has a zero cotangent, and 0 * NaN must not reach the scale's gradient.
        rois, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in (terms["regions"], terms["scale"]))
        parts = [regions_dot * scale[..., None, None]] if regions_dot is not None else []
        parts += [rois * scale_dot[..., None, None]] if scale_dot is not None else []
        return jnp.unstack(sum(parts[1:], parts[0]).reshape(*parts[0].shape[:-1], 2, 2), axis=-1)

    def place(self, terms: Terms, sizes: MapSizes, target: str) -> Placement:
        return place_rois(terms, sizes, target, self.output_size, self.sampling_ratio, self.aligned)

    def cotangent(self, of_bins: Sequence[Array]) -> Array:
        return jnp.stack([of_edge.sum((-2, -1)) for of_edge in of_bins], -1)

    def worth_transposing(self, name: str, target: str, terms: Terms, platform: str) -> bool:
        """Kernels write either layout at speed, but read many channels fast only when they are last.

        So XLA transposes a channels-first operand beforehand, unless it is maps of which the rois read little, or a
        pooled array on the CPU, where a region's bins stay in the cache.
        """
        if name == "pooled" and platform == "cpu":
            return False
        arrays = terms["map"] if name == "map" else [terms["pooled"]]
        size, channels = sum(x.size for x in arrays), arrays[0].shape[-3]
        bins = math.prod(terms["regions"].shape[:-1]) * self.output_size[0] * self.output_size[1]
        if not isinstance(size * bins, int):  # symbolic
            return True
        # Reading one bin from channels-first maps costs about as much as transposing this many pixels.
        pixels_per_bin = 16 if target != "pooled" else 1 if platform == "cuda" else 2
        return bool(channels > 8 and (name == "pooled" or pixels_per_bin * bins * channels > size))


@dataclass(frozen=True)
class RotatedGeometry(RoiGeometry):
    rotated: ClassVar[bool] = True

    def tangent_shape(self) -> tuple[int, ...]:
        return (3,)

    def tangents(self, terms: Terms, levels: int, regions_dot: Array | None, scale_dot: Array | None) -> Any:
        fixed = lax.stop_gradient(terms["regions"])
        _, level_scale = choose_levels(fixed[..., 2] * fixed[..., 3], terms["second_level_area"], levels)

        def frames(rois: Array, scale: Array) -> list[Array]:
            """For x and for y: the centre, and what the width and the height add to it."""
            # A roi that is not finite has a zero cotangent, and 0 * NaN must not reach another gradient.
            rois, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in (rois, scale))
            *lengths, angle = jnp.unstack(rois, axis=-1)
            x, y, width, height = (length * (scale[..., None] * level_scale) for length in lengths)
            width, height = (jnp.where(abs(side) <= 2**20, side, 0) for side in (width, height))
            if not self.aligned:
                width, height = (jnp.where(side < 1, 1, side) for side in (width, height))
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            return [jnp.stack([x, width * cos, -height * sin], -1), jnp.stack([y, width * sin, height * cos], -1)]

        return differentiate(frames)((terms["regions"], terms["scale"]), (regions_dot, scale_dot))

    def place(self, terms: Terms, sizes: MapSizes, target: str) -> Placement:
        return place_rotated_rois(terms, sizes, target, self.output_size, self.sampling_ratio, self.aligned)
