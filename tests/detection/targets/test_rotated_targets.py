import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.targets import oracle
from tests.detection.targets.point_scenes import point_scene, stacked, turned_scene
from tests.detection.targets.test_task_aligned import check
from tests.inputs import anchor_grid, assert_close, assert_same, f32, ground_truth, turned


@pytest.mark.parametrize(("n", "truths", "dtype"), [(1, 1, np.float32), (700, 9, np.float32), (130, 35, np.float64)])
def test_matching_agrees_with_clipped_polygons(device, implementation, rng, x64, n, truths, dtype):
    anchors = turned(rng, anchor_grid(n)).astype(dtype)
    gt_boxes = turned(rng, ground_truth(rng, anchor_grid(n), 2, truths, dtype=dtype))
    anchors[5::50, 2], gt_boxes[:, 3::7, 4] = 0, np.nan
    valid, gt_valid = rng.random(n) < 0.9, rng.random((2, truths)) < 0.8
    got = jax.device_get(jo.match_boxes(anchors, gt_boxes, valid=valid, gt_valid=gt_valid, rotated=True))
    for i in range(2):
        expected = oracle.match_boxes(anchors, gt_boxes[i], valid=valid, gt_valid=gt_valid[i])
        assert_close({name: x[i] for name, x in vars(got).items()}, expected)


def test_matching_finds_every_overlap_that_box_iou_does(device, rng):
    """Thin boxes far from the origin, where rounding could shrink their bounds to nothing."""
    boxes = f32(np.hstack([1e6 + rng.random((400, 2)), 10 ** rng.uniform(-4, 0, (400, 2)), rng.normal(0, 2, (400, 1))]))
    boxes[::2, 4] = 0
    anchors, truths = boxes[:360].reshape(-1, 2, 5), boxes[360:]
    assert_same(jo.match_boxes(anchors, truths, rotated=True).iou, jo.box_iou(anchors, truths, rotated=True).max(-1))


@pytest.mark.parametrize("options", [{}, {"kind": "iou", "min_size": 30.0, "final_top_k": 4}], ids=["probiou", "iou"])
def test_task_aligned_assignment(device, implementation, rng, options):
    scenes = stacked(turned_scene(rng, point_scene(rng, 200, 6)) for _ in range(3))
    scenes[1][0, ::5, 3], scenes[1][1, ::5, 4], scenes[3][2, 0, 2] = 0, np.nan, -1
    assert (check(*scenes, rotated=True, tolerance=1e-4, **options).matched >= 0).any(1).all()


def test_a_rotated_truth_holds_the_points_on_its_outline(device, implementation):
    truth, points = f32([[0, 0, 8, 4, 0]]), f32([[4, 2], [4.001, 0], [-4, 0], [0, 2.001]])
    found = jo.task_aligned_assign(np.ones((4, 1)), np.tile(truth, (4, 1)), points, truth, [0], rotated=True)
    assert found.matched.tolist() == [0, -1, 0, -1]


def test_an_upright_kind_is_refused(rng):
    with pytest.raises(
        ValueError, match=r"^task_aligned_assign: kind must be one of 'iou', 'probiou' for rotated boxes"
    ):
        jo.task_aligned_assign(*turned_scene(rng, point_scene(rng, 4, 2)), kind="ciou", rotated=True)
