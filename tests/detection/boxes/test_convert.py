import numpy as np
import pytest

import jax_ops as jo
from tests.detection.boxes.rotated_oracle import corners, overlap
from tests.inputs import assert_close, assert_same, rotated_clusters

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


ROTATED = {
    "cxcywha": [10, 20, 10, 5, np.arctan2(3, 4)],
    "cxcywhr": [10, 20, 10, 5, -np.degrees(np.arctan2(3, 4))],
    "xyxyxyxy": [7.5, 15, 15.5, 21, 12.5, 25, 4.5, 19],
}


@pytest.mark.parametrize("source", ROTATED)
def test_rotated_formats(device, source):
    for target, expected in (ROTATED | {"xyxy": [4.5, 15, 15.5, 25], "xywh": [4.5, 15, 11, 10]}).items():
        assert_close(jo.convert_boxes(ROTATED[source], source, target), np.float32(expected), 1e-6)


def test_an_upright_box_has_the_angle_0(device):
    assert_same(jo.convert_boxes([10, 20, 31, 60], "xyxy", "cxcywha"), np.float32([20.5, 40, 21, 40, 0]))
    assert_same(jo.convert_boxes([1, 2, 3, 4], "xyxy", "xyxyxyxy"), np.float32([1, 2, 3, 2, 3, 4, 1, 4]))


def test_corners_come_back_as_the_box(device, rng):
    boxes = rotated_clusters(rng, 500)
    boxes[:, 4] = rng.uniform(-3.1, 3.1, 500)
    points = jo.convert_boxes(boxes, "cxcywha", "xyxyxyxy")
    assert_close(np.asarray(points).view(np.complex64), np.array([*map(corners, boxes)]), 1e-6)
    np.testing.assert_allclose(jo.convert_boxes(points, "xyxyxyxy", "cxcywha"), boxes, atol=3e-4)


def test_any_four_points_get_the_smallest_rectangle_around_them(device, rng):
    points = np.float32(rng.uniform(0, 10, (200, 8)))
    points[0], points[1, 2:4], points[2] = 3, points[1, :2], [0, 0, 1, 1, 2, 2, 3, 3]
    x, y, w, h, t = np.asarray(jo.convert_boxes(points, "xyxyxyxy", "cxcywha")).T[..., None]
    points = points.view(np.complex64)
    local = (points - (x + 1j * y)) * np.exp(-1j * t)
    assert (abs(local.real) <= w / 2 + 1e-5).all() and (abs(local.imag) <= h / 2 + 1e-5).all()
    first_side = local[:, 1] - local[:, 0]
    assert (first_side.real >= abs(first_side.imag) - 1e-5).all()
    tried = points[:, None] * np.exp(1j * np.linspace(0, np.pi / 2, 500))[:, None]
    assert ((w * h)[:, 0] <= (np.ptp(tried.real, -1) * np.ptp(tried.imag, -1)).min(1) + 1e-4).all()


@pytest.mark.parametrize("start", [-np.pi / 2, -np.pi / 4, 0.0])
def test_angle_start_gives_the_same_box_with_its_long_side_first(device, rng, start):
    boxes = rotated_clusters(rng, 200)
    boxes[:50, 4] = np.float32(start) + np.float32(np.pi / 2) * rng.integers(-4, 5, 50) + rng.choice([-1e-8, 0], 50)
    found = np.asarray(jo.convert_boxes(boxes, "cxcywha", "cxcywha", angle_start=start))
    assert (found[:, 2] >= found[:, 3]).all()
    assert ((found[:, 4] >= np.float32(start)) & (found[:, 4] < np.float32(start) + np.float32(np.pi))).all()
    np.testing.assert_allclose(overlap(found, boxes), 1, atol=1e-5)
    with pytest.raises(ValueError, match="target must be 'cxcywha' if there is an angle_start"):
        jo.convert_boxes(boxes, "cxcywha", "xyxy", angle_start=start)
