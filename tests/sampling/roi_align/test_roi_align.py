import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import assert_close, assert_same, f32, normal, regions, unaligned
from tests.sampling.roi_align import oracle

nan, inf = np.nan, np.inf
# One rounding of the result for 16 bits. In float32, the rounding of coordinates dominates.
TOLERANCE = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2e-5, "float64": 1e-12}


def value_and_gradients(features, rois, cotangent, layout="NHWC", **options):
    """Arrays come and go channels last."""

    def pool(features, rois):
        if layout == "NHWC":
            return jo.roi_align(features, rois, cotangent.shape[-3:-1], **options)
        pooled = jo.roi_align(jnp.moveaxis(features, -1, -3), rois, cotangent.shape[-3:-1], layout=layout, **options)
        return jnp.moveaxis(pooled, -3, -1)

    value, pull = jax.vjp(pool, features, rois)
    return value, *pull(jnp.asarray(cotangent))


def check(rng, features, rois, output_size, layout="NHWC", edges=True, tolerance=None, **options):
    cotangent = normal(rng, len(rois), *output_size, features.shape[-1], dtype=features.dtype)
    run = jax.jit(lambda *arrays: value_and_gradients(*arrays, layout=layout, **options))
    value, for_features, for_rois = run(features, rois, cotangent)
    tolerance = tolerance or TOLERANCE[features.dtype.name]
    assert value.dtype == for_features.dtype == features.dtype
    assert_close(value, oracle.roi_align(features, rois, output_size, **options), tolerance)
    assert_close(for_features, oracle.features_gradient(features.shape, cotangent, rois, **options), tolerance)
    if edges:  # summed in at least float32 and never rounded to 16 bits
        assert_close(for_rois, oracle.rois_gradient(features, cotangent, rois, **options), 2e-5)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("channels", [3, 40, 87])
def test_dtypes_and_layouts(device, rng, x64, dtype, layout, channels):
    features = normal(rng, 9, 13, channels, dtype=jnp.dtype(dtype))
    check(rng, features, regions(rng, 8, height=9, width=13, dtype=float), (3, 2), layout)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("channels", [1, 2, 8, 256, 264, 601])
def test_channel_counts(device, rng, channels, layout):
    check(rng, normal(rng, 6, 5, channels), regions(rng, 3, height=6, width=5), (7, 7), layout, sampling_ratio=1)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2, 13])
def test_options(device, rng, aligned, sampling_ratio):
    rois = regions(rng, 12, height=40, width=56)
    rois[:3] = rois[:3, [2, 3, 0, 1]]  # inverted
    index = rng.integers(-1, 4, 12)
    options = {"spatial_scale": 0.25, "sampling_ratio": sampling_ratio, "aligned": aligned, "image_index": index}
    check(rng, normal(rng, 3, 10, 14, 4), rois, (2, 3), **options)


@pytest.mark.parametrize(
    ("sampling_ratio", "aligned", "layout", "dtype"),
    [
        (0, True, "NCHW", "float64"),
        (1, False, "NHWC", "bfloat16"),
        (3, True, "NHWC", "float32"),
        (60, False, "NHWC", "float64"),
    ],
)
def test_bins_from_below_a_pixel_to_beyond_the_map(
    device, implementation, rng, x64, sampling_ratio, aligned, layout, dtype
):
    """The plain form takes a few taps and a block of samples at a time. Here each of its loops runs more than once."""
    rois = np.array([[3.3, 2.1, 3.9, 2.4], [0.7, 1.2, 21.6, 12.3], [25.3, 14.1, -2.2, 3.4], [-70.3, -41.2, 90.9, 33.7]])
    rois = np.vstack([rois, [[nan, 0, 1, 1], [1, 1, 5, 5]]])
    options = {"sampling_ratio": sampling_ratio, "aligned": aligned, "image_index": np.array([0, 1, 1, 0, 0, 2])}
    check(rng, normal(rng, 2, 13, 22, 3, dtype=jnp.dtype(dtype)), rois, (1, 2), layout, **options)


