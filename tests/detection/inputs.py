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


def large_scene(rng, count, dtype):
    """Boxes of many sizes, a few of them void, and their scores. In a row of 2,000, each box frees the next but one."""
    sides = np.exp(rng.normal(2.5, 1, (count, 1)) + rng.normal(0, 0.3, (count, 2)))
    corners = rng.uniform(0, 20 * count**0.5, (count, 2))
    boxes, scores = np.concatenate([corners, corners + sides], 1), rng.uniform(size=count)
    boxes[:2000], scores[:2000] = np.arange(2000)[:, None] * [2, 0, 2, 0] + [0, -9, 4, -5], np.linspace(0.9, 0.1, 2000)
    boxes[2000:2009, 0], boxes[2009:2019, 2], boxes[2019] = np.nan, -np.inf, [1e9, 1e9, 2e9, 2e9]
    return boxes.astype(dtype), scores.astype(dtype)
