import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import assert_close, assert_same, f32, normal, unaligned
from tests.layers import oracle

TOLERANCE = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2e-6, "float64": 1e-13}


@jax.jit
def with_gradients(x, kernel, cotangent, lengths=None):
    result, pull = jax.vjp(lambda x, kernel: jo.row_conv(x, kernel, lengths=lengths), x, kernel)
    return result, *pull(cotangent)


def expected(x, kernel, cotangent, lengths):
    kernels = np.broadcast_to(kernel, (len(x), *kernel.shape[-2:]))
    result, for_x, for_kernel = map(np.stack, zip(*map(oracle.row_conv, x, kernels, cotangent, lengths), strict=True))
    return result, for_x, for_kernel.sum(0) if kernel.ndim == 2 else for_kernel


def operands(rng, batch, steps, channels, taps, dtype="float32"):
    shapes = (batch, steps, channels), (taps, channels), (batch, steps, channels)
    return [normal(rng, *shape, dtype=jnp.dtype(dtype)) for shape in shapes]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("batch", "steps", "channels", "taps"),
    [(3, 200, 130, 20), (2, 150, 7, 1), (2, 5, 4, 9), (2, 260, 6, 33), (2, 300, 3, 131), (700, 9, 2, 3)],
)
def test_value_and_gradients(device, rng, x64, dtype, batch, steps, channels, taps):
    args = operands(rng, batch, steps, channels, taps, dtype)
    lengths = np.append(steps, rng.integers(steps, size=batch - 1))
    got = with_gradients(*args, lengths)
    assert all(x.dtype == dtype for x in got)
    assert_close(got, expected(*args, lengths), TOLERANCE[dtype])


@given(st.integers(0, 2**32 - 1), st.integers(1, 5), st.booleans())
def test_any_lengths_with_nan_in_the_padding(device, seed, size, own_kernels):
    rng = np.random.default_rng(seed)
    x, kernel, cotangent = operands(rng, 4, 23 * size, 3, 2 * size**2)
    kernel = normal(rng, 4, *kernel.shape) if own_kernels else kernel
    lengths = rng.integers(-2, 23 * size + 3, 4)
    padding = np.arange(23 * size) >= lengths[:, None]
    x[padding] = cotangent[padding] = np.nan
    got = with_gradients(x, kernel, cotangent, lengths)
    assert_close(got, expected(x, kernel, cotangent, lengths), 2e-6)
    assert not np.asarray(got[0])[padding].any() and not np.asarray(got[1])[padding].any()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("spoiled", range(3), ids=["x", "kernel", "cotangent"])
def test_an_infinity_reaches_only_the_sums_that_hold_it(device, implementation, rng, spoiled):
    args, lengths = operands(rng, 2, 120, 4, 6), np.array([120, 70])
    for channel, row in enumerate([0, 3, 5] if spoiled == 1 else [0, 50, 69, 119]):
        args[spoiled][..., row, channel] = np.inf
    assert_close(with_gradients(*args, lengths), expected(*args, lengths))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_plain_form_exports_with_every_size_symbolic(device, rng):
    """It then takes the taps in a loop, as it does a long kernel's."""
    shapes = jax.export.symbolic_args_specs((*operands(rng, 1, 1, 1, 1), np.int32([1])), ("b,t,d", "k,d", "b,t,d", "b"))
    with jo.options(implementation="xla"):
        run = jax.export.export(with_gradients)(*shapes).call
    (x, kernel, cotangent), lengths = operands(rng, 3, 45, 3, 35), np.int32([45, 20, 0])
    x[1, 20:] = cotangent[1, 20:] = np.nan
    x[0, 40, 0] = kernel[33, 1] = np.inf
    assert_close(run(x, kernel, cotangent, lengths), expected(x, kernel, cotangent, lengths), 2e-6)


