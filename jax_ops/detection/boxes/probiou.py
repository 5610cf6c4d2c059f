"""ProbIoU: one minus the Hellinger distance between Gaussians that have the means and covariances of two rotated boxes.

A box's variances along its sides are `w**2 / 12` and `h**2 / 12`. In terms of the sides, the determinant of the two
covariances' sum is `(base + excess) / 144`, where `base` is what it would be for equal shapes. Every term is a square,
so nothing cancels for thin boxes, as it does in the entries of the matrices.
"""

import jax.numpy as jnp
from jax import Array

from jax_ops.detection.boxes.rotated import Pair

_LEAST, _MOST = 1e-7, 100  # of the Bhattacharyya distance


def probiou(a: Array, b: Array) -> Array:
    """Of boxes `[..., 5]` that broadcast. It is 0 if either is void."""
    (dx, dy, wa, ha, ta, wb, hb, tb), counts = Pair.of(a, b, reach=40)  # further off, the distance is past its clamp
    base, turn = 4 * (wa * ha) * (wb * hb), tb - ta
    excess = (wa * ha - wb * hb) ** 2
    excess += (jnp.cos(turn) * (wa * hb - ha * wb)) ** 2 + (jnp.sin(turn) * (wa * wb - ha * hb)) ** 2

    def apart(w: Array, h: Array, t: Array) -> Array:
        return (h * (dx * jnp.cos(t) + dy * jnp.sin(t))) ** 2 + (w * (dy * jnp.cos(t) - dx * jnp.sin(t))) ** 2

    counts &= base > jnp.finfo(base.dtype).tiny ** 0.5  # the derivative of a quotient squares its divisor
    base = jnp.where(counts, base, 1)
    distance = 3 * (apart(wa, ha, ta) + apart(wb, hb, tb)) / (base + excess) + jnp.log1p(excess / base) / 2
    distance = jnp.where(distance < _LEAST, _LEAST, jnp.where(distance > _MOST, _MOST, distance))
    return jnp.where(counts, jnp.exp(-distance) / (1 + jnp.sqrt(-jnp.expm1(-distance))), 0)
