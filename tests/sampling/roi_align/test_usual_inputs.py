"""Masks, images and torchvision's conventions either work in both pooling ops, or get a message that names the fix."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_same, regions

POOLING = {
    "roi_align": lambda x, rois, **options: jo.roi_align(x, rois, 2, **options),
    "multiscale_roi_align": lambda x, rois, **options: jo.multiscale_roi_align(
        [x, x[::2, ::2]], rois, 2, spatial_scales=(1, 0.5), **options
    ),
}


@pytest.mark.parametrize("pool", POOLING.values(), ids=POOLING)
def test_a_mask_is_pooled_as_zeros_and_ones(pool, rng):
    mask, rois = rng.random((6, 7, 1)) < 0.5, regions(rng, 3, height=6, width=7)
    assert_same(pool(mask, rois), pool(mask.astype(np.float32), rois))


def test_the_rois_of_a_uint8_image_have_gradients(rng):
    image, rois = rng.integers(256, size=(6, 7, 3), dtype=np.uint8), regions(rng, 3, height=6, width=7)
    gradient = jax.grad(lambda rois, image: jo.roi_align(image, rois, 2).sum())
    assert_same(gradient(rois, image), gradient(rois, image.astype(np.float32)))


@pytest.mark.parametrize("op", POOLING)
def test_torchvisions_call_is_told_all_that_differs(op):
    features, rois = np.zeros((2, 3, 8, 8)), np.zeros((5, 5))
    advice = rf"^{op}: rois must .* pass rois\[:, 1:\] and image_index=rois\[:, 0\].astype\(int\)\."
    with pytest.raises(ValueError, match=advice + " .*layout='NCHW'"):
        POOLING[op](features, rois)
    with pytest.raises(ValueError, match=advice + " If they are .* rotated=True"):
        POOLING[op](features, rois, layout="NCHW")


def test_torchvisions_list_of_each_images_rois_is_named():
    with pytest.raises(TypeError, match=r"^roi_align: rois must be an array, got a list .*pad them to the longest"):
        jo.roi_align(np.zeros((2, 8, 8, 3)), [np.zeros((2, 4)), np.zeros((3, 4))], 2)


@pytest.mark.parametrize(
    ("shapes", "layout", "ending"),
    [
        ([(3, 8, 8), (3, 4, 4)], "NHWC", "If the channels come first, pass layout='NCHW'."),
        ([(8, 8, 3), (4, 4, 3)], "NCHW", "If the channels come last, pass layout='NHWC'."),
        ([(8, 8, 3), (4, 4, 5)], "NHWC", "got (4, 4, 5)."),
    ],
)
def test_a_pyramid_in_the_other_layout_is_named(shapes, layout, ending):
    with pytest.raises(ValueError, match="channels to match the first level") as caught:
        jo.multiscale_roi_align([*map(np.zeros, shapes)], np.zeros((1, 4)), 2, spatial_scales=(1, 0.5), layout=layout)
    assert str(caught.value).endswith(ending)
