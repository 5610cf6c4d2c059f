"""Composes scenes on the device: handwritten digits of many sizes, painted on crops of photographs.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository, under CC BY 4.0. The photographs ship with scikit-image: astronaut (NASA) and
rocket (SpaceX) are in the public domain, and chelsea (Stefan van der Walt) and coffee (Rachel Michetti) are under CC0.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from jax import Array
from PIL import Image
from sklearn.datasets import load_digits

import jax_ops as jo

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
PHOTOGRAPH_SIZE = 512
TRAINING_DIGITS = 1500  # the first of 1,797
MAX_DIGITS = 8
MIN_HEIGHT, MAX_HEIGHT = 20, 112
MAX_TILT = np.pi / 3  # of a rotated digit; with much more, a 6 would become a 9


class Album(NamedTuple):
    """What scenes are made from. Pixels run from 0 to 1."""

    photographs: Array  # [P, H, W, 3]
    digits: Array  # [N, 8, 8]
    labels: Array  # [N]
    span: Array  # [2], the range of the digits in use; unlike a slice, it lets all albums share one compilation


class Scenes(NamedTuple):
    images: Array  # [B, H, W, 3], from 0 to 1
    boxes: Array  # [B, G, 4], or [B, G, 5] if they are rotated; 0 on the padding
    labels: Array  # [B, G], -1 on the padding
    masks: Array | None = None  # bool [B, G, H, W]

    @property
    def valid(self) -> Array:
        return self.labels >= 0


def load_albums() -> tuple[Album, Album]:
    """One album to train on and one held out. They share the photographs, but no digit."""
    resized = [Image.fromarray(getattr(skimage.data, name)()).resize((PHOTOGRAPH_SIZE,) * 2) for name in PHOTOGRAPHS]
    photographs = np.stack(resized).astype(np.float32) / 255
    data = load_digits()
    digits, labels = data.images.astype(np.float32) / 16, data.target.astype(np.int32)
    spans = np.array([(0, TRAINING_DIGITS), (TRAINING_DIGITS, len(digits))], np.int32)
    return jax.device_put(tuple(Album(photographs, digits, labels, span) for span in spans))


@partial(jax.jit, static_argnames=("batch", "size", "rotated", "masks"))
def compose(
    album: Album, key: Array, number: int, batch: int, size: int, *, rotated: bool = False, masks: bool = False
) -> Scenes:
    """Batch `number` of the endless series that `key` stands for, in images of `size` x `size` pixels."""
    keys = jax.random.split(jax.random.fold_in(key, number), 5)
    backgrounds = _crops(album.photographs, keys[0], batch, size)
    angles = jax.random.uniform(keys[4], (batch, MAX_DIGITS), minval=-MAX_TILT, maxval=MAX_TILT) if rotated else None
    frames, valid = _frames(keys[1], batch, size, angles)
    chosen = jax.random.randint(keys[2], valid.shape, album.span[0], album.span[1])
    blurred = (_turned if rotated else _stretched)(album.digits[chosen], frames, size)
    ink = jnp.clip((blurred - 0.35) / 0.3, 0, 1) * valid[..., None, None]

    # Light ink goes on dark ground and dark ink on light, each with a random tint.
    ground = (ink * backgrounds.mean(-1)[:, None]).sum((2, 3)) / jnp.maximum(ink.sum((2, 3)), 1)
    tints = jax.random.uniform(keys[3], (*valid.shape, 3), maxval=0.3)
    colours = jnp.where(ground[..., None] < 0.5, 1 - tints, tints)
    images = backgrounds * (1 - ink.sum(1))[..., None] + (ink[..., None] * colours[:, :, None, None]).sum(1)
    inked = ink > 0.5
    boxes = jnp.where(valid[..., None], _rotated_bounds(inked, frames) if rotated else jo.masks_to_boxes(inked), 0)
    return Scenes(images, boxes, jnp.where(valid, album.labels[chosen], -1), inked if masks else None)


def _crops(photographs: Array, key: Array, batch: int, size: int) -> Array:
    which, side, place = jnp.split(jax.random.uniform(key, (batch, 4)), [1, 2], -1)
    side = (0.3 + 0.7 * side) * PHOTOGRAPH_SIZE
    corner = place * (PHOTOGRAPH_SIZE - side)
    index = (which[:, 0] * len(photographs)).astype(jnp.int32)
    return jo.roi_align(photographs, jnp.hstack([corner, corner + side]), size, sampling_ratio=1, image_index=index)


def _frames(key: Array, batch: int, size: int, angles: Array | None) -> tuple[Array, Array]:
    """Random boxes that do not overlap, and which of them are not padding. Before their turn, they fit the image."""
    scale, stretch, place = jnp.split(jax.random.uniform(key, (batch, MAX_DIGITS, 4)), [1, 2], -1)
    height = MIN_HEIGHT * (min(MAX_HEIGHT, 0.6 * size) / MIN_HEIGHT) ** scale
    sides = jnp.concatenate([height * (0.8 + 0.4 * stretch), height], -1)
    corner = place * (size - sides)
    frames = jnp.concatenate(
        [corner, corner + sides] if angles is None else [corner + sides / 2, sides, angles[..., None]], -1
    )
    apart = jo.nms(
        frames, height[..., 0], 0.0, rotated=angles is not None
    )  # the taller stays, or large ones would be rare
    return jo.take_valid(frames, apart.indices), apart.valid


def _stretched(digits: Array, frames: Array, size: int) -> Array:
    """Each digit stretched over its frame, as `[B, G, size, size]` that is 0 outside the frame."""
    pixels, cells = jnp.arange(size) + 0.5, jnp.arange(8) + 0.5

    def tents(low: Array, high: Array) -> Array:
        place = (8 * (pixels - low[..., None]) / jnp.maximum(high - low, 1)[..., None])[..., None]
        return jnp.maximum(1 - jnp.abs(place - cells), 0) * ((place > 0) & (place < 8))

    x1, y1, x2, y2 = jnp.unstack(frames, axis=-1)
    return tents(y1, y2) @ digits @ tents(x1, x2).mT


def _turned(digits: Array, frames: Array, size: int) -> Array:
    """As `_stretched`, for rotated frames."""
    grid = 2 * _in_frames(frames, size) / jnp.maximum(frames[..., None, None, 2:4], 1)
    return jo.grid_sample(digits[..., None], grid)[..., 0] * (abs(grid) < 1).all(-1)


def _in_frames(frames: Array, size: int) -> Array:
    """Each pixel's centre along each rotated frame's width and height, from its middle: `[B, G, size, size, 2]`."""
    x, y, _, _, angle = jnp.unstack(frames[..., None, None, :], axis=-1)
    pixels = jnp.arange(size) + 0.5
    dx, dy, cos, sin = pixels - x, pixels[:, None] - y, jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([dx * cos + dy * sin, dy * cos - dx * sin], -1)


def _rotated_bounds(masks: Array, frames: Array) -> Array:
    """The box around each mask that has its frame's angle."""
    places, inked = _in_frames(frames, masks.shape[-1]), masks[..., None]
    low, high = places.min((2, 3), where=inked, initial=jnp.inf), places.max((2, 3), where=inked, initial=-jnp.inf)
    (u, v), angle = jnp.split((low + high) / 2, 2, -1), frames[..., 4:]
    shift = jnp.concatenate([u * jnp.cos(angle) - v * jnp.sin(angle), u * jnp.sin(angle) + v * jnp.cos(angle)], -1)
    return jnp.concatenate([frames[..., :2] + shift, high - low + 1, angle], -1)
