"""Inputs that the specs of the region ops share."""

import jax.numpy as jnp
import numpy as np

from tests.inputs import normal

MAP, ROIS = [[[1], [2]], [[3], [4]]], [[0, 0, 1, 1]]


def any_angle(rng, boxes):
    """Upright rois as rotated ones."""
    low, high, angle = boxes[..., :2], boxes[..., 2:], rng.uniform(-8, 8, (*boxes.shape[:-1], 1))
    return np.concatenate([(low + high) / 2, high - low, angle], -1).astype(boxes.dtype)


def two_maps(rng, dtype, size, channels, layout):
    shape = (2, size, size + 1, channels) if layout == "NHWC" else (2, channels, size, size + 1)
    return normal(rng, *shape, dtype=jnp.dtype(dtype))
