import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import SUMMED, Case, Large, Limit, OpSpec, WholeNumbers, with_vjp


def paths(rng, chosen):
    @partial(jax.jit, static_argnums=3)
    def run(x, kernel, lengths, shape):
        x = x[x.size - np.prod(shape) :].reshape(shape)
        y, pull = jax.vjp(partial(jo.row_conv, lengths=lengths), x, kernel)
        return pull(y), jax.grad(lambda kernel: jo.row_conv(x, kernel).sum())(kernel)

    settings = [((4, 150, 70), 20, 0), ((4, 150, 6), 5, 1), ((4, 90, 3), 70, 0), ((4, 3, 2), 9, 0), ((4, 0, 2), 2, 0)]
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        shape, taps, offset = setting
        x, kernel = (
            normal(rng, *size, dtype=jnp.dtype(dtype)) for size in ([np.prod(shape) + offset], [taps, shape[2]])
        )
        yield (dtype, setting), run(x, kernel, np.array([shape[1] // 2, -5, 0, 2**31 - 1]), shape)


SPEC = OpSpec(
    "row_conv",
    cases=[
        Case(
            "lengths",
            lambda x, kernel, lengths: jo.row_conv(x, kernel, lengths=lengths),
            lambda rng, n: (normal(rng, n, 3), normal(rng, 2, 3), np.asarray(rng.integers(n // 2, n + 2), np.int32)),
        )
    ],
    paths=[paths],
    large=[
        Large(
            "sequences",
            with_vjp(lambda x, kernel, lengths: jo.row_conv(x, kernel, lengths=lengths), 2),
            lambda rng: (normal16(rng, 7, 99, 130), normal16(rng, 5, 130), rng.integers(50, 100, 7)),
            axes=(0, None, 0),
            result_axes=(0, 0, SUMMED),
        ),
        Large(
            "channels",
            with_vjp(jo.row_conv, 2),
            lambda rng: (normal16(rng, 301, 14), normal16(rng, 5, 14)),
            axes=1,
            result_axes=1,
        ),
    ],
    limits=[
        Limit(
            "row_conv: the number of steps and taps",
            2**30 - 1,
            lambda n: jo.row_conv(jnp.zeros((n, 1)), jnp.zeros((1, 1))),
        ),
        Limit("row_conv: the number of channels", 2**24, lambda n: jo.row_conv(jnp.zeros((1, n)), jnp.zeros((1, n)))),
    ],
    whole_numbers=WholeNumbers(
        {"x": np.ones((2, 1), np.float32), "kernel": np.ones((1, 1), np.float32)}, indices={"lengths": 1}
    ),
    takes_integers=False,
)
