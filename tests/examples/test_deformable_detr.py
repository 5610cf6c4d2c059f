"""The Deformable DETR example at a tiny setting, on the CPU."""

import re

import jax
import numpy as np
import pytest

from examples.deformable_detr import step
from examples.deformable_detr.model import Detector, Guesses
from examples.training.scenes import Scenes

STEPS = 400
MODEL = Detector(width=16, classes=3, levels=2, heads=2, encoder_layers=1, decoder_layers=2, queries=6)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def scenes():
    """Rectangles whose colour is their class, in images that are not square. The last image is empty."""
    boxes = np.float32([[[2, 4, 18, 28], [26, 8, 44, 22]], [[20, 6, 40, 30], [0, 0, 0, 0]], np.zeros((2, 4))])
    labels, images = np.int32([[0, 2], [1, -1], [-1, -1]]), np.zeros((3, 32, 48, 3), np.float32)
    for image, row in np.argwhere(labels >= 0):
        x1, y1, x2, y2 = boxes[image, row].astype(int)
        images[image, y1:y2, x1:x2, labels[image, row]] = 1
    return Scenes(images, boxes, labels)


def test_the_loss_falls_and_the_objects_are_found_with_no_call_to_the_host(scenes):
    state, history = step.initial_state(MODEL, STEPS, jax.random.key(0)), []
    compiled = step.train_step.lower(MODEL, STEPS, state, scenes).compile()
    assert not re.search("callback|infeed|outfeed|is_host_transfer", compiled.as_text())
    for _ in range(STEPS):
        state, losses = compiled(state, scenes)
        history.append(losses)
    assert losses.shape == (len(step.LOSSES),)
    np.testing.assert_array_less(history[-1], 0.3 * np.asarray(history[0]))

    found = jax.device_get(step.detect(MODEL, state.variables, scenes.images))
    for image, count in enumerate(scenes.valid.sum(1)):
        best = np.argsort(found.boxes[image, :count, 0])  # from left to right, as the ground truths are
        np.testing.assert_array_equal(found.labels[image, best], scenes.labels[image, :count])
        np.testing.assert_allclose(found.boxes[image, best], scenes.boxes[image, :count], atol=2)


@pytest.mark.kernels
def test_one_call_matches_every_layer_of_the_decoder(scenes):
    state = step.initial_state.eval_shape(MODEL, STEPS, jax.random.key(0))
    text = step.train_step.lower(MODEL, STEPS, state, scenes).as_text()
    costs = re.findall(r"custom_call @\S*linear_sum_assignment.* : \(tensor<(\w+)xf32>", text)
    assert sorted(costs) == ["2x3x6x2", "3x30x2"]  # layers x images x queries x truths, and images x pixels x truths


def test_the_losses_of_a_case_worked_by_hand():
    """The second guess is the left half of the object. The first lies on the padding, which must not attract it."""
    guesses = Guesses(np.float32([[[0, 0, 0, 0], [0.5, 0.5, 0.75, 1]]]), np.float32([[[0, 0], [0, np.log(3)]]]))
    truths, labels = np.float32([[[0, 0, 0, 0], [0.5, 0.5, 1, 1]]]), np.int32([[-1, 1]])
    focal = 0.5 * (3 * 0.5**2 * -np.log(0.5) + 0.25**2 * -np.log(0.75))
    np.testing.assert_allclose(jax.jit(step.set_losses)(guesses, truths, labels), [2 * focal, 5 * 0.25, 2 * 0.5], 1e-5)
