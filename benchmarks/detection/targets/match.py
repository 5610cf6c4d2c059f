"""`match_boxes`: its form in plain JAX, for one image, its contest and its rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, has_torch, jax_call, tensor, torch_call, torchvision
from benchmarks.detection.boxes.iou import iou
from benchmarks.detection.targets.scenes import hostile_scenes, scene_boxes, scene_size, usual_variants
from benchmarks.rows import Benchmark, Small, job, target, tenfold


class Matches(NamedTuple):
    status: Array
    matched: Array
    iou: Array


def _meet_each(boxes: Array, truths: Array, bars: Array) -> tuple[Array, Array, Array]:
    """Gives each box's highest IoU, the first ground truth with it, and whether any IoU exceeds its entry of `bars`.

    It is unrolled into one pointwise pass over the boxes, so the table of IoUs is never stored.
    """

    def meet(state: tuple[Array, ...], truth: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        (best, matched, over), (index, box, bar) = state, truth
        overlap = iou(boxes, box)
        return (jnp.maximum(best, overlap), jnp.where(overlap > best, index, matched), over | (overlap > bar)), None

    start = tuple(jnp.zeros(boxes.shape[1], dtype) for dtype in (boxes.dtype, jnp.int32, bool))
    return lax.scan(meet, start, (jnp.arange(len(bars), dtype=jnp.int32), truths.T, bars), unroll=True)[0]


def match_boxes(
    boxes: Array,
    gt_boxes: Array,
    valid: Array | None = None,
    gt_valid: Array | None = None,
    *,
    positive_iou: float = 0.5,
    negative_iou: float = 0.4,
    keep_best: bool = True,
) -> Matches:
    """`gt_boxes` must have at least one row, valid or not."""
    boxes, gt_boxes = lax.stop_gradient((boxes, gt_boxes))
    # Moving masked boxes out of reach is cheaper than masking the matrix.
    away = jnp.array([1, 1, 2, 2], jnp.float32) * 2**20
    if valid is not None:
        boxes = jnp.where(valid[:, None], boxes, away)
    if gt_valid is not None:
        gt_boxes = jnp.where(gt_valid[:, None], gt_boxes, away - 2**22)
    boxes, truths, bars = boxes.T, gt_boxes.T, jnp.full(len(gt_boxes), jnp.inf, boxes.dtype)
    if keep_best:
        # Computing each IoU twice is cheaper than storing it, and the barrier stops XLA from sharing the two.
        bars = jnp.maximum(iou(boxes[:, None], truths[..., None]).max(1) - 1e-5, 0)
        boxes, truths, bars = lax.optimization_barrier((boxes, truths, bars))
    best, matched, best_for_some = _meet_each(boxes, truths, bars)
    positive = (best >= positive_iou) | best_for_some
    negative = best < negative_iou if valid is None else valid & (best < negative_iou)
    status = jnp.where(positive, 1, jnp.where(negative, 0, -1))
    return Matches(status, jnp.where(positive, matched, -1), best)


def _codes(matches: Any) -> np.ndarray:
    """As torchvision has it: the matched index, -1 for a negative, or -2 for ignored."""
    return np.where(matches.status == 1, matches.matched, np.asarray(matches.status) - 1)


def _share_of_other_matches(got: np.ndarray, expected: np.ndarray) -> float:
    """Counted against the anchors that are not negative, or else "all are negative" would pass."""
    return (got != expected).sum() / (expected != -1).sum()


def contest(
    peers: bool,
    scene: str = "objects",
    *,
    batch: int = 8,
    count: int = 50,
    dtype: Any = np.float32,
    odd: bool = False,
    unaligned: bool = False,
) -> Contest:
    anchors, truths = scene_boxes(workloads.anchor_levels(retinanet=True), scene, batch, count, dtype, odd)
    calls = {}
    if peers:
        form = jax.vmap(match_boxes, (None, 0))
        calls["jax"] = [jax_call(form, anchors, truths, tolerance=0.002, answer=_codes)]
    if peers and has_torch():
        matcher = torchvision.models.detection._utils.Matcher(0.5, 0.4, allow_low_quality_matches=True)
        boxes, images = tensor(anchors), list(tensor(truths))
        calls["torch"] = [
            torch_call(
                lambda: [matcher(torchvision.ops.box_iou(image, boxes)) for image in images],
                lambda codes: np.stack([x.cpu().numpy() for x in codes]),
                0.02,  # torchvision counts a best match only if it ties exactly
            )
        ]
    ours = jax_call(jo.match_boxes, anchors, truths, unaligned=unaligned, answer=_codes)
    return Contest(ours, calls, _share_of_other_matches, scene_size(anchors, truths))


BENCHMARK = Benchmark(
    place=60,
    rows={
        "targets": [target("match", "`match_boxes`", "", job(contest), 5, aim=60)],
        "hostile": hostile_scenes("match", contest),
        "training-variants": usual_variants("match", contest),
        "tenfold": [tenfold("match", "500 boxes", contest, count=500)],
    },
    # Among so few anchors, near ties are a large share of the matches, and torchvision counts only exact ones.
    checks=[Small(contest, count=5, batch=2, with_torch=False)],
)
