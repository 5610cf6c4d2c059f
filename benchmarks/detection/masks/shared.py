"""What the contests of the mask ops share."""

from typing import Any

import numpy as np

from benchmarks.contest import on_gpu, torch


def arange(xp: Any, count: int) -> Any:
    """`xp` is `jax.numpy` or `torch`."""
    return torch.arange(count, device="cuda" if on_gpu() else "cpu") if xp is torch else xp.arange(count)


def share_that_differs(got: np.ndarray, expected: np.ndarray) -> float:
    """Of the pixels that are set, since most of an image is empty."""
    return np.count_nonzero(got != expected) / np.count_nonzero(expected)


def ellipses(boxes: np.ndarray, image: tuple[int, int]) -> np.ndarray:
    """A bitmap of the ellipse inside each box."""
    masks = np.zeros((len(boxes), *image), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        down = ((2 * np.arange(image[0]) + 1 - y1 - y2) / (y2 - y1)) ** 2
        across = ((2 * np.arange(image[1]) + 1 - x1 - x2) / (x2 - x1)) ** 2
        mask[down < 1] = across < 1 - down[down < 1, None]
    return masks


def scaled_to(image: tuple[int, int], boxes: np.ndarray, original: tuple[int, int]) -> np.ndarray:
    return boxes * np.tile(np.divide(image, original)[::-1], 2).astype(np.float32)
