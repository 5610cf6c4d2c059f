"""Times a training step of the Faster R-CNN example at COCO's sizes, with jax_ops and with plain JAX in its place.

The network is the example's shallow one, freshly initialised, with 5 levels, 3 anchors a cell, 1,000 proposals and
512 sampled regions an image, 80 classes and no mask head. Both steps run the same layers, losses and update.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_ops as jo
from benchmarks import whole_step, workloads
from benchmarks.contest import over_images
from benchmarks.detection.heads import proposals
from benchmarks.detection.targets import match, rpn_targets, sample
from benchmarks.sampling.bilinear import in_float32
from benchmarks.sampling.roi_align import multiscale
from benchmarks.whole_step import SCHEDULE
from examples.faster_rcnn.model import Detector
from examples.faster_rcnn.step import LOSSES, initial_state, train_step


class PlainOps:
    """The peers, mapped over a batch, under the signatures that the step calls."""

    @staticmethod
    def rpn_target_assign(anchors: Any, gt_boxes: Array, image_size: Any, *, key: Array, gt_valid: Array) -> Any:
        keys = jax.random.split(key, len(gt_boxes))
        return jax.vmap(partial(rpn_targets.rpn_target_assign, jnp.concatenate(anchors)))(gt_boxes, keys, gt_valid)

    @staticmethod
    def generate_proposals(deltas: Any, scores: Any, anchors: Any, image_size: Any, **limits: int) -> Any:
        if limits != {"pre_nms_top_k": 2000, "max_output": 1000}:
            raise ValueError(f"the plain proposals keep 1,000 of 2,000 a level, got {limits}")
        propose = partial(proposals.proposals, anchors=anchors, image_size=image_size, **proposals.forms()[0])
        boxes, levels, _ = over_images(propose)(*jax.lax.stop_gradient((deltas, scores)))
        return SimpleNamespace(boxes=boxes, valid=levels >= 0)

    @staticmethod
    def match_boxes(boxes: Array, gt_boxes: Array, *, valid: Array, gt_valid: Array, **options: Any) -> Any:
        return jax.vmap(partial(match.match_boxes, **options))(boxes, gt_boxes, valid, gt_valid)

    @staticmethod
    def sample_matches(matches: Any, *, key: Array, **options: Any) -> Any:
        keys = jax.random.split(key, len(matches.status))
        return jax.vmap(partial(sample.sample_matches, **options))(matches, keys)

    @staticmethod
    def multiscale_roi_align(
        features: Any, rois: Array, bins: int, *, spatial_scales: Any, sampling_ratio: int, **options: Any
    ) -> Array:
        pool = partial(
            multiscale.multiscale_roi_align, bins=bins, scales=spatial_scales, ratio=sampling_ratio, **options
        )
        forward = over_images(partial(pool, pyramid=multiscale.selected_level))
        backward = over_images(in_float32(partial(pool, pyramid=multiscale.joined_levels)))

        # The fastest form of the values is not the one with the fastest gradient. The rois are constants here.
        def pull_back(inputs: tuple[Any, Array], cotangent: Array) -> tuple[Any, None]:
            return jax.vjp(backward, *inputs)[1](cotangent)[0], None

        both = jax.custom_vjp(forward)
        both.defvjp(lambda *inputs: (forward(*inputs), inputs), pull_back)
        return both(features, rois)


def coco_detector(width: int, dtype: str) -> Detector:
    anchors = {"strides": (4, 8, 16, 32, 64), "anchor_sizes": (8,), "anchor_ratios": (0.5, 1, 2)}
    second_stage = {"canonical_size": 224, "proposals": 1000, "regions": 512, "masks": False}
    return Detector(width, workloads.CLASSES, **anchors, **second_stage, dtype=dtype)


def main() -> None:
    args = whole_step.parse("detector_step", __doc__, batch=8)
    model, scenes = coco_detector(args.width, args.dtype), whole_step.coco_scenes(args.batch, args.size)
    state = initial_state(model, SCHEDULE, jax.random.key(0))
    whole_step.describe(args)
    print(f"Losses are {', '.join(LOSSES[:-1])}. They differ a little, as each version draws its own samples.")
    ours, plain = (train_step.lower(model, SCHEDULE, state, scenes, ops) for ops in (jo, PlainOps))
    whole_step.compare(ours, plain, (state, scenes), args.repeats)


if __name__ == "__main__":
    main()
