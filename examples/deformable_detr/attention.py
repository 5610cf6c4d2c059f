"""The transformer's two kinds of attention. Each query has a box, as `(x1, y1, x2, y2)` from 0 to 1."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo

Sizes = tuple[tuple[int, int], ...]  # the height and width of each level

POINTS = 4  # that a head samples on each level
MAX_OVERLAP_BIAS = 8


class DeformableAttention(nn.Module):
    """Each head of a query reads `POINTS` points around the query's box from each level of `pixels`."""

    heads: int
    dtype: Any
    ops: Any

    @nn.compact
    def __call__(self, queries: Array, boxes: Array, pixels: Array, sizes: Sizes) -> Array:
        dense, width, points = partial(nn.Dense, dtype=self.dtype), queries.shape[-1], len(sizes) * POINTS
        value = dense(width)(pixels).reshape(*pixels.shape[:2], self.heads, -1)

        # These start at zero, so at first each head takes the mean of points along its own ray.
        from_zero, each = partial(dense, kernel_init=nn.initializers.zeros), (*queries.shape[:2], self.heads, points)
        logits = from_zero(self.heads * points)(queries).reshape(each)
        offsets = from_zero(self.heads * points * 2)(queries).reshape(*each, 2).astype(jnp.float32)
        offsets += np.tile(_rays(self.heads), (1, len(sizes), 1))

        centre, size = jnp.split(jo.convert_boxes(boxes, "xyxy", "cxcywh")[..., None, None, :], 2, -1)
        locations = centre + offsets * size / (2 * POINTS)
        read = self.ops.deformable_attention(value, sizes, locations, logits, from_logits=True)
        return dense(width)(read.reshape(queries.shape))


def _rays(heads: int) -> np.ndarray:
    """Offsets `[heads, POINTS, 2]`, in even steps from the centre of a box to its edge."""
    angles = 2 * np.pi * np.arange(heads) / heads
    directions = np.stack([np.cos(angles), np.sin(angles)], -1)
    directions /= np.abs(directions).max(-1, keepdims=True)
    return np.float32(directions[:, None] * np.arange(1, POINTS + 1)[:, None])


class SelfAttention(nn.Module):
    """Attention among the queries, through which all but one of those on an object learn to give way.

    Each head favours overlapping boxes to its own degree, so that a query need not first learn to find its rivals.
    """

    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, queries: Array, boxes: Array) -> Array:
        dense, width = partial(nn.Dense, dtype=self.dtype), queries.shape[-1]
        projected = dense(3 * width)(queries).reshape(*queries.shape[:2], 3, self.heads, -1)
        degrees = jnp.linspace(0, MAX_OVERLAP_BIAS, self.heads)[:, None, None]
        bias = degrees * jo.box_iou(boxes, boxes, kind="giou")[:, None]
        read = jax.nn.dot_product_attention(*jnp.unstack(projected, axis=2), bias)
        return dense(width)(read.reshape(queries.shape))
