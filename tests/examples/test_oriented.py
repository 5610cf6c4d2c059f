"""The detector of rotated boxes at a tiny setting, on the CPU."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from examples.oriented import step
from examples.oriented.model import Detector
from examples.training import scenes, score
from tests.detection.boxes.rotated_oracle import corners

STEPS, BATCH, SIZE = 250, 3, 48


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def truth():
    return jax.device_get(
        scenes.compose(scenes.load_albums()[0], jax.random.key(0), 0, BATCH, SIZE, rotated=True, masks=True)
    )


def test_boxes_fit_the_ink(truth):
    assert abs(truth.boxes[..., 4]).max() > 0.3
    for box, mask in zip(truth.boxes[truth.valid], truth.masks[truth.valid], strict=True):
        ink, outline = (np.argwhere(mask) + 0.5) @ [1j, 1], np.array(corners(box))
        sides = np.roll(outline, -1) - outline
        depths = ((ink[:, None] - outline) * sides.conj() / abs(sides)).imag
        np.testing.assert_allclose(depths.min(0), 0.5, atol=1e-3)


def test_the_score_sees_the_angle(truth):
    pytest.importorskip("pycocotools")
    thin = truth._replace(boxes=truth.boxes * np.float32([1, 1, 0.2, 1, 1]))

    def scored(turn):
        boxes = thin.boxes + np.float32([0, 0, 0, 0, turn])
        return score.average_precision(
            thin, jo.Detections(boxes, 1.0 * thin.valid, thin.labels, thin.labels, thin.valid.sum(1))
        )

    assert scored(np.pi) == pytest.approx((1, 1))
    assert scored(np.pi / 2) == (0, 0)


def test_it_learns_one_batch(truth):
    model, truth = Detector(width=16), truth._replace(masks=None)
    state = step.initial_state(model, STEPS, jax.random.key(0))
    for _ in range(STEPS):
        state, _ = step.train_step(model, STEPS, state, truth)
    found = step.detect(model, state.variables, truth.images)
    fits = jo.box_iou(found.boxes, truth.boxes, rotated=True) * (found.labels[..., None] == truth.labels[:, None])
    assert (fits[:, :4].max(1)[truth.valid] > 0.7).all()
