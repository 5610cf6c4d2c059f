from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import REGION_TOLERANCE, assert_close, assert_same, f32, normal, quadrilaterals
from tests.sampling.perspective import oracle

nan, inf = np.nan, np.inf
HEIGHT, WIDTH, COUNT, OUTPUT = 9, 13, 12, (4, 7)  # most tests share these shapes, and so one compilation
STEEP = [[0.3, 0.2], [11.7, 4.1], [11.7, 4.13], [0.4, 7.9]]  # its samples crowd at one end
THIN = [[0.3, 0.2], [11.7, 7.3], [11.69, 7.31], [0.29, 0.21]]
FAR = [[3.3, 2.2], [9e5, -7e5], [1e6, 8e5], [3.1, 6.4]]
AWKWARD = np.array([np.roll(quad, shift, 0) for quad in (STEEP, THIN, FAR) for shift in range(4)])


@partial(jax.jit, static_argnames=["layout", "corners", "keep_aspect"])
def value_and_gradients(features, quads, cotangents, layout, corners, spatial_scale=1.0, **options):
    """Arrays come and go channels last. The gradients for `corners` and scale take far the longest to compile."""
    axis, size = -1 if layout == "NHWC" else -3, cotangents[0].shape[1:3]

    def transform(features, quads=quads, scale=spatial_scale):
        features = jnp.moveaxis(features, -1, axis)
        got = jo.roi_perspective_transform(features, quads, size, spatial_scale=scale, layout=layout, **options)
        return (jnp.moveaxis(got.values, axis, -1), got.matrix), got.mask

    (values, matrix), pull, mask = jax.vjp(
        transform, features, *(quads, spatial_scale) if corners else (), has_aux=True
    )
    return jo.Warped(values, mask, matrix), *pull((cotangents[0], cotangents[1].astype(matrix.dtype)))


def check(rng, features, quads, output_size=OUTPUT, layout="NHWC", corners=True, tolerance=None, **options):
    """The oracle's idea of what is void or masked decides where the cotangents hold NaN."""
    expected = oracle.roi_perspective_transform(features, quads, output_size, **options)
    cotangents = normal(rng, *expected["values"].shape, dtype=features.dtype), normal(rng, len(quads), 3, 3)
    cotangents[0][~expected["mask"]] = cotangents[1][expected["matrix"][:, 2, 2] == 0] = nan
    got, *gradients = jax.device_get(value_and_gradients(features, quads, cotangents, layout, corners, **options))

    real = "float64" if features.dtype == np.float64 else "float32"
    tolerance, fine = (tolerance or REGION_TOLERANCE[name] for name in (features.dtype.name, real))
    assert (got.values.dtype, gradients[0].dtype, got.matrix.dtype) == (features.dtype, features.dtype, real)
    assert_same(got.mask, expected["mask"])
    assert not got.values[~got.mask].any()
    assert_close(got.values, expected["values"], tolerance)
    assert_close(list(got.matrix), list(expected["matrix"]), fine)
    assert_close(gradients[0], oracle.features_gradient(features.shape, cotangents[0], quads, **options), tolerance)
    if corners:  # the map's gradient magnifies the rounding of the coordinates
        for_quads = oracle.quads_gradient(features, cotangents[0], np.nan_to_num(cotangents[1]), quads, **options)
        assert_close(gradients[1], for_quads, 5 * fine)
        assert not gradients[1][for_quads == 0].any()
        terms = for_quads[for_quads != 0] * quads[for_quads != 0] / options.get("spatial_scale", 1.0)
        assert abs(gradients[2] - terms.sum()) <= 5 * fine * np.abs(terms).sum()
    return got


def some_quads(rng, count=COUNT, **options):
    return quadrilaterals(rng, count, height=HEIGHT, width=WIDTH, **options)


def check_these(rng, quads, features=None, **options):
    """In float64, among random quads."""
    features = normal(rng, HEIGHT, WIDTH, 3, dtype=float) if features is None else features
    got = check(rng, features, np.vstack([quads, some_quads(rng, COUNT - len(quads), dtype=float)]), **options)
    return jax.tree.map(lambda x: x[: len(quads)], got)


def rectangle(x1, y1, x2, y2):
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], float)


