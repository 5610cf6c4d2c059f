"""The arithmetic that the plain forms share, against NumPy's, which rounds every step correctly."""

import jax
import numpy as np
import pytest

from jax_ops.core.rounding import divide, multiply, nearest_quotient, square_root
from tests.inputs import assert_same


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_is_rounded_before_it_is_added(device, rng, x64, dtype):
    """Only optimised code has fused multiply-adds. One would give the product's rounding error here."""
    a, b = rng.normal(size=(2, 1000)).astype(dtype)
    run = jax.jit(lambda a, b, c: multiply(a, b) - c, compiler_options={"xla_backend_optimization_level": 3})
    assert_same(run(a, b, a * b), np.zeros_like(a))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quotients_and_roots_are_rounded_correctly(device, rng, x64, dtype):
    """XLA multiplies by the reciprocal of a constant, so plain division fails for those even on a CPU."""
    a, b = (np.append(rng.uniform(-99, 99, 9000), np.arange(1, 999) * k).astype(dtype) for k in (21, 1))
    got = jax.jit(lambda a, b: [divide(a, b), divide(a, 7), divide(a * b, 3), square_root(abs(a))])(a, b)
    assert_same(got, [a / b, a / dtype(7), a * b / dtype(3), np.sqrt(abs(a))])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_quotient_that_is_a_few_ulps_off_is_corrected(device, rng, x64, dtype):
    a, b = (rng.normal(size=(2, 20_000)) * 2.0 ** rng.integers(-40, 40, (2, 20_000))).astype(dtype)
    a[:5000], b[:5000] = rng.integers(1, 64, (2, 5000))  # exact quotients, and powers of two among them
    a[5000:6000] = np.nextafter(b[5000:6000], rng.choice([-np.inf, np.inf], 1000).astype(dtype))
    bits = (a / b).view(f"i{a.itemsize}")
    estimates = (bits + np.arange(-3, 4, dtype=bits.dtype)[:, None]).view(dtype)
    assert_same(jax.jit(nearest_quotient)(estimates, a, b), np.broadcast_to(a / b, estimates.shape))


@np.errstate(all="ignore")
def test_division_of_special_values(device):
    values = np.float32([0, -0.0, 1, -3, 1e30, np.inf, -np.inf, np.nan])
    assert_same(jax.jit(divide)(values[:, None], values), values[:, None] / values)
    small = np.float32([0, 1e-45, -1e-40, 3e-39, 1e-30, np.inf])
    assert_same(jax.jit(divide)(small[:, None], small), small[:, None] / small)
