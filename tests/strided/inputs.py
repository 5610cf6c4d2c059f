"""Inputs that the specs of the strided ops share."""

import math

import numpy as np


def overlapping(x):
    """The strides and offset that take three overlapping, reversed pairs from each row of 4."""
    rows = [4 * math.prod(np.shape(x)[axis + 1 : -1]) for axis in range(np.ndim(x) - 1)]
    return (*rows, 1, -1), 1
