import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from tests.elementwise import oracle
from tests.inputs import DTYPES, FLOATS, INTEGERS, assert_same, f32, normal, sample

pytestmark = pytest.mark.skipif(not oracle.IS_EXACT, reason="the oracle needs a long double of 64 digits or more")

ROUNDINGS = ["nearest_even", "toward_zero", "stochastic"]
KEY = np.array([0x12345678, 0x9ABCDEF0], np.uint32)
DROPS_IMAGINARY_PARTS = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")


def stochastic(x, dtype=jnp.bfloat16, key=KEY):
    return jo.cast(x, dtype, rounding="stochastic", key=key)


def expect_stochastic(x, dtype=jnp.bfloat16, key=KEY):
    draws = [oracle.draws(key, np.arange(x.size).reshape(x.shape), part) for part in (False, True)]
    return oracle.cast(x, dtype, "stochastic", draw=draws)


def assert_exactly(got, expected, message=""):
    """The signs of zeros too."""
    for a, b in zip(oracle.exact(got), expected, strict=True):
        wrong = ~(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))
        assert not wrong.any(), f"{message} at {np.argwhere(wrong)[:3].tolist()}: {a[wrong][:3]}, not {b[wrong][:3]}"


def every_value(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    return np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}").view(dtype)


@np.errstate(all="ignore")
def boundaries(rng, target):
    """A target's values and the midpoints between them: all, for 16 bits or fewer, and else some of every binade."""
    if target == np.bool_:
        return np.longdouble([0, 1])
    if target.itemsize <= 2:
        values = np.abs(oracle.exact(every_value(target))[0])
    else:
        info = jnp.finfo(target) if target.kind != "i" and target.kind != "u" else None
        exponents = np.arange(info.minexp - info.nmant, info.maxexp) if info else np.arange(8 * target.itemsize)
        fractions = np.longdouble([1, 1.5, *rng.uniform(1, 2, 2), 2 - np.longdouble(2) ** -63])
        values = oracle.round_part(np.ldexp(fractions, exponents[:, None]), target, "toward_zero", True)
    values = np.unique(values[np.isfinite(values)])
    spacing = np.ones_like(values)
    if jnp.issubdtype(target, jnp.inexact):
        info = jnp.finfo(target)
        spacing = np.ldexp(
            spacing, np.where(values, np.frexp(values)[1] - 1, info.minexp).clip(info.minexp) - info.nmant
        )
    return np.concatenate([values, values + spacing / 2, values[-1:] + spacing[-1:]])


@np.errstate(all="ignore")
def around_boundaries(rng, source, target):
    """The source's values at each boundary and on both sides of it, with both signs."""
    points = boundaries(rng, target)
    if source in INTEGERS:
        info, points = np.iinfo(source), np.unique(np.floor(points))
        near = np.concatenate([points - 1, points, points + 1, [info.max, info.max + np.longdouble(1)]])
        near = np.concatenate([near, -near])
        return np.append(near[(near >= info.min) & (near <= info.max)].astype(source), sample(rng, (999,), source))
    info = np.finfo(source)
    at = np.concatenate([points, [np.inf, np.nan, info.smallest_subnormal]]).astype(info.dtype)
    near = np.concatenate([np.nextafter(at, -np.inf), at, np.nextafter(at, np.inf)])
    noise = sample(rng, (999,), np.dtype(f"uint{info.bits}")).view(info.dtype)
    if source.kind == "c":  # which has the same code behind it
        parts = np.concatenate([rng.choice(near, 4000) * rng.choice([-1, 1], 4000).astype(info.dtype), noise[:998]])
        return np.append(parts.view(source), np.array([0, 1, 1j, complex(-0.0, -0.0)], source))
    return np.concatenate([near, -near, noise])


