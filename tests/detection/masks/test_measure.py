"""`mask_iou` and `masks_to_boxes`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.masks import oracle
from tests.detection.masks.inputs import bitmaps
from tests.inputs import assert_same, f32


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_overlaps_and_boxes_match_the_oracle(seed, as_bytes):
    rng = np.random.default_rng(seed)
    a, b = bitmaps(rng, 2, 6, 7, 9)
    if as_bytes:
        a = a * rng.integers(1, 256, a.shape, np.uint8)
    expected = oracle.mask_iou(a, b)
    assert_same(jo.mask_iou(a, b), expected)
    assert_same(jo.mask_iou(a, b, all_pairs=False), expected.diagonal())
    assert_same(jo.masks_to_boxes(a, pixel_offset=as_bytes), f32([oracle.box_of(x, as_bytes) for x in a]))


def test_overlaps_and_boxes_are_those_of_pycocotools(device, rng):
    coco = pytest.importorskip("pycocotools.mask")
    a, b = bitmaps(rng, 12, 21, 17), bitmaps(rng, 9, 21, 17)
    encoded = [coco.encode(np.asfortranarray(x.transpose(1, 2, 0), np.uint8)) for x in (a, b)]
    assert_same(jo.mask_iou(a, b), f32(coco.iou(*encoded, [0] * len(b))))
    assert_same(jo.convert_boxes(jo.masks_to_boxes(a), "xyxy", "xywh"), f32(coco.toBbox(encoded[0])))


def test_counts_are_exact_past_16_bits_and_empty_masks_give_0(device):
    masks = np.ones((3, 300, 300), bool)
    masks[1, 0, 0] = masks[2] = False
    almost = np.float32(89_999) / np.float32(90_000)
    assert_same(jo.mask_iou(masks, masks), f32([[1, almost, 0], [almost, 1, 0], [0, 0, 0]]))


def test_counts_are_exact_past_24_bits(device):
    a = np.ones((1, 4100, 4100), bool)
    b = a.copy()
    b[0, 0, :6] = False
    assert_same(jo.mask_iou(a, b), f32([[np.float32(a.size - 6) / np.float32(a.size)]]))


def test_one_pixel_has_a_box_of_one_pixel_and_none_has_zeros(device):
    masks = np.zeros((2, 3, 4), bool)
    masks[0, 1, 2] = True
    assert jo.masks_to_boxes(masks).tolist() == [[2, 1, 3, 2], [0, 0, 0, 0]]
    assert jo.masks_to_boxes(masks, pixel_offset=True).tolist() == [[2, 1, 2, 1], [0, 0, 0, 0]]


def test_masks_without_pixels_are_empty(device):
    masks = np.ones((1, 0, 4), bool)
    assert (jo.masks_to_boxes(masks).tolist(), jo.mask_iou(masks, masks).tolist()) == ([[0, 0, 0, 0]], [[0]])


def test_errors_name_the_cause():
    masks = np.ones((2, 3, 4), bool)
    with pytest.raises(TypeError, match=r"^mask_iou: b must have dtype bool or uint8, got float32. .* b > 0\.5"):
        jo.mask_iou(masks, f32(masks))
    with pytest.raises(ValueError, match=r"^mask_iou: b must have shape \(2, 3, 4\) to match a"):
        jo.mask_iou(masks, masks.mT)
    with pytest.raises(ValueError, match=r"^masks_to_boxes: masks must have shape \[\.\.\., H, W\], got \(4,\)"):
        jo.masks_to_boxes(masks[0, 0])


def test_intersection_over_area(device, rng):
    a, b = rng.random((2, 3, 5, 7)) < 0.5
    a[0] = False
    expected = (a[:, None] & b).sum((2, 3)).astype(np.float32) / np.maximum(a.sum((1, 2)), 1).astype(np.float32)[
        :, None
    ]
    np.testing.assert_array_equal(jo.mask_iou(a, b, kind="ioa"), expected)
