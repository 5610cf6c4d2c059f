import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_ops as jo
from tests.inputs import HOSTILE, REGION_TOLERANCE, assert_close, assert_same, f32, normal, unaligned
from tests.sampling.points import oracle
from tests.sampling.points.inputs import ROW, jit_pulled, pulled, spread

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")

with_gradients = jax.jit(
    lambda *args, **options: pulled(partial(jo.grid_sample, **options), *args),
    static_argnames=("mode", "padding", "align_corners", "coordinates", "layout"),
)


def along_the_row(u, y=0, **options):
    return jo.grid_sample(ROW, f32([[x, y] for x in u]), **options).ravel().tolist()


def assert_matches_oracle(rng, features, grid, tolerance=2e-5, **options):
    cotangent = normal(rng, *grid.shape[:-1], features.shape[-1], dtype=features.dtype)
    got = with_gradients(features, grid, cotangent, **options)
    assert [x.dtype for x in got] == [features.dtype, features.dtype, grid.dtype]
    assert_close(got, oracle.grid_sample(features, grid, cotangent, **options), tolerance)


def test_the_ends_of_the_range(device):
    assert along_the_row([-1, 1]) == [5, 20]
    assert along_the_row([-1, 1], align_corners=True) == [10, 40]
    assert along_the_row([0, 1], y=0.5, coordinates="unit") == [5, 20]


def test_nearest_rounds_halves_to_even(device, implementation):
    assert along_the_row([0.5, 1.5, 2.5], mode="nearest", coordinates="pixel") == [10, 30, 30]


@pytest.mark.parametrize("mode", MODES)
def test_huge_and_nan_coordinates(device, mode):
    u = [3e38, np.inf, -np.inf, np.nan]
    assert along_the_row(u, mode=mode) == [0, 0, 0, 0]
    assert along_the_row(u, mode=mode, padding="border") == [40, 40, 10, 0]
    assert along_the_row(u, mode=mode, padding="reflection") == [0, 0, 0, 0]


def test_reflection_reaches_2_to_the_20_pixels(device, implementation):
    u = [2**20 - 3, 2**20, 2**20 + 1, -(2**20) - 1]
    assert along_the_row(u, padding="reflection", coordinates="pixel") == [30, 10, 0, 0]


def test_on_a_whole_pixel_the_slope_is_that_of_the_cell_to_the_right(device, implementation):
    grid = f32([[x, 0] for x in range(-2, 5)])
    slopes = with_gradients(ROW, grid, np.ones((7, 1), np.float32), coordinates="pixel")[2]
    assert slopes[:, 0].tolist() == [0, 10, 10, 10, 10, -40, 0]


def test_a_tap_off_the_map_is_skipped_and_one_on_it_is_not(device, implementation):
    features = f32([np.nan, 1, 2, np.inf]).reshape(2, 2, 1)
    grid = f32([[1.5, -0.5], [-3, 0], [np.nan, 0], [1, 0]])
    result, grad_features, grad_grid = with_gradients(
        features, grid, f32([[1], [np.inf], [np.nan], [0]]), coordinates="pixel"
    )
    assert_same(result.ravel(), f32([0.25, 0, 0, np.nan]))
    assert grad_features.ravel().tolist() == [0, 0.25, 0, 0]
    assert grad_grid[:3].tolist() == [[-0.5, 0.5], [0, 0], [0, 0]]


@pytest.mark.parametrize(("mode", "padding"), list(itertools.product(MODES, PADDINGS)))
def test_every_mode_and_padding(device, implementation, rng, mode, padding):
    """On a map of 4 x 8, eighths hit whole pixels, halves, the edges and the lines that reflection mirrors at."""
    exact = rng.integers(-28, 29, (60, 2)) / 8
    wild = np.where(rng.random((30, 2)) < 0.5, rng.choice(HOSTILE[:6], (30, 2)), 0.3125)
    grid = f32(np.concatenate([spread(rng, 60, low=-4, high=4), spread(rng, 60, low=-1), exact, wild]))
    for align_corners in (False, True):
        options = {"mode": mode, "padding": padding, "align_corners": align_corners}
        assert_matches_oracle(rng, normal(rng, 4, 8, 2), grid, **options)


