from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from tests.inputs import assert_close, assert_same, conv_norm, normal, unaligned
from tests.layers import oracle

FORMS = ["plain", "residual", "shortcut"]


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def ours(x, main, **options):
    out = jo.resnet_unit(x, main, **options)
    return out.y, [[p.mean, p.var] for p in (out.main, out.shortcut) if p is not None]


def arrays(rng, form, shape=(3, 5, 6), channels=(4, 10), dtype=np.float64):
    found = {"x": normal(rng, *shape, channels[0], dtype=dtype), "main": conv_norm(rng, 3, 3, *channels, dtype=dtype)}
    if form != "plain":
        found["residual"] = normal(rng, *shape, 2 if form == "shortcut" else channels[1], dtype=dtype)
    if form == "shortcut":
        found["shortcut"] = conv_norm(rng, 1, 1, 2, channels[1], dtype=dtype)
    return found


def with_gradients(unit, **options):
    def run(given):
        result, pull = jax.vjp(lambda given: unit(**given, **options), given)
        return result, pull(jax.tree.map(jnp.cos, result))

    return jax.jit(run)


def with_statistics_of(source, given):
    names = given.keys() & {"main", "shortcut"}
    return given | {name: replace(given[name], mean=source[name].mean, var=source[name].var) for name in names}


def identity(channels, dtype=np.float32):
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    return jo.ConvNorm(np.eye(channels, dtype=dtype)[None, None], ones, zeros, zeros, ones)


@pytest.mark.parametrize("activation", ["relu", None])
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("form", FORMS)
def test_value_and_both_modes(device, rng, x64, form, training, activation):
    given, moved = ({**arrays(rng, form), "epsilon": rng.random(), "momentum": rng.random()} for _ in range(2))
    options = {"training": training, "activation": activation}
    assert_close(*(with_gradients(unit, **options)(given) for unit in (ours, oracle.resnet_unit)), 1e-11)
    runs = [lambda given, unit=unit: unit(**given, **options) for unit in (ours, oracle.resnet_unit)]
    assert_close(*(jax.jit(partial(jax.jvp, run))((given,), (moved,)) for run in runs), 1e-11)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("form", FORMS[1:])
def test_the_gradient_for_each_input_alone(rng, x64, form, training):
    leaves, tree = jax.tree.flatten(arrays(rng, form, (2, 2, 2), (1, 2)))

    def loss(unit, *leaves):
        return jnp.sin(unit(**tree.unflatten(leaves), training=training)[0]).sum()

    def each(unit, *leaves):
        return [jax.grad(partial(loss, unit), i)(*leaves) for i in range(len(leaves))]

    assert_close(*(jax.jit(partial(each, unit))(*leaves) for unit in (ours, oracle.resnet_unit)), 1e-8)


