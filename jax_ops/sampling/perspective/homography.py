"""The derivatives of a quad's homography. The kernels' homography.h has the formula that gives its value."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class _Vector(NamedTuple):
    """Its parts are separate arrays, since slicing and joining one array takes XLA twice as long to compile."""

    x: Array
    y: Array

    def minus(self, other: "_Vector") -> "_Vector":
        return _Vector(self.x - other.x, self.y - other.y)

    def times(self, factor: Array) -> "_Vector":
        return _Vector(self.x * factor, self.y * factor)

    def cross(self, other: "_Vector") -> Array:
        return self.x * other.y - self.y * other.x


def _fit(quads: Array, scale: Array, columns: Array, rows: int) -> tuple[_Vector, list[Array], list[Array]]:
    """The first corner, and the matrix's first two columns with the origin there, where they cancel least.

    An invalid quad, for which `columns` is 0, is swapped for a square, so that no NaN reaches a gradient.
    """
    real = (columns > 0)[..., None, None]
    square = jax.lax.broadcast_to_rank(jnp.array([[0, 0], [1, 0], [1, 1], [0, 1]], quads.dtype), quads.ndim)
    scaled = jnp.where(real, quads, square) * jnp.where(real, scale[..., None, None, None], 1)
    numbers = jnp.unstack(jax.lax.collapse(scaled, scaled.ndim - 2), axis=-1)
    p0, p1, p2, p3 = map(_Vector, numbers[::2], numbers[1::2])
    e, f, s = p1.minus(p2), p3.minus(p2), p0.minus(p1).minus(p3.minus(p2))
    # Scaled to about 1: the derivative of a quotient squares its divisor, which would underflow for a tiny quad.
    unit = jax.lax.stop_gradient(1 / jnp.sqrt(jnp.maximum(abs(e.cross(f)), jnp.finfo(quads.dtype).tiny)))
    e, f, s = e.times(unit), f.times(unit), s.times(unit)
    a, b = s.cross(f) / e.cross(f), e.cross(s) / e.cross(f)
    steps = jnp.maximum(columns - 1, 1).astype(a.dtype)
    across = [x / steps for x in (*p1.minus(p0).times(1 + a), a)]
    return p0, across, [x / (max(rows, 2) - 1) for x in (*p3.minus(p0).times(1 + b), b)]


def matrices(quads: Array, scale: Array, columns: Array, rows: int) -> Array:
    """`[..., R, 3, 3]`, for quads that span `columns` of a grid with `rows` rows."""
    p0, *steps = _fit(quads, scale, columns, rows)
    (x1, y1, z1), (x2, y2, z2) = ([x + p0.x * z, y + p0.y * z, z] for x, y, z in steps)
    entries = jnp.stack([x1, x2, p0.x, y1, y2, p0.y, z1, z2], -1)
    # Under `vmap`, a constant 1 would not have the others' sharding, and could not be stacked with them.
    return jnp.pad(entries, [(0, 0)] * p0.x.ndim + [(0, 1)], constant_values=1).reshape(*p0.x.shape, 3, 3)


def points(quads: Array, scale: Array, columns: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """The x and y of each bin, `[..., R, h, w]`. Bins past a quad's `columns` repeat its first column."""
    p0, across, down = _fit(quads, scale, columns, size[0])
    x0, y0, *steps = jnp.unstack(jnp.stack([*p0, *across, *down])[..., None, None])
    p, q = (jax.lax.broadcasted_iota(jnp.int32, (*[1] * columns.ndim, *size), columns.ndim + i) for i in (0, 1))
    q = jnp.where(q < columns[..., None, None], q, 0)
    x, y, z = (steps[i] * q.astype(quads.dtype) + steps[3 + i] * p.astype(quads.dtype) for i in range(3))
    z = jnp.where(z > -1, 1 + z, 1)  # it is positive, but for rounding
    return x0 + x / z, y0 + y / z
