"""What the benchmarks of the ops that post-process a detector's head share.

Their forms in plain JAX are for one image, and return the kept scores last. A contest's `values` picks the scores:

- "trained": few are high, and they cluster on objects.
- "untrained": all pass the threshold, and they barely differ.
- "equal": all pass and all tie.
- "rising": all pass, and each is above the one before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import workloads
from benchmarks.contest import Call, Contest, batch_of, dimensions, jax_call, over_images, torch_call
from benchmarks.detection.heads.top_k import Select
from benchmarks.detection.nms.nms import Suppress
from benchmarks.rows import Row, hostile, job, variant


def suppress_candidates(
    boxes: Array, scores: Array, labels: Array, low: float, threshold: float, size: int, nms: Suppress
) -> list[Array]:
    kept = nms(boxes, jnp.where(scores > low, scores, -jnp.inf), labels, threshold, size)
    return [boxes[kept], jnp.where(kept >= 0, labels[kept], -1), jnp.where(kept >= 0, scores[kept], 0)]


def best_of_levels(
    deltas: list[Array], scores: list[Array], anchors: list[Array], image_size: tuple[int, int], k: int, select: Select
) -> tuple[Array, Array, Array, Array]:
    """The boxes, scores, classes and levels of each level's top k."""
    found = []
    for level, (best, pairs) in enumerate(select([table.ravel() for table in scores], k)):
        rows, classes = jnp.divmod(pairs, scores[level].size // len(scores[level]))
        found.append((deltas[level][rows], anchors[level][rows], best, classes, jnp.full(len(best), level)))
    codes, starts, best, classes, levels = map(jnp.concatenate, zip(*found, strict=True))
    (shift, growth), (low, high) = jnp.split(codes, 2, 1), jnp.split(starts, 2, 1)
    centre = (low + high) / 2 + shift * (high - low)
    half = (high - low) / 2 * jnp.exp(jnp.minimum(growth, jnp.log(1000 / 16)))
    boxes = jnp.clip(jnp.hstack([centre - half, centre + half]), 0, jnp.array(image_size[::-1] * 2))
    return boxes, best, classes, levels


def form_options(
    select: Callable[..., Any], chunks: tuple[int, int], nms: Callable[..., Any], **options: Any
) -> dict[str, Any]:
    """The `select` and `nms` arguments of one form in plain JAX. `options` are those of `nms`."""
    return {"select": partial(select, chunk=chunks[0], later_chunk=chunks[1]), "nms": partial(nms, **options)}


def head_scores(trained: np.ndarray, values: str, dtype: Any) -> Array:
    if values == "trained":
        return jnp.asarray(trained).astype(dtype)
    if values == "untrained":
        return (0.5 + 0.01 * jax.random.normal(jax.random.key(trained.size), trained.shape)).astype(dtype)
    ramp = jnp.linspace(0.5, 0.5 + 0.4 * (values == "rising"), trained[0].size).reshape(trained.shape[1:])
    return jnp.broadcast_to(ramp, trained.shape).astype(dtype)


def head_levels(batch: int, classes: int, values: str, dtype: Any, odd: bool) -> tuple[list[Any], ...]:
    """Deltas, scores and anchors for each level. With `odd`, each level has an odd number of anchors."""
    deltas, logits, anchors = workloads.anchored_head(batch_of(batch), classes)
    if odd:
        end = [len(level) // 2 * 2 - 1 for level in anchors]
        deltas, anchors = ([x[..., :n, :] for x, n in zip(kind, end, strict=True)] for kind in (deltas, anchors))
        logits = [x[:, :n, : max(classes - 1, 1)] for x, n in zip(logits, end, strict=True)]
    scores = [head_scores(x if classes > 1 else x[..., 0], values, dtype) for x in logits]
    return [jnp.asarray(x).astype(dtype) for x in deltas], scores, anchors


def _share_of_other_scores(got: np.ndarray, expected: np.ndarray) -> float:
    """Compares the kept scores, not the boxes: peers break ties their own way."""
    others = 0
    for theirs, ours in zip(got, expected, strict=True):
        theirs, ours = theirs[theirs != 0], ours[ours != 0]
        others += (~np.isclose(ours[:, None], theirs, rtol=1e-5, atol=1e-5 * (ours.max() > 1)).any(1)).sum() + max(
            len(theirs) - len(ours), 0
        )
    return others / (expected != 0).sum()


def head_contest(
    ours: Callable[..., Any],
    arrays: tuple[Any, ...],
    scores: list[Array],
    forms: list[Callable[..., Any]],
    by_torch: Callable[[], Any] | None,
    unaligned: bool = False,
) -> Contest:
    """`forms` take one image of the first two arrays. The peers return the kept scores last."""
    calls: dict[str, list[Call]] = {}
    if forms:
        check = {"tolerance": 0.03, "answer": lambda result: np.asarray(result[-1])}
        calls["jax"] = [jax_call(over_images(form, 2), *arrays, **check) for form in forms]
    if by_torch is not None:
        calls["torch"] = [torch_call(by_torch, lambda images: [x[-1].float().cpu().numpy() for x in images], 0.03)]
    call = jax_call(ours, *arrays, unaligned=unaligned, answer=lambda found: np.asarray(found.scores))
    shape = len(scores[0]), sum(level.shape[1] for level in scores), *scores[0].shape[2:]
    unread = sum(x.nbytes for x in jax.tree.leaves(arrays)) - sum(level.nbytes for level in scores)
    return Contest(call, calls, _share_of_other_scores, f"{dimensions(*shape)} scores", unread)


def hostile_scores(like: str, contest: Callable[..., Contest]) -> list[Row]:
    return [
        hostile(f"{like}-untrained", "an untrained head: every score passes", job(contest, "untrained")),
        hostile(f"{like}-equal", "every score equal", job(contest, "equal")),
        hostile(f"{like}-rising", "each score above the last", job(contest, "rising")),
    ]


def usual_variants(like: str, contest: Callable[..., Contest]) -> list[Row]:
    return [
        variant(like, f"{like}-one", "batch 1", contest, batch=1),
        variant(like, f"{like}-16", "bfloat16", contest, dtype="bfloat16"),
        variant(like, f"{like}-64", "float64", contest, dtype="float64"),
    ]
