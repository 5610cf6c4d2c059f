"""What `roi_align` and `multiscale_roi_align` share: their primitives, and the rules particular to them."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ops.core.checks import Checks
from jax_ops.detection.region_operands import LAYOUTS, as_output_size, region_terms
from jax_ops.detection.region_primitives import Geometry, RegionPrimitives, Terms

MAX_PYRAMID_LEVELS = 8  # as in csrc/detection/roi_align.h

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
    ) -> Terms:
        indexed = "For torchvision's [R, 5], pass rois[:, 1:] and image_index=rois[:, 0].astype(int)."
        indexed += " Its channels-first features also need layout='NCHW'." * (not self.channels_first)
        check.boxes("rois", rois, "[..., R, 4]", hint=indexed if rois.shape[-1:] == (5,) else "")
        return region_terms(check, levels, "rois", rois, scale, image_index, region_rank=1, geometry=self)

    def attributes(self) -> dict[str, Any]:
        return {"sampling_ratio": self.sampling_ratio, "aligned": self.aligned}

    def tangent_shape(self) -> tuple[int, ...]:
        return (2,)

    def tangents(self, regions: Array, scale: Array, moved_regions: Array | None, moved_scale: Array | None) -> Any:
        # A void roi has a zero cotangent, which must not meet a NaN on its way to the scale.
        rois, scale = (jnp.where(jnp.isfinite(x), x, 0) for x in (regions, scale))
        rates = [moved_regions * scale[..., None, None]] if moved_regions is not None else []
        rates += [rois * moved_scale[..., None, None]] if moved_scale is not None else []
        return jnp.unstack(sum(rates[1:], rates[0]).reshape(*rates[0].shape[:-1], 2, 2), axis=-1)

    def worth_transposing(self, name: str, target: str, terms: Terms, platform: str) -> bool:
        """Kernels write either layout at speed, but read many channels fast only when they are last.

        So XLA turns such an operand first, unless it is maps of which the rois read little, or a pooled array on the
        CPU, where a region's bins stay in the cache.
        """
        if name == "pooled" and platform == "cpu":
            return False
        arrays = terms["map"] if name == "map" else [terms["pooled"]]
        size, channels = sum(x.size for x in arrays), arrays[0].shape[-3]
        bins = terms["regions"].size // 4 * self.output_size[0] * self.output_size[1]
        if not isinstance(size * bins, int):  # symbolic
            return True
        # Of a bin, in pixels that cost as much to turn.
        weight = 16 if target != "pooled" else 1 if platform == "cuda" else 2
        return bool(channels > 8 and (name == "pooled" or weight * bins * channels > size))
