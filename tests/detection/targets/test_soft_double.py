"""The integer form of float64 arithmetic gives the bits that NumPy gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ops.detection.targets import soft_double
from tests.inputs import sample

EDGES = np.array([0, 5e-324, 2.0**-1022, 2.0**-1022 - 5e-324, 2.0**-53, 1 - 2.0**-53, 1, 2.0**970, np.inf, np.nan])


def split(x):
    return soft_double.Double(*x.view(np.uint32).reshape(-1, 2).T[::-1])


def bits(x):
    return np.asarray(x.high).astype(np.uint64) << 32 | np.asarray(x.low)


def operands(rng, n=200_000):
    """Exponents that are close, and significands that end in a run of zeros or ones, make ties, carries and zeros."""
    exponent = rng.choice([0, 1, 30, 1023, 2046], n) + rng.integers(-60, 61, (2, n)) // rng.choice([1, 40], n)
    fraction, tail = rng.integers(2**52, size=n), 2 ** rng.integers(53, size=(2, n)) - 1
    fraction = np.where(rng.random((2, n)) < 0.5, fraction | tail, fraction & ~tail)
    sizes = (exponent.clip(0, 2046) << 52 | fraction).view(np.float64)
    edges = np.concatenate([EDGES, [np.finfo(float).max]])
    edges = np.reshape(np.meshgrid(*[np.concatenate([edges, -edges])] * 2), (2, -1))
    return np.hstack([sizes * rng.choice([-1, 1], (2, n)), edges])


def test_sums_and_their_order(device, rng):
    a, b = operands(rng)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = a + b
    got = soft_double.add(split(a), split(b))
    np.testing.assert_array_equal(bits(got), np.where(np.isnan(expected), np.nan, expected).view(np.uint64))
    ordered = ~np.isnan(b) & (b != 0)
    np.testing.assert_array_equal(
        np.asarray(jax.jit(soft_double.less)(got, split(b)))[ordered], (expected < b)[ordered]
    )


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float16", "bfloat16", "float32", "float64"])
def test_widening_is_exact(device, rng, x64, dtype):
    dtype = jnp.dtype(dtype)
    words = sample(rng, 2**16, np.dtype(f"uint{8 * dtype.itemsize}"))
    words[::2] >>= rng.integers(8 * dtype.itemsize, size=2**15).astype(words.dtype)  # small integers and subnormals
    words[:2] = 0, 1 << (8 * dtype.itemsize - 1)
    with np.errstate(invalid="ignore"):
        expected = words.view(dtype).astype(np.float64)
    got, finite = jax.jit(soft_double.widen)(words.view(dtype)), np.isfinite(expected)
    np.testing.assert_array_equal(soft_double.is_finite(got), finite)
    np.testing.assert_array_equal(bits(got)[finite], expected.view(np.uint64)[finite])
