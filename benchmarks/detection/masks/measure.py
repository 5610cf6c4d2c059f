"""`mask_iou`, `masks_to_boxes` and `matrix_nms`: their forms in plain JAX and torch, their contests and their rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, dimensions, has_torch, jax_call, relative_error, tensor, torch_call, torchvision
from benchmarks.detection.masks.shared import ellipses, scaled_to
from benchmarks.rows import Benchmark, Row, Small, job


def iou_by_product(a: Any, b: Any) -> Any:
    """Of flat masks in float32, for JAX or torch."""
    shared = a @ b.T
    return shared / (a.sum(1)[:, None] + b.sum(1) - shared).clip(1)


def iou_by_bits(a: Array, b: Array) -> Array:
    """The number of pixels must be a multiple of 32."""

    def count(words: Array) -> Array:
        return lax.population_count(words).sum(-1)

    shifts = jnp.arange(32, dtype=jnp.uint32)[:, None]
    a, b = lax.optimization_barrier([(x.reshape(len(x), 32, -1).astype(jnp.uint32) << shifts).sum(1) for x in (a, b)])
    shared = count(a[:, None] & b)
    return shared / jnp.maximum(count(a)[:, None] + count(b) - shared, 1)


def boxes_by_argmax(masks: Array) -> Array:
    used = masks.any(1), masks.any(2)
    return jnp.stack([*(x.argmax(1) for x in used), *(x.shape[1] - 1 - x[:, ::-1].argmax(1) for x in used)], 1)


def sorted_matrix_nms(iou: Array, scores: Array) -> Array:
    order = jnp.argsort(-scores)
    squares = jnp.triu(iou[order][:, order], 1) ** 2
    return scores.at[order].multiply(jnp.exp(-2 * (squares - squares.max(0)[:, None]).max(0)))


def sorted_matrix_nms_in_torch(iou: Any, scores: Any) -> Any:
    order = scores.argsort(descending=True, stable=True)
    squares = iou[order][:, order].triu(1).square()
    return scores.scatter(0, order, scores[order] * (-2 * (squares - squares.amax(0)[:, None]).amax(0)).exp())


def _masks(count: int, image: tuple[int, int]) -> np.ndarray:
    return ellipses(scaled_to(image, workloads.detections(1, count)[0][0], workloads.IMAGE_SIZE), image)


def _contest(peers: bool, ours: Any, in_jax: list[Any], in_torch: Any, args: Any, size: str) -> Contest:
    calls = {"jax": [jax_call(form, *args, tolerance=1e-5) for form in in_jax]} if peers else {}
    if peers and has_torch():
        calls["torch"] = [torch_call(partial(in_torch, *map(tensor, args)), lambda x: x.cpu().numpy(), 1e-5)]
    return Contest(jax_call(ours, *args), calls, relative_error, size)


def overlaps(peers: bool, count: int = 500, image: tuple[int, int] = (200, 336)) -> Contest:
    in_jax = [iou_by_bits, lambda *masks: iou_by_product(*(x.reshape(count, -1).astype(jnp.float32) for x in masks))]
    return _contest(
        peers,
        jo.mask_iou,
        in_jax,
        lambda *masks: iou_by_product(*(x.flatten(1).float() for x in masks)),
        np.split(_masks(2 * count, image), 2),
        f"{dimensions(count, count)} masks of {dimensions(*image)}",
    )


def bounds(peers: bool, count: int = 100, image: tuple[int, int] = workloads.IMAGE_SIZE) -> Contest:
    return _contest(
        peers,
        partial(jo.masks_to_boxes, pixel_offset=True),
        [boxes_by_argmax],
        lambda masks: torchvision.ops.masks_to_boxes(masks),
        [_masks(count, image)],
        f"{count:,} masks of {dimensions(*image)}",
    )


def decay(peers: bool, count: int = 500) -> Contest:
    boxes, scores, _ = (x[0] for x in workloads.detections(1, count))
    args = np.asarray(jo.box_iou(boxes, boxes)), scores
    return _contest(
        peers, jo.matrix_nms, [sorted_matrix_nms], sorted_matrix_nms_in_torch, args, f"{count:,} candidates"
    )


BENCHMARK = Benchmark(
    place=92,
    rows={
        "others": [
            Row("mask-iou", "`mask_iou`", job(overlaps)),
            Row("mask-boxes", "`masks_to_boxes`", job(bounds)),
            Row("matrix-nms", "`matrix_nms`", job(decay)),
        ]
    },
    checks=[Small(overlaps, count=5, image=(48, 64)), Small(bounds, count=5, image=(200, 336)), Small(decay, count=30)],
)