@given(seed=st.integers(0, 2**32 - 1), ratio=st.sampled_from([0, 2]), size=st.sampled_from([(1, 1), (1, 6), (9, 5)]))
def test_regions_on_pixel_boundaries(device, seed, ratio, size):
    """Quarters are exact in floats, so samples land right on pixels and on the limits -1 and W."""
    rng = np.random.default_rng(seed)
    features, rois = normal(rng, *size, 2), f32(rng.integers(-12, 44, (6, 4)) / 4)
    cotangent = normal(rng, 6, 2, 4, 2)
    value, gradient, _ = value_and_gradients(features, rois, cotangent, sampling_ratio=ratio)
    assert_close(value, oracle.roi_align(features, rois, (2, 4), sampling_ratio=ratio))
    assert_close(gradient, oracle.features_gradient(features.shape, cotangent, rois, sampling_ratio=ratio))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("channels", "sampling_ratio"), [(3, 0), (12, 2)])
def test_crops_of_a_large_image(device, rng, x64, layout, channels, sampling_ratio):
    rois = np.array([[3.3, 5.1, 60.2, 70.7], [100.4, 90.2, 170.9, 140.3], [20.1, 30.3, 22.4, 33.6]])
    features = normal(rng, 130, 150, channels, dtype=float)
    check(rng, features, rois, (12, 17), layout, sampling_ratio=sampling_ratio)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("output_size", [(1, 3000), (700, 1), (40, 50)], ids=str)
def test_outputs_of_many_tiles(device, rng, x64, layout, output_size):
    rois = np.array([[0.37, 0.21, 7.19, 5.83]])
    check(rng, normal(rng, 6, 7, 12, dtype=float), rois, output_size, layout, sampling_ratio=1)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("channels", "width"), [(5, 41), (24, 40), (135, 38), (264, 36)])
def test_few_rois_on_a_large_map(device, rng, x64, dtype, layout, channels, width):
    rois = regions(rng, 4, height=23, width=width, dtype=float)
    rois[0] = [-3.1 * width, -70.3, 4.2 * width, 90.1]
    check(rng, normal(rng, 23, width, channels, dtype=jnp.dtype(dtype)), rois, (2, 11), layout, edges=False)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("bins", "sampling_ratio"), [(7, 0), (14, 2)])
def test_channels_first_in_place_with_bins_of_any_size(device, rng, x64, dtype, bins, sampling_ratio):
    """A bin reads up to ten pixels a side. With so many values a roi, the CPU sorts the rois by position."""
    rois = np.array([[30, 2, 61, 17], [1, 3, 59, 44], [70, 3, 90, 20], [9, 30, 11, 43], [-30, -21, 20, 9], [nan] * 4])
    features = normal(rng, 47, 62, 140, dtype=jnp.dtype(dtype))
    check(rng, features, rois + 0.37, (bins, bins), "NCHW", edges=bins == 7, sampling_ratio=sampling_ratio)


@pytest.mark.parametrize("width", [15, 16, 17, 33, 70])
def test_channels_first_in_place_at_the_ends_of_rows(device, rng, width):
    """The CPU blends 16 pixels at a time. Those that no bin samples are NaN, and must not reach the result."""
    features = normal(rng, 20, width, 19)
    features[:, 4:-5] = nan
    rois = f32([[0.2, 0.3, 2.9, 19.5], [width - 3.7, 1.2, width, 20]])
    got = jo.roi_align(np.moveaxis(features, -1, 0), rois, (3, 4), sampling_ratio=1, layout="NCHW")
    expected = oracle.roi_align(np.nan_to_num(features), rois, (3, 4), sampling_ratio=1)
    assert_close(np.moveaxis(got, 1, -1), expected)


@pytest.mark.parametrize(("dtype", "channels"), [("bfloat16", 8), ("float32", 19), ("float16", 264)])
@pytest.mark.parametrize("shape", [(3, 57, 61), (900, 3, 5), (1, 2, 4500)], ids=str)
def test_many_rois_on_more_tiles_than_run_at_once(device, rng, dtype, channels, shape):
    """The GPU then takes the tiles in order of their cost."""
    rois, index = regions(rng, 120, height=shape[1], width=shape[2]), rng.integers(-1, shape[0], 120)
    rois[:4] = [[nan, 0, 1, 1], [0, 0, 1e9, 1], [-9e3, -9e3, 9e3, 9e3], rois[3, [2, 3, 0, 1]]]
    features = normal(rng, *shape, channels, dtype=jnp.dtype(dtype))
    rois[3:] = np.round(rois[3:] * 8) / 8  # exact in float32 on a wide map
    check(rng, features, rois, (8, 16), edges=False, sampling_ratio=1, image_index=index)


