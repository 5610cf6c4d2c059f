"""What the plain forms make of the usual layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.elementwise.fusion import assert_fuses_as_well, fused
from tests.inputs import assert_same
from tests.strided import oracle

APART = {
    "transposed": ((9, 30), (1, 9), 0),
    "inner block": ((8, 7), (30, 2), 33),
    "reversed": ((9, 15), (-30, -2), 269),
    "diagonal": ((9,), (31,), 20),
    "broadcast": ((4, 9, 5), (0, 30, 0), 7),
}
WINDOWS = {
    "short": ((52, 12), (5, 1), 2),
    "long": ((100, 60), (2, 1), 0),
    "few and long": ((20, 200), (1, 1), 9),
    "dilated": ((200, 3), (1, 20), 0),
    "down a narrow column": ((6, 2, 4), (30, 1, 30), 5),
}


@pytest.mark.parametrize("name", APART | WINDOWS)
def test_usual_layouts_need_no_scatter_and_only_windows_a_gather(device, rng, name):
    shape, strides, offset = (APART | WINDOWS)[name]
    x, updates = (rng.integers(-99, 99, size).astype(np.float32) for size in (270, shape))
    run = jax.jit(lambda x, u: (jo.as_strided(x, shape, strides, offset), jo.as_strided_add(x, u, strides, offset)))
    with jo.options(implementation="xla"):
        text, got = run.lower(x, updates).as_text(), run(x, updates)
    where = oracle.places(shape, strides, offset)
    assert_same(got, (x[where], oracle.add_at(x, where, updates).astype(np.float32)))
    assert ("stablehlo.gather" in text) == (name in WINDOWS)
    assert "stablehlo.scatter" not in text


def test_windows_fuse_into_a_reduction_as_indexing_does(device):
    def indexed(x):
        return jnp.square(x[:, jnp.arange(0, 47_601, 160)[:, None] + jnp.arange(400)]).sum(2)

    signals = jax.ShapeDtypeStruct((8, 48_000), np.float32)
    assert_fuses_as_well(lambda x: jnp.square(jo.unfold(x, 400, 160)).sum(2), indexed, signals)


@pytest.mark.parametrize(("count", "size"), [(30_000, 400), (400, 30_000)])
def test_folding_long_windows_takes_memory_in_proportion(device, count, size):
    compiled = fused(lambda x: jo.fold(x, count + size - 1), jax.ShapeDtypeStruct((count, size), np.float32))
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * count * size


def test_indices_have_64_bits_only_past_2_to_the_31_elements():
    def text(length):
        run = jax.jit(lambda x, u: (jo.as_strided(x, (3, 3), (3, 2), length - 11), jo.as_strided_add(x, u, (3, 2))))
        with jo.options(implementation="xla"):
            return run.lower(jax.ShapeDtypeStruct((length,), np.uint8), np.ones((3, 3), np.uint8)).as_text()

    assert "xi64>" not in text(2**31 - 1)
    assert "xi32>" not in text(2**31 + 11)