@given(
    st.sampled_from([(1, 1), (1, 5), (2, 3)]),
    st.sampled_from([("bilinear", "unit", True), ("bicubic", "pixel", False), ("bicubic", "unit", True)]),
    st.lists(st.integers(-40, 40), min_size=12, max_size=12),
)
def test_reflection_on_the_smallest_maps(size, setting, sixteenths):
    rng, options = np.random.default_rng(0), dict(zip(("mode", "coordinates", "align_corners"), setting, strict=True))
    features, cotangent, grid = normal(rng, *size, 1), normal(rng, 6, 1), f32(sixteenths).reshape(6, 2) / 16
    got = with_gradients(features, grid, cotangent, padding="reflection", **options)
    for x, y in zip(got, oracle.grid_sample(features, grid, cotangent, padding="reflection", **options), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        *(("float32", channels) for channels in (1, 3, 4, 8, 15, 32, 76, 132)),
        *(("bfloat16", channels) for channels in (3, 16, 47)),
        *(("float16", channels) for channels in (4, 40)),
        *(("float64", channels) for channels in (3, 46)),
    ],
)
def test_dtypes_and_channel_counts(device, rng, dtype, channels):
    """The map has several tiles, and the points several runs. Some crowd on one pixel."""
    with jax.enable_x64(dtype == "float64"):
        grid = spread(rng, 3, 101, low=-1.1, high=1.1).astype(np.promote_types(jnp.dtype(dtype), np.float32))
        grid[1, :75] = grid[1, 0] / 2
        features = normal(rng, 10, 35, channels, dtype=jnp.dtype(dtype))
        assert_matches_oracle(rng, features, grid, REGION_TOLERANCE[dtype])


@pytest.mark.parametrize(("channels", "mode"), [(3, "bilinear"), (8, "bicubic"), (40, "bilinear")])
def test_channels_first(device, implementation, rng, channels, mode):
    features, grid, cotangent = (
        normal(rng, 5, 6, channels),
        spread(rng, 20, 15, low=-1.2),
        normal(rng, 20, 15, channels),
    )
    first = partial(np.moveaxis, source=-1, destination=0)
    result, grad_features, grad_grid = oracle.grid_sample(features, grid, cotangent, mode=mode)
    got = with_gradients(first(features), grid, first(cotangent), layout="NCHW", mode=mode)
    assert_close(got, (first(result), first(grad_features), grad_grid))


def test_unaligned_features_with_many_channels(device, rng):
    features, grid, cotangent = normal(rng, 5, 6, 64), spread(rng, 50, low=-1.2), normal(rng, 50, 64)
    buffer, view = unaligned(features)
    got = jax.jit(lambda buffer: pulled(jo.grid_sample, view(buffer), grid, cotangent))(buffer)
    assert_close(got, oracle.grid_sample(features, grid, cotangent))


