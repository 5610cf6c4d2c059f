"""`multiclass_nms`: its form in plain JAX, its contest and its rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, by_device, has_torch, tensor, torch, torchvision
from benchmarks.detection.heads.shared import (
    form_options,
    head_contest,
    head_scores,
    hostile_scores,
    suppress_candidates,
    usual_variants,
)
from benchmarks.detection.heads.top_k import Select, level_by_level
from benchmarks.detection.nms.nms import Suppress, nms_by_rounds
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant


def multiclass_nms(
    scores: Array, boxes: Array, candidates: int, size: int, *, nms: Suppress, select: Select
) -> list[Array]:
    """It is only right if the best `candidates` scores fill the result."""
    ((best, pairs),) = select([scores.ravel()], candidates)
    rows, labels = jnp.divmod(pairs, scores.shape[1])
    return suppress_candidates(boxes[rows], best, labels, 0.001, 0.7, size, nms)


def forms() -> list[dict[str, Any]]:
    """The options of `multiclass_nms` that can be the fastest on this device."""
    return by_device(
        gpu=[
            form_options(level_by_level, (chunk, chunk), nms_by_rounds, tile=tile, ordered=True)
            for chunk, tile in ((16, 1024), (8, 1024), (16, 512))
        ],
        cpu=[form_options(level_by_level, (64, 64), nms_by_rounds, tile=128, sweeps=1, ordered=True)],
    )


def contest(
    peers: bool,
    values: str = "trained",
    *,
    batch: int = 32,
    lists: int = 1,
    n: int = 8400,
    classes: int = workloads.CLASSES,
    dtype: Any = np.float32,
    unaligned: bool = False,
    one_spot: bool = False,
    max_output: int = 300,
    **options: Any,
) -> Contest:
    """Each of the `batch` images has `lists` independent tables."""
    boxes, table = workloads.class_table(batch_of(batch) * lists, n)
    scores = head_scores(table[..., :classes], values, dtype)
    if one_spot:  # all but the box with the worst scores, so that no cap on the candidates gives the answer
        boxes[:, 1:], boxes[:, 0] = (100, 100, 200, 200), (0, 0, 50, 50)
        scores = scores.at[:, 0].multiply(0.5)

    def ours(scores: Any, boxes: Any) -> Any:
        return jo.multiclass_nms(boxes, scores, 0.7, score_threshold=0.001, max_output=max_output, **options)

    by_torch = None
    if peers and has_torch():
        images = list(zip(tensor(scores), tensor(boxes), strict=True))
        by_torch = lambda: [_torch_multiclass(*image, max_output, one_spot) for image in images]  # noqa: E731
    # With exactly 8,192 candidates, JAX 0.11 does not finish compiling the rounds for an H100.
    limits = {"candidates": n * classes if one_spot else 5000, "size": max_output}
    plain = [partial(multiclass_nms, **limits, **form) for form in forms() if peers]
    return head_contest(ours, (scores, boxes), [scores], plain, by_torch, unaligned)


def _torch_multiclass(scores: Any, boxes: Any, size: int, uncapped: bool) -> Any:
    """As Ultralytics does it, with its cap of 30,000 candidates; or else class by class."""
    rows, labels = torch.where(scores > 0.001)
    passed = scores[rows, labels]
    if len(passed) > 30_000 and not uncapped:
        passed, best = passed.topk(30_000)
        rows, labels = rows[best], labels[best]
    boxes = boxes[rows]
    if uncapped:
        kept = torchvision.ops.batched_nms(boxes, passed, labels, 0.7)[:size]
    else:
        kept = torchvision.ops.nms(boxes + 4096 * labels[:, None], passed, 0.7)[:size]
    return boxes[kept], labels[kept], passed[kept]


def _option(**option: Any) -> Row:
    """The peers have none of these options, so ours is timed alone."""
    ((key, value),) = option.items()
    return Row(f"multiclass-{key}", f"`{key}={value}`", lambda _: contest(False, **option))


BENCHMARK = Benchmark(
    place=30,
    rows={
        "targets": [target("multiclass", "`multiclass_nms`", "IoU 0.7, 300 out", job(contest), 25, aim=90)],
        "hostile": [
            *hostile_scores("multiclass", contest),
            hostile(
                "multiclass-spot",
                "untrained, and boxes on one spot: all 672,000 pairs are needed",
                job(contest, "untrained", one_spot=True),
            ),
        ],
        "head-variants": [
            *usual_variants("multiclass", contest),
            variant(
                "multiclass", "multiclass-odd", "8,399 x 79, unaligned", contest, n=8399, classes=79, unaligned=True
            ),
        ],
        "others": [
            Row("multiclass-many", "2,048 x 100 x 80, 20 out", job(contest, lists=64, n=100, max_output=20)),
            _option(best_class_only=True),
            _option(background_class=0),
            _option(class_agnostic=True),
            _option(pre_nms_top_k_per_class=50),
        ],
        "tenfold": [tenfold("multiclass", "32 x 84,000 x 80 scores", contest, n=84_000)],
    },
    checks=[Small(contest, n=300, max_output=20, batch=2)],
)