def check_rounding(rng, source, targets, modes):
    inputs = [every_value(source) if source.itemsize <= 2 else around_boundaries(rng, source, t) for t in targets]
    all_draws = [oracle.draws(KEY, np.arange(max(map(len, inputs))), part) for part in (False, True)]

    @jax.jit
    def run(inputs):
        return [
            [jo.cast(x, target, rounding=r, saturate=s, key=KEY if r == "stochastic" else None) for r, s in modes]
            for x, target in zip(inputs, targets, strict=True)
        ]

    for x, target, results in zip(inputs, targets, run(inputs), strict=True):
        for (rounding, saturate), got in zip(modes, results, strict=True):
            assert got.dtype == target
            expected = oracle.cast(x, target, rounding, saturate, [draws[: len(x)] for draws in all_draws])
            assert_exactly(got, expected, f"to {target}, {rounding}, {saturate=}")


@DROPS_IMAGINARY_PARTS
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair_rounds_exactly(device, rng, x64, source):
    check_rounding(rng, source, DTYPES, list(itertools.product(ROUNDINGS, [False, True])))


@DROPS_IMAGINARY_PARTS
@pytest.mark.parametrize(
    ("source", "targets"),
    [
        ("float32", ["bfloat16", "float16", "float8_e4m3fn", "uint32", "complex128"]),
        ("float64", ["float8_e5m2", "float32", "int64"]),
        ("bfloat16", ["float16", "float64", "bool"]),
        ("float8_e4m3fn", ["bfloat16", "int8"]),
        ("int32", ["float16", "float32", "float64", "uint8"]),
        ("uint64", ["bfloat16", "int64"]),
        ("bool", ["float8_e5m2"]),
        ("complex128", ["complex64", "float16", "bool"]),
    ],
)
def test_each_kind_of_pair_rounds_exactly_in_plain_jax(device, rng, x64, source, targets):
    """`make test-xla` takes every pair through the plain form, which is slow to compile."""
    modes = [("nearest_even", False), ("nearest_even", True), ("toward_zero", False), ("stochastic", False)]
    with jo.options(implementation="xla"):
        check_rounding(rng, jnp.dtype(source), [*map(jnp.dtype, targets)], modes)


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_a_nan_stays_one_whatever_its_payload(device, implementation, dtype):
    codes = np.uint32([0x7F800001, 0x7F808000, 0x7FC00000, 0x7FFF0001, 0x7FFFFFFF])
    x = np.concatenate([codes, codes | np.uint32(2**31)]).view(np.float32)
    assert np.isnan(np.asarray(jo.cast(x, dtype)).astype(np.float32)).all()


@pytest.mark.parametrize("source", FLOATS[:5], ids=str)
def test_short_floats_round_exactly_from_a_strided_view_too(device, rng, source):
    """The CPU has loops of its own for dense ones."""
    for target, saturate in itertools.product(FLOATS[:5], [False, True]):
        x = every_value(source) if source.itemsize <= 2 else around_boundaries(rng, source, target)
        got = jo.cast(jo.view(x)[::-1], target, saturate=saturate)
        assert_exactly(got, oracle.cast(x[::-1], target, "nearest_even", saturate), f"to {target}, {saturate=}")


def test_the_default_is_the_rule_of_astype(device, rng):
    x = np.append(normal(rng, 500) * 200, f32([np.nan, np.inf, -np.inf, 0.5, 1.5, -0.0]))
    for dtype in (bool, jnp.int8, jnp.uint8, jnp.int32, *FLOATS[:5], jnp.complex64):
        assert_same(jo.cast(x, dtype), jnp.asarray(x).astype(dtype))