@pytest.mark.parametrize("output_size", [(3, 2), (19, 23)], ids=str)
def test_a_map_as_large_as_the_cache(device, rng, output_size):
    """The GPU then pools a slice of the channels at a time: a thinner one where there are more bins than pixels."""
    features, rois = normal(rng, 40, 40, 4100), regions(rng, 2, 4, height=40, width=40)
    pooled = jax.vmap(lambda rois: jo.roi_align(features, rois, output_size, sampling_ratio=1))(rois)
    for got, some in zip(pooled, rois, strict=True):
        assert_close(got, oracle.roi_align(features, some, output_size, sampling_ratio=1), TOLERANCE["float32"])


def test_bins_with_thousands_of_taps(device, rng, x64):
    rois = np.array([[-50.3, 0.2, 2950.4, 1.7], [10.1, 0.3, 20.2, 1.4]])
    check(rng, normal(rng, 2, 3000, 2, dtype=float), rois, (1, 2))


@pytest.mark.parametrize("sampling_ratio", [0, 5000])
def test_a_huge_region_costs_only_what_lands_on_the_map(device, rng, x64, sampling_ratio):
    rois = np.array([[-9e5, -7e5, 1e6, 8e5], [-3000.3, 2.2, 2000.1, 3.3], [2000.2, 4000.1, -3000.7, -900.4]])
    for roi in rois[: 3 if sampling_ratio == 0 else 1], rois[2:]:
        check(
            rng,
            normal(rng, 6, 7, 4, dtype=float),
            roi,
            (3, 3),
            edges=False,
            tolerance=1e-9,
            sampling_ratio=sampling_ratio,
        )


@pytest.mark.parametrize(("size", "channels"), [(5, 32), (128, 1)])  # the GPU's two kernels for this gradient
def test_more_regions_than_one_pass_holds(device, rng, size, channels):
    rois = regions(rng, 1500, height=5, width=5)
    check(rng, normal(rng, size, size, channels), rois, (2, 2), edges=False, sampling_ratio=1)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("channels", "layout"), [(24, "NHWC"), (24, "NCHW"), (135, "NHWC")])
