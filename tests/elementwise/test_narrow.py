"""`cast` to and from the narrow types that have no kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.elementwise import oracle
from tests.inputs import assert_same

NAMES = "float4_e2m1fn float8_e8m0fnu float8_e3m4 float8_e4m3 float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz"
FLOATS, INTEGERS = [jnp.dtype(name) for name in NAMES.split()], [jnp.dtype("int4"), jnp.dtype("uint4")]
E8M0 = jnp.dtype("float8_e8m0fnu")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast:RuntimeWarning")


def every(dtype):
    dtype = jnp.dtype(dtype)
    bits = 4 if dtype.name in ("float4_e2m1fn", "int4", "uint4") else 8 * dtype.itemsize
    return np.arange(2**bits).astype(f"uint{8 * dtype.itemsize}").view(dtype)


def assert_same_values(got, expected):
    got, expected = np.asarray(got).astype(float), np.asarray(expected).astype(float)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def ladder(dtype):
    """The finite values from the least magnitude up."""
    values = every(dtype).astype(float)
    return np.unique(np.abs(values[np.isfinite(values)]))


@each_float
@pytest.mark.parametrize("source", ["float16", "bfloat16", "float8_e4m3fn", "int8", "uint16"])
def test_every_value_rounds_as_in_ml_dtypes(device, source, dtype):
    x = every(source)
    got = jo.cast(x, dtype)
    assert got.dtype == dtype
    wide = x.astype(np.float32)
    wide = np.where(np.isnan(wide), np.float32(np.nan), wide)  # a GPU's conversions lose the sign of a NaN
    if dtype == jnp.float8_e8m0fnu:  # before 0.7, ml_dtypes rounds these up
        wide = np.where((wide > 0) & (wide < 1.5 * 2.0**-127), np.float32(2.0**-127), wide)
    assert_same_values(got, wide.astype(dtype))


@each_float
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_the_neighbours_of_each_midpoint_round_once(device, x64, source, dtype):
    steps = ladder(dtype)
    middles = ((steps[:-1] + steps[1:]) / 2).astype(source)
    assert_same_values(jo.cast(np.nextafter(middles, source(0)), dtype), steps[:-1])
    assert_same_values(jo.cast(np.nextafter(middles, source(np.inf)), dtype), steps[1:])


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_value_is_read_exactly(device, dtype):
    x = every(dtype)
    assert_same_values(jo.cast(x, jnp.float32), x)
    assert_same_values(jo.cast(jo.view(x)[::-1], jnp.bfloat16), x[::-1])
    assert_same_values(jo.cast(x, dtype), x)
    assert_same(jo.cast(x, bool), x.astype(float) != 0)


@each_float
def test_toward_zero_and_at_random_pick_the_right_neighbour(device, rng, dtype):
    steps, key = ladder(dtype), np.uint32([3, 4])
    below = rng.integers(len(steps) - 1, size=4000)
    x = (steps[below] + rng.integers(1024, size=4000) / 1024 * np.diff(steps)[below]).astype(np.float32)
    up = (x - steps[below]) / np.diff(steps)[below] * 2**32 > oracle.draws(key, np.arange(4000))
    assert_same_values(jo.cast(x, dtype, rounding="toward_zero"), steps[below])
    assert_same_values(jo.cast(x, dtype, rounding="stochastic", key=key), steps[below + up])


@each_float
def test_saturation(device, dtype):
    top, x = float(jnp.finfo(dtype).max), np.float32([np.inf, 3.4e38, -np.inf, 0, np.nan])
    bottom, zero = (2.0**-127, 2.0**-127) if dtype == E8M0 else (-top, 0)
    nan = -0.0 if dtype.name == "float4_e2m1fn" else np.nan
    assert_same_values(jo.cast(x, dtype, saturate=True), [top, top, bottom, zero, nan])
    assert_same_values(jo.cast(x[1], dtype, rounding="toward_zero"), top)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_of_four_bits(device, dtype):
    low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    whole, halves = every("int16"), every("float16").astype(np.float32)
    assert_same_values(jo.cast(whole, dtype), whole.astype(dtype))
    assert_same_values(jo.cast(whole, dtype, saturate=True), whole.clip(low, high))
    for rounding, to_whole in [(None, np.trunc), ("nearest_even", np.rint)]:
        expected = to_whole(np.nan_to_num(halves)).clip(low, high) + 0
        assert_same_values(jo.cast(halves, dtype, rounding=rounding), expected)


def test_gradients_are_rounded_as_values_are(device):
    def back_and_forth(x, dtype):
        return (jo.cast(jo.cast(x, dtype, saturate=True), jnp.float32) * 1.4).sum()

    x = jnp.array([1.0, 7.0])
    assert jax.grad(back_and_forth)(x, jnp.float4_e2m1fn).tolist() == [1.5, 0]
    assert jax.grad(back_and_forth)(x, E8M0).tolist() == [0, 0]