def test_rounds_once(device):
    """Each input is just above a midpoint. By way of float32 it would tie and go down."""
    assert float(jo.cast(jnp.int32(2**25 + 2**17 + 1), jnp.bfloat16)) == 2**25 + 2**18
    with jax.enable_x64(True):
        assert float(jo.cast(jnp.float64(1 + 2**-8 + 2**-30), jnp.bfloat16)) == 1 + 2**-7
        assert float(jo.cast(jnp.float64(1 + 2**-11 + 2**-30), jnp.float16)) == 1 + 2**-10
        assert float(jo.cast(jnp.int64(2**60 + 2**52 + 1), jnp.bfloat16)) == 2**60 + 2**53


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.disable_jit()], ids=["eager", "jit", "disable_jit"])
def test_host_data_is_not_narrowed_first_while_x64_is_off(device, wrap):
    def run():
        above = 1 + 2**-8 + 2**-30
        floats = [jo.cast(x, jnp.bfloat16) for x in (above, np.float64(above), np.array(above), [above])]
        large = [jo.cast(x, jnp.float32) for x in (2**31, -(2**40), [2**40], np.int64(2**40), 2**63)]
        return floats, large, jo.cast(np.array([2**40, -(2**40)]), jnp.int8, saturate=True)

    floats, large, integers = wrap(run)()
    assert [x.item() for x in large] == [2**31, -(2**40), 2**40, 2**40, 2**63]
    assert [float(x.sum()) for x in floats] == [1 + 2**-7] * 4
    assert integers.tolist() == [127, -128]
    assert jo.cast(np.array([1.5], ">f8"), jnp.float16).tolist() == [1.5]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_dropping_an_imaginary_part_warns_the_caller_every_time(device, dtype):
    z = jnp.array([1 + 2j])
    for x in (z, z, jo.view(z)[::-1], np.array([1 + 2j]), [1 + 2j], 1 + 2j):
        with pytest.warns(np.exceptions.ComplexWarning, match="^cast: .* discards the imaginary part") as seen:
            assert jo.cast(x, dtype).item() == 1
        assert [warning.filename for warning in seen] == [__file__]


def test_casts_that_lose_no_imaginary_part_and_their_gradients_do_not_warn(device):
    with warnings.catch_warnings(action="error"):
        assert jo.cast(jnp.array(2j), bool).item() is True
        assert jo.cast(np.array(2j), jnp.complex64).item() == 2j
        assert jax.grad(lambda x: (jo.cast(x, jnp.complex64) * (3 + 1j)).real)(1.0) == 3


def test_float8_overflows_or_saturates(device):
    """464 is midway between 448 and the missing 480, and ties to even."""
    x = np.append(f32([464, 465, -1e4, np.inf]), np.array([0x7F800001], np.uint32).view(np.float32))
    for saturate, expected in [(False, [448] + [np.nan] * 4), (True, [448, 448, -448, 448, np.nan])]:
        assert_same(jo.cast(x, jnp.float8_e4m3fn, saturate=saturate).astype(jnp.float32), f32(expected))


def test_the_oracle_is_philox():
    """The known answers published with Random123."""
    assert oracle.philox([0, 0], [0] * 4).tolist() == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    ones = oracle.philox([2**32 - 1] * 2, [2**32 - 1] * 4, rounds=10)
    assert ones.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize(
    ("value", "dtype", "near", "far"),
    [
        (2**-26, jnp.float16, 0, 2**-24),
        (-(2**-11), jnp.float8_e4m3fn, 0, -(2**-9)),
        (-1.0625, jnp.float8_e5m2, -1, -1.25),
        (2 - 3 * 2**-9, jnp.bfloat16, 2 - 2**-7, 2),
        (2**-135, jnp.bfloat16, 0, 2**-133),
        (-7.25, jnp.int8, -7, -8),
    ],
)
def test_stochastic_rounding_is_unbiased(device, value, dtype, near, far):
    """Each value is a quarter of the way from `near` to `far`. The margins are five standard errors."""
    y = np.asarray(stochastic(np.full(100_000, value, np.float32), dtype, jax.random.key(0))).astype(float)
    assert set(y) == {near, far}
    assert abs((y == far).mean() - 0.25) < 0.007
    assert abs(((y[1:] == far) & (y[:-1] == far)).mean() - 0.25**2) < 0.005


def test_typed_and_raw_keys_agree(device, implementation, rng):
    x = normal(rng, 101)
    assert_same(stochastic(x, key=jax.random.key(7)), stochastic(x, key=jax.random.PRNGKey(7)))
    assert (stochastic(x, key=jax.random.key(7)) != stochastic(x, key=jax.random.key(8))).any()
    long = jax.random.fold_in(jax.random.key(7, impl="rbg"), 1)
    assert_exactly(stochastic(x, key=long), expect_stochastic(x, key=jax.random.key_data(long)))


