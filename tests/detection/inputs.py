"""Inputs that the specs of several detection ops share."""

import numpy as np

from tests.inputs import clustered_boxes, normal

BOXES, IMAGE = [[0, 0, 9, 9], [1, 0, 9, 9], [20, 20, 30, 30]], [2000, 2000]


def two_sets(rng, n, m):
    boxes = clustered_boxes(rng, n + m)
    return boxes[:n], boxes[n:]


def large_sets(rng):
    return clustered_boxes(rng, 7, 99), clustered_boxes(rng, 7, 99)


def head_arrays(rng, n, *classes):
    """Deltas, scores, anchors and an image size."""
    size = rng.uniform(200, 400, 2).astype(np.float32)
    return normal(rng, n, 4) / 4, normal(rng, n, *classes), clustered_boxes(rng, n), size


def scattered_boxes(rng, count):
    """Mostly apart, on whole pixels so that some just touch, and with a few that are very large."""
    corners = rng.integers(0, 25 * count**0.5, (count, 2))
    sides = (3 + 4 * rng.pareto(2, (count, 1))) * rng.uniform(0.7, 1.4, (count, 2))
    boxes = np.hstack([corners, corners + sides.round()])
    boxes[::10] = boxes[1::10] + rng.integers(2, size=boxes[1::10].shape)
    return boxes.astype(np.float32)
