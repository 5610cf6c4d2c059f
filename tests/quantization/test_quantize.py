"""The scaled casts against their formulas, and the cases that other libraries have got wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_ops as jo
from jax_ops.extend.trials import collectives
from tests.inputs import assert_close, assert_same, f32, normal, raw_keys, spoil
from tests.quantization import oracle
from tests.quantization.inputs import RECIPES, matrix, name_of

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=name_of)
KEY = np.uint32([7, 8])


def fields(q, item=()):
    return tuple(np.asarray(x)[item].astype(float) for x in (q.values, q.scales, q.tensor_scale, q.amax))


def assert_matches(q, expected, item=()):
    for got, wanted in zip(fields(q, item), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def check_all(x, recipe, key=None):
    options = recipe | ({} if key is None else {"rounding": "stochastic", "key": key})
    ops = jo.quantize, jo.quantize_both, jo.fake_quantize
    q, pair, fake = jax.jit(lambda x: [op(x, **options) for op in ops])(x)
    expected, back = oracle.quantize(x, **recipe, key=key)
    assert q.values.dtype == oracle.VALUES[recipe["format"]]
    assert_matches(q, expected)
    assert_matches(pair.rowwise, expected)
    assert_matches(pair.colwise, oracle.quantize(x.T, **recipe, key=key, colwise=True)[0])
    assert_same(jo.dequantize(q, jnp.float32), back)
    with np.errstate(over="ignore"):
        assert_same(fake, back.astype(x.dtype))


@each_recipe
@pytest.mark.parametrize(
    ("shape", "dtype", "key"),
    [((256, 288), jnp.bfloat16, None), ((131, 259), np.float32, KEY), ((6, 10), np.float16, None)],
    ids=["strips", "odd", "small"],
)
def test_matches_the_formulas(device, rng, recipe, shape, dtype, key):
    check_all(matrix(rng, *shape, dtype=dtype), recipe, key)


@each_recipe
def test_the_plain_form_matches_the_formulas(device, rng, recipe):
    with jo.options(implementation="xla"):
        check_all(matrix(rng, 130, 135), recipe, KEY if "block" in recipe else None)


@each_recipe
@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_nan_infinity_and_zeros(device, rng, recipe, implementation):
    x = matrix(rng, 6, 160)
    x[0, 3], x[1, 150], x[2, 40], x[3], x[4, :32] = np.nan, np.inf, -np.inf, 0, 0
    with jo.options(implementation=implementation):
        for each in (x, np.where(np.isnan(x), 1, x), np.zeros_like(x)):
            q, (expected, back) = jo.quantize(each, **recipe), oracle.quantize(each, **recipe)
            assert_matches(q, expected)
            assert_same(jo.dequantize(q, jnp.float32), back)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(len(RECIPES)))
def test_random_shapes_with_extreme_values(device, seed):
    rng = np.random.default_rng(seed)
    shape = np.exp(rng.uniform(0, [5, 7])).astype(int)
    x = spoil(rng, matrix(rng, *shape) * np.float32(10.0 ** rng.integers(-30, 30)), 0.003)
    options = {"rounding": "stochastic", "key": KEY}
    assert_matches(jo.quantize(x, **RECIPES[seed], **options), oracle.quantize(x, **RECIPES[seed], key=KEY)[0])


@pytest.mark.kernels
@each_recipe
@pytest.mark.parametrize(
    ("shape", "dtype", "key"),
    [
        ((136, 218), np.float16, None),
        ((218, 136), np.float32, None),
        ((128, 571), jnp.bfloat16, None),
        ((136, 24), jnp.bfloat16, KEY),
    ],
    ids=["columns", "rows", "whole-tiles", "both"],
)
def test_copies_whose_rows_are_aligned_or_not(device, rng, recipe, shape, dtype, key):
    """Rows of a multiple of 8 elements take another path. Each matrix ends in part of a tile, and of a block."""
    x = matrix(rng, 2, *shape, dtype=dtype)
    x[1, -1, 3], x[1, 40, -1] = np.nan, -np.inf
    options = recipe | ({} if key is None else {"rounding": "stochastic", "key": key})
    q, pair = jax.jit(lambda x: (jo.quantize(x, **options), jo.quantize_both(x, **options)))(x)
    for item in range(2):
        formulas = partial(oracle.quantize, **recipe, key=key, first_position=item * x[0].size)
        expected = formulas(x[item])[0]
        assert_matches(q, expected, item)
        assert_matches(pair.rowwise, expected, item)
        assert_matches(pair.colwise, formulas(x[item].T, colwise=True)[0], item)


@pytest.mark.parametrize("columns", [4096, 5000, 16384, 16385, 40_000])
def test_long_rows(device, rng, columns):
    x = matrix(rng, 4, columns, dtype=jnp.bfloat16)
    q = jo.quantize(x, "e4m3", block=(1, -1), rounding="stochastic", key=KEY)
    assert_matches(q, oracle.quantize(x, "e4m3", (1, -1), key=KEY)[0])


def test_positions_count_over_the_axes_that_have_no_keys(device, rng):
    x, keys = matrix(rng, 2, 3, 64, 1024), raw_keys(rng, 2)
    q = jo.quantize(x, "mxfp4", rounding="stochastic", key=keys)
    for i, j in [(0, 0), (1, 2)]:
        assert_matches(q, oracle.quantize(x[i, j], "mxfp4", key=keys[i], first_position=j * 65536)[0], (i, j))


def test_stochastic_values_are_those_of_cast(device, rng):
    x, options = matrix(rng, 2, 64, 1024), {"rounding": "stochastic", "key": jax.random.key(0, impl="rbg")}
    expected = jo.cast(x, jnp.float8_e4m3fn, saturate=True, **options)
    assert_same(jo.quantize(x, "e4m3", scale=1, **options).values, expected)


@pytest.mark.parametrize("block", [(1, -1), (1, 128), (128, 128)], ids=str)
def test_a_given_scale_for_each_block(device, rng, block):
    x = matrix(rng, 256, 300)
    scale = np.asarray(jo.quantize(x, "e4m3", block=block).scales) / 2
    check = partial(oracle.quantize, format="e4m3", block=block)
    assert_matches(jo.quantize(x, "e4m3", block=block, scale=scale), check(x, scale=scale)[0])
    if block == (128, 128):
        assert_matches(jo.quantize_both(x, "e4m3", block=block, scale=scale).colwise, check(x.T, scale=scale.T)[0])


def there_and_back(values, *args, **options):
    q = jo.quantize(f32([values]), *args, **options)
    return float(q.scales[0, 0]), jo.dequantize(q, jnp.float32)[0].tolist()


def test_floor_clips_and_ceil_does_not(device):
    assert there_and_back([500], "mxfp8", scale_rule="floor") == (1, [448])
    assert there_and_back([500], "mxfp8") == (2, [512])
    assert there_and_back([7], "mxfp4", scale_rule="floor") == (1, [6])
    assert there_and_back([7], "mxfp4") == (2, [8])
    assert there_and_back([6], "mxfp4") == (1, [6])


def test_float4_ties_go_to_even(device):
    assert there_and_back([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], "mxfp4")[1] == [0, 1, 1, 2, 2, 4, 4, 6]


def test_the_first_float4_is_the_low_half_of_its_byte(device):
    values = jo.quantize(f32([[0.5, 6]]), "mxfp4").values
    assert jax.lax.bitcast_convert_type(values, np.uint8).tolist() == [0x71]


def test_a_given_scale_saturates_and_reports_what_it_saw(device):
    q = jo.quantize(f32([[[465, -np.inf]], [[np.nan, 1]]]), "e4m3", scale=1)
    np.testing.assert_array_equal(fields(q)[0], [[[448, -448]], [[np.nan, 1]]])
    np.testing.assert_array_equal(q.amax, [np.inf, np.nan])


def test_the_ends_of_e8m0(device):
    scales = np.uint8([[0], [255]]).view(jnp.float8_e8m0fnu)
    q = jo.Quantized(jnp.full((2, 1), 256, jnp.float8_e4m3fn), scales, 1.0, 1.0)
    np.testing.assert_array_equal(jo.dequantize(q, jnp.float32), f32([[2.0**-119], [np.nan]]))


@each_recipe
def test_tiny_values_stay_finite(device, recipe):
    x = np.full((2, 32), 1e-37, np.float32)
    expected = np.zeros_like(x) if "scale" in recipe else x
    assert_close(jo.fake_quantize(x, **recipe), expected, 0.15)
    assert_close(jo.dequantize(jo.quantize(x, **recipe), jnp.float32), expected, 0.15)


@each_recipe
@pytest.mark.parametrize("shape", [(0, 40), (2, 3, 0)], ids=str)
def test_an_empty_matrix(recipe, shape):
    x = jnp.zeros(shape)
    pair = jo.quantize_both(x, **recipe)
    assert_same([jo.dequantize(pair.colwise, x.dtype), jo.fake_quantize(x, **recipe)], [x.mT, x])
    assert not pair.rowwise.amax.any()


@each_recipe
def test_the_gradient_passes_straight_through_inside_a_given_range(device, rng, recipe):
    x, weights = matrix(rng, 20, 40) * 10, normal(rng, 20, 40)
    limit = recipe.get("scale", np.inf) * (448 * 6 if recipe["format"] == "nvfp4" else 448)
    expected = np.where(np.abs(x) > limit, 0, weights)
    assert (expected == 0).any() == ("scale" in recipe)
    assert_same(jax.grad(lambda x: (jo.fake_quantize(x, **recipe) * weights).sum())(x), expected)


def test_a_scale_from_the_largest_element_does_not_silence_it(rng):
    x = normal(rng, 500, 1, 1)
    gradient = jax.grad(lambda x: jo.fake_quantize(x, "e4m3", scale=jnp.abs(x) / 448).sum())(x)
    assert_same(gradient, np.ones_like(x))


@pytest.mark.parametrize("op", [jo.quantize, jo.quantize_both])
def test_differentiating_points_to_the_cures(op):
    with pytest.raises(TypeError, match=f"^{op.__name__}: it has no derivative.* fake_quantize.* jax.custom_vjp"):
        jax.grad(lambda x: jax.tree.leaves(op(x, "e4m3"))[0].astype(x.dtype).sum())(jnp.ones((2, 2)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("recipe", [RECIPES[i] for i in (0, 2, 3, 6, 9, 12)], ids=name_of)
def test_sharded_rows_stay_sharded_and_share_their_scale(rng, recipe, kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])
    x, sharding = matrix(rng, 512, 512), NamedSharding(mesh, jax.P("a"))

    @jax.jit
    def run(x):
        q = jo.quantize(x, **recipe, rounding="stochastic", key=KEY)
        return q, jo.dequantize(q, x.dtype), jo.fake_quantize(x, **recipe)

    expected, placed = run(x), jax.device_put(x, sharding)
    with jax.set_mesh(mesh):
        assert set(collectives(run.lower(placed).compile())) == {"all-reduce"}
        got = run(placed)
    assert_matches(got[0], fields(expected[0]))
    assert_same(got[1:], expected[1:])
    assert got[0].values.sharding.is_equivalent_to(sharding, 2)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("matmul", ["scaled_matmul", "scaled_dot"])
def test_results_go_straight_into_the_matmuls_of_jax(device, rng, format, matmul):
    if matmul == "scaled_matmul" and device.platform == "cpu" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("runs on the CPU from JAX 0.11.2")
    x, weights = normal(rng, 2, 128, 256), normal(rng, 2, 256, 128)
    a, b = jo.quantize(x, format), jo.quantize_both(weights, format).colwise
    if matmul == "scaled_matmul":
        product = jax.nn.scaled_matmul(a.values, b.values, a.scales, b.scales)
    else:
        options = {"dimension_numbers": (((2,), (2,)), ((0,), (0,))), "preferred_element_type": jnp.float32}
        product = jax.lax.scaled_dot(a.values, b.values, lhs_scale=a.scales, rhs_scale=b.scales, **options)
    expected = np.asarray(jo.dequantize(a, jnp.float32)) @ np.asarray(jo.dequantize(b, jnp.float32)).mT
    assert_close(product * (a.tensor_scale * b.tensor_scale)[:, None, None], expected, 0.01)
    assert_close(expected, x @ weights, 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8"}, "format must be one of 'e4m3'"),
        ({"format": "mxfp8", "block": (1, 16)}, r"block must be one of \(1, 32\) for mxfp8"),
        ({"format": "e4m3", "scale_rule": "floor"}, "scale_rule must be one of 'exact', 'ceil'"),
        ({"format": "nvfp4", "scale_rule": "ceil"}, "scale_rule must be None"),
        ({"format": "e4m3", "scale_rule": "ceil", "scale": 1}, "scale_rule must be None"),
        ({"format": "mxfp4", "scale": 1}, "scale must be None for mxfp4"),
        ({"format": "e4m3", "scale": np.ones((4, 1))}, r"scale must have shape \(\) or \(1, 1\)"),
        ({"format": "e4m3", "rounding": "stochastic"}, "key must be given"),
        ({"format": "e4m3", "rounding": "toward_zero"}, "rounding must be one of"),
        ({"format": "e4m3", "rounding": "stochastic", "key": np.stack([KEY] * 4)}, "key must be one key"),
        ({"format": "e4m3", "x": np.ones(4)}, "x must have shape"),
    ],
)
def test_errors_name_the_argument(options, message):
    with pytest.raises(ValueError, match=f"^quantize: {message}"):
        jo.quantize(**{"x": np.ones((4, 4))} | options)
