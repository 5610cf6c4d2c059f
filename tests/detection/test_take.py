import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import assert_close, assert_same, normal


@given(seed=st.integers(0, 2**32 - 1), rest=st.sampled_from([(), (4,), (2, 3)]), k=st.sampled_from([0, 1, 11]))
def test_value_and_gradient_match_a_loop(device, seed, rest, k):
    rng = np.random.default_rng(seed)
    x, indices, cotangent = normal(rng, 2, 5, *rest), rng.integers(-2, 7, (2, k)), normal(rng, 2, k, *rest)
    expected, gradient = np.full_like(cotangent, 9), np.zeros_like(x)
    for (b, j), i in np.ndenumerate(indices):
        if 0 <= i < 5:
            expected[b, j] = x[b, i]
            gradient[b, i] += cotangent[b, j]
    value, pull = jax.vjp(lambda x: jo.take_valid(x, indices, fill=9), x)
    assert_same(value, expected)
    assert_close(pull(jnp.asarray(cotangent))[0], gradient)


def test_nan_does_not_leak_through_padding(device):
    value, pull = jax.vjp(lambda x: jo.take_valid(x, [1, -1]), jnp.array([np.nan, 2, np.nan]))
    assert value.tolist() == [2, 0]
    assert pull(jnp.array([3, np.nan]))[0].tolist() == [0, 3, 0]


def test_repeated_rows_sum_in_float32_and_repeat(device, rng):
    def gradient(cotangent):
        return jax.vjp(lambda x: jo.take_valid(x, np.ones(4096, int)), jnp.zeros(2, cotangent.dtype))[1](cotangent)[0]

    assert gradient(jnp.ones(4096, jnp.bfloat16)).tolist() == [0, 4096]
    noise = jnp.asarray(normal(rng, 4096))
    assert len({gradient(noise)[1].item() for _ in range(10)}) == 1


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.complex64])
def test_keeps_the_dtype(device, dtype):
    assert_same(jo.take_valid(np.ones(2, dtype), [0, -1]), np.array([1, 0], dtype))


def test_fill_may_be_a_row(device):
    assert jo.take_valid([[1, 2]], [-1, 0], fill=[7, 8]).tolist() == [[7, 8], [1, 2]]


def test_indices_of_any_width(device, x64):
    x = np.arange(1, 301)
    assert jo.take_valid(x, np.array([2**32, 1])).tolist() == [0, 2]
    assert jo.take_valid(x, np.int8([127, -1])).tolist() == [128, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": np.zeros(2)}, TypeError, "indices must have an integer dtype"),
        ({"indices": 0}, ValueError, r"indices must have shape \[..., K\]"),
        ({"indices": np.zeros((2, 5), int)}, ValueError, r"x must have shape \(2, N, ...\) to match indices"),
        ({"fill": np.zeros(3)}, ValueError, r"fill must be a scalar or broadcast to a row's shape \(4,\)"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^take_valid: {message}"):
        jo.take_valid(**{"x": np.zeros((3, 4)), "indices": [0]} | change)


@pytest.mark.parametrize("count", [1, 37, 2048, 2049])  # the last is past the size at which the scan changes
def test_repeated_rows_sum_their_gradients(device, rng, count):
    indices, cotangent = rng.integers(-1, 5, count), rng.integers(-9, 9, (count, 4)).astype(np.float32)
    gradient = jax.jit(jax.grad(lambda x: (jo.take_valid(x, indices) * cotangent).sum()))(np.zeros((6, 4), np.float32))
    assert gradient.tolist() == [cotangent[indices == row].sum(0).tolist() for row in range(6)]


@pytest.mark.parametrize("sizes", ["n, 4; k", "6, d; 37", "n, d; k"])
def test_gradient_with_symbolic_sizes(device, rng, sizes):
    scope = jax.export.SymbolicScope()
    rows, picks = (jax.export.symbolic_shape(part, scope=scope) for part in sizes.split(";"))
    shapes = jax.ShapeDtypeStruct(rows, np.float32), jax.ShapeDtypeStruct(picks, np.int32)
    program = jo.export_program(jo.take_valid, *shapes)
    for count in (1, 2, 37, 64) if "k" in sizes else (37,):
        indices = np.maximum(rng.integers(-9, 5, count), rng.integers(-1, 1, count)).astype(np.int32)  # long runs
        cotangent = rng.integers(-9, 9, (count, 4)).astype(np.float32)
        (gradient,) = jax.vjp(lambda x: program(x, indices), jnp.zeros((6, 4)))[1](cotangent)  # noqa: B023
        assert gradient.tolist() == [cotangent[indices == row].sum(0).tolist() for row in range(6)]


def test_second_order_inside_a_loop(device):
    x, steps, indices = jnp.array([1.0, 2, 3]), jnp.array([1.0, 2]), np.array([0, 2, 0, -1])
    gradient = jax.grad(lambda x: jax.lax.map(lambda s: (jo.take_valid(x * s, indices) ** 3).sum(), steps).sum())
    expected = (6 * 9 * x * np.array([2, 0, 1])).tolist()
    assert jax.jvp(gradient, (x,), (jnp.ones(3),))[1].tolist() == expected
    assert jax.grad(lambda x: gradient(x).sum())(x).tolist() == expected


@pytest.mark.parametrize("invariant", [False, True])
def test_a_nested_gradient_inside_a_loop_sums_in_float32(device, invariant):
    """A plain gather's transpose would stop counting at 256, and on the GPU would use atomics."""

    def loss(weight, x):
        def step(s):
            return (weight * s * jo.take_valid(x if invariant else x * s, np.ones(4096, int))).sum()

        return jax.lax.map(step, jnp.ones(2, x.dtype)).sum()

    one = jnp.ones(2, jnp.bfloat16)
    assert jax.grad(lambda x: jax.grad(loss)(one[0], x))(one).tolist() == [0, 8192]
    assert jax.grad(lambda x: jax.grad(loss, (0, 1))(one[0], x)[0])(one).tolist() == [0, 8192]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_the_gradient_for_a_fill_is_not_rounded_to_the_rows_dtype(device, dtype):
    def total(fill):
        return jo.take_valid(jnp.ones(1, dtype), np.full(70_001, -1), fill=fill).astype(jnp.float32).sum()

    assert jax.grad(total)(1.0) == 70_001


def test_the_hint_for_missing_batch_axes_tells_their_meanings_apart():
    advice = r"last batch axes \(3,\), pass x\[None\]. If it is one table for all, pass x\[None, None\]"
    with pytest.raises(ValueError, match=advice):
        jo.take_valid(np.zeros((3, 4)), np.zeros((2, 3, 10), int))
