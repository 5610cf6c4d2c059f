import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops.layers.norm import Branch, Mode, normalize_and_add, statistics
from tests.inputs import normal
from tests.op_spec import SUMMED, Case, Large, Limit, OpSpec, WholeNumbers, with_vjp

ONES = jo.ConvNorm(np.ones((1, 1, 1, 1)), *np.ones((4, 1)))


def mapped_unit(x, kernel, scale, residual, shortcut=None, *, running=None, **options):
    """The op takes no batch axes beyond its images, so further ones go through `vmap`."""
    # Running statistics are constants. Under an eager vmap, JAX itself leaks in arithmetic that is not mapped.
    if running is None:
        steps = jnp.arange(np.shape(scale)[-1], dtype=jnp.asarray(scale).dtype)
        running = steps / 4, steps + 1
    if np.ndim(x) > 4:
        return jax.vmap(partial(mapped_unit, running=running, **options))(x, kernel, scale, residual, shortcut)
    scale = jnp.asarray(scale)
    main, other = (k if k is None else jo.ConvNorm(k, scale, scale / 2, *running) for k in (kernel, shortcut))
    with jax.default_matmul_precision("highest"):
        return jo.resnet_unit(x, main, residual=residual, shortcut=other, **options).y


def unit_arrays(rng, n):
    return normal(rng, n, 2, 3, 2), normal(rng, 1, 1, 2, 3), normal(rng, 3), normal(rng, n, 2, 3, 3)


def paths(rng, chosen):
    """These leave out the convolution, whose kernels are XLA's."""

    @jax.jit
    def run(x, k):
        def forms(x, residual, k):
            training, frozen = Mode(True, True, None), Mode(False, False, None)
            main, other = (Branch(a, k, k, *statistics(training, a)) for a in (x, residual))
            settings = [(training, [main], residual), (training, [main, other], None), (frozen, [other], None)]
            return [normalize_and_add(*setting, k[0] ** 2)[0] for setting in settings]

        ys, pull = jax.vjp(forms, x, -x, k)
        return pull(ys)

    shapes = [(2, 333, 24), (2, 9, 520), (3, 131, 3), (1, 70, 261)]
    for dtype, shape in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), shapes):
        constants = normal(rng, shape[2], dtype=np.float64 if dtype == "float64" else np.float32)
        yield (dtype, shape), run(normal(rng, *shape, dtype=jnp.dtype(dtype)), constants)


def training_unit(x, scale, kernel):
    return jo.resnet_unit(x, jo.ConvNorm(kernel, scale, scale / 2, scale, scale), training=True).y


def whole_arrays(rng):
    """Small integers, so that the convolution is exact in 16 bits."""
    x, kernel = (rng.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in ((7, 15, 15, 8), (1, 1, 8, 64)))
    return x, normal(rng, 64), kernel


def unit_of_zeros(width=1, channels=1):
    weights = jo.ConvNorm(jnp.zeros((1, 1, 1, channels)), *[jnp.zeros(channels)] * 4)
    return jo.resnet_unit(jnp.zeros((1, 1, width, 1)), weights, training=True)


SPEC = OpSpec(
    "resnet_unit",
    cases=[
        Case(
            "training",
            partial(mapped_unit, training=True),
            unit_arrays,
            kernels=2,
            broadcasts=False,
            any_shape=True,
        ),
        Case(
            "shortcut",
            partial(mapped_unit, training=False),
            lambda rng, n: (*unit_arrays(rng, n), normal(rng, 1, 1, 3, 3)),
            broadcasts=False,
            any_shape=True,
        ),
    ],
    paths=[paths],
    large=[Large("images", with_vjp(training_unit, 2), whole_arrays, axes=(0, None, None), result_axes=(0, 0, SUMMED))],
    limits=[
        Limit("resnet_unit: the number of pixels", 2**30, unit_of_zeros),
        Limit("resnet_unit: the number of channels", 2**24, lambda n: unit_of_zeros(channels=n)),
    ],
    whole_numbers=WholeNumbers(
        {"x": np.float32([[[[1], [2]]]]), "main": ONES, "training": True, "momentum": 0, "epsilon": 1},
        sizes={"groups": 1},
    ),
    takes_integers=False,
)
