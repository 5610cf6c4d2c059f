"""A step of training and a pass of detection, each one jitted function of static shapes.

`ops` is `jax_ops`, or anything else with its `rpn_target_assign`, `generate_proposals`, `match_boxes`,
`sample_matches` and `multiscale_roi_align`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_ops as jo
from examples.faster_rcnn.model import BINS, MASK_BINS, MASK_SIZE, Detector
from examples.training.scenes import Scenes
from examples.training.update import State, first_state, update

REGION_WEIGHTS = (10, 10, 5, 5)  # the second stage's corrections are small; these bring them near unit variance
LOSSES = ("objectness", "proposal boxes", "classes", "final boxes", "masks")  # the last only with a mask head
MAX_DETECTIONS = 24


@partial(jax.jit, static_argnames=("model", "steps"))
def initial_state(model: Detector, steps: int, key: Array) -> State:
    return first_state(partial(model.init, method="touch_every_layer"), steps, key)


@partial(jax.jit, static_argnames=("model", "steps", "ops"))
def train_step(model: Detector, steps: int, state: State, scenes: Scenes, ops: Any = jo) -> tuple[State, Array]:
    """One of `steps` updates. It returns the next state, and the `LOSSES` before the update."""
    return update(lambda variables, key: losses(model.bind(variables), scenes, key, ops), steps, state)


def losses(model: Detector, scenes: Scenes, key: Array, ops: Any) -> Array:
    for_anchors, for_regions = jax.random.split(key)
    size = scenes.images.shape[1:3]
    features, outputs, anchors = model.first_stage(scenes.images)

    picked = ops.rpn_target_assign(anchors, scenes.boxes, size, key=for_anchors, gt_valid=scenes.valid)
    guesses = jo.take_valid(jnp.concatenate(outputs, 1), picked.indices)
    objectness = optax.sigmoid_binary_cross_entropy(guesses[..., 4], picked.status == 1)

    # The ground truths join the proposals, so that the second stage has positives from the first step on.
    proposals = _propose(model, outputs, anchors, size, ops)
    boxes = jnp.concatenate([scenes.boxes, proposals.boxes], 1)
    valid = jnp.concatenate([scenes.valid, proposals.valid], 1)
    matches = ops.match_boxes(
        boxes, scenes.boxes, valid=valid, gt_valid=scenes.valid, positive_iou=0.5, negative_iou=0.5, keep_best=False
    )
    sampled = ops.sample_matches(matches, key=for_regions, num_samples=model.regions)
    regions = jo.take_valid(boxes, sampled.indices)
    labels = jo.take_valid(scenes.labels, sampled.matched, fill=model.classes)
    targets = jo.encode_boxes(jo.take_valid(scenes.boxes, sampled.matched), regions, weights=REGION_WEIGHTS)
    deltas, logits = model.second_stage(_pool(model, features, regions, BINS, ops))

    parts = [
        _mean(objectness, picked.status >= 0),
        _mean(jnp.abs(guesses[..., :4] - picked.box_targets).mean(-1), picked.status == 1),
        _mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), sampled.status >= 0),
        _mean(jnp.abs(deltas - targets).mean(-1), sampled.status == 1),
    ]
    if model.masks:  # The positives come first, and are at most a quarter of the sample.
        regions, matched = regions[:, : model.regions // 4], sampled.matched[:, : model.regions // 4]
        cells = model.segment(_pool(model, features, regions, MASK_BINS, ops))
        inked = jo.crop_masks(scenes.masks, regions, matched, MASK_SIZE) >= 0.5
        parts.append(_mean(optax.sigmoid_binary_cross_entropy(cells, inked).mean((-2, -1)), matched >= 0))
    return jnp.stack(parts)


@partial(jax.jit, static_argnames="model")
def detect(model: Detector, variables: Any, images: Array) -> tuple[jo.Detections, Array]:
    """The detections, and for each the probabilities of a mask that spans its box."""
    model, size = model.bind(variables), images.shape[1:3]
    features, outputs, anchors = model.first_stage(images)
    proposals = _propose(model, outputs, anchors, size, jo)
    deltas, logits = model.second_stage(_pool(model, features, proposals.boxes, BINS, jo))
    boxes = jo.clip_boxes(jo.decode_boxes(deltas, proposals.boxes, weights=REGION_WEIGHTS), size)
    options = {"valid": proposals.valid, "background_class": model.classes, "min_size": 0.01}
    found = jo.multiclass_nms(boxes, jax.nn.softmax(logits), 0.5, max_output=MAX_DETECTIONS, **options)
    return found, jax.nn.sigmoid(model.segment(_pool(model, features, found.boxes, MASK_BINS, jo)))


def _propose(model: Detector, outputs: list[Array], anchors: list[Array], size: Any, ops: Any) -> jo.Detections:
    deltas, logits = [x[..., :4] for x in outputs], [x[..., 4] for x in outputs]
    limits = {"pre_nms_top_k": 2 * model.proposals, "max_output": model.proposals}
    return ops.generate_proposals(deltas, logits, anchors, size, **limits)


def _pool(model: Detector, features: list[Array], regions: Array, bins: int, ops: Any) -> Array:
    scales = [1 / stride for stride in model.strides]
    return ops.multiscale_roi_align(
        features, regions, bins, spatial_scales=scales, sampling_ratio=2, canonical_size=model.canonical_size
    )


def _mean(values: Array, counted: Array) -> Array:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)
