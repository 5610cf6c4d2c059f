"""What `roi_align` and `multiscale_roi_align` share: their primitives, and the rules particular to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.sampling.operands import LAYOUTS, as_output_size, region_terms
from jax_ops.sampling.primitives import Geometry, RegionPrimitives, Terms
from jax_ops.sampling.roi_align.plain import place_rois
from jax_ops.sampling.taps import MapSizes, Placement

MAX_PYRAMID_LEVELS = 8  # as in csrc/sampling/roi_align/roi_align.h

primitives = RegionPrimitives(
    ("roi_align", "roi_align_grad_features", "roi_align_grad_rois"),
    max_levels=MAX_PYRAMID_LEVELS,
    ranks={"regions": 2, "scale": 0, "image_index": 1, "x": 2, "y": 2, "second_level_area": 0},
)


@dataclass(frozen=True)
class RoiGeometry(Geometry):
    sampling_ratio: int
    aligned: bool

    @classmethod
    def of(cls, check: Checks, output_size: Any, sampling_ratio: Any, aligned: Any, layout: Any) -> "RoiGeometry":
        return cls(
            as_output_size(check, output_size),
            check.choice("layout", layout, LAYOUTS) == "NCHW",
            max(check.integer("sampling_ratio", sampling_ratio, limit=2**20), 0),
            check.flag("aligned", aligned),
        )

    def terms(
        self, check: Checks, levels: dict[str, Array], rois: Array, scale: Array, image_index: Array | None
    ) -> tuple[BatchShape, Terms]:
        indexed = "For torchvision's [R, 5], pass rois[:, 1:] and image_index=rois[:, 0].astype(int)."
        indexed += " Its channels-first features also need layout='NCHW'." * (not self.channels_first)
        check.boxes("rois", rois, "[..., R, 4]", hint=indexed if rois.shape[-1:] == (5,) else "")
        return region_terms(check, levels, "rois", rois, scale, image_index, region_rank=1, geometry=self)

    def attributes(self) -> dict[str, Any]:
        return {"sampling_ratio": self.sampling_ratio, "aligned": self.aligned}

    def tangent_shape(self) -> tuple[int, ...]:
        return (2,)

    def tangents(self, regions: Array, scale: Array, regions_dot: Array | None, scale_dot: Array | None) -> Any:
        # A roi that is not finite has a zero cotangent, and 0 * NaN must not reach the scale's gradient.
        rois, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in (regions, scale))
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
        bins = terms["regions"].size // 4 * self.output_size[0] * self.output_size[1]
        if not isinstance(size * bins, int):  # symbolic
            return True
        # Reading one bin from channels-first maps costs about as much as transposing this many pixels.
        pixels_per_bin = 16 if target != "pooled" else 1 if platform == "cuda" else 2
        return bool(channels > 8 and (name == "pooled" or pixels_per_bin * bins * channels > size))