@pytest.mark.parametrize(("form", "training"), [("residual", True), ("shortcut", True), ("plain", False)])
def test_second_order(device, rng, x64, form, training):
    start = arrays(rng, form, (2, 3, 2), (2, 3))
    run = jax.jit(lambda given: ours(**with_statistics_of(start, given), training=training))
    check_grads(run, (start,), order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_running_statistics_are_constants(device, rng, training):
    """The loss has every result in it, as one with weight decay on the returned weights would."""
    start = arrays(rng, "shortcut", (2, 2, 2), (1, 2), np.float32)

    def loss(given):
        def step(_):
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(jo.resnet_unit(**given, training=training)))

        return jax.lax.map(step, jnp.zeros(2)).sum()

    def derivatives(loss):
        return jax.jit(lambda given: jax.jvp(jax.grad(loss), (given,), (given,)))(start)

    got = derivatives(loss)
    assert_close(got, derivatives(lambda given: loss(with_statistics_of(start, given))))
    for weights in (order[name] for order in got for name in ("main", "shortcut")):
        assert weights.scale.all() and not weights.mean.any() and not weights.var.any()


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"stride": (1, 3), "padding": "VALID"},
        {"stride": 2, "padding": 1},
        {"padding": ((0, 2), (1, 0)), "dilation": (2, 1)},
        {"groups": 2, "dilation": 2},
    ],
    ids=str,
)
def test_the_convolutions_options(device, rng, x64, options):
    main = conv_norm(rng, 3, 2, 4 // options.get("groups", 1), 6, dtype=float)
    given = {"x": normal(rng, 2, 8, 7, 4, dtype=float), "main": main}
    assert_close(*(with_gradients(f, training=True, **options)(given) for f in (ours, oracle.resnet_unit)), 1e-11)


@pytest.mark.parametrize("as_array", [np.array, jnp.array], ids=["numpy", "jax"])
@pytest.mark.parametrize(
    ("padding", "sides"), [(1, (1, 1, 1, 1)), ((0, 2), (0, 0, 2, 2)), ([[0, 1], [3, 2]], (0, 1, 3, 2))]
)
def test_options_as_arrays_mean_what_tuples_do(rng, as_array, padding, sides):
    given = arrays(rng, "plain", (1, 5, 6), (1, 2), np.float32)
    window = {"stride": (1, 2), "dilation": (2, 1), "groups": 1}
    expected = oracle.resnet_unit(**given, **window, padding=(sides[:2], sides[2:]), training=False)[0]
    options = {name: as_array(value) for name, value in (window | {"padding": padding}).items()}
    assert_close(jax.jit(lambda given: ours(**given, **options, training=False)[0])(given), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("side", [1, 3])
def test_a_16_bit_kernels_gradient_is_summed_in_float32(device, dtype, side):
    """Summed in 16 bits, ones stop at 256 or 2,048."""
    x = jnp.ones((4, 32, 32, 2), dtype)

    def total(kernel):
        main = replace(identity(9), kernel=kernel)
        return jo.resnet_unit(x, main, training=False, epsilon=0).y.astype(jnp.float32).sum()

    gradient = jax.jit(jax.grad(total))(jnp.ones((side, side, 2, 9), dtype))
    assert (gradient[side // 2, side // 2] == 4096).all()


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "vmap", "program"])
def test_a_bfloat16_matrix_product_under_each_transformation(rng, how):
    """It is the one path that depends on the platform. Small integers make every sum exact."""
    x, kernel = (rng.integers(-2, 3, shape).astype(jnp.bfloat16) for shape in [(4, 2, 2, 3), (1, 1, 3, 2)])
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))

    def unit(x, kernel):
        return jo.resnet_unit(x, replace(identity(2), kernel=kernel), training=False, activation=None, epsilon=0).y

    run, images = unit, jax.device_put(x, NamedSharding(mesh, P("data")))
    if how == "shard_map":
        run = jax.shard_map(unit, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    elif how == "vmap":
        run, images = jax.vmap(lambda x, kernel: unit(x[None], kernel)[0], (0, None)), x
    elif how == "program":
        run, images = jo.export_program(unit, x, kernel, order=1), x
    got = jax.jit(jax.grad(lambda x, kernel: (run(x, kernel).astype(jnp.float32) ** 2).sum() / 2, 1))(images, kernel)
    rows = x.reshape(-1, 3).astype(float)
    assert_same(got[0, 0], (rows.T @ rows @ kernel[0, 0].astype(float)).astype(jnp.bfloat16))


def test_a_bfloat16_matrix_product_exports_for_other_platforms():
    def loss(x, kernel):
        return jo.resnet_unit(x, replace(identity(2), kernel=kernel), training=True).y.astype(jnp.float32).sum()

    x, kernel = jnp.ones((4, 2, 2, 3), jnp.bfloat16), jnp.ones((1, 1, 3, 2), jnp.bfloat16)
    with jo.options(implementation="auto"):
        text = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=("tpu", "rocm"))(x, kernel).mlir_module()
    products = [line for line in text.splitlines() if "dot_general" in line and "->" in line]
    assert products and all("f32" not in line for line in products)


