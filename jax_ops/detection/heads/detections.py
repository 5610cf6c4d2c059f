"""What the ops that post-process a detector's head share: their result, their kernel's shapes, and their gradient."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.gather import take_distinct
from jax_ops.core.result_methods import Padded
from jax_ops.core.results import result_class
from jax_ops.core.stand_in import with_derivatives_of


@result_class
class Detections(Padded):
    """Detected boxes, best score first. Rows from `count` on are padding: 0 in floats and -1 in integers.

    Attributes:
        boxes: `[..., K, 4]`, or 5 columns if they are rotated; float64 if an input is, else float32.
        scores: `[..., K]`, of the same dtype.
        labels: int32 `[..., K]`, each box's place on the class axis.
        indices: int32 `[..., K]`, its place on the box axis, counted through the levels.
        count: int32 `[...]`.
    """

    boxes: Array
    scores: Array
    labels: Array
    indices: Array
    count: Array

    _COLUMNS = ("boxes", "scores", "labels", "indices")
    _FIRST_CORE_RANK = 2


def result_shapes(dtype: np.dtype[Any], max_output: int, columns: int = 4) -> list[ShapeDtypeStruct]:
    floats = [ShapeDtypeStruct(shape, dtype) for shape in ((max_output, columns), (max_output,))]
    return floats + [ShapeDtypeStruct(shape, np.int32) for shape in ((max_output,), (max_output,), ())]


def binding(top_k: int | None, size: int) -> int:
    """A top-k among at most `size` as the kernel takes it: -1 if it leaves nothing out."""
    return -1 if top_k is None or top_k >= size else top_k


def scratch_bytes(
    pairs: Sequence[int],
    dtype: np.dtype[Any],
    max_output: int,
    *,
    top_k_per_level: int = -1,
    top_k: int = -1,
    extra: int = 0,
) -> int:
    """The scratch for an image whose levels have `pairs` scores. csrc/detection/heads/head_plan.h divides it up.

    `extra` is the number of further floats that each candidate takes.
    """
    total = sum(pairs)
    if top_k_per_level >= 0:
        candidates = sum(min(n, top_k_per_level) for n in pairs)
    else:
        wave = max(12 * max_output + 2048, total // 32)
        candidates = min(total, max_output + (wave if top_k < 0 else min(wave, top_k)))
    floats = (16 + extra) * candidates + total // 64 + sum(min(8 * n, 3072) + 64 for n in pairs)
    return dtype.itemsize * floats + 1024


def take_from_levels(levels: Sequence[Array], indices: Array, dtype: np.dtype[Any]) -> Array:
    """`take_distinct` from levels `[..., A, D]` or `[A, D]`, as if they were concatenated."""
    starts = np.cumsum([0] + [level.shape[-2] for level in levels]).tolist()
    parts = [
        take_distinct(jax.lax.broadcast_to_rank(level, indices.ndim + 1), indices - start).astype(dtype)
        for level, start in zip(levels, starts, strict=False)
    ]
    return sum(parts[1:], parts[0])


def take_scores(levels: Sequence[Array], found: Detections, from_logits: bool) -> Array:
    pairs = found.indices * levels[0].shape[-1] + found.labels  # negative on the padding
    columns = [jax.lax.collapse(level, level.ndim - 2)[..., None] for level in levels]
    scores = take_from_levels(columns, pairs, found.scores.dtype)[..., 0]
    return jax.nn.sigmoid(scores) if from_logits else scores


def with_gradients(found: Detections, gather: Callable[..., tuple[Array, Array]], *inputs: Any) -> Detections:
    """Gives the kernel's boxes and scores the derivatives of `gather(found, *inputs)`, which computes them again in
    `jax.numpy`. It runs only if someone differentiates."""

    def formula(found: Detections, *inputs: Any) -> tuple[Array, Array]:
        boxes, scores = gather(found, *inputs)
        return jnp.where(found.valid[..., None], boxes, 0), jnp.where(found.valid, scores, 0)

    boxes, scores = with_derivatives_of(formula, (found.boxes, found.scores), found, *inputs)
    return replace(found, boxes=boxes, scores=scores)
