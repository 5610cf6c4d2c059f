"""A step of training and a pass of detection, each one jitted function of static shapes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_ops as jo
from examples.oriented.model import Detector, Guesses
from examples.training.scenes import Scenes
from examples.training.update import State, first_state, update

LOSSES = ("classes", "rotated IoU")
IOU_WEIGHT = 3


@partial(jax.jit, static_argnames=("model", "steps"))
def initial_state(model: Detector, steps: int, key: Array) -> State:
    images = jnp.zeros((1, model.strides[-1], model.strides[-1], 3))  # any size gives the same variables
    return first_state(lambda key: model.init(key, images), steps, key)


@partial(jax.jit, static_argnames=("model", "steps"))
def train_step(model: Detector, steps: int, state: State, scenes: Scenes) -> tuple[State, Array]:
    """One of `steps` updates. It returns the next state, and the `LOSSES` before the update."""
    return update(lambda variables, _: losses(model.apply(variables, scenes.images), scenes), steps, state)


def losses(guesses: Guesses, scenes: Scenes) -> Array:
    """A point that is assigned to a digit learns its box, and a score that says how well that box fits."""
    points, boxes, logits = guesses
    targets = jo.task_aligned_assign(
        logits, boxes, points, scenes.boxes, scenes.labels, min_size=16, from_logits=True, rotated=True
    )
    wanted = jax.nn.one_hot(targets.labels, logits.shape[-1]) * targets.scores[..., None]
    iou = jo.box_iou(boxes, jo.take_valid(scenes.boxes, targets.matched), all_pairs=False, rotated=True)
    parts = optax.sigmoid_binary_cross_entropy(logits, wanted).sum(), IOU_WEIGHT * ((1 - iou) * targets.scores).sum()
    return jnp.stack(parts) / jnp.maximum(targets.scores.sum(), 1)


@partial(jax.jit, static_argnames="model")
def detect(model: Detector, variables: Any, images: Array) -> jo.Detections:
    _, boxes, logits = model.apply(variables, images)
    return jo.multiclass_nms(boxes, logits, 0.5, from_logits=True, rotated=True)