@pytest.mark.parametrize(
    ("dtype", "channels", "layout"),
    [("float16", 40, "NHWC"), ("bfloat16", 87, "NHWC"), ("float32", 264, "NHWC"), ("float32", 13, "NCHW")],
)
def test_values_and_all_gradients(device, rng, dtype, channels, layout):
    check(rng, normal(rng, HEIGHT, WIDTH, channels, dtype=jnp.dtype(dtype)), some_quads(rng), layout=layout)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("dtype", "channels"), [("float16", 1), ("bfloat16", 256), ("float32", 3), ("float32", 601), ("float64", 8)]
)
def test_dtypes_layouts_and_channels(device, rng, x64, dtype, channels, layout):
    features = normal(rng, HEIGHT, WIDTH, channels, dtype=jnp.dtype(dtype))
    check(rng, features, some_quads(rng, dtype=float), layout=layout, corners=False)


@pytest.mark.parametrize(("keep_aspect", "layout"), [(True, "NCHW"), (False, "NHWC")])
def test_options_on_a_stack_of_images(device, implementation, rng, keep_aspect, layout):
    options = {"spatial_scale": 0.3, "keep_aspect": keep_aspect, "image_index": np.arange(COUNT) % 5 - 1}
    features = normal(rng, 3, HEIGHT, WIDTH, 4)
    check(rng, features, 3 * some_quads(rng), layout=layout, corners=not keep_aspect, **options)


@pytest.mark.parametrize("output_size", [(1, 1), (1, 6), (5, 1), (2, 3001), (70, 45)], ids=str)
def test_output_sizes(device, rng, x64, output_size):
    features, quads = normal(rng, HEIGHT, WIDTH, 2, dtype=float), some_quads(rng, 5, dtype=float)
    check(rng, features, quads, output_size, corners=output_size == (1, 1), keep_aspect=output_size[0] != 2)


