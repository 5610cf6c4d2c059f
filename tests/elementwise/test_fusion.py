"""The plain forms fuse with their neighbours, and XLA's rewrites across ops do not cost them their accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.elementwise.fusion import assert_fuses_as_well, fused
from tests.inputs import FLOATS, assert_close, assert_same, f32, normal

CHAINS = {
    "arithmetic": (lambda a, b: jo.add(jo.multiply(a, b), jo.divide(a, b)), lambda a, b: a * b + a / b),
    "cast": (lambda a, b: jo.cast(a + b, jnp.bfloat16), lambda a, b: (a + b).astype(jnp.bfloat16)),
    "transposed": (lambda a, b: jo.cast(jo.view(a).T, jnp.bfloat16), lambda a, b: a.T.astype(jnp.bfloat16)),
    "slices": (
        lambda a, b: jnp.exp(jo.subtract(jo.view(a)[:0:-1, ::2], jo.view(b)[3, 1::2])),
        lambda a, b: jnp.exp(a[:0:-1, ::2] - b[3, 1::2]),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_fuses_as_in_jax_numpy(device, name):
    assert_fuses_as_well(*CHAINS[name], *[jax.ShapeDtypeStruct((512, 512), np.float32)] * 2)


@pytest.mark.parametrize("dtype", FLOATS[:5], ids=str)
def test_a_rounding_is_not_dropped_when_a_neighbour_widens_again(device, rng, x64, dtype):
    x = normal(rng, 100, dtype=np.float64 if dtype == np.float32 else np.float32)
    narrow = x.astype(dtype)

    def run(x, narrow):
        return jo.cast(x, dtype).astype(x.dtype), jo.multiply(narrow, narrow).astype(x.dtype)

    square = np.square(narrow.astype(x.dtype)).astype(dtype)
    assert_same(fused(run, x, narrow)(x, narrow), (narrow.astype(x.dtype), square.astype(x.dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_an_optimised_cast_sees_that_a_subnormal_is_not_zero(device, x64, dtype):
    x = np.tile([0, np.finfo(dtype).smallest_subnormal], 50).astype(dtype)
    assert fused(lambda x: jo.cast(x, bool), x)(x).tolist() == [False, True] * 50


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_chain_is_not_regrouped(device, dtype):
    """Each result would overflow, or keep what it must lose."""
    small, large = np.full(8, 2.0**-100, dtype), np.full(8, 2.0**100, dtype)

    def run(small, large):
        return (
            jo.divide(jo.divide(large, large), large),
            jo.multiply(jo.multiply(small, 2.0**100), 2.0**100),
            jo.add(jo.add(small, 1.0), -1.0),
        )

    assert_same(fused(run, small, large)(small, large), (small, large, np.zeros_like(small)))


def test_a_divisor_is_not_replaced_by_its_reciprocal(device, rng):
    """A quotient is correctly rounded, also where the CPU would flush the reciprocal, as it does that of 3e38."""
    x, row = normal(rng, 50, 8) * 1e37, normal(rng, 8) + 9
    got = fused(lambda x, row: [jo.divide(x, y) for y in (3.0, 3e38, row)], x, row)(x, row)
    assert_same(got, [np.asarray(x) / f32(y) for y in (3.0, 3e38, row)])


def test_a_fused_complex_quotient_keeps_a_part_that_all_but_cancels(device, rng):
    """XLA fuses multiply-adds only when it optimises."""
    y = normal(rng, 1000, dtype=np.complex64)
    x = y * np.float32(1.1)
    a, b, c, d = (part.astype(float) for part in (x.real, x.imag, y.real, y.imag))
    got = np.asarray(fused(jo.divide, x, y)(x, y))
    assert_close(got.real, np.full(1000, 1.1))
    np.testing.assert_allclose(got.imag, (b * c - a * d) / (c * c + d * d), rtol=3 * np.finfo(np.float32).eps)
