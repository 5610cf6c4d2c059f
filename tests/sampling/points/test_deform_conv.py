from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, assert_same, f32, normal
from tests.sampling.points import oracle
from tests.sampling.points.inputs import jit_pulled, pulled, spread


def convolve(x, offsets, kernel, mask=None, **options):
    return jo.deform_conv(x, offsets, kernel, mask=mask, precision="highest", **options)


def inputs(rng, size, taps=(2, 3), heads=2, groups=1, dtype=np.float32):
    """For a map of 5 x 6 x 6. The last is a cotangent."""
    points, draw = (*size, heads, taps[0] * taps[1]), partial(normal, rng, dtype=dtype)
    offsets = spread(rng, *points, low=-2, high=2)
    return draw(5, 6, 6), offsets, draw(*taps, 6 // groups, 6), draw(*points), draw(*size, 6)


def test_offsets_are_dy_then_dx(device):
    x, offsets = f32([[1, 2], [3, 4]])[..., None], np.tile(f32([1, 0]), (2, 2, 1, 1, 1))
    assert convolve(x, offsets, np.ones((1, 1, 1, 1)))[..., 0].tolist() == [[3, 4], [0, 0]]


def test_zero_offsets_have_the_slope_of_the_cell_below_and_to_the_right(device, implementation):
    gradient = jax.grad(lambda offsets: convolve(f32([[[5]]]), offsets, np.ones((3, 3, 1, 1))).sum())
    expected = np.zeros((3, 3, 2), np.float32)
    expected[0, 1], expected[1, 0], expected[1, 1] = (5, 0), (0, 5), (-5, -5)
    assert_same(gradient(jnp.zeros((1, 1, 1, 9, 2))).reshape(3, 3, 2), expected)


@pytest.mark.parametrize(
    ("options", "size", "before", "heads"),
    [
        ({}, (5, 6), (0, 1), 1),
        ({"stride": (2, 3), "padding": ((3, 0), (1, 2)), "groups": 3}, (4, 3), (3, 1), 2),
        ({"dilation": (3, 2), "padding": "VALID", "groups": 2}, (2, 2), (0, 0), 6),
    ],
)
def test_matches_the_oracle(device, implementation, rng, options, size, before, heads):
    args = inputs(rng, size, heads=heads, groups=options.get("groups", 1))
    args[1][0, 1, 0, 2] = np.nan
    window = {name: value for name, value in options.items() if name != "padding"}
    assert_close(jit_pulled(convolve, **options)(*args), oracle.deform_conv(*args, before=before, **window))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-6), ("float16", 2**-9), ("float64", 1e-7)])
def test_dtypes(device, rng, dtype, tolerance):
    """In 16 bits, the windows are rounded as well as the result. The offsets and their gradient stay float32."""
    with jax.enable_x64(dtype == "float64"):
        args = inputs(rng, (5, 6), dtype=jnp.dtype(dtype))
        got = jit_pulled(convolve)(*args)
    assert [x.dtype for x in got] == [args[i].dtype for i in (4, 0, 1, 2, 3)]
    assert_close(got, oracle.deform_conv(*args, before=(0, 1)), tolerance)


def test_the_result_has_the_dtype_of_x(device, rng):
    x, offsets, kernel, *_ = inputs(rng, (5, 6))
    got = convolve(x.astype(jnp.bfloat16), offsets, kernel)
    assert got.dtype == jnp.bfloat16
    assert_close(got, convolve(x, offsets, kernel), 2**-6)


@pytest.mark.parametrize(
    ("padding", "pads"), [("SAME", "SAME"), (1, [(1, 1), (1, 1)]), ((2, 0), [(2, 2), (0, 0)])], ids=str
)
def test_zero_offsets_give_a_convolution(device, rng, padding, pads):
    x, kernel = normal(rng, 2, 6, 7, 4), normal(rng, 3, 3, 2, 6)
    layouts, window = ("NHWC", "HWIO", "NHWC"), {"feature_group_count": 2, "precision": "highest"}
    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), pads, dimension_numbers=layouts, **window)
    offsets = np.zeros((*expected.shape[1:3], 1, 9, 2))
    assert_close(convolve(x, offsets, kernel, stride=2, padding=padding, groups=2), expected)


def test_the_backward_pass_keeps_only_the_inputs(rng):
    args = inputs(rng, (5, 6))[:4]
    kept = jax.eval_shape(lambda *args: jax.vjp(convolve, *args)[1], *args)
    assert sorted(x.shape for x in jax.tree.leaves(kept)) == sorted(x.shape for x in args)


def test_exports_with_a_symbolic_height_and_width(device, rng):
    h, w = jax.export.symbolic_shape("h, w")
    args = inputs(rng, (5, 6))
    shapes = [jax.ShapeDtypeStruct(x.shape if x is args[2] else (h, w, *x.shape[2:]), x.dtype) for x in args]
    assert_close(jo.export_program(partial(pulled, convolve), *shapes, order=0)(*args), jit_pulled(convolve)(*args))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": (5, 6, 18)}, r"offsets must have shape \[..., h, w, G, kh \* kw, 2\]"),
        ({"stride": 2}, r"offsets must have shape \[..., 3, 3, G, 9, 2\]"),
        ({"offsets": (5, 6, 3, 9, 2)}, "offsets must have a number of groups that divides 4 channels"),
        ({"kernel": (8, 4, 3, 3)}, r"kernel must take 4 channels .* Its shape is \[kh, kw"),
        ({"kernel": (3, 3, 2, 5), "groups": 2}, "kernel must take 4 channels in 2 groups"),
        ({"kernel": (0, 3, 4, 8)}, "kernel must have at least one tap"),
        ({"mask": (5, 6, 9)}, r"mask must end in \(5, 6, 1, 9\)"),
        ({"padding": "FULL"}, "padding must be one of 'SAME', 'VALID'"),
        ({"padding": (1, 1, 1, 1)}, "padding must be 'SAME', 'VALID', an integer"),
        ({"padding": -1}, "each entry of padding must be at least 0"),
        ({"dilation": (1, 1, 1)}, "dilation must be one integer or two"),
        ({"precision": "best"}, "precision must be"),
    ],
)
def test_errors(changes, message):
    arguments = {"x": (5, 6, 4), "offsets": (5, 6, 1, 9, 2), "kernel": (3, 3, 4, 8)} | changes
    arrays = {name: np.zeros(x) for name, x in arguments.items() if name in ("x", "offsets", "kernel", "mask")}
    with pytest.raises(ValueError, match=f"^deform_conv: {message}"):
        jo.deform_conv(**arguments | arrays)


def test_a_shared_kernel_on_a_mesh_with_explicit_axes(rng):
    x, offsets, kernel, mask, cotangent = inputs(rng, (5, 6))
    x, offsets, mask, cotangent = (np.stack([each, 2 * each]) for each in (x, offsets, mask, cotangent))
    expected = jit_pulled(convolve)(x, offsets, kernel, mask, cotangent)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        x, offsets, mask, cotangent = jax.device_put((x, offsets, mask, cotangent), jax.P("a"))
        assert_close(jit_pulled(convolve)(x, offsets, kernel, mask, cotangent), expected)
        with pytest.raises(ValueError, match=r"^deform_conv: each operand must have only its batch axes sharded"):
            convolve(x, offsets, jax.device_put(kernel, jax.P(None, None, None, "a")))
