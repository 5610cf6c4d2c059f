"""What the model is shown."""

from pathlib import Path

import numpy as np
import skimage
from jax import Array

import jax_ops as jo
from examples import photographs

SIDE = 224


def load(path: Path | None) -> Array:
    """The middle square of a photograph, as a batch of one. The default is by Stefan van der Walt, under CC0."""
    image = skimage.data.chelsea().astype(np.float32) / 255 if path is None else photographs.read(path)
    height, width, _ = image.shape
    side = 0.95 * min(height, width)
    square = jo.convert_boxes(np.array([[width / 2, height / 2, side, side]], np.float32), "cxcywh", "xyxy")
    return jo.roi_align(image, square, SIDE)
