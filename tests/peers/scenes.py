"""Inputs in the shape of a detector's outputs, and our results in a form that a peer can match."""

import numpy as np

from tests.inputs import clustered_boxes, f32, normal, regions

IMAGE_SIZES = f32([[300, 420], [380, 333]])  # `clustered_boxes` reach past both
WEIGHTS = (10.0, 8.0, 5.0, 4.0)


def distinct_scores(rng, *shape):
    """Inside (0, 1) and without ties, which each peer breaks in its own way."""
    size = np.prod(shape)
    return f32((rng.permutation(size) + rng.uniform(0.3, 0.7, size)) / size).reshape(shape)


def two_sets(rng, n):
    return np.split(clustered_boxes(rng, 2 * n), 2)


def labelled_boxes(rng, n):
    return clustered_boxes(rng, 8 * n), distinct_scores(rng, 8 * n), rng.integers(3, size=8 * n, dtype=np.int32)


def deltas(rng, *shape, weights=(1, 1, 1, 1)):
    """Mostly small, with some sizes beyond the usual clamp of log(1000 / 16) and some that shrink a box to a speck."""
    moves = 0.1 * normal(rng, *shape, 4)
    moves[..., 2:] += rng.choice([0, 4.5, -4], (*shape, 2), p=[0.84, 0.08, 0.08])
    return f32(moves * weights)


def head(rng, n, *classes, weights=(1, 1, 1, 1)):
    """Deltas, scores and anchors for two images, with the levels concatenated."""
    anchors = clustered_boxes(rng, n)
    return deltas(rng, 2, len(anchors), weights=weights), distinct_scores(rng, 2, len(anchors), *classes), anchors


def level_lengths(total):
    """Three levels, in the ratio 4 : 2 : 1."""
    return [total // 7 * share for share in (4, 2, 1)]


def levels(x, axis):
    ends = np.cumsum(level_lengths(x.shape[axis])).tolist()
    return [x[(slice(None),) * axis + (slice(a, b),)] for a, b in zip([0, *ends], ends, strict=False)]


def map_and_rois(rng, n):
    """Two maps at a quarter of the images' size, and rois that start with their image's index."""
    rois = np.hstack([rng.integers(2, size=(n, 1)), regions(rng, n, height=28, width=36)])
    return normal(rng, 2, 2, 7, 9), f32(rois)


def fields(result, names):
    return tuple(getattr(result, name) for name in names.split())
