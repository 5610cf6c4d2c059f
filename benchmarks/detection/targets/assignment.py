"""`linear_sum_assignment`: its form in plain JAX, for one problem, its contest and its rows.

torch has no solver, and its detectors copy the costs to the host for SciPy. So that is what the torch column times.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Call, Contest, batch_of, dimensions, has_torch, jax_call, on_gpu, over_images, tensor
from benchmarks.rows import Benchmark, Row, Small, hostile, job, streaming_target, tenfold, variant

try:
    from scipy import optimize
except ImportError:
    optimize = None

_threads = ThreadPoolExecutor(8)


def shortest_paths(cost: Array, valid: Array) -> Array:
    """Gives each valid ground truth of `cost[Q, G]` its query, by a greedy start and a search for each one left over.

    It sums in the costs' dtype, and needs them finite, with `Q >= G`.
    """
    cost = cost.T.astype(jnp.promote_types(cost.dtype, np.float32))
    truths, queries = (jnp.arange(n) for n in cost.shape)
    wish = cost.argmin(1)
    owner = jnp.full(len(queries), len(truths)).at[jnp.where(valid, wish, len(queries))].min(truths, mode="drop")
    left_over, owner = valid & (owner[wish] != truths), jnp.where(owner < len(truths), owner, -1)

    def place_one(state: tuple[Array, ...]) -> tuple[Array, ...]:
        price, owner, left_over = state
        truth = left_over.argmax()

        def extend(search: tuple[Array, ...]) -> tuple[Array, ...]:
            length, via, settled, query, _ = search
            settled |= queries == query
            reduced = cost[owner[query]] - price
            onward = length[query] + (reduced - reduced[query])
            shorter = (onward < length) & ~settled
            length = jnp.where(shorter, onward, length)
            nearest = jnp.where(settled, jnp.inf, length).argmin()
            return length, jnp.where(shorter, query, via), settled, nearest, owner[nearest] >= 0

        length = cost[truth] - price
        first = length.argmin()
        start = length, jnp.full(len(queries), -1), queries < 0, first, left_over.any() & (owner[first] >= 0)
        length, via, settled, free, _ = lax.while_loop(lambda search: search[-1], extend, start)

        def hand_over(walk: tuple[Array, Array]) -> tuple[Array, Array]:
            query, owners = walk
            return via[query], jnp.where(queries == query, jnp.where(via[query] < 0, truth, owner[via[query]]), owners)

        _, owners = lax.while_loop(lambda walk: walk[0] >= 0, hand_over, (free, owner))
        return price + jnp.where(settled, length - length[free], 0), owners, left_over & (truths != truth)

    _, owner, _ = lax.while_loop(lambda s: s[-1].any(), place_one, (jnp.zeros_like(cost[0]), owner, left_over))
    return (owner == truths[:, None]).argmax(1)


def _detr_cost(rng: np.random.Generator, queries: int, truths: int, count: int) -> np.ndarray:
    """DETR's cost part-way through training. Objects come in crowds, and a third of the queries are near one."""
    extent = np.tile(workloads.IMAGE_SIZE[::-1], 2)
    objects, guesses = (workloads.objects(rng, n) / extent for n in (truths, queries))
    crowd, near = rng.random(truths) < 0.5, rng.random(queries) < 1 / 3
    objects[crowd] = (objects[rng.integers(3, size=truths)] + np.tile(rng.normal(0, 0.05, (truths, 2)), 2))[crowd]
    aim = rng.integers(count, size=queries)
    sides = np.tile(objects[aim, 2:] - objects[aim, :2], 2)
    guesses[near] = (objects[aim] + sides * rng.uniform(-0.3, 0.3, (queries, 4)))[near]
    labels = np.minimum(rng.geometric(0.3, truths), workloads.CLASSES) - 1
    logits = rng.normal(-4, 1, (queries, workloads.CLASSES))
    logits[near, labels[aim[near]]] += 4
    giou = np.asarray(jo.box_iou(guesses, objects, kind="giou"))
    return 5 * abs(guesses[:, None] - objects).sum(-1) - 2 * giou - 2 / (1 + np.exp(-logits[:, labels]))


def _costs(scene: str, batch: int, queries: int, truths: int) -> tuple[np.ndarray, np.ndarray]:
    """Costs `[batch, queries, truths]`, and each problem's number of valid ground truths."""
    rng, shape, counts = np.random.default_rng(0), (batch, queries, truths), np.full(batch, truths)
    if scene == "coco":  # a mean near 7, and a long tail
        counts = np.rint(rng.lognormal(1.5, 1, batch)).clip(1, truths).astype(int)
    if scene == "uniform":
        return rng.random(shape), counts
    if scene == "equal":
        return np.ones(shape), counts
    if scene == "products":
        return np.broadcast_to(np.outer(range(queries), range(truths)), shape), counts
    return np.stack([_detr_cost(rng, queries, truths, count) for count in counts]), counts


