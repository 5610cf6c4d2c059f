"""What a JAX user writes without jax_ops, for one image."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def box_iou(a: Array, b: Array) -> Array:
    a, b = a[:, None], b[None]
    sides = jnp.maximum(jnp.minimum(a[..., 2:], b[..., 2:]) - jnp.maximum(a[..., :2], b[..., :2]), 0)
    shared = sides.prod(-1)
    return shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared)


def nms_by_loop(boxes: Array, scores: Array, labels: Array | None, threshold: float, size: int) -> Array:
    """Takes the best box left, `size` times."""

    def take(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, left, indices = state
        best = left.argmax()
        beaten = box_iou(boxes[best][None], boxes)[0] > threshold
        if labels is not None:
            beaten &= labels == labels[best]
        indices = indices.at[count].set(jnp.where(left[best] > -jnp.inf, best, -1))
        return count + 1, jnp.where(beaten | (jnp.arange(len(left)) == best), -jnp.inf, left), indices

    start = jnp.int32(0), scores, jnp.full(size, -1)
    if size < len(scores):  # a fixed trip count keeps the host out of the loop
        return lax.fori_loop(0, size, lambda _, state: take(state), start)[2]
    return lax.while_loop(lambda state: state[1].max() > -jnp.inf, take, start)[2]


def nms_by_matrix(boxes: Array, scores: Array, labels: Array | None, threshold: float, size: int) -> Array:
    """Fills the N x N matrix, and iterates "kept unless a kept box beats it" to its fixed point."""
    order = jnp.argsort(-scores)
    beats = jnp.triu(box_iou(boxes[order], boxes[order]) > threshold, 1)
    if labels is not None:
        beats &= labels[order][:, None] == labels[order]
    everything = jnp.ones(len(order), bool)
    kept, _ = lax.while_loop(
        lambda state: (state[0] != state[1]).any(),
        lambda state: (~(beats & state[0][:, None]).any(0), state[0]),
        (everything, ~everything),
    )
    (places,) = jnp.nonzero(kept, size=size, fill_value=-1)
    return jnp.where(places < 0, -1, order[places])


def _detections(boxes: Array, scores: Array, labels: Array, low: float, threshold: float, size: int) -> list[Array]:
    kept = nms_by_loop(boxes, jnp.where(scores > low, scores, -jnp.inf), labels, threshold, size)
    return [boxes[kept], labels[kept], jnp.where(kept >= 0, scores[kept], 0)]


def multiclass_nms(scores: Array, boxes: Array, top_k: int, size: int) -> list[Array]:
    """Only right if the `top_k` best scores fill the result."""
    best, pairs = lax.top_k(scores.ravel(), min(top_k, scores.size))
    rows, labels = jnp.divmod(pairs, scores.shape[1])
    return _detections(boxes[rows], best, labels, 0.001, 0.7, size)


def _best_boxes(deltas: Array, scores: Array, anchors: Array, image_size: tuple[int, int], k: int) -> list[Array]:
    """Boxes, scores and labels of one level's top k."""
    best, pairs = lax.top_k(scores.ravel(), min(k, scores.size))
    rows, labels = jnp.divmod(pairs, scores.size // len(scores))
    (shift, growth), (low, high) = jnp.split(deltas[rows], 2, 1), jnp.split(anchors[rows], 2, 1)
    centre = (low + high) / 2 + shift * (high - low)
    half = (high - low) / 2 * jnp.exp(jnp.minimum(growth, jnp.log(1000 / 16)))
    return [jnp.clip(jnp.hstack([centre - half, centre + half]), 0, jnp.array(image_size[::-1] * 2)), best, labels]


def retinanet(
    deltas: list[Array], logits: list[Array], anchors: list[Array], image_size: tuple[int, int]
) -> list[Array]:
    levels = [_best_boxes(*level, image_size, 1000) for level in zip(deltas, logits, anchors, strict=True)]
    boxes, best, labels = map(jnp.concatenate, zip(*levels, strict=True))
    return _detections(boxes, jax.nn.sigmoid(best.astype(jnp.float32)), labels, 0.05, 0.5, 100)


def proposals(
    deltas: list[Array], logits: list[Array], anchors: list[Array], image_size: tuple[int, int]
) -> list[Array]:
    levels = []
    for level in zip(deltas, logits, anchors, strict=True):
        boxes, best, _ = _best_boxes(*level, image_size, 2000)
        kept = nms_by_matrix(boxes, best, None, 0.7, min(len(best), 1000))
        levels.append((boxes[kept], jnp.where(kept >= 0, best[kept], -jnp.inf)))
    boxes, scores = map(jnp.concatenate, zip(*levels, strict=True))
    best, places = lax.top_k(scores, 1000)
    return [boxes[places], best]


def roi_align(features: Array, rois: Array, bins: int, scale: float, ratio: int) -> Array:
    """One gather of every sample's corners. It needs a fixed sampling ratio."""
    height, width, channels = features.shape

    def corners(low: Array, high: Array, size: int) -> tuple[Array, Array]:
        x = low - 0.5 + (jnp.arange(bins * ratio) + 0.5) / (bins * ratio) * (high - low)
        share = ((x >= -1) & (x <= size)) / ratio
        x = jnp.clip(x, 0, size - 1)
        near = x.astype(jnp.int32)
        pixels = jnp.stack([near, jnp.minimum(near + 1, size - 1)], -1)
        return pixels.ravel(), (jnp.stack([near + 1 - x, x - near], -1) * share[:, None]).ravel()

    def pool(roi: Array) -> Array:
        (rows, down), (columns, across) = corners(roi[1], roi[3], height), corners(roi[0], roi[2], width)
        taps = features.reshape(-1, channels)[rows[:, None] * width + columns] * jnp.outer(down, across)[..., None]
        return taps.reshape(bins, 2 * ratio, bins, 2 * ratio, channels).sum((1, 3)).astype(features.dtype)

    return jax.vmap(pool)(rois * scale)


def stochastic_bfloat16(x: Array, key: Array) -> Array:
    """Adds noise below the bits that are kept, then cuts."""
    noisy = x.view(jnp.uint32) + jax.random.bits(key, x.shape, jnp.uint16)
    return (noisy >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def unfold(x: Array, size: int, step: int) -> Array:
    starts = jnp.arange(0, x.shape[1] - size + 1, step)
    return x[:, starts[:, None] + jnp.arange(size)]
