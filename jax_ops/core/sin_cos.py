"""The kernels' sine and cosine, from csrc/common/sin_cos.h, in `jax.numpy` and with the same bits."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ops.core.rounding import multiply

_QUARTER_TURN = {  # in three parts, for each size of float
    4: ("0x1.92p0", "0x1.fb4p-12", "0x1.4442d2p-24"),
    8: ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69"),
}


def wrap_angle(angle: Array) -> Array:
    """The same direction within a turn of 0."""
    return jnp.clip(_less_quarter_turns(angle, 4 * jnp.trunc(multiply(angle, 0.5 / math.pi))), -7, 7)


class Direction(NamedTuple):
    cos: Array
    sin: Array

    @classmethod
    def of(cls, angle: Array) -> "Direction":
        """For a wrapped angle, or the difference of two."""
        quarters = jnp.rint(angle * (2 / math.pi))
        r = _less_quarter_turns(angle, quarters)
        z = multiply(r, r)
        c, s = 1 - multiply(z, _tail(z, 2)), r - multiply(r, multiply(z, _tail(z, 3)))
        quadrant = quarters - 4 * jnp.floor(quarters / 4)
        odd = (quadrant == 1) | (quadrant == 3)
        return cls(*(jnp.where(quadrant >= 2, -x, x) for x in (jnp.where(odd, -s, c), jnp.where(odd, c, s))))

    def along(self, x: Array, y: Array) -> Array:
        return multiply(x, self.cos) + multiply(y, self.sin)

    def across(self, x: Array, y: Array) -> Array:
        """The part of a vector along the direction that is a quarter turn further."""
        return multiply(y, self.cos) - multiply(x, self.sin)


def _less_quarter_turns(angle: Array, quarters: Array) -> Array:
    for part in _QUARTER_TURN[angle.dtype.itemsize]:
        angle = angle - multiply(quarters, float.fromhex(part))
    return angle


def _tail(z: Array, k: int) -> Array | float:
    last = k >= (9 if z.dtype.itemsize == 4 else 16)
    return 1 / math.factorial(k) if last else 1 / math.factorial(k) - multiply(z, _tail(z, k + 2))
