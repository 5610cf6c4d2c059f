import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import DTYPES, assert_close, assert_same, f32, normal, sample
from tests.strided import oracle


@st.composite
def layouts(draw):
    """A length, and a layout that fits it."""
    axes = draw(st.lists(st.tuples(st.integers(0, 9), st.integers(-12, 12)), max_size=5))
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    where = oracle.places(shape, strides)
    offset = draw(st.integers(0, 5)) - int(where.min(initial=0))
    return offset + int(where.max(initial=0)) + draw(st.integers(1, 6)), shape, strides, offset


@given(layouts(), st.sampled_from([np.int8, np.float32, np.int64, np.complex128]))
def test_any_layout_is_read_and_added_to(device, implementation, x64, drawn, dtype):
    length, shape, strides, offset = drawn
    rng, where = np.random.default_rng(0), oracle.places(shape, strides, offset)
    x, updates = (rng.integers(-99, 99, size).astype(dtype) for size in (length, shape))
    run = jax.jit(lambda x, u: (jo.as_strided(x, shape, strides, offset), jo.as_strided_add(x, u, strides, offset)))
    assert_same(run(x, updates), (x[where], oracle.add_at(x, where, updates).astype(dtype)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_unfolds_and_folds(device, rng, x64, dtype):
    x = sample(rng, (2, 301), dtype)
    windows = jo.unfold(x, 24, 8)
    where = oracle.unfold(np.arange(602).reshape(2, 301), 24, 8)
    assert_same(windows, x.ravel()[where])
    assert_same(jo.fold(windows, 301, 8), oracle.add_at(np.zeros_like(x), where, np.asarray(windows)).astype(dtype))


@pytest.mark.parametrize(
    ("shape", "size", "step", "axis"),
    [
        ((3, 9000), 400, 160, -1),
        ((3, 9001), 401, 161, -1),
        ((5000,), 3, 1, 0),
        ((700,), 300, 1, 0),
        ((2, 1000), 5, 9, 1),
        ((2, 1000), 1, 2, 1),
        ((2, 1000), 8, 8, 1),
        ((2, 7), 7, 100, 1),
        ((900, 5), 2, 1, 1),
        ((2, 300, 20), 3, 2, 1),
        ((300, 6, 7), 40, 16, -3),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_fold_is_the_transpose_of_unfold(device, rng, shape, size, step, axis, dtype):
    x = normal(rng, *shape, dtype=dtype)
    where = oracle.unfold(np.arange(x.size).reshape(shape), size, step, axis)
    g = rng.integers(-99, 99, where.shape).astype(dtype)
    windows, pull = jax.vjp(lambda x: jo.unfold(x, size, step, axis=axis), x)
    folded, back = jax.vjp(lambda g: jo.fold(g, shape[axis], step, axis=axis), g)
    expected = oracle.add_at(np.zeros_like(x), where, g).astype(dtype)
    assert_same((windows, back(x)[0], folded, pull(g)[0]), (x.ravel()[where],) * 2 + (expected,) * 2)


def test_the_gradient_counts_how_often_an_element_is_read(device):
    counts = lambda *layout: jax.grad(lambda x: jo.as_strided(x, *layout).sum())(jnp.zeros(6)).tolist()  # noqa: E731
    assert counts((3, 2), (1, 1), 1) == [0, 1, 2, 2, 1, 0]
    assert counts((2, 3), (0, -2), 5) == [0, 2, 0, 2, 0, 2]
    assert counts((1_000_000,), (0,), 4) == [0, 0, 0, 0, 1_000_000, 0]
    assert counts((2,) * 5, (1,) * 5) == [1, 5, 10, 10, 5, 1]


def test_patches_of_an_image_fold_back(device, implementation, rng):
    x = normal(rng, 2, 30, 40, 3)
    patches = lambda v, unfold: unfold(unfold(v, 5, 2, axis=1), 4, 1, axis=2)  # noqa: E731
    where = patches(np.arange(x.size).reshape(x.shape), oracle.unfold)
    got, pull = jax.vjp(lambda x: patches(jo.view(x), jo.View.unfold).copy(), x)
    assert_same(got, x.ravel()[where])
    g = normal(rng, *got.shape)
    assert_close(pull(g)[0], oracle.add_at(np.zeros_like(x), where, g))


def test_overlaps_sum_in_float32_and_round_once(device, implementation):
    ones = jnp.ones((4096, 2), jnp.bfloat16)
    assert jo.as_strided_add(ones[0], ones, (0, 1)).tolist() == [4096, 4096]
    assert jo.fold(jnp.ones((600, 600), jnp.bfloat16), 1199)[599] == 600


@pytest.mark.kernels
def test_cpu_and_gpu_sum_overlaps_to_the_same_bits(gpu, rng):
    windows = normal(rng, 3, 500, 401)
    assert_same(*(jo.fold(jax.device_put(windows, d), 499 * 7 + 401, 7) for d in (gpu, jax.devices("cpu")[0])))


def test_untouched_elements_keep_their_bits_and_operands_promote(device, implementation):
    got = jo.as_strided_add(f32([-0.0, 1, -0.0, np.nan]), np.array([1j], np.complex64), (7,), 1)
    assert_same(got, np.array([-0.0, 1 + 1j, -0.0, np.nan], np.complex64))
    assert np.signbit(np.asarray(got).real[::2]).all()
    assert_same(jo.as_strided_add(np.ones(2, np.float16), 2.0, (), 1), np.array([1, 3], np.float16))


def test_weak_arrays_stay_weak(device):
    x = jnp.full((2, 2), 1.0)
    assert all(y.weak_type for y in (jo.unfold(x, 1), jo.fold(x, 3), jo.as_strided_add(x, 1, ())))


def test_numbers_that_have_no_effect_may_be_huge(device):
    x = f32([1, 2, 3])
    assert jo.as_strided(x, (1, 2), (2**70, -2), 2).tolist() == [[3, 1]]
    assert jo.as_strided(x, (0, 2), (1, 2**70), -(2**70)).shape == (0, 2)
    assert_same(jo.as_strided_add(x, np.zeros((2, 0), np.float32), (0, 2**70), 99), x)
    assert jo.unfold(x, 2, 2**70).tolist() == [[1, 2]]


def test_an_empty_axis_has_no_windows(device, implementation):
    windows = jo.unfold(jnp.zeros((2, 0)), 4, 2)
    assert windows.shape == (2, 0, 4)
    assert jo.fold(windows, 0, 2).shape == (2, 0)
    assert jo.fold(windows, 3, 2).tolist() == [[0, 0, 0]] * 2


X = np.zeros(6, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jo.as_strided(X, (9,), (2**61,)), ValueError, "as_strided: the layout must stay within the base's 6"),
        (lambda: jo.as_strided(X, (2,), (-1,)), ValueError, r"as_strided: the layout .* spans \(-1, 0\)"),
        (lambda: jo.as_strided(X, (6,), (1,), 1), ValueError, r"as_strided: the layout .* spans \(1, 6\)"),
        (lambda: jo.as_strided(X, (), (), 6), ValueError, "as_strided: the layout must stay"),
        (lambda: jo.as_strided(X[:0], (1,), (0,)), ValueError, "as_strided: the layout must stay"),
        (lambda: jo.as_strided(X, (2, 2), (1,)), ValueError, "as_strided: strides must have an entry for each axis"),
        (lambda: jo.as_strided(X, (-1,), (1,)), ValueError, "as_strided: each entry of shape must be at least 0"),
        (lambda: jo.as_strided(X, (2,), (1.0,)), TypeError, "as_strided: each entry of strides must be an integer"),
        (lambda: jo.as_strided(X, (2**40, 2**40), (0, 0)), ValueError, "as_strided: the number of elements must be"),
        (lambda: jax.jit(lambda i: jo.as_strided(X, 2, 1, i))(0), TypeError, "as_strided: offset must be a static"),
        (lambda: jo.as_strided_add(X, X, (2,)), ValueError, "as_strided_add: the layout must stay"),
        (lambda: jo.unfold(X, 7), ValueError, r"unfold: size must be at most the length of axis 0 of \(6,\), got 7"),
        (lambda: jo.unfold(X, 0), ValueError, "unfold: size must be at least 1"),
        (lambda: jo.unfold(X, 2, 0), ValueError, "unfold: step must be at least 1"),
        (lambda: jo.unfold(X, 2, axis=1), ValueError, "unfold: axis must name one of 1 axes, got 1"),
        (lambda: jo.unfold(X.astype(jnp.int4), 2), TypeError, "unfold: x must have one of the dtypes"),
        (lambda: jo.fold(X, 6), ValueError, "fold: windows must have shape"),
        (lambda: jo.fold(X.reshape(2, 3), 4, 2), ValueError, "fold: length must be from 5 to 6 .*, got 4"),
        (lambda: jo.fold(X.reshape(2, 3), 7, 2), ValueError, "fold: length must be from 5 to 6 .*, got 7"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


def test_as_strided_add_does_not_narrow_a_python_number_or_a_weak_array(device):
    low = jnp.full(1, -60_000, jnp.float16)
    for add in (lambda s: jo.as_strided_add(low, s, ()), lambda s: jo.as_strided_add(jnp.full(1, s), low, (1,))):
        total, gradient = jax.value_and_grad(lambda s, add=add: add(s)[0])(70_000.0)
        assert (total.dtype, total, gradient) == (jnp.float16, 10_000, 1)
        assert jax.jvp(add, (70_000.0,), (2.0,))[1] == 2
    assert jo.as_strided_add(jnp.zeros(1), -(2**40), ()).item() == -(2**40)


def test_a_layout_may_be_given_as_jax_arrays_under_jit(device):
    shape, strides = jnp.array([2, 2]), jnp.array([1, 2])
    assert jax.jit(lambda x: jo.as_strided(x, shape, strides))(jnp.arange(4)).tolist() == [[0, 2], [1, 3]]


def test_short_items_of_a_fold_may_be_more_than_a_batch():
    assert jax.eval_shape(lambda: jo.fold(jnp.zeros((2**32, 2, 2)), 3)).shape == (2**32, 3)
