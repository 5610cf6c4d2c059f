"""Scenes in which thousands of boxes survive, so that the CPU arranges the candidates by position."""

import numpy as np
import pytest

import jax_ops as jo
from tests.detection.inputs import scattered_boxes
from tests.detection.nms import oracle
from tests.inputs import normal, spoil, turned

COUNT = 7000


@pytest.mark.parametrize(
    ("threshold", "options"),
    [
        (0.2, {}),
        (0.0, {"pixel_offset": True}),
        (0.2, {"labels": np.arange(COUNT) % 2 * 251}),
        (0.2, {"labels": np.arange(COUNT) % 3 // 2, "max_output": 5000}),
        (0.9, {"eta": 0.9999}),
    ],
    ids=["plain", "touching", "one-shelf", "two-shelves", "adaptive"],
)
def test_matches_greedy_loop(device, rng, threshold, options):
    boxes, scores = spoil(rng, scattered_boxes(rng, COUNT), 0.01), normal(rng, COUNT)
    expected = oracle.nms(boxes, scores, threshold, **options)
    assert 4096 < sum(i >= 0 for i in expected) < COUNT - 20
    assert jo.nms(boxes, scores, threshold, **options).indices.tolist() == expected


def test_rotated_boxes_match_the_matrix_of_their_overlaps(device, rng):
    boxes, scores = spoil(rng, turned(rng, scattered_boxes(rng, COUNT)), 0.01), normal(rng, COUNT)
    iou, kept = np.asarray(jo.box_iou(boxes, boxes, rotated=True)), []
    dropped = np.zeros(COUNT, bool)
    for i in np.argsort(-scores, kind="stable").tolist():
        if not dropped[i]:
            kept.append(i)
            dropped |= iou[i] > np.float32(0.2)
    found = jo.nms(boxes, scores, 0.2, rotated=True)
    assert 4096 < len(kept) < COUNT - 20
    assert found.indices[: found.count].tolist() == kept