@pytest.mark.parametrize("channels", [3, 64])
def test_millions_of_points(gpu, rng, channels):
    """Only in so large a call does a thread take several points."""
    args = (
        normal(rng, 20, 30, channels),
        spread(rng, 2**24 // channels, low=-1.1),
        normal(rng, 2**24 // channels, channels),
    )
    assert_close(*(with_gradients(*jax.device_put(args, x)) for x in (gpu, jax.devices("cpu")[0])), 1e-4)


def test_a_large_map_is_shared_among_threads(device, rng):
    """Each pixel gets one point, a quarter of a pixel down and to the right."""
    features, cotangent = normal(rng, 2, 300, 280, 3)
    grid = f32(np.indices((300, 280))[::-1].transpose(1, 2, 0) + 0.25)

    def shifted(x):
        x = jnp.pad(x, ((0, 1), (0, 1), (0, 0)))
        return (9 * x[:-1, :-1] + 3 * x[1:, :-1] + 3 * x[:-1, 1:] + x[1:, 1:]) / 16

    got = with_gradients(features, grid, cotangent, coordinates="pixel")
    assert_close(got[:2], jit_pulled(shifted)(features, cotangent))


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_all_points_on_one_pixel(device, dtype, channels):
    """A sum in 16 bits would stop growing at 256."""
    features, grid = np.zeros((3, 3, channels), jnp.dtype(dtype)), np.full((8288, 2), 1.5, np.float32)
    gradient = with_gradients(features, grid, np.ones((8288, channels), features.dtype), coordinates="pixel")[1]
    assert_same(gradient[..., -1], f32([[0, 0, 0], [0, 2072, 2072], [0, 2072, 2072]]).astype(features.dtype))


@pytest.mark.kernels
def test_many_small_maps_get_the_gradients_that_each_gets_alone(device, rng):
    """The GPU sorts by only some bits of a pixel's number, which here many maps share."""
    args = normal(rng, 50, 3, 4, 4), spread(rng, 50, 40, low=-1.2), normal(rng, 50, 40, 4)
    alone = [with_gradients(*item)[1] for item in zip(*args, strict=True)]
    assert_same(with_gradients(*args)[1], np.stack(alone))


@pytest.mark.kernels
def test_a_crowded_items_gradient_does_not_depend_on_its_neighbours(device, rng):
    features, grid, cotangent = normal(rng, 3, 2, 2, 4), spread(rng, 3, 500, low=-1), normal(rng, 3, 500, 4)
    expected = with_gradients(features, grid, cotangent)[1]
    grid[0, :77], grid[2, :13] = np.nan, 0.9
    assert_same(with_gradients(features, grid, cotangent)[1][1], expected[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_grid_is_read_in_float32(device, rng, dtype):
    grid = spread(rng, 40, low=-1).astype(jnp.dtype(dtype))
    features, cotangent = normal(rng, 3, 168, 2), normal(rng, 40, 2)
    got, expected = with_gradients(features, grid, cotangent), with_gradients(features, f32(grid), cotangent)
    assert_same(got, (*expected[:2], expected[2].astype(dtype)))


def test_integers_and_bools_become_float32(device):
    assert_same(jo.grid_sample(np.uint8([[[255], [0]]]), [[0, 0]]), f32([[127.5]]))
    assert_same(jo.grid_sample(np.array([[[True], [False]]]), [0, 0]), f32([0.5]))


@pytest.mark.parametrize(("maps", "grids"), [((1, 3), (2, 3)), ((2, 3), (2, 1)), ((2, 1), (1, 3))], ids=str)
def test_batch_axes_of_size_one_are_shared(device, implementation, rng, maps, grids):
    def copied(features, grid):
        return jo.grid_sample(*(jnp.broadcast_to(x, (2, 3, *x.shape[2:])) for x in (features, grid)))

    args = normal(rng, *maps, 2, 3, 4), spread(rng, *grids, 70, low=-1.2), normal(rng, 2, 3, 70, 4)
    assert_close(with_gradients(*args), jit_pulled(copied)(*args))


def test_a_shared_map_and_its_gradient_are_not_copied(implementation):
    features, grid = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 256, 256, 16), (500, 3, 2)])
    compiled = with_gradients.lower(features, grid, jax.ShapeDtypeStruct((500, 3, 16), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 4 * features.size


def test_a_16_bit_map_that_devices_share_has_its_gradient_rounded_once(rng):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = jax.shard_map(jo.grid_sample, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    features, grid = np.zeros((1, 1, 1, 1), jnp.bfloat16), np.zeros((4, 2, 2), np.float32)
    cotangent = f32([[256, 1], [-256, 0], [0, 0], [0, 0]]).astype(jnp.bfloat16)[..., None]
    assert jit_pulled(sharded)(features, grid, cotangent)[1].item() == 1


@pytest.mark.parametrize(("features", "grid"), [((0, 3, 2), (4,)), ((2, 3, 0), (4,)), ((1, 2, 3, 2), (0, 4))], ids=str)
def test_empty_axes_give_zeros(device, implementation, features, grid):
    args = [np.ones(shape, np.float32) for shape in (features, (*grid, 2), (*grid, features[-1]))]
    got = with_gradients(*args, padding="border")
    assert_same(got, tuple(np.zeros_like(args[i]) for i in (2, 0, 1)))


@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "border")])
def test_third_derivatives(device, rng, x64, mode, padding):
    """Forward mode over the gradient, twice, against differences of forward mode over it once."""
    args = normal(rng, 3, 4, 2, dtype=float), spread(rng, 6, low=-2, high=2).astype(float)
    gradient = jax.grad(lambda *args: (jo.grid_sample(*args, mode=mode, padding=padding) ** 2).sum(), (0, 1))
    second = jax.jit(lambda *at: jax.jvp(gradient, at, args)[1])
    check_grads(second, args, order=1, modes=["fwd"], eps=1e-6, atol=1e-5, rtol=1e-5)


def test_the_plain_form_has_the_same_second_derivatives(device, rng):
    args = normal(rng, 3, 4, 2), spread(rng, 6, low=-2, high=2)
    for mode in ("bilinear", "bicubic"):
        gradient = jax.grad(
            lambda *args, mode=mode: jo.grid_sample(*args, mode=mode, padding="reflection").sum(), (0, 1)
        )
        second = jax.jit(lambda *args, gradient=gradient: jax.jvp(gradient, args, args)[1])
        expected = second(*args)
        with jo.options(implementation="xla"):
            assert_close(second(*args), expected)


def test_a_constant_grid_does_not_keep_the_map_for_the_backward_pass(rng):
    features, grid = normal(rng, 50, 50, 4), spread(rng, 5)
    _, pull = jax.vjp(lambda x: jo.grid_sample(x, grid), features)
    assert max(np.size(x) for x in jax.tree.leaves(pull)) == grid.size


def test_exports_with_every_size_symbolic(device, implementation, rng):
    b, h, w, c, n = jax.export.symbolic_shape("b, h, w, c, n")
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(b, h, w, c), (b, n, 2), (b, n, c)]]
    args = normal(rng, 2, 3, 4, 5), spread(rng, 2, 6, low=-1), normal(rng, 2, 6, 5)
    program = jo.export_program(partial(pulled, jo.grid_sample), *shapes, order=0)
    assert_close(program(*args), with_gradients(*args))


