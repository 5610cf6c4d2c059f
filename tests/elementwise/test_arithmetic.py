import itertools
import operator
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from tests.elementwise.layouts import BROADCASTS
from tests.inputs import COMPLEX, DTYPES, FLOATS, assert_close, assert_same, f32, normal, sample

OPS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
nan, inf = np.nan, np.inf


def widen(x):
    return np.asarray(x).astype(complex if np.iscomplexobj(x) else float)


@np.errstate(all="ignore")
def check_value(name, x, y, got):
    """Converts both to the result's dtype, computes exactly enough, and rounds. Python numbers keep 32 bits."""
    short = got.dtype in FLOATS and got.dtype.itemsize < 4
    x, y = (np.asarray(v).astype(np.float32 if short and type(v) in (int, float) else got.dtype) for v in (x, y))
    if got.dtype.kind in "biu":
        assert_same(got, OPS[name](x, y))
    elif got.dtype.kind != "c":
        exact = np.asarray(OPS[name](widen(x), widen(y)))
        assert_same(got, exact.astype(np.float32 if short else float).astype(got.dtype))
    else:
        expected = OPS[name](widen(x), widen(y))
        finite = np.isfinite(expected)
        assert (np.isfinite(got) == finite).all()
        np.testing.assert_allclose(np.asarray(got)[finite], expected[finite], rtol=4 * np.finfo(got.dtype).eps)


@pytest.mark.parametrize("left", DTYPES, ids=str)
def test_every_pair_of_dtypes_promotes_as_in_jax(device, rng, x64, left):
    x, calls = sample(rng, (3, 40), left), []
    for name, y in itertools.product(OPS, [*(sample(rng, (40,), t) for t in DTYPES), True, 3, 1.7, 1.7 - 2j]):
        try:
            calls.append((name, y, jax.eval_shape(getattr(jnp, name), x, y)))
        except (TypeError, ValueError):
            with pytest.raises(TypeError, match=f"^{name}: x (and|or) y must"):
                getattr(jo, name)(x, y)
    results = jax.jit(lambda x, ys: [getattr(jo, c[0])(x, y) for c, y in zip(calls, ys, strict=True)])(
        x, [c[1] for c in calls]
    )
    for (name, y, expected), got in zip(calls, results, strict=True):
        assert (got.dtype, got.weak_type) == (expected.dtype, expected.weak_type)
        check_value(name, x, y, got)


@pytest.mark.parametrize("name", OPS)
def test_python_numbers_are_weak(device, implementation, name):
    for x, y in [(3, 2), (3, 2.0), (1j, 2), (2.1, np.ones(2, jnp.bfloat16)), (1000, np.int8(3))]:
        got, expected = getattr(jo, name)(x, y), getattr(jnp, name)(x, y)
        assert (got.dtype, got.weak_type) == (expected.dtype, expected.weak_type)
        if got.dtype == jnp.bfloat16:  # where JAX rounds the number first
            check_value(name, x, y, got)
        else:
            assert_same(got, expected)
    assert jo.multiply(jo.view(2.0).broadcast_to(3), jnp.ones(3, jnp.float16)).dtype == np.float16


@pytest.mark.parametrize("dtype", [t for t in FLOATS if t.itemsize < 4], ids=str)
@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
def test_a_weak_operand_is_not_rounded_to_a_short_float(device, rng, dtype, wide):
    """Some of the numbers overflow or underflow in `dtype`, and the others lie between two of its values."""
    x = (normal(rng, 300) * 2.0 ** rng.integers(-12, 12, 300)).clip(-400, 400).astype(dtype)
    with jax.enable_x64(wide):
        for name, op in ((name, getattr(jo, name)) for name in OPS):
            traced = jax.jit(lambda x, s, op=op: [op(x, s), op(x, jnp.full(300, s)), op(x, jo.view(s))])
            for number in (2.0**17, 1e-8, 1.06, 1.003, 65_537, 500):
                check_value(name, number, x, op(number, x))
                for got in traced(x, number):
                    assert got.dtype == dtype
                    check_value(name, x, number, got)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fn])
