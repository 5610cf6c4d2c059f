import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.points.inputs import spread
from tests.sampling.points.paths import convolutions


def convolve(x, offsets, kernel, mask):
    return jo.deform_conv(x, offsets, kernel, mask=mask, stride=(1, 2), precision="highest")


def make(rng, n):
    return (
        normal(rng, n, 4, 4),
        spread(rng, n, 2, 2, 6, low=-2, high=2),
        normal(rng, 2, 3, 4, 3),
        normal(rng, n, 2, 2, 6),
    )


def convolve_zeros(**options):
    return jo.deform_conv(jnp.zeros((1, 1, 1)), jnp.zeros((1, 1, 1, 1, 2)), jnp.zeros((1, 1, 1, 1)), **options)


SPEC = OpSpec(
    "deform_conv",
    cases=[Case("masked", convolve, make)],
    paths=[convolutions],
    large=[
        Large(
            "images",
            with_vjp(jo.deform_conv, 2),
            lambda rng: (normal16(rng, 7, 8, 9, 128), spread(rng, 7, 8, 9, 1, 1), normal16(rng, 1, 1, 128, 8)),
            axes=(0, 0, None),
        )
    ],
    limits=[Limit("deform_conv: stride", 2**24, lambda n: convolve_zeros(stride=n))],
    whole_numbers=WholeNumbers(
        {"x": [[[1]]], "offsets": [[[[[0, 0]]]]], "kernel": [[[[2]]]], "mask": [[[[3]]]]},
        sizes={"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    ),
)
