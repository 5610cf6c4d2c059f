from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import REGION_TOLERANCE, assert_close, assert_same, f32, normal, pyramid_regions, regions
from tests.op_spec import with_vjp
from tests.sampling.inputs import any_angle
from tests.sampling.roi_align import multiscale_oracle, oracle

pool = partial(jo.roi_align, rotated=True)


def check(rng, features, rois, size, layout="NHWC", for_rois=True, **options):
    """The values and both gradients."""
    tolerance = REGION_TOLERANCE[features.dtype.name]
    cotangent = normal(rng, len(rois), *size, features.shape[-1], dtype=features.dtype)
    axis = -3 if layout == "NCHW" else -1

    @jax.jit
    def run(features, rois, cotangent):
        def pooled(x, rois):
            return jnp.moveaxis(pool(jnp.moveaxis(x, -1, axis), rois, size, layout=layout, **options), axis, -1)

        values, pull = jax.vjp(pooled, features, rois)
        return values, *pull(cotangent)

    values, of_features, of_rois = run(features, rois, cotangent)
    options["rotated"] = True
    assert_close(values, oracle.roi_align(features, rois, size, **options), tolerance)
    assert_close(of_features, oracle.features_gradient(features.shape, cotangent, rois, **options), tolerance)
    if for_rois:
        assert_close(of_rois, oracle.rois_gradient(features, cotangent, rois, **options), 1e-4)


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (0, False), (2, True), (3, False)])
def test_values_and_gradients(device, implementation, rng, ratio, aligned):
    rois, index = any_angle(rng, regions(rng, 12, height=18, width=22)), rng.integers(-1, 3, 12)
    rois[0, 2:4], rois[1, 2] = (91, 71), -6.5
    options = {"sampling_ratio": ratio, "aligned": aligned, "image_index": index, "spatial_scale": 0.5}
    check(rng, normal(rng, 2, 9, 11, 3), rois, (2, 3), **options)


@pytest.mark.parametrize(
    ("dtype", "channels", "layout"),
    [
        ("float32", 264, "NHWC"),
        ("float32", 135, "NHWC"),
        ("float32", 20, "NCHW"),
        ("float32", 3, "NCHW"),
        ("float16", 40, "NHWC"),
        ("bfloat16", 7, "NHWC"),
        ("float64", 18, "NHWC"),
    ],
)
def test_dtypes_channels_and_layouts(device, rng, x64, dtype, channels, layout):
    rois = any_angle(rng, regions(rng, 5, height=40, width=21))
    check(rng, normal(rng, 40, 21, channels, dtype=jnp.dtype(dtype)), rois, (3, 2), layout)


def test_many_rois_and_many_bins(device, rng):
    features = normal(rng, 7, 9, 8)
    check(rng, features, any_angle(rng, regions(rng, 600, height=7, width=9)), (1, 2), for_rois=False, sampling_ratio=1)
    check(rng, features, any_angle(rng, regions(rng, 2, height=7, width=9)), (33, 40), for_rois=False)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 264), ("bfloat16", 35), ("float64", 8)])
def test_a_crowd_of_small_rois_among_scattered_ones(device, rng, x64, dtype, channels):
    """On the GPU, one launch sums the crowded patches, and another the rest."""
    rois = np.vstack([np.tile(f32([5, 4, 6.5, 5.5]), (70, 1)), regions(rng, 6, height=9, width=11)])
    features = normal(rng, 9, 11, channels, dtype=jnp.dtype(dtype))
    check(rng, features, any_angle(rng, rois), (7, 7), for_rois=False, sampling_ratio=2)


@given(st.integers(0, 2**32))
def test_the_gradient_for_the_features_is_the_transpose(seed):
    rng = np.random.default_rng(seed)
    features, cotangent = normal(rng, 37, 50, 2), normal(rng, 20, 3, 3, 2)
    rois = any_angle(rng, regions(rng, 20, height=37, width=50))
    rois[:10] = np.round(rois[:10] / [1, 1, 1, 1, np.pi / 2]) * [1, 1, 1, 1, np.pi / 2]
    values, pull = jax.vjp(lambda x: pool(x, rois, 3), features)
    assert np.vdot(values, cotangent) == pytest.approx(np.vdot(pull(cotangent)[0], features), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2, "aligned": False}])
def test_no_turn_is_the_upright_op_and_half_a_turn_flips_it(device, rng, options):
    features, boxes = normal(rng, 9, 11, 2), regions(rng, 20, height=9, width=11)
    boxes[:, 2:] += 1  # without `aligned`, a thinner roi grows about its centre and not from its corner
    rois, upright = jo.convert_boxes(boxes, "xyxy", "cxcywha"), jo.roi_align(features, boxes, (2, 3), **options)
    assert_close(pool(features, rois, (2, 3), **options), upright)
    assert_close(pool(features, rois.at[:, 4].set(np.pi), (2, 3), **options), upright[:, ::-1, ::-1])


def test_a_huge_roi_visits_only_the_map(device, implementation):
    """It has 2^40 samples, one for each pixel of its area. A point counts up to a pixel off the map."""
    values, gradient = with_vjp(lambda x: pool(x, f32([[5, 2, 2**20, 2**20, 0.7]]), 1))(
        np.ones((3, 300, 1), np.float32)
    )
    assert values.item() * 2**40 == pytest.approx(4 * 301, rel=0.02)
    assert gradient.sum() == pytest.approx(values.item() ** 2, rel=1e-4)


def test_void_rois_give_zeros_and_no_gradient(device, implementation, rng):
    rois = f32([np.where(np.arange(5) == i, x, [3, 3, 4, 2, 0.5]) for i in range(5) for x in (np.nan, np.inf, 3e38)])[
        :-1
    ]

    def total(features, rois, scale):
        return pool(features, rois, 2, spatial_scale=scale, sampling_ratio=2).sum()

    value, gradients = jax.value_and_grad(total, (0, 1, 2))(normal(rng, 6, 6, 2), rois, 2.0)
    assert not any(np.any(x) for x in (value, *gradients))


@pytest.mark.parametrize("aligned", [True, False])
def test_a_pyramid(device, implementation, rng, aligned):
    levels = [normal(rng, 16 // 2**i, 20 // 2**i, 4) for i in range(3)]
    rois, cotangent = any_angle(rng, pyramid_regions(rng, 24, extent=40, smallest=1)), normal(rng, 24, 2, 2, 4)
    rois[0, 2:4] = 3, 200  # under a pixel wide only on its own level
    options = {"spatial_scales": (0.5, 0.25, 0.125), "canonical_size": 8, "canonical_level": 2, "rotated": True}
    options["aligned"] = aligned
    values, pull = jax.vjp(partial(jo.multiscale_roi_align, output_size=2, **options), levels, rois)
    of_levels, of_rois = pull(cotangent)
    assert_close(values, multiscale_oracle.multiscale_roi_align(levels, rois, (2, 2), **options))
    assert_close(of_levels, multiscale_oracle.features_gradients(levels, cotangent, rois, **options))
    assert_close(of_rois, multiscale_oracle.rois_gradient(levels, cotangent, rois, **options), 1e-4)


def test_a_nan_pixel_reaches_only_the_bins_that_weigh_it(device, implementation):
    features = np.ones((4, 4, 1), np.float32)
    features[1, 2] = np.nan
    assert_same(pool(features, f32([[2, 2, 4, 4, 0]]), 4)[0], features)