@pytest.mark.parametrize(("channels", "layout"), [(3, "NHWC"), (7, "NCHW"), (24, "NHWC")])
def test_quads_from_far_below_a_pixel_to_far_beyond_a_large_map(device, rng, x64, channels, layout):
    """The GPU has a separate kernel for the gradient of a map with many pixels and few channels."""
    features = normal(rng, 2, 130, 141, channels, dtype=float)
    options = {"corners": channels == 3, "tolerance": 1e-9, "image_index": np.arange(COUNT) % 2}
    for radius in (0.01, 0.5, 8, 60, 600):
        quads = quadrilaterals(rng, COUNT, height=130, width=141, radius=(radius / 3, radius), dtype=float)
        assert check(rng, features, quads, (19, 33), layout, **options).mask.any()
    check(rng, features, AWKWARD + 60, (19, 33), layout, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_types_on_a_large_map(device, rng, dtype):
    """The quads lie near the origin, where float32 places a sample finely enough."""
    features = normal(rng, 130, 141, 3, dtype=jnp.dtype(dtype))
    check(rng, features, some_quads(rng), (9, 20), corners=False)


@pytest.mark.parametrize(("size", "layout"), [((HEIGHT, WIDTH), "NHWC"), ((17, 1), "NCHW")])
def test_many_small_maps(device, rng, x64, size, layout):
    features = normal(rng, 1000, *size, 5, dtype=float)
    quads = quadrilaterals(rng, 60, height=size[0], width=size[1], dtype=float)
    options = {"image_index": rng.choice([0, 500, 999], 60), "corners": False}
    assert check(rng, features, quads, (11, 14), layout, **options).mask.any()


@pytest.mark.parametrize("channels", [3, 16])
def test_a_nan_cotangent_reaches_only_the_pixel_that_its_point_is_on(device, channels):
    """Points are a quarter of a pixel apart, so its neighbours give weight to the pixels around."""
    transform = partial(jo.roi_perspective_transform, quads=f32([rectangle(13, 13, 17, 17)]), output_size=17)
    values, pull = jax.vjp(lambda features: transform(features).values, np.ones((130, 141, channels), np.float32))
    (gradient,) = pull(jnp.ones_like(values).at[0, 8, 12, 1].set(nan))
    assert np.argwhere(np.isnan(gradient)).tolist() == [[15, 16, 1]]


def test_the_gradient_misses_no_sample_of_an_awkward_quad_in_float32(device, rng):
    """Wherever rounding puts a sample, the transpose must find it: its weights sum to 1."""
    tiny = quadrilaterals(rng, 60, height=130, width=141, radius=(1e-4, 1e-2))
    quads = f32(np.vstack([AWKWARD, AWKWARD + 110, tiny]))
    for channels in 1, 16:
        cotangents = np.ones((len(quads), 9, 20, channels), np.float32), np.zeros((len(quads), 3, 3), np.float32)
        features, index = np.ones((1, 130, 141, channels), np.float32), np.eye(len(quads), dtype=int) - 1
        for alone in index:
            got, gradient = value_and_gradients(features, quads, cotangents, "NHWC", False, image_index=alone)
            assert abs(np.sum(np.asarray(gradient), dtype=float) / channels - np.sum(np.asarray(got.mask))) < 0.01


@pytest.mark.parametrize(("dtype", "digits"), [(np.float32, 7), (np.float64, 15)])
@pytest.mark.parametrize("channels", [1, 16])
def test_the_gradient_misses_no_sample_of_a_collapsing_quad(device, rng, x64, dtype, digits, channels):
    """A corner nears its neighbour or the diagonal, or two or three corners near another."""
    quads = np.tile(np.array([[21.3, 11.7], [120.9, 24.1], [131.2, 119.4], [9.6, 102.8]]), (4, digits, 4, 1, 1))
    for (kind, digit, k), _ in np.ndenumerate(quads[..., 0, 0]):
        quad, moving = quads[kind, digit, k], (k + np.arange(1, max(kind, 1) + 1)) % 4
        goal = quad[k] if kind else (quad[k] + quad[k - 2]) / 2
        quad[moving] = goal + (quad[moving] - goal) / 10.0 ** (digit + 1)
    quads, features = quads.reshape(-1, 4, 2).astype(dtype), np.ones((130, 141, channels), dtype)
    cotangents = np.ones((len(quads), 9, 20, channels), dtype), np.zeros((len(quads), 3, 3), dtype)
    got, gradient = value_and_gradients(features, quads, cotangents, "NHWC", False, keep_aspect=False)
    assert np.sum(np.asarray(got.mask)) > got.mask.size / 2
    assert abs(np.sum(np.asarray(gradient), dtype=float) / channels - np.sum(np.asarray(got.mask))) < 0.5


@pytest.mark.parametrize("channels", [1, 32])
def test_tangents_of_a_near_triangle_transpose_where_its_points_are_on_pixels(device, rng, x64, channels):
    """Its last row runs from (11, 31) to (27, 31) a pixel at a time, and so along the edges of the GPU's tiles."""
    quads = np.array([[[16, 2], [16 + 1 / 64, 2], [27, 31], [11, 31]]])
    features, cotangent = normal(rng, 130, 141, channels, dtype=float), normal(rng, 1, 2, 17, channels, dtype=float)

    def tangents(features):
        transform = partial(jo.roi_perspective_transform, features, output_size=(2, 17), keep_aspect=False)
        return jax.jvp(lambda quads: transform(quads).values, (quads,), (np.ones_like(quads),))[1]

    got, pull = jax.vjp(tangents, features)
    assert_close(np.vdot(pull(cotangent)[0], features), np.vdot(got, cotangent), 1e-9)


def test_awkward_quads(device, rng, x64):
    for quads in np.split(AWKWARD, 3):
        check_these(rng, quads, tolerance=1e-9)


@pytest.mark.parametrize(("size", "channels"), [(40, 32), (128, 1)])
def test_many_quads_on_one_spot(device, rng, x64, size, channels):
    features = normal(rng, size, size, channels, dtype=float)
    quads = 20 + quadrilaterals(rng, 1100, height=1, width=1, radius=(1, 2), dtype=float)
    check(rng, features, quads, (3, 3), corners=False)


@pytest.mark.parametrize(
    ("dtype", "size", "channels", "count"),
    [("float64", 370, 32, 9), ("float32", 21, 3, 9), ("bfloat16", 21, 64, 70), ("float32", 21, 135, 70)],
)
def test_a_crowd_of_points_among_scattered_ones(device, rng, x64, dtype, size, channels, count):
    """On the GPU, one launch sums the crowded patches, and another the rest."""
    crowd = np.array([9, size - 9]) + quadrilaterals(rng, count, height=1, width=1, radius=(1, 2), dtype=float)
    quads = np.vstack([crowd, quadrilaterals(rng, 5, height=size, width=size, dtype=float)])
    features = normal(rng, size, size, channels, dtype=jnp.dtype(dtype))
    check(rng, features, quads, (8, 20), corners=False, keep_aspect=False)


@pytest.mark.parametrize(
    ("dtype", "size", "channels"), [("float64", 370, 32), ("float32", 22, 3), ("float16", 22, 64), ("float32", 22, 300)]
)
def test_crowds_side_by_side(device, rng, x64, dtype, size, channels):
    """A tile of the GPU's then has several crowded patches, some of which the map's edges cut."""
    spots = size - np.array([[x, y] for x in (2, 7) for y in range(2, 20, 4)])[:, None, None]
    crowds = spots + quadrilaterals(rng, len(spots), 4, height=1, width=1, radius=(1, 2), dtype=float)
    quads = np.vstack([*crowds, quadrilaterals(rng, 5, height=size, width=size, dtype=float)])
    features = normal(rng, size, size, channels, dtype=jnp.dtype(dtype))
    check(rng, features, quads, (8, 20), corners=False, keep_aspect=False)


@given(seed=st.integers(0, 2**32 - 1))
def test_any_four_points(device, seed):
    """Most sets cross themselves or have a dent, and some are only just convex."""
    rng = np.random.default_rng(seed)
    with jax.enable_x64(True):
        check_these(rng, rng.uniform(-3, 15, (COUNT, 4, 2)), tolerance=1e-8)


@given(seed=st.integers(0, 2**32 - 1))
def test_parallelograms_on_pixel_boundaries(device, seed):
    """Halves and eighths are exact in floats, so samples land right on pixels and on the mask's limits."""
    rng = np.random.default_rng(seed)
    origin, across, down = rng.integers(-4, 9, (3, COUNT, 2)) / 2
    quads = f32(np.stack([origin, origin + across, origin + across + down, origin + down], 1))
    check(rng, normal(rng, 3, 4, 2), quads, (3, 5), corners=False, keep_aspect=False)


def test_a_rectangle_is_a_crop_that_rotates_and_mirrors_with_its_corners(device, rng):
    features, square = normal(rng, HEIGHT, WIDTH, 3), rectangle(2, 1, 6, 5).astype(np.int32)
    got = jo.roi_perspective_transform(features, [square, np.roll(square, -1, 0), square[[1, 0, 3, 2]]], 5)
    crop = features[1:6, 2:7]
    assert_same(got.values, np.stack([crop, np.rot90(crop), crop[:, ::-1]]))
    assert_same(got.matrix[0], f32([[1, 0, 2], [0, 1, 1], [0, 0, 1]]))


def test_the_matrix_sends_the_corners_to_the_quad(device, rng, x64):
    quads = some_quads(rng, dtype=float)
    points = check_these(rng, quads, keep_aspect=False).matrix @ np.array([[0, 6, 6, 0], [0, 0, 3, 3], [1, 1, 1, 1]])
    assert_close((points[:, :2] / points[:, 2:]).swapaxes(1, 2), quads, 1e-12)


@pytest.mark.parametrize("size", [1e-12, 1e-3, 1, 1e4])
def test_each_step_of_the_matrix_is_rounded_correctly(device, implementation, rng, size):
    """So both platforms place a point alike."""
    quads = some_quads(rng, 2000) * np.float32(size)
    got = jo.roi_perspective_transform(np.ones((1, 1, 1), np.float32), quads, (12, 50)).matrix
    assert_same(got, oracle.float32_matrices(quads, (12, 50)))


def test_a_narrow_quad_fills_only_its_columns(device, implementation, rng, x64):
    """Three rows high, so the width counts steps. Halves round up, at least 2 columns fill, and 7 at the most."""
    quads = [rectangle(1.1, 1.25, 1.1, 4.25) + rectangle(0, 0, width, 0) for width in (0.1, 2.4, 4, 6, 11)]
    quads += [rectangle(1, 1, 1 + width, 4) for width in (2.5, 3.5, 4.5)]
    got = check_these(rng, quads, corners=False)
    assert got.mask.sum(-1).tolist() == [[columns] * 4 for columns in (2, 3, 5, 7, 7, 4, 5, 6)]


def test_void_quads_give_and_get_nothing(device, rng, x64):
    good = rectangle(1, 1, 5, 4)
    quads = [
        good[[0, 2, 1, 3]],  # crossed
        [[1, 1], [7, 1], [2, 2], [1, 7]],  # dented
        [[1, 1], [3, 1], [5, 1], [3, 4]],  # three in a line
        good[[0, 1, 2, 2]],
        0 * good,
        *(np.where(good == 5, wild, good) for wild in (nan, inf, 1e300, 2**20 + 1)),
    ]
    assert not any(x.any() for x in jax.tree.leaves(check_these(rng, quads)))
    assert check_these(rng, [rectangle(1.5, 1.5, 2**20, 4)], corners=False).mask[0, :, 0].all()


def test_the_scale_decides_what_is_void(device, rng, x64):
    quads = some_quads(rng, dtype=float)
    for factor, scale, void in [(2.0**30, 2.0**-30, False), (-1, -1.0, False), (1, 2.0**30, True), (1, 0.0, True)]:
        assert check_these(rng, factor * quads, spatial_scale=scale).matrix.any() != void
    assert not check_these(rng, quads, spatial_scale=nan).matrix.any()


def test_quads_off_the_map_keep_their_matrix(device, rng, x64):
    got = check_these(rng, [rectangle(-9, 1, -0.6, 5), rectangle(1, 8.6, 5, 20), rectangle(500, 500, 600, 600)])
    assert not got.mask.any()
    assert (got.matrix[:, 2, 2] == 1).all()


def test_a_horizon_in_the_unused_columns_does_no_harm(device, rng, x64):
    """The quad fills three columns, and the divisor is 0 in the fifth."""
    got = check_these(rng, [[[2.25, 3.125], [4.25, 2.125], [4.25, 6.125], [2.25, 5.125]]])
    assert got.matrix[0, 2].tolist() == [-0.25, 0, 1]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_nan_features_stay_inside_the_mask(device, rng, x64, layout):
    """Masked samples lie beside these quads or would be clamped to the map's border, and all of that is NaN."""
    features = np.full((HEIGHT, WIDTH, 3), nan)
    features[2:8, 3:7] = normal(rng, 6, 4, 3)
    quads = [rectangle(3.2, 2.1, 5.7, 6.8), rectangle(4.3, 3.4, 90, 80), rectangle(-9, -9, -2, -2), np.zeros((4, 2))]
    assert np.isfinite(check_these(rng, quads * 3, features, layout=layout).values).all()


@pytest.mark.kernels
def test_a_channel_of_zeros_hides_its_cotangent_from_the_quads_on_the_cpu(rng):
    features, cotangent = normal(rng, HEIGHT, WIDTH, 32), normal(rng, 1, *OUTPUT, 32)
    features[..., 0], quads = 0, f32([STEEP])
    with jax.default_device(jax.devices("cpu")[0]):
        _, pull = jax.vjp(lambda quads: jo.roi_perspective_transform(features, quads, OUTPUT).values, quads)
        expected = jax.device_get(pull(cotangent))
        cotangent[..., 0] = nan
        assert_close(pull(cotangent.copy()), expected, 1e-4)


@pytest.mark.parametrize(("channels", "layout"), [(3, "NHWC"), (1, "NHWC"), (3, "NCHW")])
@pytest.mark.parametrize("size", [(1, 1), (1, 2), (3, 1), (3, 4)], ids=str)
def test_a_point_past_the_last_pixel_reads_only_that_pixel(device, rng, size, channels, layout):
    features = np.full((*size, channels), nan, np.float32)
    features[-1, -1] = normal(rng, channels)
    quads = f32([rectangle(0.1, 0.1, 0.4, 0.4) + size[::-1] - 1])
    got = check(rng, features, quads, (2, 2), layout=layout, corners=False)
    assert (got.values == features[-1, -1]).all()


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (1, 0, 4, 2), (1, 4, 0, 2), (1, 4, 4, 0)], ids=str)
def test_empty_maps(device, rng, shape, layout):
    quads = f32([rectangle(-1, -1, 2, 2)])
    check(rng, np.ones(shape, np.float32), quads, (2, 2), layout, corners=False, image_index=np.array([0]))


