"""Inputs and helpers that the point ops' tests share."""

from functools import partial

import jax
import numpy as np

from tests.inputs import f32, normal

ROW = f32([10, 20, 30, 40]).reshape(1, 4, 1)


def spread(rng, *shape, low=-0.2, high=1.2):
    """Points `[*shape, 2]`. They are odd multiples of 2^-10, which float32 turns into pixels without rounding."""
    return f32((2 * np.floor(rng.uniform(low, high, (*shape, 2)) * 2**9) + 1) / 2**10)


def attention_inputs(rng, sizes, queries, heads, points, channels, dtype=np.float32):
    value = normal(rng, sum(h * w for h, w in sizes), heads, channels, dtype=dtype)
    return value, spread(rng, queries, heads, points), normal(rng, queries, heads, points, dtype=dtype)


def pulled(function, *args):
    """The result, and its gradients for all arguments but the last, which is the cotangent."""
    result, pull = jax.vjp(function, *args[:-1])
    return result, *pull(args[-1])


def jit_pulled(function, **options):
    return jax.jit(partial(pulled, partial(function, **options)))
