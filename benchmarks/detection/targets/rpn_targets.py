"""`rpn_target_assign`: its form in plain JAX, for one image, its contest and its rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, has_torch, jax_call, tensor, torch_call, torchvision
from benchmarks.detection.targets.match import match_boxes
from benchmarks.detection.targets.sample import Samples, sample_matches, share_of_other_samples, tallies
from benchmarks.detection.targets.scenes import hostile_scenes, scene_boxes, scene_size, usual_variants
from benchmarks.rows import Benchmark, Small, job, target, tenfold, variant


def rpn_target_assign(
    anchors: Array,
    gt_boxes: Array,
    key: Array | None,
    gt_valid: Array | None = None,
    *,
    num_samples: int = 256,
    positive_fraction: float = 0.5,
    positive_iou: float = 0.7,
    negative_iou: float = 0.3,
) -> Samples:
    thresholds = {"positive_iou": positive_iou, "negative_iou": negative_iou}
    # Without the barrier, XLA would repeat the matching inside each fusion that reads it.
    matches = lax.optimization_barrier(match_boxes(anchors, gt_boxes, None, gt_valid, **thresholds))
    samples = sample_matches(matches, key, num_samples=num_samples, positive_fraction=positive_fraction)
    start = anchors[samples.indices]
    positive = samples.status[:, None] == 1
    goal = jnp.where(positive, gt_boxes[samples.matched], start)
    sides, goal_sides = start[:, 2:] - start[:, :2], goal[:, 2:] - goal[:, :2]
    shift = ((goal[:, :2] + goal_sides / 2) - (start[:, :2] + sides / 2)) / sides
    return samples._replace(box_targets=jnp.where(positive, jnp.hstack([shift, jnp.log(goal_sides / sides)]), 0))


def contest(
    peers: bool,
    scene: str = "objects",
    *,
    batch: int = 8,
    count: int = 50,
    dtype: Any = np.float32,
    odd: bool = False,
    unaligned: bool = False,
    **options: Any,
) -> Contest:
    anchors, truths = map(
        jnp.asarray, scene_boxes(workloads.anchor_levels(retinanet=False), scene, batch, count, dtype, odd)
    )
    from_samples, from_masks = tallies(
        lambda: jo.match_boxes(anchors, truths, positive_iou=0.7, negative_iou=0.3).status
    )
    key, calls = jax.random.key(0), {}
    if peers:
        form, keys = jax.vmap(rpn_target_assign, (None, 0, 0)), jax.random.split(key, len(truths))
        calls["jax"] = [jax_call(form, anchors, truths, keys, tolerance=0.01, answer=from_samples)]
    if peers and has_torch():
        rpn = torchvision.models.detection.rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)
        per_image, images = [tensor(anchors)] * len(truths), [{"boxes": boxes} for boxes in tensor(truths)]

        def by_torch() -> Any:
            labels, goals = rpn.assign_targets_to_anchors(per_image, images)
            return rpn.fg_bg_sampler(labels), rpn.box_coder.encode(goals, per_image)

        calls["torch"] = [torch_call(by_torch, lambda result: from_masks(result[0]), 0.02)]

    def ours(anchors: Any, truths: Any, key: Any) -> Any:
        return jo.rpn_target_assign(anchors, truths, workloads.IMAGE_SIZE, key=key, **options)

    call = jax_call(ours, anchors, truths, key, unaligned=unaligned, answer=from_samples)
    return Contest(call, calls, share_of_other_samples, scene_size(anchors, truths))


BENCHMARK = Benchmark(
    place=70,
    rows={
        "targets": [target("rpn-targets", "`rpn_target_assign`", "256 drawn", job(contest), 12, aim=80)],
        "hostile": hostile_scenes("rpn-targets", contest),
        "training-variants": [
            *usual_variants("rpn-targets", contest),
            variant("rpn-targets", "rpn-targets-inside", "`straddle_threshold=0`", contest, straddle_threshold=0),
        ],
        "tenfold": [tenfold("rpn-targets", "80 images", contest, batch=80)],
    },
    # Among so few anchors, near ties are a large share of the matches, and torchvision counts only exact ones.
    checks=[Small(contest, count=5, batch=2, with_torch=False)],
)
