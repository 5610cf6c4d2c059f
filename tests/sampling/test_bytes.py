"""Maps of bools and uint8 are read in place, and give what their float32 copies give."""

import re

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, f32, regions, unaligned
from tests.sampling.inputs import any_angle


def pyramid(x, rois, layout):
    return jo.multiscale_roi_align([x, x], rois, 2, spatial_scales=(1, 0.5), canonical_size=32, layout=layout)


CALLS = {
    "roi_align": lambda x, rois, layout: jo.roi_align(x, rois, (2, 3), layout=layout),
    "rotated": lambda x, rois, layout: jo.roi_align(x, rois, (2, 3), layout=layout, rotated=True),
    "multiscale_roi_align": pyramid,
    "grid_sample": lambda x, rois, layout: jo.grid_sample(x, rois[:, :2], coordinates="pixel", layout=layout),
}


def inputs(rng, name, dtype, channels, layout):
    image = rng.integers(2 if dtype is bool else 256, size=(9, 20, channels)).astype(dtype)
    rois = regions(rng, 11, height=9, width=20)
    return np.moveaxis(image, -1, 0) if layout == "NCHW" else image, any_angle(rng, rois) if name == "rotated" else rois


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("dtype", "channels", "layout"),
    [(bool, 1, "NHWC"), (np.uint8, 3, "NHWC"), (np.uint8, 140, "NHWC"), (np.uint8, 3, "NCHW"), (bool, 17, "NCHW")],
)
def test_values(device, rng, name, dtype, channels, layout):
    image, rois = inputs(rng, name, dtype, channels, layout)
    buffer, view = unaligned(image)
    expected = CALLS[name](f32(image), rois, layout)
    for got in CALLS[name](image, rois, layout), jax.jit(lambda x: CALLS[name](view(x), rois, layout))(buffer):
        assert got.dtype == np.float32
        assert_close(got, expected, 1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_and_no_copy(device, implementation, rng, name):
    image, rois = inputs(rng, name, np.uint8, 3, "NHWC")
    run = jax.jit(jax.value_and_grad(lambda rois, x: (CALLS[name](x, rois, "NHWC") ** 2).sum()))
    assert_close(run(rois, image), run(rois, f32(image)))
    text = jax.jit(CALLS[name], static_argnums=2).lower(image, rois, "NHWC").as_text()
    assert not re.search(r"[<x](9x20|180)x(1x)?3xf32", text)