def _with_scipy(to_host: Callable[[], np.ndarray], counts: np.ndarray, each: Callable[..., Any]) -> list[np.ndarray]:
    def solve(cost: np.ndarray, count: int) -> np.ndarray:
        return optimize.linear_sum_assignment(cost[:, :count].T)[1]

    return list(each(solve, to_host(), counts))


def contest(
    peers: bool,
    scene: str = "detr",
    *,
    batch: int = 96,
    queries: int = 900,
    truths: int = 100,
    dtype: Any = np.float32,
    truths_first: bool = False,
    unaligned: bool = False,
) -> Contest:
    cost, counts = _costs(scene, batch_of(batch), queries, truths)
    cost, valid = cost.astype(jnp.dtype(dtype)), np.arange(truths) < counts[:, None]
    on_host = cost.astype(np.promote_types(cost.dtype, np.float32))

    def totals(chosen: Any) -> np.ndarray:
        """Ties may fall either way, so answers are compared by each problem's total. Using a query twice gives NaN."""
        chosen = [np.asarray(x)[:count] for x, count in zip(chosen, counts, strict=True)]
        sums = [one[x, np.arange(len(x))].sum(dtype=float) for one, x in zip(on_host, chosen, strict=True)]
        return np.where([len(set(x)) == len(x) for x in chosen], sums, np.nan)

    def ours(cost: Array, valid: Array) -> Array:
        if truths_first:
            return jo.linear_sum_assignment(cost, row_valid=valid).row_to_col
        return jo.linear_sum_assignment(cost, col_valid=valid).col_to_row

    calls = {}
    if peers:
        calls["jax"] = [jax_call(over_images(shortest_paths), cost, valid, tolerance=1e-4, answer=totals)]
    if peers and optimize is not None and (has_torch() or not on_gpu()):
        used = tensor(on_host)[..., : counts.max()] if on_gpu() else on_host
        to_host = (lambda: used.cpu().numpy()) if on_gpu() else (lambda: used)
        maps = [map, _threads.map] if len(cost) > 1 else [map]
        calls["torch"] = [
            Call(partial(_with_scipy, to_host, counts, each), lambda _: None, totals, 1e-9) for each in maps
        ]
    given = cost.swapaxes(1, 2).copy() if truths_first else cost
    return Contest(
        jax_call(ours, given, valid, unaligned=unaligned, answer=totals),
        calls,
        lambda got, expected: float((abs(got - expected) / np.maximum(abs(expected), 1)).max()),
        f"{dimensions(len(cost), queries, truths)} costs",
        unread_bytes=int((~valid).sum()) * queries * cost.itemsize,
    )


def _target(name: str, work: str, scene: str, speedup: float, aim: float, **sizes: int) -> Row:
    build = job(contest, scene, **sizes)
    return streaming_target(name, "`linear_sum_assignment`", f"{work}; SciPy stands for torch", build, speedup, aim)


BENCHMARK = Benchmark(
    place=85,
    rows={
        "targets": [
            _target("assign-coco", "COCO's numbers of objects", "coco", 25, 50, queries=300),
            _target("assign-900", "crowds of objects", "detr", 100, 120),
            _target("assign-1024", "uniform", "uniform", 3, 15_000, batch=1, queries=1024, truths=1024),
        ],
        "hostile": [
            hostile("assign-equal", "all costs are equal", job(contest, "equal", queries=300)),
            hostile("assign-products", "every search is as long as can be", job(contest, "products", queries=100)),
        ],
        "training-variants": [
            variant("assign-900", "assign-one", "batch 1", contest, batch=1),
            variant(
                "assign-900", "assign-odd", "odd sizes, unaligned", contest, queries=899, truths=99, unaligned=True
            ),
            variant("assign-900", "assign-rows", "a row for each ground truth", contest, truths_first=True),
            variant("assign-900", "assign-16", "bfloat16", contest, dtype="bfloat16"),
            variant("assign-900", "assign-64", "float64", contest, dtype="float64"),
        ],
        "tenfold": [
            tenfold("assign-coco", "960 problems", contest, "coco", batch=960, queries=300),
            tenfold("assign-900", "960 problems", contest, batch=960),
            tenfold("assign-1024", "10 problems", contest, "uniform", batch=10, queries=1024, truths=1024),
        ],
    },
    checks=[Small(contest, scene="coco", batch=3, queries=12, truths=10)],
)