def test_a_map_of_many_tiles(device, rng, x64, dtype, channels, layout):
    """The GPU tiles these differently from small maps. Few regions leave a channels-first map as it is."""
    features = normal(rng, 98, 101, channels, dtype=jnp.dtype(dtype))
    rois = regions(rng, 5, height=98, width=101, dtype=float)
    check(rng, features, rois, (3, 4), layout, sampling_ratio=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_unaligned_features_and_cotangent(device, rng, dtype):
    features, cotangent = (normal(rng, *shape, 64, dtype=jnp.dtype(dtype)) for shape in [(9, 8), (5, 2, 2)])
    rois = regions(rng, 5, height=9, width=8)
    (a, view_a), (b, view_b) = unaligned(features), unaligned(cotangent)
    got = jax.jit(lambda a, b: value_and_gradients(view_a(a), rois, view_b(b)))(a, b)
    assert_close(got, value_and_gradients(features, rois, cotangent), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "least"),
    [("float16", 0), ("bfloat16", 2.0**-125), pytest.param("bfloat16", 0, marks=pytest.mark.kernels)],
)
def test_every_16_bit_value_survives_and_midpoints_round_to_even(device, dtype, least):
    """XLA may flush a value below `least`, whose half is subnormal in float32."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    values = values[~(np.abs(values.astype(np.float32)) < least)]
    features = np.stack([values, np.roll(values, -1)])[None]  # 1 x 2 pixels
    pooled = np.asarray(jo.roi_align(features, f32([[0, 0, 1, 1], [0.5, 0, 1.5, 1]]), 1, sampling_ratio=1))[:, 0, 0]
    with np.errstate(invalid="ignore"):
        midpoints = (features[0].astype(float) / 2).sum(0).astype(np.float32).astype(values.dtype)
        assert_same(pooled.astype(np.float32), np.stack([values, midpoints]).astype(np.float32))


def test_past_2_to_the_31_elements(gpu):
    features = jax.jit(
        lambda: (
            (jnp.arange(2049) == 2048).astype(jnp.float16)[:, None, None, None] * jnp.ones((1024, 1024, 1), jnp.float16)
        )
    )()
    pooled, pull = jax.vjp(lambda x: jo.roi_align(x, f32([[2, 2, 6, 6]]), 1, image_index=[2048]), features)
    assert pooled.ravel().tolist() == [1]
    (gradient,) = pull(jnp.ones_like(pooled))
    assert gradient[2048].sum() == 1
    assert not gradient[0].any()


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_void_regions_give_and_get_nothing(device, sampling_ratio):
    rois = f32([[nan, 0, 2, 2], [-inf, 0, inf, 2], [0, 0, 1e9, 1e9], [1, 1, 3, 3], [1, 1, 3, 3]])

    def pool(features, rois, scale):
        options = {"sampling_ratio": sampling_ratio, "spatial_scale": scale, "image_index": [0, 0, 0, 1, 0]}
        return jo.roi_align(features, rois, 1, **options).ravel()

    features = np.broadcast_to(f32([0, 1, 2, 3])[:, None], (1, 4, 4, 1))  # value = column
    pooled, pull = jax.vjp(pool, features, rois, 1.0)
    assert_close(pooled, f32([0, 0, 0, 0, 1.5]))
    for_features, for_rois, for_scale = pull(jnp.array([nan, nan, inf, nan, 1]))
    assert_close(for_features.sum(), 1.0)
    assert_close(for_rois, f32([[0, 0, 0, 0]] * 4 + [[0.5, 0, 0.5, 0]]))
    assert_close(for_scale, 2.0)
    assert np.isfinite(jax.hessian(lambda rois: pool(features, rois, 1.0).sum())(rois)).all()


def test_a_64_bit_image_index_does_not_wrap(device, x64):
    index = np.array([2**32, -(2**32), 0])
    assert jo.roi_align(
        np.ones((1, 4, 4, 1)), np.tile([1, 1, 3, 3], (3, 1)), 1, image_index=index
    ).ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("channels", [1, 32])
def test_nan_reaches_only_what_reads_it(device, channels):
    features = np.ones((8, 8, channels), np.float32)
    features[3, 3] = nan  # between the samples, which fall near pixels 1 and 5
    rois = f32([[0, 0, 8, 8]])
    cotangent = np.ones((1, 2, 2, channels), np.float32)
    cotangent[0, 0, 0] = nan
    value, gradient, _ = value_and_gradients(features, rois, cotangent, sampling_ratio=1)
    assert (value == 1).all()
    assert np.argwhere(np.isnan(gradient[..., 0])).tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]


@pytest.mark.kernels
@pytest.mark.parametrize("channels", [1, 32])
def test_a_flat_channel_hides_its_cotangent_from_the_rois(device, rng, channels):
    features, cotangent = normal(rng, 8, 8, channels), normal(rng, 1, 2, 2, channels)
    features[..., 0], rois = 1, f32([[0, 0, 8, 8]])
    expected = oracle.rois_gradient(features, cotangent, rois, sampling_ratio=1)
    cotangent[..., 0] = nan
    assert_close(value_and_gradients(features, rois, cotangent, sampling_ratio=1)[2], expected, 2e-5)


def test_tiny_and_empty_regions(device):
    features = np.broadcast_to(f32(range(6))[:, None], (6, 6, 1))  # value = column
    tiny = f32([[2, 2, 2.5, 2.5]])
    assert jo.roi_align(features, tiny, 1, sampling_ratio=1).item() == 1.75
    assert jo.roi_align(features, tiny, 1, sampling_ratio=1, aligned=False).item() == 2.5
    assert jo.roi_align(features, f32([[2, 2, 2, 2], [4, 4, 1, 1]]), 1).ravel().tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (1, 0, 4, 2), (1, 4, 0, 2), (1, 4, 4, 0)], ids=str)
def test_empty_maps(device, implementation, shape):
    cotangent = np.ones((1, 2, 2, shape[-1]), np.float32)
    got = value_and_gradients(np.ones(shape, np.float32), f32([[0, 0, 1, 1]]), cotangent, image_index=[0])
    assert_same(got, (0 * cotangent, np.zeros(shape, np.float32), f32([[0, 0, 0, 0]])))


@pytest.mark.kernels
def test_the_gradient_sums_in_float32_and_repeats(device, rng):
    """Every roi puts weight 1 on pixel (1, 1); a float16 running sum would stop at 2048."""
    rois = np.tile(f32([1, 1, 2, 2]), (4096, 1))
    ones = np.ones((4096, 1, 1, 1), np.float16)
    assert value_and_gradients(np.ones((4, 4, 1), np.float16), rois, ones)[1][1, 1, 0] == 4096
    arrays = np.ones((4, 4, 1), np.float32), rois, normal(rng, 4096, 1, 1, 1)
    assert len({np.asarray(value_and_gradients(*arrays)[1]).tobytes() for _ in range(10)}) == 1


def test_the_mixed_second_derivative(device):
    """On features x * y, one sample at the roi's centre is (x1 + x2 - 1) * (y1 + y2 - 1) / 4."""
    features = f32(np.outer(range(8), range(8)))[..., None]
    hessian = jax.hessian(lambda roi: jo.roi_align(features, roi[None], 1, sampling_ratio=1).sum())
    assert_close(hessian(f32([1.2, 2.1, 4.3, 5.6])), f32([[0, 1, 0, 1], [1, 0, 1, 0]] * 2) / 4)


