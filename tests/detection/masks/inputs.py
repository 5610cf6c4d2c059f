"""Random masks and heads."""

import numpy as np

from tests.inputs import normal, regions


def bitmaps(rng, *shape):
    """Each mask has its own density, so some are empty or nearly full."""
    return rng.random(shape) < rng.choice([0, 0.02, 0.5, 0.95], (*shape[:-2], 1, 1))


def pasted(rng, *shape, cells, image):
    """Probabilities and boxes."""
    return rng.random((*shape, *cells), np.float32), regions(rng, *shape, height=image[0], width=image[1])


def assembled(rng, *shape, cells, channels, image):
    """Prototypes, coefficients and boxes."""
    boxes = regions(rng, *shape, height=image[0], width=image[1])
    return normal(rng, *shape[:-1], *cells, channels), normal(rng, *shape, channels), boxes


def cropped(rng, *shape, masks, image):
    """Masks, rois and matches, of which some are out of range."""
    rois = regions(rng, *shape, height=image[0], width=image[1])
    return rng.random((*shape[:-1], masks, *image)) < 0.5, rois, rng.integers(-1, masks + 1, shape, dtype=np.int32)