def test_a_strided_shortcut(device, rng, x64):
    options = {"training": True, "stride": 2, "shortcut_stride": 2, "padding": 1}
    given = arrays(rng, "shortcut", (2, 7, 8))
    assert_close(*(with_gradients(unit, **options)(given) for unit in (ours, oracle.resnet_unit)), 1e-11)


def check_after_an_exact_convolution(rng, dtype, shape, tolerance):
    """The cotangent is fixed and no value is near the ReLU's corner, so only the last rounding differs."""
    x, residual, cotangent = (normal(rng, *shape, dtype=jnp.dtype(dtype)) for _ in range(3))
    main = replace(conv_norm(rng, 1, 1, 1, shape[-1]), kernel=np.ones((1, 1, 1, shape[-1]), np.float32))

    def run(unit, x, main, residual, cotangent):
        def y_of(x, scale, bias, residual):
            weights = replace(main, scale=scale, bias=bias)
            return unit(x, weights, residual=residual, training=True)

        y, pull, running = jax.vjp(y_of, x, main.scale, main.bias, residual, has_aux=True)
        return (y, pull(cotangent)[::3]), (running, pull(cotangent)[1:3])

    def plain(x, p, residual, training):
        y = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * p.scale + p.bias + residual
        return y, [[0.9 * p.mean + 0.1 * x.mean((0, 1, 2)), 0.9 * p.var + 0.1 * x.var((0, 1, 2))]]

    def rectified(*args, **options):
        y, running = plain(*args, **options)
        return jax.nn.relu(y), running

    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: a.astype(float), (x, main, residual))
        cotangent[np.abs(jax.jit(partial(plain, training=True))(*wide)[0]) < 1e-4] = 0
        expected = jax.jit(partial(run, rectified))(*wide, cotangent.astype(float))
    got = jax.jit(partial(run, partial(ours, groups=shape[-1])))(x, main, residual, cotangent)
    assert {leaf.dtype for leaf in jax.tree.leaves(got[0])} == {jnp.dtype(dtype)}
    assert_close(got[0], expected[0], tolerance)
    assert_close(got[1], expected[1], 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7), ("float32", 1e-5)])
@pytest.mark.parametrize("shape", [(2, 33, 31, 24), (3, 9, 9, 520), (2, 15, 14, 261), (1, 90, 91, 3)], ids=str)
def test_each_dtype_and_width(device, rng, dtype, tolerance, shape):
    check_after_an_exact_convolution(rng, dtype, shape, tolerance)


def test_the_plain_form_with_a_ragged_last_part_and_mask_byte(device, rng):
    with jo.options(implementation="xla"):
        check_after_an_exact_convolution(rng, "bfloat16", (2, 13, 11, 11), 2.0**-7)


@settings(max_examples=8)
@given(st.tuples(st.integers(1, 4), st.integers(3, 20), st.integers(3, 20), st.integers(1, 40)))
def test_any_shape(device, shape):
    check_after_an_exact_convolution(np.random.default_rng(0), "float32", shape, 1e-5)


@pytest.mark.parametrize("mean", [1e3, 1e5])
def test_statistics_are_accurate_far_from_zero(device, implementation, rng, mean):
    x = (mean + rng.normal(size=(16, 40, 40, 4))).astype(np.float32)
    out = jo.resnet_unit(x, identity(4), training=True, momentum=0, activation=None)
    np.testing.assert_allclose(out.main.mean, x.astype(float).mean((0, 1, 2)), rtol=2.0**-23)
    np.testing.assert_allclose(out.main.var, x.astype(float).var((0, 1, 2)), rtol=3e-4)


def test_a_constant_channel_gives_the_bias_and_the_relu_has_derivative_0_at_0(device, implementation):
    run = lambda x, r: jo.resnet_unit(x, identity(3), residual=r, training=True).y  # noqa: E731
    y, pull = jax.vjp(run, jnp.full((2, 9, 9, 3), 1234.567), jnp.zeros((2, 9, 9, 3)))
    assert not y.any() and not any(gradient.any() for gradient in pull(jnp.ones_like(y)))


