"""The taps of `roi_perspective_transform` in plain JAX.

The arithmetic is that of csrc/sampling/perspective/homography.h, step for step, because its rounding decides the mask.
homography.py arranges the same formula for accurate derivatives instead.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.rounding import divide, rounded, square_root
from jax_ops.sampling.taps import (
    MapSizes,
    Placement,
    Taps,
    Walk,
    bilinear,
    every_pair,
    has_image,
    is_usable,
    walk_table,
)


def place_quads(
    terms: dict[str, Any], sizes: MapSizes, target: str, output_size: tuple[int, int], keep_aspect: bool
) -> Placement:
    quads = rounded(terms["regions"] * terms["scale"][..., None, None, None])
    sides = jnp.roll(quads, -1, -2) - quads
    bends = _cross(sides, jnp.roll(sides, -1, -2))
    convex = (bends > 0).all(-1) | (bends < 0).all(-1)
    real = convex & is_usable(quads).all((-2, -1)) & has_image(terms["image_index"], sizes)

    rows, width = max(output_size[0], 2), output_size[1]
    columns = _columns_for(sides, rows, width) if keep_aspect else jnp.full(sides.shape[:-2], width, jnp.int32)
    columns = jnp.maximum(columns, 2)
    matrix = jnp.where(real[..., None, None], _fit(quads, rows, columns), 0)
    extent = jnp.stack([jnp.asarray(sizes[0][i], jnp.int32) for i in (2, 1)])
    # Without the barriers, XLA may work out a quad again for each point, and a point for each channel.
    matrix, columns, bounds = lax.optimization_barrier((matrix, jnp.where(real, columns, 0), _bounds(quads, extent)))
    points, mask = lax.optimization_barrier(_points(matrix, columns, bounds, output_size))

    def walk(axis: str) -> Walk:
        i = "xy".index(axis)
        rate = jnp.ones((), quads.dtype) if axis == target else terms[axis]
        pixel, near, far = bilinear(points[..., i], mask, extent[i], 1, rate)
        pixels = jnp.stack([pixel, jnp.clip(extent[i] - 1, 0, pixel + 1)], -1)
        return walk_table(Taps(pixels, jnp.stack([near, far], -1)[None]), 2)

    fold = every_pair(walk("y"), walk("x"))
    return Placement(jnp.zeros(real.shape, jnp.int32), fold, extra_results=(mask, matrix, columns))


def _cross(u: Array, v: Array) -> Array:
    return rounded(u[..., 0] * v[..., 1]) - rounded(u[..., 1] * v[..., 0])


def _columns_for(sides: Array, rows: int, width: int) -> Array:
    """How many of `width` columns keep each quad's shape."""
    squares = rounded(sides * sides)
    top, right, bottom, left = jnp.unstack(square_root(squares[..., 0] + squares[..., 1]), axis=-1)
    steps = lax.round(divide((top + bottom) * (rows - 1), right + left), lax.RoundingMethod.AWAY_FROM_ZERO)
    return jnp.where(steps < width, steps.astype(jnp.int32) + 1, width)


def _fit(quads: Array, rows: int, columns: Array) -> Array:
    """`[..., R, 3, 3]`. Its first two columns have one formula, for the corners 1 and 3, so they are made together."""
    p0, p1, p2, p3 = jnp.unstack(quads, axis=-2)
    e, f, s = p1 - p2, p3 - p2, p0 - p1 + p2 - p3
    slopes = divide(jnp.stack([_cross(s, f), _cross(e, s)], -1), _cross(e, f)[..., None])[..., None, :]
    corners, origin = jnp.stack([p1, p3], -1), p0[..., None]
    whole = jnp.concatenate([corners - origin + rounded(slopes * corners), slopes], -2)
    steps = jnp.stack([columns - 1, jnp.full_like(columns, rows - 1)], -1)[..., None, :]
    last = jnp.concatenate([origin, jnp.ones_like(origin[..., :1, :])], -2)
    return jnp.concatenate([divide(whole, steps), last], -1)


def _bounds(quads: Array, extent: Array) -> tuple[Array, Array]:
    """The corners of the box strictly within which points are sampled: on the map, and near their quad."""
    low, high = quads.min(-2), quads.max(-2)
    spare = 1 + rounded((high - low).sum(-1, keepdims=True) * 1e-5)
    return jnp.maximum(low - spare, -0.5), jnp.minimum(high + spare, extent.astype(quads.dtype) - 0.5)


def _points(matrix: Array, columns: Array, bounds: tuple[Array, Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """Each bin's `(x, y)`, `[..., R, h, w, 2]`, and whether it is sampled."""
    p, q = (lax.broadcasted_iota(jnp.int32, (*size, 1), axis) for axis in (0, 1))
    across, down, origin = jnp.unstack(matrix[..., None, None, :, :], axis=-1)
    projective = rounded(across * q.astype(matrix.dtype)) + rounded(down * p.astype(matrix.dtype)) + origin
    points = divide(projective[..., :2], projective[..., 2:])
    low, high = (x[..., None, None, :] for x in bounds)
    return points, ((points > low) & (points < high) & (q < columns[..., None, None, None])).all(-1)
