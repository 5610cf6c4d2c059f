from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import jax_ops as jo
from tests.inputs import REGION_TOLERANCE, assert_close, assert_same, f32, normal, pyramid_regions
from tests.sampling.roi_align import multiscale_oracle as oracle

nan, inf = np.nan, np.inf
SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
SIZES = [(15, 17), (8, 9), (4, 5), (2, 3)]  # of a 60 x 68 image, rounded up
SMALL = {"spatial_scales": SCALES, "canonical_size": 24}  # the levels change at sides of 12, 24 and 48


def maps(rng, channels, sizes=SIZES, images=(), dtype="float32"):
    return [normal(rng, *images, *size, channels, dtype=jnp.dtype(dtype)) for size in sizes]


def small_regions(rng, *shape, dtype=np.float32):
    return pyramid_regions(rng, *shape, extent=72, smallest=6, dtype=dtype)


@partial(jax.jit, static_argnames=["layout", "sampling_ratio", "aligned", *SMALL, "canonical_level"])
def value_and_gradients(features, rois, cotangent, layout="NHWC", **options):
    """Arrays come and go channels last."""
    axis = -1 if layout == "NHWC" else -3

    def pool(features, rois):
        features = [jnp.moveaxis(x, -1, axis) for x in features]
        pooled = jo.multiscale_roi_align(features, rois, cotangent.shape[-3:-1], layout=layout, **options)
        return jnp.moveaxis(pooled, axis, -1)

    value, pull = jax.vjp(pool, features, rois)
    return value, *pull(cotangent)


def check(rng, features, rois, output_size=(3, 2), layout="NHWC", edges=True, **options):
    options, dtype = SMALL | options, features[0].dtype
    cotangent = normal(rng, len(rois), *output_size, features[0].shape[-1], dtype=dtype)
    value, for_features, for_rois = value_and_gradients(features, rois, cotangent, layout, **options)
    tolerance = REGION_TOLERANCE[dtype.name]
    assert {x.dtype for x in (value, *for_features)} == {dtype}
    assert_close(value, oracle.multiscale_roi_align(features, rois, output_size, **options), tolerance)
    assert_close(for_features, oracle.features_gradients(features, cotangent, rois, **options), tolerance)
    if edges:
        assert_close(for_rois, oracle.rois_gradient(features, cotangent, rois, **options), 2e-5)
    return jax.device_get(for_features)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("dtype", "channels"), [("float16", 40), ("bfloat16", 87), ("float32", 1), ("float32", 264), ("float64", 3)]
)
def test_dtypes_layouts_and_channels(device, rng, x64, dtype, channels, layout):
    gradients = check(rng, maps(rng, channels, dtype=dtype), small_regions(rng, 24, dtype=float), layout=layout)
    assert all(x.any() for x in gradients)


@pytest.mark.parametrize(
    ("sampling_ratio", "aligned", "layout"), [(0, False, "NHWC"), (2, True, "NHWC"), (2, False, "NCHW")]
)
def test_options_on_a_stack_of_images(device, rng, sampling_ratio, aligned, layout):
    rois = small_regions(rng, 30)
    rois[:4], rois[4:8] = rois[:4, [2, 3, 0, 1]], rois[4:8, [2, 1, 0, 3]]  # inverted twice, with an area, and once
    options = {"sampling_ratio": sampling_ratio, "aligned": aligned, "image_index": rng.integers(-1, 4, 30)}
    check(rng, maps(rng, 8, images=[3]), rois, layout=layout, **options)


@pytest.mark.parametrize(
    "sizes",
    [
        [(15, 17)],
        [(3, 20), (9, 2), (9, 2), (12, 13)],
        [(15, 17), (0, 9), (4, 0), (2, 3)],
        [(0, 0), (8, 9)],
        [(0, 3), (2, 0)],
    ],
    ids=str,
)
def test_levels_of_any_size(device, rng, sizes):
    check(rng, maps(rng, 8, sizes), small_regions(rng, 24), spatial_scales=SCALES[: len(sizes)])