def test_a_shared_map_is_never_copied(device, implementation, rng):
    features, rois = normal(rng, 64, 64, 32), regions(rng, 50, 1, height=64, width=64)
    pool = jax.vmap(lambda features, rois: jo.roi_align(features, rois, 2), (None, 0))
    for run in pool, jax.grad(lambda *args: (pool(*args) ** 2).sum(), (0, 1)):
        assert jax.jit(run).lower(features, rois).compile().memory_analysis().temp_size_in_bytes < features.nbytes


@pytest.mark.kernels
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_gradient_needs_no_more_scratch_than_the_output(device, rng, layout):
    features, rois = normal(rng, 32, 32, 32), regions(rng, 100, height=32, width=32)
    pooled = jo.roi_align(features, rois, 7, layout=layout)
    pull = jax.jit(lambda g, rois: jax.vjp(lambda x: jo.roi_align(x, rois, 7, layout=layout), features)[1](g))
    allowed = pooled.nbytes if layout == "NCHW" else 0
    assert pull.lower(pooled, rois).compile().memory_analysis().temp_size_in_bytes <= allowed + 1024


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"features": np.zeros((4, 4, 3), np.complex64)},
            TypeError,
            "features must have one of the dtypes float16, .*complex64",
        ),
        ({"features": np.zeros((4, 4))}, ValueError, r"features must have shape \(H, W, C\) to match rois \(2, 4\)"),
        ({"features": np.zeros((2, 4, 4, 3))}, ValueError, "features must .* pass image_index"),
        ({"image_index": [0, 0]}, ValueError, r"features must have shape \(B, H, W, C\)"),
        ({"features": np.zeros((1, 4, 4, 3)), "image_index": [0]}, ValueError, r"image_index must have shape \(2,\)"),
        ({"image_index": np.zeros(2)}, TypeError, "image_index must have an integer dtype"),
        ({"rois": np.zeros((2, 5))}, ValueError, r"rois must have shape \[..., R, 4\], got \(2, 5\). For torchvision"),
        ({"output_size": (1, 2, 3)}, ValueError, "output_size must be one integer or"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1, got 0"),
        ({"output_size": 5000}, ValueError, "the number of bins in output_size must be at most"),
        ({"sampling_ratio": 1.5}, TypeError, "sampling_ratio must be an integer"),
        ({"spatial_scale": (1, 2)}, ValueError, "spatial_scale must be a scalar"),
        ({"layout": "CHW"}, ValueError, "layout must be one of 'NHWC', 'NCHW', got 'CHW'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^roi_align: {message}"):
        jo.roi_align(**{"features": np.zeros((4, 4, 3)), "rois": np.zeros((2, 4)), "output_size": 2} | change)
