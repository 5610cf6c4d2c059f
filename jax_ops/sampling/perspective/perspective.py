"""Straightening quadrilaterals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.primitive import differentiate
from jax_ops.core.result_methods import Batched
from jax_ops.core.results import result_class
from jax_ops.core.stand_in import with_derivatives_of
from jax_ops.sampling.operands import LAYOUTS, as_output_size, region_terms
from jax_ops.sampling.perspective import homography
from jax_ops.sampling.perspective.plain import place_quads
from jax_ops.sampling.primitives import Geometry, RegionPrimitives, Terms
from jax_ops.sampling.taps import MapSizes, Placement

_check = Checks("roi_perspective_transform")


@result_class
class Warped(Batched):
    """Straightened quads. All three fields are zero for a void quad.

    Attributes:
        values: `[..., R, h, w, C]` or `[..., R, C, h, w]`, with the dtype of the features; 0 where `mask` is false.
        mask: bool `[..., R, h, w]`, true where a point lies both in its quad and on the map.
        matrix: `[..., R, 3, 3]`. It sends `(column, row, 1)` of the result to homogeneous `(x, y)` on the map.
    """

    values: Array
    mask: Array
    matrix: Array

    _FIRST_CORE_RANK = 4


def roi_perspective_transform(
    features: ArrayLike,
    quads: ArrayLike,
    output_size: int | Sequence[int],
    *,
    spatial_scale: ArrayLike = 1.0,
    keep_aspect: bool = True,
    image_index: ArrayLike | None = None,
    layout: str = "NHWC",
) -> Warped:
    """Warps each quadrilateral to a rectangle, taking one bilinear sample for each output pixel.

    Pixel `(i, j)` of the map is at `y = i, x = j`, and a quad's corners land on the centres of the corner pixels of the
    result. A quad is void, and gets and passes on no gradient, if it is not strictly convex, if its image index is out
    of range, or if a scaled coordinate is NaN or beyond 2^20. Values are differentiable in the features, the quads and
    the scale, and the matrix in the last two, to any order. Every gradient is repeatable bit for bit, except the plain
    JAX form's for the features on a GPU.

    Args:
        features: `[..., H, W, C]`; float16, bfloat16, float32 or float64. Integers and bools become float32.
        quads: `[..., R, 4, 2]`: the `(x, y)` of the top-left, top-right, bottom-right and bottom-left corners.
            Coordinates and sums are float64 if the features are, else float32.
        output_size: `(h, w)`, or one number for both.
        spatial_scale: Multiplies the quads to give pixels of the map. It may be traced, and may have shape `[...]`.
        keep_aspect: If true, a narrow quad fills only as many columns as keep its shape, and a wide one is squeezed.
            If false, every quad fills all `w`.
        image_index: Integers `[..., R]` that give each quad its image, with features `[..., B, H, W, C]`.
        layout: `"NHWC"`, or `"NCHW"` to put the channels before the two spatial axes in features and values.

    Returns:
        `values` `[..., R, h, w, C]`, `mask` `[..., R, h, w]` and `matrix` `[..., R, 3, 3]`.

    Examples:
        >>> features, rotated = jnp.arange(16.0).reshape(4, 4, 1), jnp.array([[[2, 0], [2, 2], [0, 2], [0, 0]]])
        >>> jo.roi_perspective_transform(features, rotated, (2, 3)).values[0, :, :, 0]
        Array([[ 2., 10.,  0.],
               [ 0.,  8.,  0.]], dtype=float32)
    """
    layout = _check.choice("layout", layout, LAYOUTS)
    size, keep_aspect = as_output_size(_check, output_size), _check.flag("keep_aspect", keep_aspect)
    return _transform(
        _check.array("features", features),
        _check.array("quads", quads),
        _check.array("spatial_scale", spatial_scale),
        _check.optional_integers("image_index", image_index),
        geometry=_QuadGeometry(size, layout == "NCHW", keep_aspect),
    )


@dataclass(frozen=True)
class _QuadGeometry(Geometry):
    keep_aspect: bool

    def attributes(self) -> dict[str, Any]:
        return {"keep_aspect": self.keep_aspect}

    def tangent_shape(self) -> tuple[int, ...]:
        return self.output_size

    def tangents(self, terms: Terms, levels: int, regions_dot: Array | None, scale_dot: Array | None) -> Any:
        regions, scale = terms["regions"], terms["scale"]
        # The kernel says how many columns each quad spans, since a second rounding might differ. It needs no pixels.
        fixed: Terms = jax.lax.stop_gradient({"regions": regions, "scale": scale})
        columns = _primitives.pool(fixed | {"map": [jnp.zeros((1, 0, 0, 0), regions.dtype)]}, self, described=True)[3]
        points = partial(homography.points, columns=columns, size=self.output_size)
        return differentiate(points)((regions, scale), (regions_dot, scale_dot))

    def place(self, terms: Terms, sizes: MapSizes, target: str) -> Placement:
        return place_quads(terms, sizes, target, self.output_size, self.keep_aspect)

    def cotangent(self, of_bins: Sequence[Array]) -> Array:
        return of_bins[0]

    def worth_transposing(self, name: str, target: str, terms: Terms, platform: str) -> bool:
        """Neighbouring points read along a row, which suits either layout, except in the GPU's feature gradient."""
        channels = terms["pooled"].shape[-3] if target == "map" else 0
        return platform != "cpu" and (not isinstance(channels, int) or channels > 8)

    def extra_results(self, regions: ShapeDtypeStruct) -> list[ShapeDtypeStruct]:
        """The mask, the matrix, and the number of columns that each quad spans, or 0 if it is void."""
        kinds: Any = ((self.output_size, np.bool_), ((3, 3), regions.dtype), ((), np.int32))
        return [ShapeDtypeStruct((regions.shape[0], *shape), dtype) for shape, dtype in kinds]


@jit(static_argnames="geometry")
def _transform(
    features: Array, quads: Array, scale: Array, image_index: Array | None, *, geometry: _QuadGeometry
) -> Warped:
    if quads.ndim < 3 or quads.shape[-2:] != (4, 2):
        hint = "Reshape rows of eight numbers to (4, 2)." * (quads.shape[-1:] == (8,))
        _check.fail(ValueError, "quads", "have shape [..., R, 4, 2]", quads.shape, hint)
    _, terms = region_terms(
        _check, {"features": features}, "quads", quads, scale, image_index, region_rank=2, geometry=geometry
    )
    values, mask, matrix, columns = _primitives.pool(terms, geometry, described=True)
    scale = jax.lax.broadcast_to_rank(terms["scale"], quads.ndim - 3)
    fit = partial(homography.matrices, rows=geometry.output_size[0])
    (matrix,) = with_derivatives_of(lambda *inputs: [fit(*inputs)], [matrix], terms["regions"], scale, columns)
    return Warped(values, mask, matrix)


_primitives = RegionPrimitives(
    ("roi_perspective_transform", "roi_perspective_transform_grad_features", "roi_perspective_transform_grad_quads"),
    max_levels=1,
    ranks={"regions": 3, "scale": 0, "image_index": 1, "x": 3, "y": 3},
)