@pytest.mark.parametrize(("channels", "layout"), [(3, "NHWC"), (24, "NHWC"), (5, "NCHW")])
def test_eight_levels_from_many_tiles_to_one_pixel(device, rng, x64, channels, layout):
    features = maps(rng, channels, [(-(-128 // 2**k), -(-131 // 2**k)) for k in range(8)], images=[2], dtype=float)
    rois = pyramid_regions(rng, 60, extent=130, smallest=0.3, dtype=float)
    options = {"spatial_scales": tuple(0.5**k for k in range(8)), "canonical_size": 7, "sampling_ratio": 1}
    assert all(x.any() for x in check(rng, features, rois, layout=layout, image_index=np.arange(60) % 2, **options))


def test_levels_of_different_dtypes_are_promoted(device, rng):
    features = maps(rng, 8, SIZES[:2], dtype="bfloat16") + maps(rng, 8, SIZES[2:])
    pool = partial(jo.multiscale_roi_align, rois=small_regions(rng, 24), output_size=2, **SMALL)
    assert_same(pool(features), pool([f32(x) for x in features]))


def test_levels_that_no_roi_reads_get_zeros(device, rng):
    features, rois = maps(rng, 32), f32(rng.uniform(0, 3, (1500, 4)) + np.array([10, 10, 40, 40]))
    for level in 0, 1, 3:
        features[level][:] = nan
    gradients = check(rng, features, rois, (1, 2), edges=False, sampling_ratio=1)
    assert [x.any() for x in gradients] == [False, False, True, False]


@given(seed=st.integers(0, 2**32 - 1))
def test_regions_on_a_lattice(device, seed):
    """Sides are multiples of 6, so areas land right on the limits between levels, and on 0."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(-12, 60, (8, 2))
    rois = f32(np.hstack([corners, corners + rng.choice([-12, 0, 6, 12, 24, 48, 96], (8, 2))]))
    check(rng, maps(rng, 2), rois, (2, 2), edges=False, sampling_ratio=2)


def levels_read(sizes, dtype="float32", spatial_scales=SCALES, **options):
    """Each level holds its own number, and the rois are centred on the origin."""
    features = [np.full((2, 2, 1), level + 1, dtype) for level in range(len(spatial_scales))]
    rois = np.hstack([np.negative(sizes), sizes]).astype(dtype) / 2
    options |= {"spatial_scales": spatial_scales}
    pooled = jo.multiscale_roi_align(features, rois, 1, sampling_ratio=1, **options)
    levels = (np.asarray(pooled).ravel() - 1).tolist()
    assert levels == [oracle.level_of(roi, **options) for roi in rois]
    return levels


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_limits_between_levels(device, implementation, x64, dtype):
    """The 1e-6 added to the logarithm lowers each limit by 1.39e-6 of its area."""
    sizes = [(side, side * (1 - short)) for side in (112, 224, 448) for short in (0, 1.1e-6, 1.7e-6)]
    assert levels_read(sizes, dtype) == [1, 1, 0, 2, 2, 1, 3, 3, 2]
    sizes = [(0, 0), (0, 900), (-900, 900), (-300, -300), (1e-30, 1e-30), (1, 1), (7, 7168), (900, 900), (1e7, 1e7)]
    assert levels_read(sizes, dtype) == [0, 0, 0, 2, 0, 0, 2, 3, 3]


def test_the_canonical_box_and_the_finest_scale_move_the_limits(device):
    sizes = [(side, side) for side in (60, 120, 240, 480)]
    assert levels_read(sizes, canonical_level=3) == [0, 0, 1, 2]
    assert levels_read(sizes, canonical_size=100.5) == [1, 2, 3, 3]
    assert levels_read(sizes, spatial_scales=(1 / 8, 1 / 16, 1 / 32)) == [0, 0, 1, 2]
    assert levels_read(sizes, spatial_scales=(2, 1, 0.5), canonical_level=0) == [0, 0, 1, 2]
    assert levels_read(sizes, spatial_scales=(0.2, 0.1, 0.05)) == [0, 1, 2, 2]
    assert levels_read(sizes, spatial_scales=(0.16, 0.08, 0.04)) == [0, 0, 1, 2]


def test_void_regions_give_and_get_nothing(device, rng):
    rois = f32([[nan, 0, 9, 9], [-inf, 0, inf, 9], [-3e38, -3e38, 3e38, 3e38], [-4e7, -4e7, 4e7, 4e7]])
    rois = np.vstack([rois, [[-5e6, 9, 5e6, 9]], small_regions(rng, 3)], dtype=np.float32)  # no area, so scaled by 1/4
    features, cotangent = maps(rng, 8, images=[1]), normal(rng, 8, 1, 1, 8)
    cotangent[:7] = nan
    options = SMALL | {"sampling_ratio": 1, "image_index": np.array([0, 0, 0, 0, 0, -1, 1, 0])}
    value, for_features, for_rois = jax.device_get(value_and_gradients(features, rois, cotangent, **options))
    assert not value[:7].any()
    assert not for_rois[:7].any()
    assert_close(for_features, oracle.features_gradients(features, cotangent, rois, **options))


def test_gradients_to_second_order(device, rng, x64):
    pool = jax.jit(partial(jo.multiscale_roi_align, output_size=2, **SMALL))
    args = maps(rng, 2, dtype=float), small_regions(rng, 16, dtype=float)
    check_grads(pool, args, order=2, modes=["fwd", "rev"], eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("chosen", [[0], [1, 3], []], ids=str)
def test_only_some_levels_are_differentiated(device, rng, chosen):
    features, rois, cotangent = maps(rng, 8), small_regions(rng, 24), normal(rng, 24, 3, 2, 8)
    some = {level: features[level] for level in chosen}

    def pool(some, rois):
        return jo.multiscale_roi_align([some.get(i, x) for i, x in enumerate(features)], rois, (3, 2), **SMALL)

    @jax.jit
    def derivatives(some, rois):
        return jax.vjp(pool, some, rois)[1](cotangent), jax.jvp(partial(pool, rois=rois), [some], [some])[1]

    gradients, tangent = derivatives(some, rois)
    _, for_features, for_rois = value_and_gradients(features, rois, cotangent, **SMALL)
    assert_close(gradients, ({level: for_features[level] for level in chosen}, for_rois))
    alone = [x * (i in chosen) for i, x in enumerate(features)]
    assert_close(tangent, oracle.multiscale_roi_align(alone, rois, (3, 2), **SMALL))


@pytest.mark.kernels
def test_the_gradient_sums_in_float32_and_repeats(device, rng):
    """Half of the rois put weight 1 on a pixel of level 0, and half on one of level 2."""
    rois = np.tile(f32([[4, 4, 8, 8], [8, 8, 40, 40]]), (4096, 1))
    run = partial(value_and_gradients, maps(rng, 1, dtype="float16"), rois, sampling_ratio=1, **SMALL)
    assert [x[1, 1, 0] for x in jax.device_get(run(np.ones((8192, 1, 1, 1), np.float16))[1])] == [4096, 0, 4096, 0]
    arrays = maps(rng, 32), small_regions(rng, 2000), normal(rng, 2000, 3, 2, 32)
    first = value_and_gradients(*arrays, **SMALL)
    for _ in range(5):
        assert_same(value_and_gradients(*arrays, **SMALL), first)


@pytest.mark.parametrize("axes", [[None] * 4, [0, None, None, 0]], ids=["all", "some"])
def test_levels_shared_under_vmap(device, rng, axes):
    features = [x if axis == 0 else x[0] for x, axis in zip(maps(rng, 8, images=[3]), axes, strict=True)]
    rois, cotangent = small_regions(rng, 3, 12), normal(rng, 3, 12, 2, 2, 8)
    pool = jax.vmap(partial(jo.multiscale_roi_align, output_size=2, **SMALL), (axes, 0))

    def copied(features, rois):
        copies = [jnp.broadcast_to(x, (3, *x.shape[-3:])) for x in features]
        return jo.multiscale_roi_align(copies, rois, 2, **SMALL)

    def run(f):
        return jax.jit(lambda *args: (f(*args), jax.vjp(f, *args)[1](cotangent)))(features, rois)

    assert_close(run(pool), run(copied))


def test_a_shared_level_and_an_empty_one_among_batched_ones(device, implementation, rng):
    sizes, rois = [(15, 17), (8, 9), (0, 5), (2, 3)], small_regions(rng, 2, 24)
    *batched, shared = maps(rng, 2, sizes, images=[2])
    cotangent, options = normal(rng, 2, 24, 3, 2, 2), SMALL | {"sampling_ratio": 1}
    pool = jax.vmap(partial(jo.multiscale_roi_align, output_size=(3, 2), **options), ([0, 0, 0, None], 0))
    value, pull = jax.vjp(lambda features: pool(features, rois), [*batched, shared[0]])

    items = [[*(x[i] for x in batched), shared[0]] for i in range(2)]
    values = [oracle.multiscale_roi_align(items[i], rois[i], (3, 2), **options) for i in range(2)]
    gradients = [oracle.features_gradients(items[i], cotangent[i], rois[i], **options) for i in range(2)]
    *own, of_shared = map(np.stack, zip(*gradients, strict=True))
    assert of_shared.any((1, 2, 3)).all()
    assert_close((value, *pull(cotangent)), (np.stack(values), [*own, of_shared.sum(0)]))


def test_shared_levels_are_never_copied(device, implementation, rng):
    """The plain form's gradient sums all levels in one list of pixels, and then cuts that up."""
    features, rois = maps(rng, 32, [(64, 64), (32, 32)]), small_regions(rng, 50, 1)
    pool = jax.vmap(partial(jo.multiscale_roi_align, output_size=2, spatial_scales=(1, 0.5)), (None, 0))
    gradient, least = jax.grad(lambda *args: (pool(*args) ** 2).sum(), (0, 1)), features[1].nbytes
    for run, allowed in (pool, least), (gradient, 2 * features[0].nbytes if implementation == "xla" else least):
        assert jax.jit(run).lower(features, rois).compile().memory_analysis().temp_size_in_bytes < allowed


def zeros(*shapes):
    return [np.zeros(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": []}, ValueError, "features must .*levels, got 0"),
        (
            {"features": zeros((2, 2, 3)) * 9, "spatial_scales": [0.5**k for k in range(9)]},
            ValueError,
            "features must .*8 levels, got 9",
        ),
        ({"features": zeros((4, 4, 3), (2, 2, 5))}, ValueError, r"features\[1\] must .* got .*5"),
        ({"features": zeros((4, 4, 3), (2, 2))}, ValueError, r"features\[1\] must have shape .* got \(2, 2\)"),
        ({"features": [np.zeros((4, 4, 3), np.complex64)] * 2}, TypeError, "features.* must .*complex64"),
        ({"features": zeros((2, 4, 4, 3), (1, 2, 2, 3)), "image_index": [0, 0]}, ValueError, r"features\[1\] must"),
        ({"image_index": np.zeros(2)}, TypeError, "image_index must have an integer dtype"),
        ({"rois": np.zeros((2, 5))}, ValueError, r"rois must have shape \[..., R, 4\], got \(2, 5\)"),
        ({"spatial_scales": (1, 0.5, 0.25)}, ValueError, "spatial_scales must"),
        ({"spatial_scales": (1, 0.25)}, ValueError, "spatial_scales must .*hal"),
        ({"spatial_scales": (4, 8)}, ValueError, "spatial_scales must .*hal"),
        ({"spatial_scales": (0, 0)}, ValueError, "spatial_scales must"),
        ({"canonical_size": 0}, ValueError, "canonical_size must"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1, got 0"),
        ({"layout": "CHW"}, ValueError, "layout must be one of 'NHWC', 'NCHW', got 'CHW'"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"features": zeros((4, 4, 3), (2, 2, 3)), "rois": np.zeros((2, 4)), "spatial_scales": (1, 0.5)}
    with pytest.raises(error, match=f"^multiscale_roi_align: {message}"):
        jo.multiscale_roi_align(**good | {"output_size": 2} | change)


def test_traced_scales_are_refused():
    with pytest.raises(TypeError, match=r"^multiscale_roi_align: spatial_scales must be static"):
        jax.jit(lambda s: jo.multiscale_roi_align(zeros((4, 4, 3)), np.zeros((2, 4)), 2, spatial_scales=[s]))(1.0)
