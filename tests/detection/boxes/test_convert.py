import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_same

ONE_BOX = {"xyxy": [10, 20, 31, 60], "yxyx": [20, 10, 60, 31], "xywh": [10, 20, 21, 40], "cxcywh": [20.5, 40, 21, 40]}


@pytest.mark.parametrize("source", ONE_BOX)
@pytest.mark.parametrize("target", ONE_BOX)
def test_every_pair_of_formats(device, source, target):
    assert_same(jo.convert_boxes(ONE_BOX[source], source, target), np.float32(ONE_BOX[target]))


def test_a_small_size_far_from_the_origin_is_copied(device):
    assert_same(jo.convert_boxes([1e8, 1e8, 0.25, 0.5], "xywh", "cxcywh")[2:], np.float32([0.25, 0.5]))


def test_narrow_boxes_are_promoted(device):
    assert_same(jo.convert_boxes(np.uint8([200, 0, 100, 1]), "xywh", "xyxy"), np.float32([200, 0, 300, 1]))
    assert_same(jo.convert_boxes(np.float16([2048, 0, 1, 1]), "xywh", "xyxy"), np.float32([2048, 0, 2049, 1]))


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"^convert_boxes: target must be one of 'xyxy', .* got 'coco'"):
        jo.convert_boxes([0, 0, 1, 1], "xyxy", "coco")
