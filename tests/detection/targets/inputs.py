"""Inputs that the specs of matching and of target assignment share."""

from tests.detection.inputs import BOXES
from tests.inputs import anchor_grid, ground_truth, normal

MATCH = {"gt_boxes": BOXES[:1], "positive_iou": 1, "negative_iou": 0}


def scene(rng, n):
    """Anchors, and three ground truths near them."""
    anchors = anchor_grid(n, extent=60) + normal(rng, n, 4)
    return anchors, ground_truth(rng, anchors, 3) + normal(rng, 3, 4)


def large_scene(rng, n):
    return anchor_grid(n), ground_truth(rng, anchor_grid(n), 7, 3)