@pytest.mark.parametrize("shape", [(), (3,), (5, 8), (4099,), (8192,)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["float32", "float64"])
def test_vmap_over_keys_or_values_matches_a_loop(device, rng, x64, shape, dtype):
    x, keys = normal(rng, 3, *shape, dtype=dtype), jax.random.split(jax.random.key(0), 3)
    words = np.asarray(jax.random.key_data(keys))
    run = lambda x, key: stochastic(x, key=key)  # noqa: E731
    results = (
        jax.vmap(run)(x, keys),
        run(x, keys),
        jax.vmap(run, (None, 0))(x[0], keys),
        jax.vmap(run, (0, None))(x, keys[0]),
    )
    for i in range(3):
        for got, (item, key) in zip(results, [(i, i), (i, i), (0, i), (i, 0)], strict=True):
            assert_exactly(got[i], expect_stochastic(np.asarray(x[item]), key=words[key]))


@pytest.mark.parametrize("shape", [(128, 192), (67, 131)], ids=str)
@pytest.mark.parametrize(
    ("source", "target"), [("float32", jnp.bfloat16), ("float64", jnp.int8), ("complex128", jnp.complex64)]
)
def test_draws_follow_the_position_in_the_result(device, rng, x64, shape, source, target):
    x = normal(rng, *shape, dtype=source)
    for pick in (lambda v: v.T, lambda v: v[::-1, 4:], lambda v: v[:, ::3].T[1:]):
        assert_exactly(stochastic(pick(jo.view(x)), target), expect_stochastic(pick(x), target))
    keys = rng.integers(2**32, size=(shape[1], 2), dtype=np.uint32)
    assert_same(stochastic(jo.view(x).T, target, keys), stochastic(x.T, target, keys))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("a"), P(None, "b"), P("b", "a"), P(None, None, ("b", "a"))], ids=str)
def test_draws_do_not_depend_on_sharding(implementation, rng, kind, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
    x = normal(rng, 6, 10, 12)
    placed = jax.device_put(x, NamedSharding(mesh, spec))
    got = jax.jit(stochastic)(placed)
    assert_exactly(got, expect_stochastic(x))
    assert got.sharding.is_equivalent_to(placed.sharding, 3)
    assert "all-" not in jax.jit(stochastic).lower(placed).compile().as_text()
    assert_exactly(np.asarray(jax.jit(jax.vmap(stochastic))(placed))[5], expect_stochastic(x[5]))


def test_one_key_serves_an_array_of_symbolic_size(device, implementation, rng):
    x, shape = normal(rng, 7, 5), jax.export.symbolic_shape("b, 5")
    export = jax.export.export(jax.jit(stochastic), disabled_checks=jo.export_checks())
    assert_exactly(export(jax.ShapeDtypeStruct(shape, x.dtype)).call(x), expect_stochastic(x))


def test_the_plain_form_draws_past_2_to_the_32_positions(device):
    """XLA computes only the slice, so the array is never made."""

    def last(x):
        return stochastic(jo.view(x).broadcast_to((2**17, 2**16)), jnp.uint8)[-1, -64:]

    with jo.options(implementation="xla"):
        compiled = jax.jit(last).lower(f32(0.5)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24
    assert_same(compiled(f32(0.5)), (oracle.draws(KEY, np.arange(2**33 - 64, 2**33)) < 2**31).astype(np.uint8))


def test_a_shard_far_into_an_array_draws_from_its_origin(device, rng):
    """Through the custom call itself, so that it runs on one GPU, and past 2^32 positions."""
    x, layout, none = normal(rng, 9000, 1), np.zeros(1, np.int64), np.zeros(0, np.int64)
    call = jax.ffi.ffi_call("jax_ops_cast", jax.ShapeDtypeStruct(x.shape, jnp.bfloat16))
    common = {"batch_rank": 1, "absent": 0, "rounding": 2, "saturate": False, "key_length": 2, "item_rank": 1}
    for low in (2**32 - 4000, 7):
        origin = np.array([[low, 5]], np.uint32)
        got = call(x, KEY[None], origin, shape=none, shards=none, x_layout=layout, key_layout=layout, **common)
        draws = oracle.draws(KEY, 5 * 2**32 + low + np.arange(9000)[:, None])
        assert_exactly(got, oracle.cast(x, jnp.bfloat16, "stochastic", draw=[draws]))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_gradient_is_the_cast_back_and_zero_where_clamped(device, rounding):
    x, key = f32([1.3, 448, 449, -1e9, np.inf]), KEY if rounding == "stochastic" else None
    for saturate, expected in [(False, [3] * 5), (True, [3, 3, 0, 0, 0])]:
        run = lambda x: jo.cast(x, jnp.float8_e4m3fn, rounding=rounding, saturate=saturate, key=key)  # noqa: B023, E731
        assert_same(jax.vjp(run, x)[1](np.full(5, 3, jnp.float8_e4m3fn))[0], f32(expected))
        assert_same(jax.jvp(run, (x,), (np.full(5, 3.1, np.float32),))[1], np.array(expected, jnp.float8_e4m3fn))


@DROPS_IMAGINARY_PARTS
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(["bfloat16", "float64", "complex64"], 2)))
def test_gradients_through_views_match_jax(device, rng, x64, source, target):
    x, part = normal(rng, 4, 6, dtype=jnp.dtype(source)), jnp.asarray if target == "complex64" else jnp.real
    for pick in (lambda v: v, lambda v: v.T[::-1], lambda v: v[1:, ::2]):
        g = normal(rng, *pick(x).shape, dtype=jnp.dtype(target))
        got = jax.vjp(lambda x: jo.cast(pick(jo.view(x)), target), x)[1](g)  # noqa: B023
        assert_same(got, jax.vjp(lambda x: part(pick(x)).astype(target), jnp.asarray(x))[1](g))  # noqa: B023


