"""`soft_nms`: its forms in plain JAX, for one image, and in torch, its contest and its rows."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import (
    Contest,
    batch_of,
    by_device,
    dimensions,
    has_torch,
    jax_call,
    on_gpu,
    over_images,
    tensor,
    torch,
    torch_call,
)
from benchmarks.detection.boxes.iou import iou
from benchmarks.rows import Benchmark, Small, hostile, job, target, tenfold, variant

THRESHOLD = 1e-3


def one_at_a_time(boxes: Array, scores: Array, labels: Array, *, max_output: int, sigma: float, unroll: int) -> Array:
    boxes = boxes.T

    def keep(scores: Array, _: None) -> tuple[Array, Array]:
        best = scores.argmax()
        overlap = jnp.where(labels == labels[best], iou(boxes[:, best], boxes), 0)
        return jnp.where(jnp.arange(len(scores)) == best, 0, scores * jnp.exp(-(overlap**2) / sigma)), scores.max()

    kept = lax.scan(keep, scores, None, length=max_output, unroll=unroll)[1]
    return jnp.where(kept > THRESHOLD, kept, 0)


def in_rounds(boxes: Array, scores: Array, labels: Array, *, max_output: int, sigma: float) -> Array:
    """A candidate that outranks all the open ones that it overlaps is final, so a round keeps all such at once."""
    squares = jnp.where(labels[:, None] == labels, iou(boxes.T[..., None], boxes.T[:, None]), 0) ** 2
    touching, earlier = squares > 0, jnp.tri(len(scores), k=-1, dtype=bool)

    def keep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        left, kept = state
        outranked = (touching & ((left > left[:, None]) | ((left == left[:, None]) & earlier))).any(1)
        final = ~outranked & (left > THRESHOLD)
        decayed = left * jnp.exp(-jnp.where(final, squares, 0).sum(1) / sigma)
        return jnp.where(final, 0, decayed), jnp.where(final, left, kept)

    def unfinished(state: tuple[Array, Array]) -> Array:
        best = state[0].max()
        return (best > THRESHOLD) & ((state[1] > best).sum() < max_output)

    return lax.top_k(lax.while_loop(unfinished, keep, (scores, jnp.zeros_like(scores)))[1], max_output)[0]


def _torch_step(boxes: Any, scores: Any, labels: Any, sigma: float) -> tuple[Any, Any]:
    """`boxes` is `[4, B, N]`."""
    top, best = scores.max(1, keepdim=True)
    kept = boxes.gather(2, best.expand(4, -1, -1))
    width, height = (torch.minimum(boxes[2:], kept[2:]) - torch.maximum(boxes[:2], kept[:2])).clamp(min=0)
    total = sum((x[2] - x[0]) * (x[3] - x[1]) for x in (boxes, kept))
    overlap = width * height / (total - width * height) * (labels == labels.gather(1, best))
    is_best = torch.arange(scores.shape[1], device=scores.device) == best
    return torch.where(is_best, 0, scores * torch.exp(-(overlap**2) / sigma)), top


def _with_torch(step: Callable[..., Any], boxes: Any, scores: Any, labels: Any, max_output: int, sigma: float) -> Any:
    tops = []
    for _ in range(max_output):
        scores, top = step(boxes, scores, labels, sigma)
        tops.append(top)
    kept = torch.cat(tops, 1)
    return kept * (kept > THRESHOLD)


def _as_cuda_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    """The first call captures it, after one run that compiles it."""

    @cache
    def captured() -> tuple[Any, Any]:
        run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return graph, run()

    def replay() -> Any:
        graph, result = captured()
        graph.replay()
        return result

    return replay


def contest(
    peers: bool,
    *,
    batch: int = 16,
    n: int = 5000,
    max_output: int = 100,
    labelled: bool = True,
    piled: bool = False,
    tied: bool = False,
    dtype: Any = np.float32,
    unaligned: bool = False,
) -> Contest:
    """With `piled`, every pair of boxes overlaps, and the Gaussian is so wide that none is dropped."""
    boxes, scores, labels = workloads.detections(batch_of(batch), n, per_object=n if piled else 25)
    scores = np.ones_like(scores) if tied else scores
    boxes, scores, labels = boxes.astype(jnp.dtype(dtype)), scores.astype(jnp.dtype(dtype)), labels * labelled
    options: dict[str, Any] = {"max_output": max_output, "sigma": 500.0 if piled else 0.5}

    def ours(boxes: Array, scores: Array, labels: Array) -> jo.Detections:
        return jo.soft_nms(boxes, scores, labels=labels if labelled else None, **options)

    calls = {}
    if peers:
        loops = [partial(one_at_a_time, unroll=unroll) for unroll in (1, min(20, max_output // 2))]
        forms = [over_images(partial(form, **options)) for form in by_device(gpu=[*loops, in_rounds], cpu=loops[:1])]
        calls["jax"] = [jax_call(form, boxes, scores, labels, tolerance=0.01) for form in forms]
    if peers and has_torch():
        args = tensor(boxes).permute(2, 0, 1).contiguous(), tensor(scores), tensor(labels)
        runs: list[Callable[[], Any]] = [partial(_with_torch, _torch_step, *args, **options)]
        if on_gpu():
            runs.append(
                _as_cuda_graph(partial(_with_torch, torch.compile(_torch_step, dynamic=False), *args, **options))
            )
        calls["torch"] = [torch_call(run, lambda kept: kept.cpu().numpy(), 0.01) for run in runs]
    return Contest(
        jax_call(ours, boxes, scores, labels, unaligned=unaligned, answer=lambda found: np.asarray(found.scores)),
        calls,
        lambda got, expected: float(np.mean(~(abs(got - expected) <= 1e-4))),  # the share of scores that differ
        f"{dimensions(len(boxes), n)} boxes, {max_output:,} kept",
    )


_ONE: dict[str, Any] = {"batch": 1, "max_output": 1000, "labelled": False}

BENCHMARK = Benchmark(
    place=86,
    rows={
        "targets": [
            target("soft-nms-batch", "`soft_nms`", "with labels", job(contest), 2.5, aim=80),
            target("soft-nms-1k", "`soft_nms`", "", job(contest, **_ONE), 2.5, aim=400),
        ],
        "hostile": [
            hostile("soft-nms-piled", "every box decays in every step", job(contest, piled=True)),
            hostile("soft-nms-tied", "and all start with one score", job(contest, piled=True, tied=True)),
        ],
        "detection-variants": [
            variant("soft-nms-batch", "soft-nms-odd", "an odd size, unaligned", contest, n=4999, unaligned=True),
            variant("soft-nms-batch", "soft-nms-16", "bfloat16", contest, dtype="bfloat16"),
            variant("soft-nms-batch", "soft-nms-20k", "more boxes than shared memory holds", contest, n=20_000),
        ],
        "tenfold": [
            tenfold("soft-nms-batch", "160 images", contest, batch=160),
            tenfold("soft-nms-1k", "50,000 boxes", contest, n=50_000, **_ONE),
        ],
    },
    checks=[Small(contest, batch=2, n=60, max_output=6)],
)
