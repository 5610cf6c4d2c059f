"""Rotated boxes against Shapely's polygons, and against the conventions of torchvision and OpenCV."""

import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, f32, rotated_clusters

pytestmark = pytest.mark.peers


@pytest.fixture
def boxes(rng):
    boxes = rotated_clusters(rng, 120, per_object=40)
    boxes[:, 4] = rng.uniform(-3, 3, 120)
    return boxes


def test_overlaps_are_those_of_shapely(device, boxes):
    import shapely
    from shapely.affinity import rotate

    upright = (shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h, _ in boxes.tolist())
    polygons = np.array(
        [rotate(box, angle, use_radians=True) for box, angle in zip(upright, boxes[:, 4].tolist(), strict=True)]
    )
    shared, areas = shapely.area(shapely.intersection(polygons[:, None], polygons)), shapely.area(polygons)
    assert_close(jo.box_iou(boxes, boxes, rotated=True), shared / (areas[:, None] + areas - shared), 3e-6)
    assert_close(jo.box_iou(boxes, boxes, kind="ioa", rotated=True), shared / areas[:, None], 3e-6)


def test_the_rectangle_around_four_points_is_as_small_as_shapelys(device, rng):
    import shapely

    points = f32(rng.uniform(0, 100, (200, 8)))
    expected = shapely.area(shapely.oriented_envelope(shapely.multipoints(points.reshape(-1, 4, 2))))
    assert_close(jo.convert_boxes(points, "xyxyxyxy", "cxcywha")[:, 2:4].prod(-1), expected)


def test_formats_and_overlaps_are_those_of_torchvision(device, boxes):
    import torch
    from torchvision.ops import box_convert, box_iou

    theirs = torch.tensor(np.asarray(jo.convert_boxes(boxes, "cxcywha", "cxcywhr")))
    assert_close(jo.convert_boxes(boxes, "cxcywha", "xyxyxyxy"), box_convert(theirs, "cxcywhr", "xyxyxyxy").numpy())
    expected = box_iou(theirs[:60], theirs[60:], fmt="cxcywhr").numpy()
    assert_close(jo.box_iou(boxes[:60], boxes[60:], rotated=True), expected, 1e-4)


def test_opencvs_angle_is_ours_in_degrees(device, boxes):
    import cv2

    theirs = np.stack([cv2.boxPoints(((x, y), (w, h), np.degrees(t))) for x, y, w, h, t in boxes.tolist()])
    assert_close(jo.convert_boxes(boxes, "cxcywha", "xyxyxyxy"), np.roll(theirs, -1, 1).reshape(-1, 8))
