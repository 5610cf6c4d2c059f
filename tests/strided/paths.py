"""The sanitizers' calls for the kernels of `unfold` and `fold`, which `as_strided` and `as_strided_add` share."""

import itertools

import jax
import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, sample, unaligned


def windows(rng, chosen):
    settings = [(2000, 400, 160, 1), (2001, 401, 161, 1), (999, 5, 9, 1), (99, 1, 3, 1), (7, 2, 1, 1), (99, 12, 4, 300)]
    for dtype, setting in itertools.product(chosen("int8", "bfloat16", "float32", "int64", "complex128"), settings):
        length, size, step, channels = setting
        x = sample(rng, (3, length, channels), jnp.dtype(dtype))
        yield (dtype, setting), jo.fold(jo.unfold(x, size, step, axis=1), length, step, axis=1)
    buffer, view = unaligned(normal(rng, 96, 128))
    yield (
        "unaligned",
        jax.jit(lambda x: (jo.fold(view(x), 888, 8), jo.add(view(x), 1), jo.view(view(x)).T.copy()))(buffer),
    )
    yield "64-bit indices", jo.as_strided_add(jnp.zeros(2**27, jnp.int8), jnp.ones((3, 9), jnp.int8), (2**25, 1))
