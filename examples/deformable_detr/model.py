"""The detector's layers.

The encoder guesses a box and a class at every pixel of a pyramid. Its best guesses become the decoder's queries, and
each layer of the decoder corrects the boxes of the one before.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jax_ops as jo
from examples.deformable_detr.attention import DeformableAttention, SelfAttention
from examples.training.backbone import Pyramid

ANCHOR_SIZE = 3  # in strides
PRIOR = 0.01  # every score starts near this, or the background would swamp the first steps


class Guesses(NamedTuple):
    boxes: Array  # [..., Q, 4], as (x1, y1, x2, y2) from 0 to 1
    logits: Array  # [..., Q, classes]


class Perceptron(nn.Module):
    """Two layers. The second starts at zero, so a correction starts as none."""

    hidden: int
    outputs: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Dense(self.hidden, dtype=self.dtype)(x))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, dtype=self.dtype)(x)


class Detector(nn.Module):
    """The defaults suit the digits: at most 8 in an image, 20 to 112 pixels tall."""

    width: int = 64
    classes: int = 10
    levels: int = 3  # at strides from 8, doubling
    heads: int = 4
    encoder_layers: int = 2
    decoder_layers: int = 3
    queries: int = 48
    dtype: Any = jnp.float32
    ops: Any = jo  # or anything else with its `deformable_attention` and `linear_sum_assignment`

    @nn.compact
    def __call__(self, images: Array) -> tuple[Guesses, Guesses]:
        """The encoder's guesses, `[B, pixels, ...]`, and those of the decoder's layers, `[layers, B, queries, ...]`."""
        # Each branch normalises its input, not the sum, which lets a transformer train at a high rate.
        norm, perceptron = partial(nn.LayerNorm, dtype=self.dtype), partial(Perceptron, dtype=self.dtype)
        deformable = partial(DeformableAttention, self.heads, self.dtype, self.ops)

        # All layers share the classifier, so the decoder starts from what the encoder has learnt.
        prior = nn.initializers.constant(math.log(PRIOR / (1 - PRIOR)))
        classify = nn.Dense(self.classes, kernel_init=nn.initializers.normal(0.01), bias_init=prior, dtype=self.dtype)

        def guess(x: Array, boxes: Array) -> Guesses:
            deltas = perceptron(self.width, 4)(x).astype(jnp.float32)
            return Guesses(jo.decode_boxes(deltas, boxes, weights=(2, 2, 2, 2)), classify(x).astype(jnp.float32))

        maps = Pyramid(self.width, self.levels + 1, self.dtype, skipped=1)(images)
        sizes = tuple(level.shape[1:3] for level in maps)
        strides = [8 << level for level in range(self.levels)]
        anchors = [
            jo.generate_anchors(size, stride, ANCHOR_SIZE * stride, 1, offset=0.5)
            for size, stride in zip(sizes, strides, strict=True)
        ]
        anchors = jnp.concatenate(anchors) / extent(images)

        x = jnp.concatenate([level.reshape(len(images), -1, self.width) for level in maps], 1)
        for _ in range(self.encoder_layers):
            pixels = norm()(x)
            x += deformable()(pixels, anchors, pixels, sizes)
            x += perceptron(4 * self.width, self.width)(norm()(x))
        pixels = norm()(x)
        encoded = guess(pixels, anchors)

        _, best = jax.lax.top_k(jax.lax.stop_gradient(encoded.logits).max(-1), self.queries)
        x, boxes, decoded = jo.take_valid(x, best), jo.take_valid(encoded.boxes, best), []
        for _ in range(self.decoder_layers):
            boxes = jax.lax.stop_gradient(boxes)  # each layer answers only for its own correction
            x += deformable()(norm()(x), boxes, pixels, sizes)
            x += SelfAttention(self.heads, self.dtype)(norm()(x), boxes)
            x += perceptron(4 * self.width, self.width)(norm()(x))
            decoded.append(guess(norm()(x), boxes))
            boxes = decoded[-1].boxes
        return encoded, jax.tree.map(lambda *layers: jnp.stack(layers), *decoded)


def extent(images: Array) -> Array:
    """What turns a box from 0 to 1 into pixels."""
    _, height, width, _ = images.shape
    return jnp.array([width, height, width, height], jnp.float32)
