"""A step of training and a pass of detection, each one jitted function of static shapes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_ops as jo
from examples.deformable_detr.model import Detector, Guesses, extent
from examples.training.scenes import Scenes
from examples.training.update import State, first_state, update

FOCAL_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2, 5, 2  # in the losses and in the cost of a match
LOSSES = tuple(f"{part} {loss}" for part in ("encoder", "decoder") for loss in ("focal", "L1", "GIoU"))

# The usual alpha is 0.25. A backbone that starts from scratch needs more weight on the few positives.
_focal = partial(optax.sigmoid_focal_loss, alpha=0.5, gamma=2)


@partial(jax.jit, static_argnames=("model", "steps"))
def initial_state(model: Detector, steps: int, key: Array) -> State:
    images = jnp.zeros((1, 8, 8 * model.queries, 3))  # any size with a pixel for each query gives the same variables
    return first_state(lambda key: model.init(key, images), steps, key)


@partial(jax.jit, static_argnames=("model", "steps"))
def train_step(model: Detector, steps: int, state: State, scenes: Scenes) -> tuple[State, Array]:
    """One of `steps` updates. It returns the next state, and the `LOSSES` before the update."""

    def losses(variables: Any, _: Array) -> Array:
        encoded, decoded = model.apply(variables, scenes.images)
        of_layer = partial(set_losses, truths=scenes.boxes / extent(scenes.images), labels=scenes.labels, ops=model.ops)
        # Under vmap, one call of the solver matches every layer of every image.
        return jnp.concatenate([of_layer(encoded), jax.vmap(of_layer)(decoded).mean(0)])

    return update(losses, steps, state)


def set_losses(guesses: Guesses, truths: Array, labels: Array, ops: Any = jo) -> Array:
    """Gives each ground truth one guess, and returns the focal, L1 and GIoU losses per object of the batch."""
    valid = labels >= 0
    pairs = ops.linear_sum_assignment(_cost(jax.lax.stop_gradient(guesses), truths, labels), col_valid=valid)

    # A guess with no match gets the label -1, whose one-hot row is all zeros.
    targets = jax.nn.one_hot(jo.take_valid(labels, pairs.row_to_col, fill=-1), guesses.logits.shape[-1])
    boxes, matched = jo.take_valid(guesses.boxes, pairs.col_to_row), pairs.col_to_row >= 0
    losses = [
        FOCAL_WEIGHT * _focal(guesses.logits, targets).sum(),
        L1_WEIGHT * jnp.abs(boxes - truths).sum(-1).sum(where=matched),
        GIOU_WEIGHT * (1 - jo.box_iou(boxes, truths, kind="giou", all_pairs=False)).sum(where=matched),
    ]
    return jnp.stack(losses) / jnp.maximum(valid.sum(), 1)


def _cost(guesses: Guesses, truths: Array, labels: Array) -> Array:
    """What matching each guess with each ground truth adds to the losses, up to a constant: `[B, Q, G]`."""
    logits = jnp.take_along_axis(guesses.logits, labels[:, None], -1)
    return (
        FOCAL_WEIGHT * (_focal(logits, jnp.ones_like(logits)) - _focal(logits, jnp.zeros_like(logits)))
        + L1_WEIGHT * jnp.abs(guesses.boxes[:, :, None] - truths[:, None]).sum(-1)
        - GIOU_WEIGHT * jo.box_iou(guesses.boxes, truths, kind="giou")
    )


@partial(jax.jit, static_argnames="model")
def detect(model: Detector, variables: Any, images: Array) -> jo.Detections:
    """The last layer's best pairs of a query and a class. One-to-one matching leaves no duplicates to suppress."""
    _, (boxes, logits) = model.apply(variables, images)
    scores, best = jax.lax.top_k(jax.nn.sigmoid(logits[-1]).reshape(len(images), -1), model.queries)
    queries, labels = jnp.divmod(best, model.classes)
    boxes = jo.clip_boxes(jo.take_valid(boxes[-1], queries) * extent(images), images.shape[1:3])
    return jo.Detections(boxes, scores, labels, queries, jnp.full(len(images), model.queries))
