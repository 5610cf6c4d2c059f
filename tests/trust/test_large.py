"""Arrays of more than 2^31 elements give right answers.

Each `Large` of a spec is a small problem that is repeated along one axis, so its results must be the small ones
repeated, which the CPU computes. Large arrays are made and checked on the GPU, and at most 40 GB are alive at once.
The normal suite runs three repeats on the CPU.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.op_spec import SUMMED
from tests.specs import SPECS

ELEMENTS = 2**31 + 2**26
ROWS = [pytest.param(row, id=f"{op}-{row.variant}") for op, spec in SPECS.items() for row in spec.large]
ROWS.sort(key=lambda param: not param.values[0].goes_first)


def one_each(axes, arrays):
    return axes if isinstance(axes, tuple) else (axes,) * len(arrays)


@partial(jax.jit, static_argnums=(1, 2))
def repeated(args, axes, repeats):
    return [
        x if axis is None else jnp.tile(x, [repeats if a == axis else 1 for a in range(x.ndim)])
        for x, axis in zip(args, axes, strict=True)
    ]


@partial(jax.jit, static_argnums=(2, 3))
def are_repeats(results, small, axes, repeats):
    """Integers must be equal. 16-bit floats may differ by a few roundings, since sums take another order."""

    def check(got, expected, axis):
        tolerance = 2.0**-6 if any(x.dtype == jnp.bfloat16 for x in small) else 1e-5
        if axis == SUMMED:
            expected = expected.astype(np.float32) * repeats
        else:
            got = got.reshape(*expected.shape[:axis], repeats, *expected.shape[axis:])
            expected = jnp.expand_dims(expected, axis)
        if not jnp.issubdtype(got.dtype, jnp.floating):
            return (got == expected).all()
        got, expected = got.astype(np.float32), expected.astype(np.float32)
        return (abs(got - expected) <= tolerance * abs(expected).max()).all()

    return [check(*each) for each in zip(results, small, axes, strict=True)]


def assert_repeats(row, rng, device, elements=None):
    args = row.make(rng)
    with jax.default_device(jax.devices("cpu")[0]):
        small = jax.device_get(jax.tree.leaves(jax.jit(row.call)(*args)))
    assert small[0].any()
    axes, result_axes = one_each(row.axes, args), one_each(row.result_axes, small)
    periods = [x.size for x, axis in zip((*args, *small), axes + result_axes, strict=True) if isinstance(axis, int)]
    repeats = 3 if elements is None else elements // max(periods) + 1

    with jax.default_device(device):
        # To tune a matrix product, XLA would make further copies of its arrays.
        run = jax.jit(row.call, compiler_options={"xla_gpu_autotune_level": 0})
        results = jax.tree.leaves(run(*repeated(args, axes, repeats)))
        same = jax.device_get(are_repeats(results, small, result_axes, repeats))
    del results  # a failure's traceback would keep them
    assert all(same), same


each_row = pytest.mark.parametrize("row", ROWS)


@each_row
def test_three_repeats(row, rng):
    assert_repeats(row, rng, jax.devices("cpu")[0])


@pytest.mark.large
@each_row
def test_past_2_to_the_31_elements(row, rng, gpu):
    assert_repeats(row, rng, gpu, ELEMENTS)
