"""An IoU's last step, a quotient, with the kernels' bits on every back end, since it is compared with a threshold."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.rounding import divide_normal, rounded, to_bits


def positive_quotient(a: Array, b: Array) -> Array:
    """`a / b`, correctly rounded, where that is above 0. Elsewhere, and in place of NaN, it is 0."""
    quotient = divide_normal(a, b)
    return jnp.where(quotient > 0, quotient, 0)


def quotient_exceeds(a: Array, b: Array, threshold: Array) -> Array:
    """`positive_quotient(a, b) > threshold` in a third of the operations. `b` must be positive or NaN where `a` is."""
    info = jnp.finfo(a.dtype)
    unit, margin = 1 << info.nmant, 4 * float(info.eps)
    top, bottom, limit = to_bits(a), to_bits(b), to_bits(threshold)

    # A quotient rounds above the threshold if it passes the point halfway to the next float. Within the margin, the
    # two sides of that test differ so little that their low bits, as integers, tell which is larger.
    halfway = 2 * ((limit & (unit - 1)) | unit) + 1
    shift = (top >> info.nmant) - (bottom >> info.nmant) + (info.maxexp + info.nmant - (limit >> info.nmant))
    passes = (top << shift) - halfway * ((bottom & (unit - 1)) | unit) > 0
    above = (a > rounded(threshold * (1 + margin)) * b) | ((a > rounded(threshold * (1 - margin)) * b) & passes)

    negative = (limit > np.iinfo(limit.dtype).min) & (limit <= -unit)  # from the least subnormal to minus infinity
    return (above & (a > 0)) | negative
