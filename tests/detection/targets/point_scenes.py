"""Inputs for `task_aligned_assign`."""

import numpy as np

from tests.inputs import f32, turned

EXTENT = 100


def point_grid(n):
    """The first `n` points of a square grid, row by row."""
    side = max(int(np.ceil(np.sqrt(n))), 1)
    return f32((np.indices((side, side))[::-1].reshape(2, -1).T[:n] + 0.5) * EXTENT / side)


def point_scene(rng, n, truths, classes=3, sides=(10, 80)):
    """Scores, boxes, points, truths and labels for one image. Each point predicts a box of about a truth's size."""
    points = point_grid(n)
    centre, half = rng.uniform(0, EXTENT, (truths, 2)), rng.uniform(*sides, (truths, 2)) / 2
    boxes = np.tile(points, 2) + rng.uniform(*sides, (n, 4)) / 2 * [-1, -1, 1, 1]
    labels = rng.integers(max(classes, 1), size=truths, dtype=np.int32)
    return f32(rng.random((n, classes))), f32(boxes), points, f32(np.hstack([centre - half, centre + half])), labels


def turned_scene(rng, scene):
    with np.errstate(all="ignore"):
        return [turned(rng, x) if i in (1, 3) else x for i, x in enumerate(scene)]


def stacked(scenes):
    return [np.stack(column) for column in zip(*scenes, strict=True)]