@pytest.mark.parametrize(("name", "scale"), [("multiply", 2.0**17), ("divide", 2.0**-17), ("divide", 2.0**17)])
def test_derivatives_keep_a_weak_operand_in_float32(device, dtype, name, scale):
    op, factor = getattr(jo, name), OPS[name](1, scale)
    x = jnp.full(4096, 2.0**-9 if factor > 1 else 256, dtype)
    value = float(x[0])
    for_scale = value if name == "multiply" else -value / scale**2
    gradients = jax.vjp(op, x, scale)[1](x)
    assert (gradients[0].astype(float) == value * factor).all()
    assert gradients[1].dtype == np.float32 and gradients[1] == 4096 * value * for_scale
    assert (jax.jvp(lambda x: op(x, scale), (x,), (x,))[1].astype(float) == value * factor).all()
    assert (jax.jvp(lambda s: op(x, s), (scale,), (scale,))[1].astype(float) == scale * for_scale).all()


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("number", [2**31, -(10**12), 2**63, 10**25])
def test_a_large_python_integer_keeps_its_value_in_an_inexact_result(device, wide, number):
    with jax.enable_x64(wide):
        for name, x in itertools.product(OPS, [f32([3]), np.array([3], jnp.bfloat16), np.complex64([3 + 1j])]):
            check_value(name, x, float(number), getattr(jo, name)(jo.view(x), number))
            check_value(name, float(number), x, getattr(jo, name)(number, x))
        for other in (3, np.int8([3]), number):
            got = jo.divide(other, number)
            assert got.weak_type == isinstance(other, int)
            assert_close(got, widen(other) / float(number), 2e-7)


def test_a_large_python_integer_is_refused_in_an_integer_result():
    with pytest.raises(ValueError, match=r"^add: y must fit in int32"):
        jo.add(np.int32([1]), 2**40)


def parts(z):
    """As text, so that a comparison sees the sign of a zero and no sign of a NaN."""
    return [repr(float(part)) for part in np.stack([np.real(z), np.imag(z)], -1).ravel()]


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@np.errstate(all="ignore")
def test_a_real_operand_is_not_made_complex(device, implementation, x64, dtype):
    part = np.finfo(dtype).dtype
    values = np.array([inf, -inf, nan, 0.0, -0.0, 3, -0.7], part)
    re, im, real = (grid.ravel() for grid in np.meshgrid(values, values, values))
    z = np.stack([re, im], -1).view(dtype).ravel()

    @jax.jit
    def run(z, r):
        both_ways = [op(*pair) for op in (jo.add, jo.subtract, jo.multiply) for pair in ((z, r), (r, z))]
        return [*both_ways, jo.divide(z, r)]

    for operand in (real, real.astype(jnp.bfloat16), np.arange(z.size) % 3, -3.0, 0, True):
        r = np.asarray(operand).astype(part)
        expected = [*[(re + r, im)] * 2, (re - r, im), (r - re, -im), *[(re * r, im * r)] * 2, (re / r, im / r)]
        for got, pair in zip(run(z, operand), expected, strict=True):
            assert got.dtype == dtype
            assert parts(got) == parts(np.stack(pair, -1).view(dtype))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("count", [1, 5], ids=["broadcast", "whole"])
def test_derivatives_do_not_make_a_real_factor_complex(device, x64, dtype, count):
    z, finite = np.full(5, complex(inf, 2), dtype), np.full(5, 1 + 1j, dtype)
    real = np.full(count, 4, np.finfo(dtype).dtype)
    for op, expected in [
        (jo.multiply, complex(inf, 8)),
        (lambda z, r: jo.multiply(r, z), complex(inf, 8)),
        (jo.divide, complex(inf, 0.5)),
    ]:
        alone = lambda z, op=op: op(z, real)  # noqa: E731
        pull = jax.vjp(alone, finite)[1]
        found = [
            pull(z)[0],
            jax.vjp(op, finite, real)[1](z)[0],
            jax.jvp(alone, (finite,), (z,))[1],
            jax.jvp(pull, (finite,), (z,))[1][0],
        ]
        assert [x.tolist() for x in found] == [[expected] * 5] * 4
    assert jax.jvp(partial(jo.multiply, z), (real,), (real,))[1].tolist() == [complex(inf, 8)] * 5
    assert jax.jvp(partial(jo.divide, z), (real,), (real,))[1].tolist() == [complex(-inf, -0.5)] * 5


