"""The detector's layers. Each point of each level predicts one rotated box, and a logit for each class."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from examples.training.backbone import GROUPS, Pyramid

FIRST_SIDE = 4  # of an untrained point's box, in strides
FIRST_LOGIT = -4.6  # a probability of 0.01


class Guesses(NamedTuple):
    points: Array  # [A, 2]
    boxes: Array  # [B, A, 5]
    logits: Array  # [B, A, C]


class Head(nn.Module):
    """Five numbers for the box and then the logits, for each point of one level: `[B, A, 5 + C]`."""

    classes: int
    dtype: Any

    @nn.compact
    def __call__(self, level: Array) -> Array:
        def branch(outputs: int) -> Array:
            x = nn.Conv(level.shape[-1], (3, 3), use_bias=False, dtype=self.dtype)(level)
            x = nn.relu(nn.GroupNorm(GROUPS, dtype=self.dtype)(x))
            return nn.Dense(outputs, kernel_init=nn.initializers.normal(0.01), dtype=self.dtype)(x)

        x = jnp.concatenate([branch(5), branch(self.classes) + FIRST_LOGIT], -1)
        return x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)


class Detector(nn.Module):
    width: int = 64
    classes: int = 10
    strides: tuple[int, ...] = (8, 16)  # from 8, doubling
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Guesses:
        levels, head = (
            Pyramid(self.width, len(self.strides) + 1, self.dtype, skipped=1)(images),
            Head(self.classes, self.dtype),
        )
        points, boxes, logits = [], [], []
        for level, stride in zip(levels, self.strides, strict=True):
            y, x = (jnp.indices(level.shape[1:3]).reshape(2, -1) + 0.5) * stride
            shift, log_sides, angle, scores = jnp.split(head(level), [2, 4, 5], -1)
            sides = FIRST_SIDE * stride * jnp.exp(jnp.minimum(log_sides, 3))
            points.append(jnp.stack([x, y], -1))
            boxes.append(jnp.concatenate([points[-1] + stride * shift, sides, angle], -1))
            logits.append(scores)
        return Guesses(jnp.concatenate(points), jnp.concatenate(boxes, 1), jnp.concatenate(logits, 1))