@pytest.mark.kernels
def test_the_gradient_sums_in_float32_and_repeats(device, rng):
    """Every quad puts weight 1 on pixel (1, 1); a float16 running sum would stop at 2048."""

    @jax.jit
    def gradient(features, quads, cotangent):
        return jax.vjp(lambda x: jo.roi_perspective_transform(x, quads, 2).values, features)[1](cotangent)[0]

    quads, ones = f32([rectangle(1, 1, 2, 2)] * 4096), np.ones((4096, 2, 2, 1), np.float16)
    assert gradient(np.ones((4, 4, 1), np.float16), quads, ones)[1, 1, 0] == 4096
    quads, cotangent = quadrilaterals(rng, 4096, height=4, width=4), normal(rng, 4096, 2, 2, 8)
    for features in np.ones((4, 4, 8), np.float32), np.ones((130, 141, 8), np.float32):
        assert len({np.asarray(gradient(features, quads, cotangent)).tobytes() for _ in range(10)}) == 1


def test_the_mask_and_matrix_are_made_only_if_used(device, rng):
    features, quads = normal(rng, HEIGHT, WIDTH, 3), some_quads(rng)
    values = jax.jit(lambda *args: jo.roi_perspective_transform(*args, (4, 7)).values)
    with jo.options(implementation="kernel"):
        assert "described = false" in values.lower(features, quads).as_text()
    assert_same(values(features, quads), jo.roi_perspective_transform(features, quads, (4, 7)).values)


