"""Calls that take the point ops' three kernels down each of their branches, for the sanitizers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, spoil, unaligned
from tests.sampling.points.inputs import attention_inputs, spread

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _both_modes(function, *args):
    @jax.jit
    def run(*args):
        result, pull = jax.vjp(function, *args)
        return pull(result), jax.jvp(function, args, args)

    return run(*args)


def _grid(rng, dtype, size, channels, count, maps=2, offset=False, **options):
    shape = (maps, channels, *size) if options.get("layout") == "NCHW" else (maps, *size, channels)
    features = normal(rng, *shape, dtype=jnp.dtype(dtype))
    features, view = unaligned(features) if offset else (features, lambda x: x)
    grid = spoil(rng, spread(rng, 2, count, low=-1.5, high=1.5), 0.03)
    grid[0, : count // 2] = 0.1  # a list of several chunks
    return _both_modes(lambda x, grid: jo.grid_sample(view(x), grid, **options), features, grid)


def grids(rng, chosen):
    settings = [
        {"size": (9, 35), "channels": 3, "count": 2300},
        {"size": (19, 9), "channels": 32, "count": 2300},
        {"size": (5, 4), "channels": 264, "count": 70, "padding": "border", "maps": 1},
        {"size": (1, 40), "channels": 40, "count": 70, "offset": True, "mode": "nearest", "padding": "reflection"},
        {"size": (40, 1), "channels": 8, "count": 70, "mode": "bicubic", "padding": "reflection"},
        {"size": (3, 3), "channels": 7, "count": 70, "mode": "bicubic", "layout": "NCHW", "align_corners": True},
    ]
    for dtype, setting in itertools.product(chosen(*FLOATS), settings):
        yield (dtype, setting), _grid(rng, dtype, **setting)
    for channels in 1, 3, 7, 140:
        image = rng.integers(256, size=(5, 6, channels), dtype="uint8")
        yield ("bytes", channels), jo.grid_sample(image, spoil(rng, rng.uniform(-1.2, 1.2, (70, 2)).astype("float32")))


def _attention(rng, dtype, sizes, counts, queries, channels, **options):
    value, locations, weights = attention_inputs(rng, sizes, queries, 2, sum(counts), channels, jnp.dtype(dtype))

    def attend(value, *points):
        return jo.deformable_attention(value, sizes, *points, points_per_level=counts, **options)

    return _both_modes(attend, value, spoil(rng, locations, 0.03), weights)


def attention(rng, chosen):
    settings = [
        {"sizes": [(7, 9), (0, 3), (2, 2), (1, 1)], "counts": (3, 1, 0, 7), "queries": 35, "channels": 32},
        {"sizes": [(2, 3)], "counts": (260,), "queries": 2, "channels": 5, "mode": "discrete"},
    ]
    for dtype, setting in itertools.product(chosen(*FLOATS), settings):
        yield (dtype, setting), _attention(rng, dtype, **setting)


def convolutions(rng, chosen):
    for dtype in chosen(*FLOATS):
        x, kernel = (normal(rng, *shape, dtype=jnp.dtype(dtype)) for shape in [(2, 4, 5, 16), (3, 3, 16, 2)])
        offsets = spoil(rng, normal(rng, 2, 4, 5, 2, 9, 2, dtype=np.float32), 0.03)
        yield (dtype,), _both_modes(jo.deform_conv, x, offsets, kernel)