@pytest.mark.parametrize("argnum", [0, 1])
def test_one_gradient_alone(device, implementation, rng, argnum):
    x, kernel, cotangent = operands(rng, 3, 100, 8, 5)
    got = jax.grad(lambda x, kernel: (jo.row_conv(x, kernel) * cotangent).sum(), argnum)(x, kernel)
    assert_close(got, expected(x, kernel, cotangent, [100] * 3)[1 + argnum])


@pytest.mark.kernels
def test_both_gradients_are_one_call(rng):
    assert with_gradients.lower(*operands(rng, 3, 50, 8, 5)).compile().as_text().count('target="jax_ops_') == 2


def test_the_gradient_transposes_back_to_the_tangent(device, rng):
    x, kernel, cotangent = operands(rng, 2, 30, 3, 4)
    moved = operands(rng, 2, 30, 3, 4)[:2]
    (got,) = jax.linear_transpose(jax.vjp(jo.row_conv, x, kernel)[1], cotangent)(tuple(moved))
    assert_close(got, jax.jvp(jo.row_conv, (x, kernel), tuple(moved))[1])


def test_a_long_sum_of_16_bit_values_does_not_stall(device):
    ones = jnp.ones((4, 5000, 2), jnp.bfloat16)
    result, _, for_kernel = with_gradients(ones, ones[0, :600], ones)
    assert result[0, 0, 0] == 600 and for_kernel[0, 0] == jnp.bfloat16(20_000)


def test_unaligned_16_bit_operands(device, rng):
    x, kernel, cotangent = operands(rng, 2, 90, 8, 5, "bfloat16")
    buffer, view = unaligned(x)
    got = jax.jit(lambda buffer: with_gradients(view(buffer), kernel, cotangent))(buffer)
    assert_close(got, expected(x, kernel, cotangent, [90, 90]), TOLERANCE["bfloat16"])


@pytest.mark.parametrize("shape", [(0, 4, 2, 3), (2, 0, 2, 3), (2, 4, 0, 3), (2, 4, 2, 0)], ids=str)
def test_empty_axes_give_zeros(device, implementation, rng, shape):
    args = operands(rng, *shape)
    assert_same(with_gradients(*args), tuple(np.zeros_like(args[i]) for i in (0, 0, 1)))


def test_lengths_of_any_integer_type_are_clipped(device, x64):
    x, kernel = np.ones((2, 3, 1), np.float32), f32([[1], [1]])
    for lengths in (np.int64([2**40, -(2**40) + 2]), np.uint32([2**32 - 1, 0]), np.int8([127, -128]), [3, 0]):
        assert jo.row_conv(x, kernel, lengths=lengths)[..., 0].tolist() == [[2, 2, 1], [0, 0, 0]]


def test_dtypes_are_promoted():
    half, single = jnp.ones((3, 2), jnp.bfloat16), jnp.ones((3, 2))
    assert jo.row_conv(half, single).dtype == jo.row_conv(single, half).dtype == np.float32
    assert jo.row_conv(half.astype(int), half).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, r"x must have shape \[..., T, D\]"),
        ({"kernel": np.ones(3)}, ValueError, r"kernel must have shape \[K, D\]"),
        ({"kernel": np.ones((3, 2))}, ValueError, r"kernel must have shape \(2, 3, 3\) to match x"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have shape \(2,\) to match x"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must have an integer dtype"),
        ({"x": np.ones((2, 4, 3), np.complex64)}, TypeError, "x and kernel, once promoted, must have one of"),
    ],
)
def test_errors_name_the_cause(change, error, message):
    with pytest.raises(error, match=f"^row_conv: {message}"):
        jo.row_conv(**{"x": np.ones((2, 4, 3)), "kernel": np.ones((2, 3))} | change)


def test_a_weak_operand_is_not_rounded_to_the_others_dtype(device):
    large, small = jnp.full((1, 1), 2.0**17), jnp.full((1, 1), 2.0**-7, jnp.float16)
    for x, kernel in [(large, small), (small, large)]:
        got = jo.row_conv(x, kernel)
        assert got.dtype == jnp.float16 and got.item() == 1024