def test_nan_stays_in_its_channel(device, implementation, rng):
    x = normal(rng, 2, 4, 4, 3)
    x[1, 2, 2, 1] = np.nan
    y = jo.resnet_unit(x, replace(identity(3), kernel=np.ones((1, 1, 1, 3))), groups=3, training=True).y
    assert np.isnan(y).all((0, 1, 2)).tolist() == np.isnan(y).any((0, 1, 2)).tolist() == [False, True, False]


def test_an_unaligned_residual(device, rng):
    given = arrays(rng, "residual", channels=(4, 8), dtype=np.float32)
    buffer, view = unaligned(given["residual"])
    run = with_gradients(ours, training=True)
    assert_close(jax.jit(lambda buffer: run(given | {"residual": view(buffer)}))(buffer), run(given))


def test_other_fields_come_back_unchanged(rng):
    given = arrays(rng, "shortcut", dtype=np.float32)
    out = jo.resnet_unit(**given, training=False)
    assert_same((out.main, out.shortcut), (given["main"], given["shortcut"]))
    out = jo.resnet_unit(given["x"].astype(jnp.bfloat16), given["main"], training=True)
    assert out.shortcut is None and out.y.dtype == jnp.bfloat16
    assert_same(replace(out.main, mean=given["main"].mean, var=given["main"].var), given["main"])


def test_an_empty_batch_keeps_the_running_statistics(device, rng):
    given = arrays(rng, "residual", (0, 5, 6), dtype=np.float32)
    (y, running), (gradients,) = with_gradients(ours, training=True)(given)
    assert y.shape == (0, 5, 6, 10) and not gradients["main"].scale.any()
    assert_same(running, [[given["main"].mean, given["main"].var]])


def specs(given):
    return {name: P() if isinstance(x, jo.ConvNorm) else P("data") for name, x in given.items()}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inside", [True, False], ids=["set_mesh", "arrays-only"])
def test_a_sharded_batch_has_the_whole_batchs_statistics(rng, x64, form, kind, inside):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    given, run = arrays(rng, form, (8, 5, 6)), with_gradients(ours, training=True)
    expected = run(given)
    placed = {name: jax.device_put(given[name], NamedSharding(mesh, spec)) for name, spec in specs(given).items()}
    with jax.set_mesh(mesh) if inside else nullcontext():
        got, text = run(placed), run.lower(placed).compile().as_text()
    assert_close(got, expected, 1e-11)
    assert got[0][0].sharding.spec[0] == "data" and "all-gather" not in text


@pytest.mark.parametrize("form", FORMS)
def test_axis_name_in_shard_map(rng, x64, form):
    mesh, given = jax.sharding.Mesh(jax.devices("cpu"), "data"), arrays(rng, form, (8, 5, 6))
    local = lambda given: ours(**given, training=True, axis_name="data")  # noqa: E731
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs(given),), out_specs=(P("data"), P()))
    assert_close(
        with_gradients(lambda **given: mapped(given))(given), with_gradients(ours, training=True)(given), 1e-11
    )


def test_axis_name_in_vmap(device, rng, x64):
    def mapped(x, main):
        local = partial(ours, main=main, training=True, axis_name="part")
        y, running = jax.vmap(local, axis_name="part", out_axes=(0, None))(x.reshape(3, 2, *x.shape[1:]))
        return y.reshape(6, *y.shape[2:]), running

    given = arrays(rng, "plain", (6, 5, 6))
    assert_close(with_gradients(mapped)(given), with_gradients(ours, training=True)(given), 1e-11)


@pytest.mark.parametrize("field", ["residual", "scale"])
def test_vmap_over_what_the_statistics_do_not_depend_on(rng, x64, field):
    def mapped(unit, **given):
        def one(gain):
            main, residual = given["main"], given["residual"]
            change = {"main": replace(main, scale=main.scale * gain)} if field == "scale" else {field: residual * gain}
            return unit(**given | change, training=True)

        return jax.vmap(one, out_axes=(0, None))(jnp.array([1.0, -2.0]))

    given = arrays(rng, "residual")
    assert_close(*(with_gradients(partial(mapped, unit))(given) for unit in (ours, oracle.resnet_unit)), 1e-11)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("form", FORMS)
