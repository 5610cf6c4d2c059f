"""`nms`: its forms in plain JAX, each for one image, its contest and its rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import (
    Call,
    Contest,
    batch_of,
    by_device,
    dimensions,
    has_torch,
    jax_call,
    over_images,
    tensor,
    torch_call,
    torchvision,
)
from benchmarks.detection.boxes import rotated
from benchmarks.detection.boxes.iou import shared_and_total_area
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant

# Given boxes, scores, labels or None, a threshold and a size, it lists the kept indices, padded with -1.
# A box whose score is minus infinity is never kept.
Suppress = Callable[[Array, Array, Array | None, float, int], Array]


def _planes(boxes: Array, labels: Array | None) -> Array:
    """The coordinates as `[4, N]`, with the labels as a fifth row if there are any. Rotated boxes have six rows."""
    if boxes.shape[1] == 5:
        return rotated.planes(jnp, boxes)
    return boxes.T if labels is None else jnp.vstack([boxes.T, labels.astype(boxes.dtype)])


def _clashes(a: Array, b: Array, threshold: float) -> Array:
    """`[N, M]`: whether two boxes of `_planes` have one label and an IoU above the threshold. It needs no division."""
    a, b = a[:, :, None], b[:, None]
    if len(a) == 6:
        return rotated.iou(jnp, a, b) > threshold
    shared, total = shared_and_total_area(a, b)
    over = shared * (1 + threshold) > total * threshold
    return over if len(a) == 4 else over & (a[4] == b[4])


def nms_by_loop(
    boxes: Array, scores: Array, labels: Array | None, threshold: float, size: int, *, unroll: int | None = None
) -> Array:
    """Takes the best box left until none is. With `unroll` it takes `size` steps, which keeps the host out of it."""
    planes = _planes(boxes, labels)

    def take(left: Array) -> tuple[Array, Array]:
        best = left.argmax()
        gone = _clashes(planes[:, best, None], planes, threshold)[0] | (jnp.arange(len(left)) == best)
        return jnp.where(gone, -jnp.inf, left), jnp.where(left[best] > -jnp.inf, best, -1)

    def append(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, left, kept = state
        left, best = take(left)
        return count + 1, left, kept.at[count].set(best)

    if unroll:
        return lax.scan(lambda left, _: take(left), scores, length=size, unroll=unroll)[1]
    start = jnp.int32(0), scores, jnp.full(size, -1)
    return lax.while_loop(lambda state: (state[0] < size) & (state[1].max() > -jnp.inf), append, start)[2]


def _survivors(planes: Array, live: Array, threshold: float, sweeps: int) -> Array:
    """For boxes in order of score, iterates "kept unless a kept box beats it" to its fixed point.

    The host decides whether a loop goes on, so each trip makes several sweeps.
    """
    beaten_by = lax.optimization_barrier(jnp.tril(_clashes(planes, planes, threshold), -1))

    def trip(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = state[0]
        for _ in range(sweeps):
            before, kept = kept, live & ~(beaten_by & kept).any(1)
        return kept, (kept != before).any()

    return lax.while_loop(lambda state: state[1], trip, trip((live, True)))[0]


def _append(listed: Array, count: Array | int, values: Array, chosen: Array) -> Array:
    """Writes the chosen values after the first `count` of `listed`, as far as there is room."""
    return listed.at[jnp.where(chosen, count + jnp.cumsum(chosen) - 1, len(listed))].set(values, mode="drop")


def nms_by_matrix(
    boxes: Array, scores: Array, labels: Array | None, threshold: float, size: int, *, sweeps: int = 4
) -> Array:
    """Compares all N x N pairs at once."""
    order = jnp.argsort(-scores)
    kept = _survivors(_planes(boxes, labels)[:, order], scores[order] > -jnp.inf, threshold, sweeps)
    return _append(jnp.full(size, -1), 0, order, kept)


def nms_by_rounds(
    boxes: Array,
    scores: Array,
    labels: Array | None,
    threshold: float,
    size: int,
    *,
    tile: int,
    sweeps: int = 4,
    ordered: bool = False,
) -> Array:
    """Each round settles the best `tile` boxes left, and strikes out all that its survivors suppress.

    `ordered` says that the scores fall already.
    """
    n, tile = len(scores), min(tile, len(scores))
    ranks, planes = jnp.arange(n), _planes(boxes, labels)
    order = ranks if ordered else jnp.argsort(-scores)
    if not ordered:
        planes, scores = planes[:, order], scores[order]
    planes, scores = lax.optimization_barrier((planes, scores))  # or else their gathers are repeated for each pair

    def settle(left: Array, places: Array, live: Array, kept: Array, count: Array | int) -> tuple[Array, ...]:
        won = _survivors(planes[:, places], live, threshold, sweeps)
        left &= ranks > jnp.where(live, places, -1).max()
        winners = jnp.where(won, planes[:, places], jnp.nan)
        return left, winners, _append(kept, count, order[places], won), count + won.sum()

    def next_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, winners, kept, count = state
        left &= ~_clashes(planes, winners, threshold).any(1)
        places = _append(jnp.full(tile, -1), 0, ranks, left)
        return settle(left, places, places >= 0, kept, count)

    left = scores > -jnp.inf
    first = settle(left, ranks[:tile], left[:tile], jnp.full(size, -1), 0)
    return lax.while_loop(lambda state: state[0].any() & (state[3] < size), next_round, first)[2]


def share_of_other_boxes(got: np.ndarray, expected: np.ndarray) -> float:
    """Peers fuse multiply-adds or shift boxes by label, which can tip a pair that sits on the threshold."""
    others = sum(len(np.setxor1d(a[a >= 0], b[b >= 0])) for a, b in zip(got, expected, strict=True))
    return others / (expected >= 0).sum()


def forms_for(n: int, size: int, on_lattice: bool) -> list[Suppress]:
    """The forms that can be the fastest. On a lattice of boxes, the winner depends on how many are kept."""
    if n <= 1024:
        on_gpu, on_cpu = [nms_by_matrix], [partial(nms_by_rounds, tile=64, sweeps=1)]
    else:
        on_gpu = [partial(nms_by_rounds, tile=1024)]
        on_cpu = [partial(nms_by_rounds, tile=tile, sweeps=1) for tile in (64, 256)]
    loop = (on_lattice and n <= 20_000) or by_device(gpu=False, cpu=size <= 1024)
    return by_device(gpu=on_gpu, cpu=on_cpu) + [nms_by_loop] * loop


def contest(
    peers: bool,
    n: int,
    threshold: float = 0.5,
    max_output: int | None = None,
    *,
    batch: int = 1,
    lists: int = 1,
    labelled: bool = False,
    dtype: Any = np.float32,
    unaligned: bool = False,
    equal_scores: bool = False,
    pitch: float | None = None,
    eta: float = 1.0,
    eager: bool = False,
) -> Contest:
    """Each of the `batch` images has `lists` independent lists of `n` boxes. With `eager`, ours is not jitted."""
    boxes, scores, labels = workloads.detections(batch_of(batch) * lists, n)
    if equal_scores:
        scores = np.ones_like(scores)
    if pitch is not None:
        boxes = np.broadcast_to(workloads.lattice(n, pitch), boxes.shape)
    arrays = boxes.astype(dtype), scores.astype(dtype), labels if labelled else None
    size = max_output or n

    def ours(boxes: Any, scores: Any, labels: Any) -> Any:
        return jo.nms(boxes, scores, threshold, max_output=max_output, labels=labels, eta=eta)

    calls: dict[str, list[Call]] = {}
    peers = peers and eta == 1
    if peers and not eager:
        forms = [partial(form, threshold=threshold, size=size) for form in forms_for(n, size, pitch is not None)]
        calls["jax"] = [jax_call(over_images(form), *arrays, tolerance=0.002) for form in forms]
    if peers and has_torch():
        images = list(zip(tensor(boxes), tensor(scores), tensor(labels), strict=True))
        shifted = [(b + 4096 * c[:, None] * labelled, s) for b, s, c in images]
        runs = [lambda: [torchvision.ops.nms(*image, threshold)[:size] for image in shifted]]
        runs += [lambda: [torchvision.ops.batched_nms(*image, threshold)[:size] for image in images]] * labelled
        calls["torch"] = [
            torch_call(run, lambda kept: [k.cpu().numpy() for k in kept], 0.02 * labelled + 0.002) for run in runs
        ]
    call = jax_call(ours, *arrays, unaligned=unaligned)
    if eager:
        call = replace(call, run=partial(ours, *call.args))
    shape = scores.shape if len(scores) > 1 else (n,)
    return Contest(call, calls, share_of_other_boxes, f"{dimensions(*shape)} boxes")


_LABELLED = {"batch": 16, "labelled": True}
_MEDIUM = 12_000, 0.7, 2000

BENCHMARK = Benchmark(
    place=10,
    rows={
        "targets": [
            target("nms-1k", "`nms`, small", "IoU 0.5", job(contest, 1000), 2.5, aim=55),
            target("nms-12k", "`nms`, medium", "IoU 0.7, 2,000 out", job(contest, *_MEDIUM), 9, aim=70),
            target("nms-100k", "`nms`, large", "IoU 0.5", job(contest, 100_000), 10, aim=180),
            target("nms-batch", "`nms` with labels", "100 out", job(contest, 5000, 0.5, 100, **_LABELLED), 9, aim=55),
        ],
        "uses": [target("nms-eager", "`nms` without `jit`", "IoU 0.5", job(contest, 300, eager=True), 1.5, aim=60)],
        "hostile": [
            hostile("nms-tied", "`nms-12k`, every score equal", job(contest, *_MEDIUM, equal_scores=True)),
            hostile("nms-same", "12,000 copies of one box", job(contest, 12_000, pitch=0)),
            hostile(
                "nms-chain", "12,000 boxes, each over the next", job(contest, 12_000, pitch=0.25, equal_scores=True)
            ),
            hostile("nms-apart-1k", "1,000 boxes, none overlapping", job(contest, 1000, pitch=2)),
            Row(
                "nms-apart-100k",
                "none overlapping",
                job(contest, 100_000, pitch=2),
                aim=400,
                like="nms-100k",
                times=3,
                scaled=False,
                gpu_only=True,
            ),
        ],
        "detection-variants": [
            variant("nms-12k", "nms-odd", "12,347 boxes, unaligned", contest, 12_347, 0.7, 2000, unaligned=True),
            variant("nms-12k", "nms-16", "`nms-12k` in float16", contest, *_MEDIUM, dtype=jnp.float16),
            Row("nms-64", "`nms-12k` in float64", job(contest, *_MEDIUM, dtype=jnp.float64), like="nms-12k", x64=True),
            variant("nms-batch", "nms-one", "batch 1", contest, 5000, 0.5, 100, batch=1, labelled=True),
            variant("nms-batch", "nms-many", "4,096 x 100 boxes", contest, 100, lists=4096),
        ],
        "others": [Row("nms-eta", "`nms-12k` with `eta=0.999`", job(contest, *_MEDIUM, eta=0.999))],
        "tenfold": [
            tenfold("nms-1k", "10,000 boxes, all out: 100 times the pairs", contest, 10_000, times=100),
            tenfold("nms-12k", "120,000 boxes, 2,000 out", contest, 120_000, 0.7, 2000),
            tenfold("nms-100k", "1,000,000 boxes, all out: 100 times the pairs", contest, 1_000_000, times=100),
            tenfold("nms-batch", "16 x 50,000 boxes", contest, 50_000, 0.5, 100, **_LABELLED),
        ],
    },
    checks=[Small(contest, n=200, batch=2), Small(contest, n=1500, max_output=50, labelled=True, batch=2)],
)