@pytest.mark.parametrize(
    ("features", "grid", "options", "error", "message"),
    [
        ((4, 4), (3, 2), {}, ValueError, r"features must have shape \[..., H, W, C\], got \(4, 4\)"),
        ((4, 4, 1), (2, 3), {}, ValueError, r"grid must have shape \[..., \*points, 2\], got \(2, 3\)"),
        ((3, 4, 4, 1), (2,), {}, ValueError, "grid must .* starting with the batch axes of features"),
        ((3, 4, 4, 1), (5, 5, 2), {}, ValueError, r"grid must have shape \(3, 5, 2\) to match features"),
        ((4, 4, 1), (2,), {"mode": "discrete"}, ValueError, "mode must be one of 'bilinear', 'nearest', 'bicubic'"),
        ((4, 4, 1), (2,), {"padding": "edge"}, ValueError, "padding must be one of"),
        ((4, 4, 1), (2,), {"align_corners": 1}, TypeError, "align_corners must be True or False"),
    ],
)
def test_errors(features, grid, options, error, message):
    with pytest.raises(error, match=f"^grid_sample: {message}"):
        jo.grid_sample(np.zeros(features), np.zeros(grid), **options)


def test_complex_numbers_are_refused():
    with pytest.raises(TypeError, match=r"^grid_sample: features must have one of the dtypes"):
        jo.grid_sample(ROW * 1j, [0, 0])
    with pytest.raises(TypeError, match=r"^grid_sample: grid must have a floating or integer dtype"):
        jo.grid_sample(ROW, [0j, 0])
