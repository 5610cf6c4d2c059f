"""The detector's layers and anchors. Nothing here keeps batch statistics, so the images of a batch are independent."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import jax_ops as jo
from examples.training.backbone import Pyramid

BINS = 7  # a region is pooled to BINS x BINS
MASK_BINS, MASK_SIZE = 14, 28  # likewise for its mask, and the side of that

_near_zero = nn.initializers.normal(0.01)


class ProposalHead(nn.Module):
    """For each anchor of one level, four deltas and the logit that it holds an object: `[B, A, 5]`."""

    anchors_a_cell: int
    dtype: Any

    @nn.compact
    def __call__(self, level: Array) -> Array:
        x = nn.relu(nn.Conv(level.shape[-1], (3, 3), dtype=self.dtype)(level))
        x = nn.Dense(5 * self.anchors_a_cell, kernel_init=_near_zero, dtype=self.dtype)(x)
        return x.reshape(len(x), -1, 5).astype(jnp.float32)


class RegionHead(nn.Module):
    """For each pooled region, four deltas and a logit for each class, with the background last."""

    classes: int
    dtype: Any

    @nn.compact
    def __call__(self, pooled: Array) -> tuple[Array, Array]:
        dense = partial(nn.Dense, dtype=self.dtype)
        x = pooled.reshape(*pooled.shape[:-3], -1)
        for _ in range(2):
            x = nn.relu(dense(4 * pooled.shape[-1])(x))
        x = dense(4 + self.classes + 1, kernel_init=_near_zero)(x).astype(jnp.float32)
        return x[..., :4], x[..., 4:]


class MaskHead(nn.Module):
    """For each pooled region, a logit for each of MASK_SIZE x MASK_SIZE cells. All classes share it."""

    dtype: Any

    @nn.compact
    def __call__(self, pooled: Array) -> Array:
        x, width = pooled, pooled.shape[-1] // 2
        for _ in range(2):
            x = nn.relu(nn.Conv(width, (3, 3), dtype=self.dtype)(x))
        x = nn.Dense(4, kernel_init=_near_zero, dtype=self.dtype)(x)  # each bin becomes 2 x 2 cells
        x = x.reshape(*x.shape[:-1], 2, 2).swapaxes(-3, -2)
        return x.reshape(*pooled.shape[:-3], MASK_SIZE, MASK_SIZE).astype(jnp.float32)


class Detector(nn.Module):
    """The defaults suit the digits, which are upright and 20 to 112 pixels tall."""

    width: int = 64
    classes: int = 10
    strides: tuple[int, ...] = (4, 8, 16)  # from 4, doubling
    anchor_sizes: tuple[float, ...] = (4, 5.7)  # in strides
    anchor_ratios: tuple[float, ...] = (1.25, 2)
    canonical_size: float = 64  # regions from this size to twice it are pooled at stride 16
    proposals: int = 128  # an image; each level offers twice as many to suppression
    regions: int = 64  # an image, that the second stage trains on
    masks: bool = True
    dtype: Any = jnp.float32

    def setup(self) -> None:
        self.pyramid = Pyramid(self.width, len(self.strides), self.dtype)
        self.proposal_head = ProposalHead(len(self.anchor_sizes) * len(self.anchor_ratios), self.dtype)
        self.region_head = RegionHead(self.classes, self.dtype)
        self.mask_head = MaskHead(self.dtype)

    def first_stage(self, images: Array) -> tuple[list[Array], list[Array], list[Array]]:
        """For each level, its features, the proposal head's outputs, and its anchors."""
        features = self.pyramid(images)
        anchors = [
            jo.generate_anchors(x.shape[1:3], s, [s * n for n in self.anchor_sizes], self.anchor_ratios, offset=0.5)
            for x, s in zip(features, self.strides, strict=True)
        ]
        return features, [self.proposal_head(x) for x in features], anchors

    def second_stage(self, pooled: Array) -> tuple[Array, Array]:
        return self.region_head(pooled)

    def segment(self, pooled: Array) -> Array:
        return self.mask_head(pooled)

    def touch_every_layer(self) -> None:
        """For `init`. No parameter's shape depends on the size of the images."""
        self.first_stage(jnp.zeros((1, self.strides[-1], self.strides[-1], 3)))
        self.second_stage(jnp.zeros((1, BINS, BINS, self.width)))
        if self.masks:
            self.segment(jnp.zeros((1, MASK_BINS, MASK_BINS, self.width)))
