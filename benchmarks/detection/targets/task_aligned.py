"""`task_aligned_assign`: its forms in plain JAX and in torch, its contest and its rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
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
    tensor,
    torch,
    torch_call,
)
from benchmarks.rows import Benchmark, Small, hostile, job, target, tenfold, variant

TOP_K = 10

Pick = Callable[[Array], Sequence[Array]]


# The next four serve both libraries. `xp` is `jax.numpy` or `torch`, and a box is its corners and its aspect angle.
def _measured(xp: Any, boxes: Any) -> Any:
    x1, y1, x2, y2 = (boxes[..., i] for i in range(4))
    return xp.stack([x1, y1, x2, y2, xp.arctan((x2 - x1) / (y2 - y1 + 1e-7))])


def _ciou(xp: Any, a: Any, b: Any) -> Any:
    width, height = (xp.clip(xp.minimum(a[i + 2], b[i + 2]) - xp.maximum(a[i], b[i]), 0, None) for i in (0, 1))
    iou = width * height / (sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - width * height)
    apart = sum((a[i] + a[i + 2] - b[i] - b[i + 2]) ** 2 for i in (0, 1)) / 4
    diagonal = sum((xp.maximum(a[i + 2], b[i + 2]) - xp.minimum(a[i], b[i])) ** 2 for i in (0, 1))
    v = 4 / np.pi**2 * (a[4] - b[4]) ** 2
    return xp.clip(iou - apart / (diagonal + 1e-7) - v * v / (1 + 1e-7 - iou + v), 0, None)


def _holds(box: Any, points: Any) -> Any:
    x, y = points[..., 0], points[..., 1]
    return (x > box[0]) & (x < box[2]) & (y > box[1]) & (y < box[3])


def _alignment(xp: Any, score: Any, overlap: Any) -> Any:
    return xp.sqrt(score) * (overlap * overlap) ** 3


def _by_top_k(x: Array) -> Sequence[Array]:
    return [found.reshape(*x.shape[:-1], TOP_K) for found in lax.top_k(x.reshape(-1, x.shape[-1]), TOP_K)]


def _by_argmax(x: Array) -> Sequence[Array]:
    found, left = [], x
    for _ in range(TOP_K):
        value, place = left.max(-1, keepdims=True), left.argmax(-1, keepdims=True)
        left = jnp.where((x < value) | ((x == value) & (jnp.arange(x.shape[-1]) > place)), x, -1)
        found.append((value, place))
    return [jnp.concatenate(column, -1) for column in zip(*found, strict=True)]


def _settle(
    scores: Array, boxes: Array, points: Array, truths: Array, labels: Array, valid: Array, values: Array, picks: Array
) -> tuple[Array, Array]:
    """For one image, from each truth's picks `[G, K]`. Only the points that were picked are looked at again."""
    claimed, picks = values.ravel() > 0, picks.ravel()
    places, boxes = jnp.where(claimed, picks, len(scores)), boxes[:, picks]
    rivals = jnp.where(valid & _holds(truths, points[picks, None]), _ciou(jnp, truths, boxes[..., None]), 0)
    contested = jnp.zeros(len(scores), int).at[places].add(1, mode="drop")[picks] > 1
    owner = jnp.where(contested, rivals.argmax(1), jnp.arange(len(picks)) // TOP_K)
    overlap = jnp.where(claimed, _ciou(jnp, truths[:, owner], boxes), 0)
    aligned = _alignment(jnp, scores[picks, labels[owner]], overlap)
    best_overlap, best_aligned = (jnp.zeros(len(labels)).at[owner].max(x)[owner] for x in (overlap, aligned))
    targets = jnp.zeros(len(scores)).at[places].set(aligned * best_overlap / (best_aligned + 1e-9), mode="drop")
    return jnp.full(len(scores), -1).at[places].set(owner, mode="drop"), targets


def assign(
    scores: Array,
    boxes: Array,
    points: Array,
    truths: Array,
    labels: Array,
    valid: Array,
    *,
    pick: Pick,
    chunk: int = 0,
) -> tuple[Array, Array]:
    """For a batch. With `chunk`, a loop takes that many real truths at a time, in place of all the padded ones."""
    boxes, truths = lax.optimization_barrier((_measured(jnp, boxes), _measured(jnp, truths)))
    (batch, count), total = labels.shape, labels.size

    def picks(image: Array, truth: Array, its_scores: Array) -> Sequence[Array]:
        own = truths[:, image, truth, None]
        inside = valid[image, truth, None] & _holds(own, points)
        return pick(jnp.where(inside, _alignment(jnp, its_scores, _ciou(jnp, own, boxes[:, image])), 0))

    def next_chunk(number: Array, found: list[Array]) -> list[Array]:
        places = lax.dynamic_slice(real, (number * chunk,), (chunk,))
        image, truth = jnp.divmod(jnp.minimum(places, total - 1), count)
        new = picks(image, truth, scores[image, :, labels[image, truth]])
        return [x.at[places].set(rows, mode="drop") for x, rows in zip(found, new, strict=True)]

    if chunk:
        (real,) = jnp.nonzero(valid.ravel(), size=total + chunk, fill_value=total)
        empty = [jnp.zeros((total, TOP_K), dtype) for dtype in (scores.dtype, np.int32)]
        found = [x.reshape(batch, count, TOP_K) for x in lax.fori_loop(0, -(-valid.sum() // chunk), next_chunk, empty)]
    else:
        image, by_class = jnp.arange(batch)[:, None], lax.optimization_barrier(scores.swapaxes(1, 2))
        found = list(picks(image, jnp.arange(count)[None], by_class[image, labels]))
    return jax.vmap(_settle, (0, 1, None, 1, 0, 0, 0, 0))(scores, boxes, points, truths, labels, valid, *found)


def _with_torch(scores: Any, boxes: Any, points: Any, truths: Any, labels: Any, valid: Any, *, sparse: bool) -> Any:
    """With `sparse`, only the pairs with the point inside are measured."""
    boxes, truths = _measured(torch, boxes), _measured(torch, truths)
    inside = valid[..., None] & _holds(truths[..., None], points)
    if sparse:
        pairs = image, truth, point = inside.nonzero(as_tuple=True)
        some = _ciou(torch, truths[:, image, truth], boxes[:, image, point])
        measures = some, _alignment(torch, scores[image, point, labels[image, truth]], some)
        overlap, aligned = (scores.new_zeros(inside.shape).index_put_(pairs, x) for x in measures)
    else:
        overlap = torch.where(inside, _ciou(torch, truths[..., None], boxes[:, :, None]), 0)
        aligned = _alignment(
            torch, scores.mT[torch.arange(len(scores), device=scores.device)[:, None], labels], overlap
        )
    values, picks = (x.flatten(1) for x in aligned.topk(TOP_K))
    claimed, claimant = (values > 0).long(), torch.arange(picks.shape[1], device=picks.device) // TOP_K
    claims, lone = (labels.new_zeros(scores.shape[:2]).scatter_add(1, picks, x) for x in (claimed, claimed * claimant))
    owner = torch.where(claims > 1, overlap.argmax(1), lone)
    overlap, aligned = (x.gather(1, owner[:, None])[:, 0] * (claims > 0) for x in (overlap, aligned))
    best_overlap, best_aligned = (
        scores.new_zeros(labels.shape)
        .scatter_reduce(1, owner.gather(1, picks), x.gather(1, picks), "amax")
        .gather(1, owner)
        for x in (overlap, aligned)
    )
    return torch.where(claims > 0, owner, -1), aligned * best_overlap / (best_aligned + 1e-9)


def _scene(scene: str, batch: int, side: int, count: int) -> list[np.ndarray]:
    """Points at three strides of a square image. Each predicts, with an error, the truth that it is deepest inside."""
    rng = np.random.default_rng(0)
    points = np.vstack([(np.indices((side // s,) * 2)[::-1].reshape(2, -1).T + 0.5) * s for s in (8, 16, 32)])
    counts = np.minimum(rng.geometric(1 / 7.3, batch), count) if scene == "coco" else np.full(batch, count)
    smallest, largest = {"coco": (16, 512), "crowd": (4, 128), "covering": (2 * side, 3 * side)}[scene]
    sides = np.exp(
        rng.uniform(np.log(smallest), np.log(largest), (batch, count, 1)) + rng.normal(0, 0.25, (batch, count, 2))
    )
    sides = np.maximum(sides, side) if scene == "covering" else np.minimum(sides, side - 1)
    corner = rng.random(sides.shape) * (side - sides)
    truths, labels = np.concatenate([corner, corner + sides], -1), rng.integers(workloads.CLASSES, size=(batch, count))
    scores, boxes = 0.01 * rng.random((batch, len(points), workloads.CLASSES), np.float32), []
    for i, real in enumerate(counts):
        centres = corner[i, :real] + sides[i, :real] / 2
        nearest = np.maximum(*(abs(points[:, k, None] - centres[:, k]) / sides[i, :real, k] for k in (0, 1))).argmin(1)
        error = rng.normal(0, 0.08, (len(points), 4))
        boxes.append(truths[i, nearest] + error * np.tile(sides[i, nearest], 2))
        scores[i, np.arange(len(points)), labels[i, nearest]] = np.exp(-3 * abs(error).sum(1))
    floats = (np.asarray(x, np.float32) for x in (boxes, points, truths))
    return [scores, *floats, labels.astype(np.int32), np.arange(count) < counts[:, None]]


def _share_that_differ(got: np.ndarray, expected: np.ndarray) -> float:
    """Counted against the points that have a truth, or else "all are background" would pass."""
    return float((~(abs(got - expected) <= 1e-3)).any(0).sum() / (expected[0] >= 0).sum())


def contest(
    peers: bool,
    scene: str = "coco",
    *,
    batch: int = 32,
    side: int = 640,
    count: int = 100,
    dtype: Any = np.float32,
    shuffled: bool = False,
    unaligned: bool = False,
) -> Contest:
    scores, boxes, points, *truths = _scene(scene, batch_of(batch), side, count)
    if shuffled:
        order = np.random.default_rng(0).permutation(len(points))
        scores, boxes, points = scores[:, order], boxes[:, order], points[order]
    args = scores.astype(jnp.dtype(dtype)), boxes.astype(jnp.dtype(dtype)), points, *truths
    calls = {}
    if peers:
        dense, loop = partial(assign, pick=_by_top_k), partial(assign, pick=_by_top_k, chunk=8 * len(scores))
        forms = by_device(gpu=[dense, loop, partial(assign, pick=_by_argmax)], cpu=[dense, loop])
        calls["jax"] = [jax_call(form, *args, tolerance=0.01, answer=np.stack) for form in forms]
    if peers and has_torch():
        # torch pads only to the most truths in the batch.
        boxes_of, labels, valid = (tensor(x[:, : truths[2].sum(1).max()]) for x in truths)
        tensors = *map(tensor, args[:3]), boxes_of, labels.long(), valid
        runs = [partial(_with_torch, *tensors, sparse=True)]
        if on_gpu():
            runs.append(partial(torch.compile(_with_torch, dynamic=False), *tensors, sparse=False))
        calls["torch"] = [
            torch_call(run, lambda found: np.stack([x.cpu().numpy() for x in found]), 0.01) for run in runs
        ]
    ours = jax_call(
        lambda *args: jo.task_aligned_assign(*args[:5], gt_valid=args[5]),
        *args,
        unaligned=unaligned,
        answer=lambda found: np.stack([found.matched, found.scores]),
    )
    size = f"{dimensions(*scores.shape[:2])} points, {count} truths"
    return Contest(ours, calls, _share_that_differ, size, unread_bytes=args[0].nbytes)


_CROWD: dict[str, Any] = {"side": 1280, "count": 500}

BENCHMARK = Benchmark(
    place=87,
    rows={
        "targets": [
            target("task-aligned", "`task_aligned_assign`", "COCO's numbers of objects", job(contest), 5, aim=60),
            target(
                "task-aligned-crowd",
                "`task_aligned_assign`",
                "crowds of small objects",
                job(contest, "crowd", batch=16, **_CROWD),
                20,
                aim=120,
            ),
        ],
        "hostile": [
            hostile("task-aligned-covering", "every truth covers the image", job(contest, "covering")),
            hostile("task-aligned-shuffled", "the points are in no order", job(contest, shuffled=True)),
        ],
        "training-variants": [
            variant("task-aligned", "task-aligned-one", "batch 1", contest, batch=1),
            variant("task-aligned", "task-aligned-odd", "odd sizes, unaligned", contest, side=664, unaligned=True),
            variant("task-aligned", "task-aligned-16", "bfloat16", contest, dtype="bfloat16"),
        ],
        "tenfold": [
            tenfold("task-aligned", "320 images", contest, batch=320),
            tenfold("task-aligned-crowd", "5,000 truths", contest, "crowd", batch=16, side=1280, count=5000),
        ],
    },
    checks=[Small(contest, scene="crowd", batch=2, side=96, count=20)],  # Triton fails to compile 12 truths
)
