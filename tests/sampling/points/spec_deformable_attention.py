import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.points.inputs import attention_inputs, spread
from tests.sampling.points.paths import attention

SIZES = [(4, 5), (2, 3)]


def attend(value, locations, weights):
    return jo.deformable_attention(value, SIZES, locations, weights, points_per_level=(2, 1))


def attend_zeros(sizes, heads=1):
    value, points = jnp.zeros((sum(h * w for h, w in sizes), heads, 1)), (1, heads, len(sizes))
    return jo.deformable_attention(value, sizes, jnp.zeros((*points, 2)), jnp.zeros(points))


SPEC = OpSpec(
    "deformable_attention",
    cases=[Case("levels", attend, lambda rng, n: attention_inputs(rng, SIZES, n, 2, 3, 4))],
    paths=[attention],
    large=[
        Large(
            "images",
            with_vjp(attend, 3),
            lambda rng: (normal16(rng, 7, 26, 2, 128), spread(rng, 7, 26, 2, 3), normal(rng, 7, 26, 2, 3)),
        )
    ],
    limits=[
        Limit("deformable_attention: level_sizes", 8, lambda n: attend_zeros([(1, 1)] * n)),
        Limit("deformable_attention: the number of pixels", 2**10, lambda n: attend_zeros([(2**10, 2**10)], n)),
    ],
    whole_numbers=WholeNumbers(
        {"value": [[[1]], [[2]]], "locations": [[[[1, 0]]]], "weights": [[[1]]]},
        sizes={"level_sizes": [[1, 2]], "points_per_level": [1]},
    ),
)