@pytest.mark.parametrize(("left", "right"), [("complex64", "float32"), ("complex64", "bfloat16"), ("float16", float)])
def test_a_real_or_weak_factor_is_read_in_place(device, implementation, left, right):
    x, y = jnp.ones(4096, left), jnp.full(4096, 2.0, None if right is float else right)
    compiled = jax.jit(jo.multiply).lower(x, y).compile()
    assert compiled.as_text().count('custom_call_target="jax_ops_') == (implementation == "kernel")
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=5),
    st.sampled_from(list(OPS)),
    st.data(),
)
def test_values_and_gradients_for_any_broadcast(device, shapes, name, data):
    rng, dtypes = np.random.default_rng(0), st.sampled_from([np.float32, np.complex64])
    x, y = (normal(rng, *shape, dtype=data.draw(dtypes)) for shape in shapes.input_shapes)
    g = normal(rng, *shapes.result_shape, dtype=np.result_type(x, y))
    got, gradients = jax.jit(lambda x, y: (lambda z, pull: (z, pull(g)))(*jax.vjp(getattr(jo, name), x, y)))(x, y)
    check_value(name, x, y, got)
    assert_close(gradients, expected_gradients(name, x, y, g))


def expected_gradients(name, x, y, g):
    a, b, g = widen(x), widen(y), widen(g)
    derivatives = {"add": (1, 1), "subtract": (1, -1), "multiply": (b, a), "divide": (1 / b, -a / b**2)}[name]
    results = []
    for operand, derivative in zip((x, y), derivatives, strict=True):
        padded = (1,) * (g.ndim - operand.ndim) + operand.shape
        total = np.sum(g * derivative, tuple(i for i, size in enumerate(padded) if size == 1)).reshape(operand.shape)
        results.append(total if np.iscomplexobj(operand) else total.real)
    return tuple(results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64", "complex128"])
@pytest.mark.parametrize(("shape", "kept"), BROADCASTS, ids=str)
def test_sums_over_many_tiles(device, rng, x64, dtype, shape, kept):
    """Small integers, so that every order of summation gives the same bits and one lost term shows."""
    dtype = jnp.dtype(dtype)
    x, y, g = (
        np.round(normal(rng, *s, dtype=np.promote_types(dtype, float)) * 2).astype(dtype) for s in (shape, kept, shape)
    )
    got = jax.jit(lambda x, y, g: [jax.vjp(jo.multiply, x, y)[1](g), jax.vjp(jo.subtract, y, x)[1](g)])(x, y, g)
    with np.errstate(all="ignore"):
        expected = [expected_gradients("multiply", x, y, g), expected_gradients("subtract", y, x, g)]
    assert_same(got, jax.tree.map(lambda z: z.astype(dtype), expected))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtypes", [("float64", "complex128"), ("complex128", "float64")], ids="-".join)
def test_mixed_operands_follow_the_convention_of_jax_to_second_order(device, rng, x64, name, dtypes):
    x, y = normal(rng, 3, 2, dtype=dtypes[0]), normal(rng, 2, dtype=dtypes[1]) + 3
    loss = lambda op: jax.grad(lambda x, y: jnp.abs(op(x, y) + 1j).sum(), (0, 1))(x, y)  # noqa: E731
    assert_close(loss(getattr(jo, name)), loss(getattr(jnp, name)), 1e-13)
    check_grads(jax.jit(getattr(jo, name)), (x, y), order=2, modes=["fwd", "rev"])


def test_gradients_have_their_operands_dtypes(device, implementation, rng, x64):
    for left, right in [
        ("bfloat16", "float32"),
        ("float16", "complex128"),
        ("complex64", "float64"),
        ("int8", "float32"),
    ]:
        x, y = sample(rng, (50, 4), jnp.dtype(left)), sample(rng, (4,), jnp.dtype(right))
        for a, b in [(x, y), (x[0], np.tile(y, (50, 1)))]:
            z, pull = jax.vjp(jo.multiply, a, b)
            g = normal(rng, *z.shape, dtype=z.dtype)
            with np.errstate(all="ignore"):
                expected = expected_gradients("multiply", a, b, g)
            for got, operand, wanted in zip(pull(g), (a, b), expected, strict=True):
                if operand.dtype != np.int8:
                    assert got.dtype == operand.dtype
                    assert_close(got, wanted, 4 * float(jnp.finfo(got.dtype).eps))


def test_a_16_bit_gradient_is_summed_in_float32(device, implementation):
    ones = jnp.ones(4096, jnp.bfloat16)
    for op in (jo.add, jo.multiply, jo.divide):
        assert jax.vjp(lambda x, op=op: op(x, ones), ones[0])[1](ones)[0] == 4096


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPS)
def test_both_gradients_of_a_broadcast_take_one_kernel_and_no_large_temporary(device, name):
    x, y = jnp.ones((512, 512), jnp.complex64), jnp.ones(512, jnp.complex64)
    compiled = jax.jit(lambda g, x, y: jax.vjp(getattr(jo, name), x, y)[1](g)).lower(x, x, y).compile()
    assert compiled.as_text().count('custom_call_target="jax_ops_') == 1
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10


