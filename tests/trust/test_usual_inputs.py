"""Inputs as people pass them either work, or get a message that names the op and the cause."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.contract_table import CASES
from tests.inputs import assert_close, assert_same, conv_norm, normal, regions

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

POOLING = {
    "roi_align": lambda x, rois, **options: jo.roi_align(x, rois, 2, **options),
    "multiscale_roi_align": lambda x, rois, **options: jo.multiscale_roi_align(
        [x, x[::2, ::2]], rois, 2, spatial_scales=(1, 0.5), **options
    ),
}


def is_key(x):
    return x.dtype == np.uint32


@each_case
def test_lists_and_64_bit_numpy_arrays(case, rng):
    args = case.batch(rng)
    expected = case.call(*args)
    wide = {"f": np.float64, "c": np.complex128, "i": np.int64}
    assert_same(case.call(*(x.astype(wide.get(x.dtype.kind, x.dtype)) for x in args)), expected)
    assert_close(case.call(*(x if is_key(x) else x.tolist() for x in args)), expected)


@each_case
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_integers_in_place_of_floats(case, rng, dtype):
    """Boxes in whole pixels, and images. The values are small and positive, so that any dtype holds them."""
    args = [np.rint(abs(x) % 11 + 1) if x.dtype == np.float32 and x.ndim else x for x in case.batch(rng)]
    whole = [x.astype(dtype) if x.dtype == np.float32 and x.ndim else x for x in args]
    if case.op in ("row_conv", "resnet_unit"):
        with pytest.raises(TypeError, match=f"^{case.op}: x .*must have one of the dtypes float16, .*, got u?int"):
            case.call(*whole)
        return
    for got, expected in zip(*(jax.tree.leaves(case.call(*given)) for given in (whole, args)), strict=True):
        if got.dtype != expected.dtype:  # it only moves or adds numbers, which stay integers and may wrap
            expected = np.asarray(expected).astype(np.int64).astype(got.dtype)
        assert_close(got, expected)


@each_case
def test_text_for_numbers_and_floats_for_indices_masks_or_keys_are_named(case, rng):
    args = case.batch(rng)
    for i, x in enumerate(args):
        wrong = [np.full(x.shape, "1")] * (i == 0) + [x.real.astype(float)] * (x.dtype.kind in "iub")
        for value in wrong:
            with pytest.raises(TypeError, match=r"^\w+: [\w.\[\]]+ must .*, got (ndarray|float)"):
                case.call(*args[:i], value, *args[i + 1 :])


@pytest.mark.parametrize("pool", POOLING.values(), ids=POOLING)
def test_a_mask_is_pooled_as_zeros_and_ones(pool, rng):
    mask, rois = rng.random((6, 7, 1)) < 0.5, regions(rng, 3, height=6, width=7)
    assert_same(pool(mask, rois), pool(mask.astype(np.float32), rois))


def test_the_rois_of_a_uint8_image_have_gradients(rng):
    image, rois = rng.integers(256, size=(6, 7, 3), dtype=np.uint8), regions(rng, 3, height=6, width=7)
    slopes = jax.grad(lambda rois, image: jo.roi_align(image, rois, 2).sum())
    assert_same(slopes(rois, image), slopes(rois, image.astype(np.float32)))


@pytest.mark.parametrize("op", POOLING)
def test_torchvisions_call_is_told_all_that_differs(op):
    features, rois = np.zeros((2, 3, 8, 8)), np.zeros((5, 5))
    advice = rf"^{op}: rois must .* pass rois\[:, 1:\] and image_index=rois\[:, 0\].astype\(int\)\."
    with pytest.raises(ValueError, match=advice + " .*layout='NCHW'"):
        POOLING[op](features, rois)
    with pytest.raises(ValueError, match=advice + "(?! )"):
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


def test_channels_first_images_are_named_by_resnet_unit(rng):
    with pytest.raises(ValueError, match=r"^resnet_unit: .*Arrays are channels last"):
        jo.resnet_unit(normal(rng, 2, 3, 8, 8), conv_norm(rng, 3, 3, 3, 4), training=False)


def test_wide_integers_do_not_wrap_into_range(x64):
    wild = np.array([2**32 + 1, -(2**32) + 1, 1])
    assert jo.take_valid(np.array([5, 6]), wild).tolist() == [0, 0, 6]
    assert jo.sample_matches(jo.Matches(wild, wild, wild), key=None, num_samples=8).indices[:2].tolist() == [2, -1]
