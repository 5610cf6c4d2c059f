"""Inputs that the specs of the region ops share."""

import jax.numpy as jnp

from tests.inputs import normal

MAP, ROIS = [[[1], [2]], [[3], [4]]], [[0, 0, 1, 1]]


def two_maps(rng, dtype, size, channels, layout):
    shape = (2, size, size + 1, channels) if layout == "NHWC" else (2, channels, size, size + 1)
    return normal(rng, *shape, dtype=jnp.dtype(dtype))