def test_a_gradient_shared_by_mapped_keys_is_summed_in_float32(device):
    keys = jax.random.split(jax.random.key(0), 96)
    total = lambda x: jax.vmap(lambda key: stochastic(x, key=key))(keys).astype(jnp.float32).sum()  # noqa: E731
    assert jax.grad(total)(jnp.ones(2, jnp.float8_e4m3fn)).tolist() == [96, 96]


def test_saturation_clamps_each_part_of_a_complex_gradient(device, x64):
    pull = jax.vjp(lambda z: jo.cast(z, jnp.complex64, saturate=True), np.array([1e300 + 1j, 1 - 1e300j]))[1]
    assert pull(np.full(2, 2 + 3j, np.complex64))[0].tolist() == [3j, 2]


def test_an_integer_result_is_a_constant(device):
    assert jax.grad(lambda x: (x * jo.cast(x, jnp.int8)).sum())(f32([2.5, -3.5])).tolist() == [2, -3]


def test_the_result_is_not_weak_and_follows_x64(device):
    assert not jo.cast(jnp.asarray(1.0), jnp.float32).weak_type
    assert jo.cast(1.5, int).dtype == np.int32
    with pytest.warns(UserWarning, match="float64 needs jax_enable_x64"):
        assert jo.cast(f32([1]), np.float64).dtype == np.float32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "tensor"}, TypeError, "dtype must be a dtype, got 'tensor'"),
        ({"dtype": None}, TypeError, "dtype must be a dtype, got None"),
        ({"dtype": jnp.int2}, TypeError, "dtype must have one of the dtypes .*, got int2"),
        ({"x": np.zeros(2, jnp.uint2)}, TypeError, "x must have one of the dtypes .*, got uint2"),
        ({"x": 2**70}, ValueError, "x must fit in 64 bits"),
        ({"x": np.longdouble([1])}, TypeError, "x must have a dtype that JAX has"),
        ({"x": "1"}, TypeError, "x must be an array of numbers"),
        ({"rounding": "up"}, ValueError, "rounding must be one of .*, got 'up'"),
        ({"rounding": "stochastic"}, ValueError, "key must be given for stochastic rounding"),
        ({"key": KEY}, ValueError, "key must .* only then, got a key with rounding='nearest_even'"),
        ({"rounding": "stochastic", "key": 0}, TypeError, "key must be a JAX key"),
        ({"rounding": "stochastic", "key": np.stack([KEY] * 2)}, ValueError, r"key must .* x \(3,\), got \(2,\)"),
        ({"saturate": 1}, TypeError, "saturate must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"^cast: {message}"):
        jo.cast(**{"x": f32([1, 2, 3]), "dtype": jnp.float16} | options)
