"""Benchmark inputs. Boxes cluster on objects as a detector's do, because suppression's cost depends on that."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo

IMAGE_SIZE = HEIGHT, WIDTH = 800, 1344
STRIDE = 16  # the stride of the feature map that regions are pooled from
CLASSES = 80


def noise(shape: Sequence[int], dtype: Any, seed: int = 0, scale: float = 1) -> jax.Array:
    """Normal values, repeated on the device with a prime period, so that no two rows or images are alike."""
    real, imaginary = scale * np.random.default_rng(seed).standard_normal((2, 1_000_003), np.float32)
    return _repeat(real + 1j * imaginary if jnp.issubdtype(dtype, jnp.complexfloating) else real, tuple(shape), dtype)


@partial(jax.jit, static_argnums=(1, 2))
def _repeat(values: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.resize(values.astype(dtype), shape)


def objects(rng: np.random.Generator, count: int) -> np.ndarray:
    """Boxes inside the image, with sides log-uniform from 16 to 512 pixels."""
    log_side = rng.uniform(np.log(16), np.log(512), (count, 1))
    sides = np.minimum(np.exp(log_side + rng.normal(0, 0.25, (count, 2))), [WIDTH - 1, HEIGHT - 1])
    origin = rng.uniform(0, 1, (count, 2)) * ([WIDTH, HEIGHT] - sides)
    return np.hstack([origin, origin + sides]).astype(np.float32)


def detections(batch: int, n: int, per_object: int = 25) -> list[np.ndarray]:
    """Boxes, scores and labels, `[batch, n, ...]`: noisy guesses at objects, where closer guesses score higher."""
    rng = np.random.default_rng(0)
    images = []
    for _ in range(batch):
        count = max(n // per_object, 1)
        target = rng.integers(count, size=n)
        exact = objects(rng, count)[target]
        error = rng.normal(0, 0.08, (n, 4))
        boxes = exact + error * (exact[:, [2, 3, 2, 3]] - exact[:, [0, 1, 0, 1]])
        scores = rng.uniform(0.2, 1, count)[target] * np.exp(-3 * np.abs(error).sum(1))
        labels = rng.integers(CLASSES, size=count)[target]
        images.append((boxes.astype(np.float32), scores.astype(np.float32), labels.astype(np.int32)))
    return [np.stack(field) for field in zip(*images, strict=True)]


def turned(boxes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(low + high) / 2, high - low, angles[..., None]], -1).astype(np.float32)


def rotated_detections(batch: int, n: int, per_object: int = 25) -> tuple[np.ndarray, np.ndarray]:
    """As `detections`, without labels. An object's label gives it an angle, which its guesses miss a little."""
    boxes, scores, labels = detections(batch, n, per_object)
    return turned(
        boxes, np.pi * (labels / CLASSES - 0.5) + np.random.default_rng(1).normal(0, 0.08, labels.shape)
    ), scores


def lattice(n: int, pitch: float) -> np.ndarray:
    """Unit boxes `pitch` apart, in rows of 1,000 that do not touch. At pitch 0 all are the same box."""
    row, column = np.divmod(np.arange(n), 1000)
    origin = np.stack([column * pitch, row * 2 * (pitch > 0)], -1)
    return np.hstack([origin, origin + 1]).astype(np.float32)


def text_lines(batch: int, n: int, heights: tuple[float, float]) -> np.ndarray:
    """Quads `[batch, n, 4, 2]` inside the image: 2 to 12 times as wide as high, tilted and a little skewed."""
    rng, shape, room = np.random.default_rng(0), (batch, n, 1), np.array([WIDTH, HEIGHT]) - 8
    # As x + iy, around the line's centre.
    corners = rng.uniform(2, 12, shape) * np.array([-1, 1, 1, -1]) + np.array([-1j, -1j, 1j, 1j])
    corners += rng.uniform(-0.2, 0.2, corners.shape) + 1j * rng.uniform(-0.2, 0.2, corners.shape)
    corners *= np.exp(rng.uniform(*np.log(heights), shape) + 1j * rng.normal(0, 0.3, shape)) / 2
    quads = np.stack([corners.real, corners.imag], -1)
    quads -= quads.min(2, keepdims=True)
    quads *= np.minimum(room / quads.max(2, keepdims=True), 1).min(3, keepdims=True)
    return (quads + rng.uniform(0, 1, (*shape, 2)) * (room - quads.max(2, keepdims=True))).astype(np.float32)


def class_table(batch: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """A YOLO head's boxes and scores `[batch, n, CLASSES]`, of which about 1% are above 0.001."""
    boxes, scores, labels = detections(batch, n)
    table = np.exp(np.random.default_rng(1).standard_normal((batch, n, CLASSES), np.float32) * 1.5 - 11.5)
    np.put_along_axis(table, labels[..., None], scores[..., None] ** 4, -1)
    return boxes, table


def pyramid(strides: Sequence[int], octaves: int, cells: int) -> list[np.ndarray]:
    """Anchors for each stride, in three ratios and `octaves` sizes from `cells` strides up."""
    levels = []
    for stride in strides:
        shape = -(-HEIGHT // stride), -(-WIDTH // stride)
        sizes = [cells * stride * 2 ** (i / octaves) for i in range(octaves)]
        levels.append(np.asarray(jo.generate_anchors(shape, stride, sizes, (0.5, 1, 2), offset=0.5)))
    return levels


@cache
def anchor_levels(retinanet: bool) -> list[np.ndarray]:
    """RetinaNet's 201,600 anchors, or a proposal network's 268,569."""
    return pyramid((8, 16, 32, 64, 128), 3, 4) if retinanet else pyramid((4, 8, 16, 32, 64), 1, 8)


@lru_cache(maxsize=2)
def anchored_head(batch: int, classes: int) -> tuple[list[np.ndarray], ...]:
    """Deltas, logits and anchors for each level of a RetinaNet, or with one class of a proposal network. Anchors score
    by their overlap with 30 objects, and those that overlap well point at them."""
    rng = np.random.default_rng(0)
    levels = anchor_levels(retinanet=classes > 1)
    truths, labels = np.stack([objects(rng, 30) for _ in range(batch)]), rng.integers(classes, size=(batch, 30))
    deltas, logits = [], []
    for anchors in levels:
        iou = jo.box_iou(anchors, truths)
        nearest, overlap = np.asarray(iou.argmax(-1))[..., None], np.asarray(iou.max(-1))[..., None]
        noise = rng.standard_normal((batch, len(anchors), classes), np.float32)
        noise -= 7
        label = np.take_along_axis(labels[..., None], nearest, 1)
        np.put_along_axis(noise, label, np.take_along_axis(noise, label, -1) + 11 * overlap, -1)
        aim = np.asarray(jo.encode_boxes(np.take_along_axis(truths, nearest, 1), anchors))
        deltas.append(aim * (overlap > 0.3) + 0.1 * rng.standard_normal(aim.shape, np.float32))
        logits.append(noise)
    return deltas, logits, levels
