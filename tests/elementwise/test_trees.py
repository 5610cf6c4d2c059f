"""`cast_tree` and `apply_updates`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_ops as jo
from jax_ops.extend.trials import collectives
from tests.elementwise import oracle
from tests.inputs import assert_same, normal, normal16

KEY = np.uint32([5, 6])
SIZES = [0, 1, 7, 8, 1023, 2056, 8192, 10_248, 16_387]


def at_random(x, dtype, number, key=KEY):
    words = jax.random.key_data(jax.random.fold_in(key, number))
    draws = oracle.draws(words, np.arange(x.size).reshape(x.shape))
    return oracle.cast(x, dtype, "stochastic", draw=(draws, None))[0].astype(float).astype(dtype)


def kernel_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("custom_call @jax_ops_")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8"])
def test_each_leaf_draws_with_its_own_number(device, rng, x64, dtype):
    sources = [np.float32, jnp.bfloat16, np.float16, np.float64, jnp.float8_e5m2]
    leaves = [normal(rng, size, dtype=sources[i % 5]) for i, size in enumerate(SIZES * 2)]
    others = ["name", 1.5, np.arange(3), np.complex64([1j]), jax.random.key(0)]
    got = jo.cast_tree([others, None, leaves], dtype, rounding="stochastic", key=KEY)
    assert all(a is b for a, b in zip(got[0], others, strict=True))
    assert_same(got[2], [at_random(x, jnp.dtype(dtype), 5 + i) for i, x in enumerate(leaves)])


def test_float64_on_the_host_is_rounded_once(device):
    tree = {"a": np.float64([1 + 2**-8 + 2**-40]), "b": np.float64(1 - 2**-40), "c": jnp.ones(2)}
    assert jo.cast_tree(tree, jnp.bfloat16)["a"].tolist() == [1 + 2**-7]
    expected = {"a": np.float32([1 + 2**-8]), "b": np.float32(1 - 2**-24), "c": np.ones(2, np.float32)}
    assert_same(jo.cast_tree(tree, jnp.float32, rounding="toward_zero"), expected)
    x = np.full(1000, 1 + 2**-25)
    drawn = jax.jit(lambda key: jo.cast_tree([x], jnp.float32, rounding="stochastic", key=key))(KEY)
    assert_same(drawn, [at_random(x, np.dtype(np.float32), 0)])


def test_other_roundings_and_saturation(device):
    tree = {"a": np.float32([1.99, 1e6]), "b": np.float16([-np.inf])}
    got = jo.cast_tree(tree, jnp.float16, rounding="toward_zero", saturate=True)
    assert_same(got, {"a": np.float16([1.9893, 65504]), "b": np.float16([-65504])})


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_updates_are_added_in_float32_and_rounded_once(device, rng, impl):
    key = jax.random.key(1, impl=impl)
    params = [normal16(rng, size) for size in SIZES * 14]  # more than one launch takes
    updates = [normal(rng, *x.shape) / 100 for x in params]
    expected = [at_random(x + u, x.dtype, i, key) for i, (x, u) in enumerate(zip(params, updates, strict=True))]
    assert_same(jo.apply_updates(params, updates, key=key), expected)

    def step(params):
        return jo.apply_updates(params, updates, key=key)

    held = jax.device_put(params)
    assert_same(jax.jit(step)(held), expected)
    assert_same(held, params)
    assert_same(jax.jit(step, donate_argnums=0)(held), expected)


@pytest.mark.kernels
def test_hundreds_of_leaves_are_one_call(rng):
    params = [normal16(rng, 3)] * 300
    assert kernel_calls(lambda p: jo.apply_updates(p, p, key=KEY), params) == 1
    assert kernel_calls(lambda p: jo.cast_tree(p, jnp.float32), params) == 1


def test_what_is_not_rounded(device):
    half, frozen = jnp.ones(2, jnp.bfloat16), {"f": jnp.sin, "w": jnp.ones(2, jnp.bfloat16)}
    params = {
        "count": jnp.int32(1),
        "frozen": frozen,
        "ids": jnp.int32(4),
        "none": None,
        "wide": jnp.ones(2),
        "z": half,
    }
    no_tangent = np.zeros((), jax.dtypes.float0)
    updates = {"count": 2, "frozen": None, "ids": no_tangent, "none": None, "wide": half / 1024, "z": 1e-3}
    got = jo.apply_updates(params, updates, key=KEY)
    assert got["frozen"]["f"] is jnp.sin and got["frozen"]["w"] is frozen["w"] and got["none"] is None
    assert_same([got["count"], got["ids"], got["wide"]], [np.int32(3), np.int32(4), np.float32([1 + 2**-10] * 2)])
    assert_same(got["z"], at_random(np.float32([1.001] * 2), half.dtype, 5))


def test_the_gradient_is_that_of_the_sum(device):
    def loss(params, updates):
        return jo.apply_updates(params, updates, key=KEY)[0].astype(jnp.float32) @ jnp.array([2.0, 3.0])

    got = jax.grad(loss, (0, 1))([jnp.ones(2, jnp.bfloat16)], [jnp.ones(2)])
    assert_same(got, ([np.array([2, 3], jnp.bfloat16)], [np.float32([2, 3])]))


def test_one_array_can_be_two_leaves_and_an_update(device, rng):
    x = normal16(rng, 5000)
    got = jax.jit(lambda x: jo.apply_updates([x, x], [x, -x], key=KEY), donate_argnums=0)(jnp.asarray(x))
    assert_same(got, [x + x, x - x])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_leaves_stay_sharded(rng, kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])
    params, updates = [normal16(rng, 8, 8), normal16(rng, 8, 8), normal16(rng, 3)], [normal(rng, 8, 8)] * 2 + [0.3]
    shardings = [NamedSharding(mesh, spec) for spec in (jax.P("a"), jax.P(None, "a"), jax.P())]
    run, placed = (
        jax.jit(lambda p, u: jo.apply_updates(p, u, key=KEY)),
        jax.device_put((params, updates), (shardings,) * 2),
    )
    expected = run(params, updates)
    with jax.set_mesh(mesh):
        got = run(*placed)
        assert not collectives(run.lower(*placed).compile())
    assert_same(got, expected)
    assert all(x.sharding.is_equivalent_to(s, x.ndim) for x, s in zip(got, shardings, strict=True))


def test_steps_that_optax_loses_add_up_in_a_scan(device):
    optimiser, start = optax.sgd(1e-3), {"w": jnp.ones(4096, jnp.bfloat16)}

    def trained(apply):
        def step(carry, key):
            updates, state = optimiser.update({"w": -jnp.ones(4096)}, carry[1])
            return (apply(carry[0], updates, key), state), None

        keys = jax.random.split(jax.random.key(0), 100)
        return float(jax.lax.scan(step, (start, optimiser.init(start)), keys)[0][0]["w"].mean(dtype=jnp.float32))

    assert trained(lambda p, u, key: optax.apply_updates(p, u)) == 1
    assert trained(lambda p, u, key: jo.apply_updates(p, u, key=key)) == pytest.approx(1.1, abs=2e-3)


def test_a_flax_nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it uses private names, so it can lag behind JAX
    model = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    params, grads = nnx.state(model, nnx.Param), nnx.grad(lambda model: model(jnp.ones(64)).sum())(model)
    updates, _ = optax.sgd(0.5).update(grads, optax.sgd(0.5).init(params))
    nnx.update(model, jo.apply_updates(params, updates, key=KEY))
    assert_same(model.bias[...], np.full(64, 0.5, jnp.bfloat16))


@pytest.mark.parametrize(
    ("updates", "key", "error", "message"),
    [
        ({"v": 1.0}, KEY, ValueError, "updates must have the structure of params"),
        (1.0, KEY, ValueError, "updates must have the structure of params"),
        ({"w": np.ones(3)}, KEY, ValueError, r"updates must have the shape \(2,\) of leaf 0"),
        ({"w": 1j}, KEY, TypeError, "updates must be real"),
        ({"w": 1.0}, None, TypeError, "key must be a JAX key"),
        ({"w": 1.0}, 3, TypeError, "key must be a JAX key"),
        ({"w": 1.0}, np.stack([KEY, KEY]), ValueError, "key must be one key"),
    ],
)
def test_errors_name_the_argument(updates, key, error, message):
    with pytest.raises(error, match=f"^apply_updates: {message}"):
        jo.apply_updates({"w": jnp.ones(2, jnp.bfloat16)}, updates, key=key)