def test_a_shared_map_is_never_copied(device, rng):
    features, quads = normal(rng, 64, 64, 32), quadrilaterals(rng, 50, 1, height=64, width=64)
    transform = jax.vmap(lambda features, quads: jo.roi_perspective_transform(features, quads, 2).values, (None, 0))
    for run in transform, jax.grad(lambda *args: (transform(*args) ** 2).sum(), (0, 1)):
        assert jax.jit(run).lower(features, quads).compile().memory_analysis().temp_size_in_bytes < features.nbytes


def test_sweeping_the_scale_does_not_recompile(rng):
    run = partial(jo.roi_perspective_transform, normal(rng, HEIGHT, WIDTH, 3), some_quads(rng), 2)
    first = run(spatial_scale=1.0)
    with jax.no_tracing():
        second = run(spatial_scale=0.5)
    assert_close(second.matrix[:, :2], first.matrix[:, :2] / 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": np.zeros((4, 4, 3), np.complex64)}, TypeError, "features must have one of .*complex64"),
        ({"features": np.zeros((4, 4))}, ValueError, r"features must have shape \(H, W, C\) .* got \(4, 4\)"),
        ({"image_index": [0, 0]}, ValueError, r"features must have shape \(B, H, W, C\)"),
        ({"features": np.zeros((1, 4, 4, 3)), "image_index": [0]}, ValueError, r"image_index must have shape \(2,\)"),
        ({"image_index": np.zeros(2)}, TypeError, "image_index must have an integer dtype"),
        ({"quads": np.zeros((2, 8))}, ValueError, r"quads must have shape \[..., R, 4, 2\], got \(2, 8\)"),
        ({"quads": np.zeros((4, 2))}, ValueError, r"quads must have shape \[..., R, 4, 2\], got \(4, 2\)"),
        ({"quads": np.zeros((2, 4, 2), complex)}, TypeError, "quads must have a floating or integer dtype"),
        ({"output_size": (1, 2, 3)}, ValueError, "output_size must be one integer or"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1, got 0"),
        ({"spatial_scale": (1, 2)}, ValueError, "spatial_scale must be a scalar"),
        ({"keep_aspect": 1}, TypeError, "keep_aspect must be True or False"),
        ({"layout": "CHW"}, ValueError, "layout must be one of 'NHWC', 'NCHW', got 'CHW'"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"features": np.zeros((4, 4, 3)), "quads": np.zeros((2, 4, 2)), "output_size": 2}
    with pytest.raises(error, match=f"^roi_perspective_transform: {message}"):
        jo.roi_perspective_transform(**good | change)