def test_second_order_inside_scan(rng, x64, form, training):
    given = arrays(rng, form, (2, 9, 15), (4, 4))

    def curvature(unit):
        def loss(given):
            def layer(x, _):
                return unit(**given | {"x": x}, training=training)[0], None

            return (jax.lax.scan(layer, given["x"], length=2)[0] ** 2).sum()

        return jax.jit(lambda given: jax.jvp(jax.grad(loss), (given,), (given,))[1])(given)

    assert_close(*(ravel_pytree(curvature(unit))[0] for unit in (ours, oracle.resnet_unit)), 1e-9)


def test_exports_a_strided_shortcut_with_symbolic_sides(implementation, rng):
    given = arrays(rng, "shortcut", channels=(2, 4), dtype=np.float32)

    def run(x):
        return ours(**given | {"x": x, "residual": x}, training=True, stride=2, shortcut_stride=2, padding=1)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 2"), np.float32)
    assert_close(jo.export_program(run, shape, order=0)(given["x"]), run(given["x"]))


@pytest.mark.kernels
def test_a_training_step_makes_four_passes(rng):
    def loss(given):
        y, running = ours(**given, training=True)
        return (y**2).sum(), running

    text = jax.jit(jax.grad(loss, has_aux=True)).lower(arrays(rng, "residual", dtype=np.float32)).compile().as_text()
    assert text.count('custom_call_target="jax_ops_') == 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((5, 5, 3))}, ValueError, r"x must have shape \[N, H, W, C\]"),
        ({"x": np.ones((1, 3, 5, 5))}, ValueError, "main.kernel must .* channels last"),
        ({"x": np.ones((1, 5, 5, 3), np.uint8)}, TypeError, "x must have one of the dtypes"),
        ({"main": {}}, TypeError, "main must be a jax_ops.ConvNorm"),
        ({"main": replace(identity(3), var=np.ones(2))}, ValueError, r"main.var must have shape \(3,\)"),
        ({"shortcut": identity(3)}, ValueError, "residual must be given with shortcut"),
        ({"residual": np.ones((1, 5, 5, 1))}, ValueError, r"residual must have shape \(1, 5, 5, 3\)"),
        ({"residual": np.ones((1, 9, 9, 3)), "shortcut": identity(3)}, ValueError, "the shortcut's result must have"),
        ({"stride": 0}, ValueError, "each entry of stride must be at least 1"),
        ({"dilation": (1, 2, 3)}, ValueError, "dilation must be one integer or two"),
        ({"padding": "same"}, ValueError, "padding must be one of 'SAME', 'VALID'"),
        (
            {"padding": np.array([1, 1, 1, 1])},
            ValueError,
            r"padding must be 'SAME', 'VALID', an integer, \(height, width\) or",
        ),
        ({"padding": np.array([1.0, 1.0])}, TypeError, "each entry of padding must be an integer"),
        ({"activation": "gelu"}, ValueError, "activation must be 'relu' or None"),
        ({"training": 1}, TypeError, "training must be True or False"),
        ({"axis_name": "data"}, ValueError, "axis_name must name distinct axes that are being mapped over"),
    ],
)
def test_errors_name_the_cause(change, error, message):
    with pytest.raises(error, match=f"^resnet_unit: {message}"):
        jo.resnet_unit(**{"x": np.ones((1, 5, 5, 3)), "main": identity(3), "training": True} | change)


def test_channels_first_images_are_named(rng):
    with pytest.raises(ValueError, match=r"^resnet_unit: .*Arrays are channels last"):
        jo.resnet_unit(normal(rng, 2, 3, 8, 8), conv_norm(rng, 3, 3, 3, 4), training=False)