@pytest.mark.parametrize("name", OPS)
def test_no_residual_is_an_empty_array(name):
    """Those take XLA minutes to compile when their other axes are long."""
    x = jax.ShapeDtypeStruct((50_000, 50_000), np.float32)
    gradient = jax.grad(lambda x, y: getattr(jo, name)(x, y).sum(), (0, 1))
    for run in (getattr(jo, name), gradient):
        saved = jax.tree.leaves(jax.eval_shape(partial(jax.vjp, run), x, x))
        assert all(leaf.size > 0 for leaf in saved)
        assert "x0x" not in jax.jit(partial(jax.vjp, run)).lower(x, x).as_text()


def test_linear_uses_can_be_transposed_twice(device, rng):
    x, y, g = (
        normal(rng, 4, dtype=np.complex64),
        normal(rng, 3, 4, dtype=np.complex64),
        normal(rng, 3, 4, dtype=np.complex64),
    )
    for name in ("multiply", "divide"):
        forward = lambda x: getattr(jo, name)(jo.view(x)[::-1], y)  # noqa: B023, E731
        back = jax.linear_transpose(forward, x)
        assert_close(back(g), jax.vjp(lambda x: OPS[name](x[::-1], y), jnp.asarray(x))[1](g))  # noqa: B023
        assert_close(jax.linear_transpose(back, g)((x,))[0], forward(x))
    with pytest.raises(ValueError, match="divide: cannot be transposed"):
        jax.linear_transpose(lambda y: jo.divide(x, y), y)(g)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_arrays_stay_sharded_along_any_axis(rng, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
    x, y, g = normal(rng, 4, 6), normal(rng, 6), normal(rng, 4, 6)
    placed = jax.device_put((x, y, g), tuple(NamedSharding(mesh, spec) for spec in (P("a", "b"), P("b"), P("a", "b"))))
    run = jax.jit(lambda x, y, g: (jax.vjp(jo.divide, x, y)[1](g), jax.jvp(lambda y: jo.add(x, y), (y,), (y,))[1]))
    assert_close(run(*placed), (expected_gradients("divide", x, y, g), np.tile(y, (4, 1))))
    assert "all-gather" not in run.lower(*placed).compile().as_text()


def test_a_16_bit_gradient_is_summed_in_float32_across_devices():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(f32([1e5, -1e5, 1, 1]), NamedSharding(mesh, P("a")))
    assert jax.jit(jax.grad(lambda w, x: jo.multiply(x, w).sum()))(np.float16(1), x) == 2


def test_division_neither_overflows_nor_underflows(device):
    x, y = np.complex64([1e-30, 4e20 + 2e20j, 3e38 + 3e38j]), np.complex64([1e-30 + 1e-30j, 2e20j, 3e38 + 3e38j])
    assert jo.divide(x, y).tolist() == [0.5 - 0.5j, 1 - 2j, 1]
    assert jax.grad(lambda y: jo.divide(x[2], y).real)(np.complex64(3e30j)) == pytest.approx((1 + 1j) / 3e22, rel=1e-6)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_each_part_of_a_quotient_is_accurate_over_the_whole_range(device, implementation, rng, x64, dtype):
    info, n = np.finfo(dtype), 1500
    low, high = info.minexp - info.nmant, info.maxexp
    apart, alike = rng.integers(low, high, (n, 4)), rng.integers(low, high, (n, 1)) + rng.integers(-40, 40, (n, 4))
    exponents = np.concatenate([apart, alike.clip(low, high - 1), rng.integers(-3, 3, (n, 4))])
    parts = np.ldexp(rng.uniform(1, 1.99, exponents.shape) * rng.choice([-1, 1], exponents.shape), exponents)
    parts[::7, rng.integers(4)] = 0
    parts[-300:, :2] = parts[-300:, 2:] * 1.1  # nearly parallel, so the imaginary part all but cancels
    x, y = parts.astype(info.dtype).view(dtype).T
    eps, tiny, largest = (Fraction(float(v)) for v in (info.eps, info.smallest_subnormal, info.max))
    for p, q, z in zip(x, y, np.asarray(jo.divide(x, y)), strict=True):
        a, b, c, d = (Fraction(float(v)) for v in (p.real, p.imag, q.real, q.imag))
        for got, top in [(z.real, a * c + b * d), (z.imag, b * c - a * d)]:
            exact = top / (c * c + d * d)
            if np.isinf(got):
                assert exact * int(np.sign(got)) > largest * (1 - 3 * eps), (p, q)
            else:
                assert abs(Fraction(float(got)) - exact) <= 3 * eps * abs(exact) + tiny, (p, q)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_division_of_zeros_infinities_and_nans(device, x64, dtype):
    big = float(np.finfo(dtype).max)
    finite = np.array([1, -2j, 3 + 4j, complex(big, -big), complex(big, big), 1e-40j], dtype)
    infinite = np.array([inf, complex(1, -inf), complex(inf, inf), complex(-inf, nan)], dtype)
    undefined, zero = np.array([nan, complex(1, nan)], dtype), np.zeros(1, dtype)
    table = lambda x, y: np.asarray(jo.divide(x[:, None], y))  # noqa: E731
    for x, y in [(finite, infinite), (zero, infinite), (zero, finite)]:
        assert (table(x, y) == 0).all()
    for x, y in [(infinite, finite), (infinite, zero), (finite, zero)]:
        assert np.isinf(table(x, y)).all()
    for x, y in [(zero, zero), (infinite, infinite), (undefined, finite), (finite, undefined)]:
        assert (np.isnan(table(x, y)) & ~np.isinf(table(x, y))).all()
    assert table(infinite[:1], finite[2:3]).item() == complex(inf, -inf)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_the_plain_form_divides_special_values_as_the_kernel_does(device, x64, dtype):
    info = np.finfo(dtype)
    values = np.array([inf, -inf, nan, 0.0, -0.0, 1, -2, info.smallest_subnormal], info.dtype)
    x, y = np.stack(np.meshgrid(*[values] * 4), -1).reshape(-1, 4).view(dtype).T
    results = []
    for implementation in ("kernel", "xla"):
        with jo.options(implementation=implementation):
            results.append(np.asarray(jo.divide(x, y)).view(info.dtype))
    np.testing.assert_allclose(*results, rtol=3 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.kernels
def test_cpu_and_gpu_give_the_same_bits(gpu, rng, x64):
    for name, dtype in itertools.product(OPS, ["bfloat16", "float32", *COMPLEX]):
        x, y = (normal(rng, 5000, dtype=jnp.dtype(dtype)) for _ in "xy")
        for pair in [(x, y), (x.real, y), (x, y.real)][: 3 if dtype in COMPLEX else 1]:
            assert_same(*(getattr(jo, name)(*jax.device_put(pair, d)) for d in (gpu, jax.devices("cpu")[0])))


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (f32([1, 2]), f32([1, 2, 3]), ValueError, r"y must have a shape that broadcasts with x \(2,\), got \(3,\)"),
        (True, np.array([False]), TypeError, "x or y must be a number, got two bools"),
        (np.zeros(1, jnp.int4), 1, TypeError, "x must have one of the dtypes .*, got int4"),
        (np.zeros(1, jnp.float8_e5m2), f32([1]), TypeError, "x and y must have dtypes that JAX promotes"),
        (1, None, TypeError, "y must be an array of numbers"),
        (np.array([2**40]), 1, ValueError, "x must fit in int32 while jax_enable_x64 is off"),
    ],
)
def test_bad_arguments(x, y, error, message):
    with pytest.raises(error, match=f"^subtract: {message}"):
        jo.subtract(x, y)
