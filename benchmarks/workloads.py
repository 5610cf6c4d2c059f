"""Benchmark inputs. Boxes cluster on objects as a detector's do, because suppression's cost depends on that."""

import numpy as np

HEIGHT, WIDTH = 800, 1344
STRIDE = 16  # of the feature map that regions are pooled from
CLASSES = 80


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


def lattice(n: int, pitch: float) -> np.ndarray:
    """Unit boxes `pitch` apart, in rows of 1,000 that do not touch. At pitch 0 all are the same box."""
    row, column = np.divmod(np.arange(n), 1000)
    origin = np.stack([column * pitch, row * 2 * (pitch > 0)], -1)
    return np.hstack([origin, origin + 1]).astype(np.float32)
