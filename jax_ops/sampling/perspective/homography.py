"""The derivatives of a quad's homography. The kernels' homography.h has the formula that gives its value."""

import jax
import jax.numpy as jnp
from jax import Array


def _cross(u: Array, v: Array) -> Array:
    return u[..., :1] * v[..., 1:] - u[..., 1:] * v[..., :1]


def _fit(quads: Array, scale: Array, columns: Array, rows: int) -> tuple[Array, Array, Array]:
    """The first corner, and the matrix's first two columns with the origin there, where they cancel least.

    An invalid quad, for which `columns` is 0, is swapped for a square, so that no NaN reaches a gradient.
    """
    real = (columns > 0)[..., None, None]
    square = jax.lax.broadcast_to_rank(jnp.array([[0, 0], [1, 0], [1, 1], [0, 1]], quads.dtype), quads.ndim)
    scaled = jnp.where(real, quads, square) * jnp.where(real, scale[..., None, None, None], 1)
    p0, p1, p2, p3 = jnp.unstack(scaled, axis=-2)
    e, f, s = p1 - p2, p3 - p2, (p0 - p1) + (p2 - p3)
    # Scaled to about 1: the derivative of a quotient squares its divisor, which would underflow for a tiny quad.
    unit = jax.lax.stop_gradient(1 / jnp.sqrt(jnp.maximum(abs(_cross(e, f)), jnp.finfo(quads.dtype).tiny)))
    e, f, s = e * unit, f * unit, s * unit
    a, b = _cross(s, f) / _cross(e, f), _cross(e, s) / _cross(e, f)
    across = jnp.concatenate([(p1 - p0) * (1 + a), a], -1) / jnp.maximum(columns - 1, 1)[..., None].astype(a.dtype)
    return p0, across, jnp.concatenate([(p3 - p0) * (1 + b), b], -1) / (max(rows, 2) - 1)


def matrices(quads: Array, scale: Array, columns: Array, rows: int) -> Array:
    """`[..., R, 3, 3]`, for quads that span `columns` of a grid with `rows` rows."""
    p0, *steps = _fit(quads, scale, columns, rows)
    shifted = [jnp.concatenate([step[..., :2] + p0 * step[..., 2:], step[..., 2:]], -1) for step in steps]
    return jnp.stack([*shifted, jnp.concatenate([p0, jnp.ones_like(p0[..., :1])], -1)], -1)


def points(quads: Array, scale: Array, columns: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """The x and y of each bin, `[..., R, h, w]`. Bins past a quad's `columns` repeat its first column."""
    p0, across, down = (x[..., None, None, :] for x in _fit(quads, scale, columns, size[0]))
    p, q = (jax.lax.broadcasted_iota(jnp.int32, (*[1] * columns.ndim, *size), columns.ndim + i) for i in (0, 1))
    q = jnp.where(q < columns[..., None, None], q, 0)
    x, y, z = (across[..., i] * q.astype(quads.dtype) + down[..., i] * p.astype(quads.dtype) for i in range(3))
    z = jnp.where(z > -1, 1 + z, 1)  # it is positive, but for rounding
    return p0[..., 0] + x / z, p0[..., 1] + y / z
