from functools import partial

import jax
import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.inputs import MAP
from tests.sampling.points.inputs import spread
from tests.sampling.points.paths import grids


def sample_zeros(features=(1, 1, 1), grid=(1,), **options):
    return jo.grid_sample(jnp.zeros(features), jnp.zeros((*grid, 2)), **options)


def shared_map_gradient(items):
    return jax.grad(lambda x: jo.grid_sample(x, jnp.zeros((items, 2**20, 2))).sum())(jnp.zeros((1, 1, 1, 1)))


SPEC = OpSpec(
    "grid_sample",
    cases=[
        Case(
            "bilinear",
            jo.grid_sample,
            lambda rng, n: (normal(rng, 6, 7, 3), spread(rng, n, 3, low=-1.2)),
        ),
        Case(
            "bicubic",
            partial(jo.grid_sample, mode="bicubic", padding="reflection", align_corners=True, layout="NCHW"),
            lambda rng, n: (normal(rng, 4, 6, 7), spread(rng, n, low=-3, high=3)),
        ),
    ],
    paths=[grids],
    large=[
        Large(
            "images",
            with_vjp(jo.grid_sample, 2),
            lambda rng: (normal16(rng, 7, 9, 10, 128), spread(rng, 7, 90, low=-1.2)),
        ),
        Large(
            "channels",
            with_vjp(jo.grid_sample),
            lambda rng: (normal16(rng, 96, 96, 56), spread(rng, 50, low=0.7, high=1)),
            axes=(2, None),
            result_axes=(1, 2),
        ),
    ],
    limits=[
        Limit("grid_sample: the height or width of a map", 2**24, lambda n: sample_zeros((1, n, 1))),
        Limit("grid_sample: the number of pixels", 2**15, lambda n: sample_zeros((2**15, n, 1))),
        Limit("grid_sample: the number of channels", 2**24, lambda n: sample_zeros((1, 1, n))),
        Limit("grid_sample: the number of points on a map", 2**28, lambda n: sample_zeros(grid=(n,), mode="bicubic")),
        Limit("sample_points_grad_map: the number of points on a map", 2**10, shared_map_gradient),
        Limit("grid_sample: the number of queries", 2000, lambda n: sample_zeros((1, 1, 1, 1), (n, 10**6))),
    ],
    whole_numbers=WholeNumbers({"features": MAP, "grid": [[0, 1]]}),
)
