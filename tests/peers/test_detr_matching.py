"""With the pretrained DETR on real photographs, our matching gives the pairs and the loss that `transformers` gives.

`make test` starts from the model's recorded predictions. `make test-peers` downloads the model and runs it.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from examples import detr
from tests.inputs import assert_close, f32

RECORDING = Path(__file__).with_name("detr_matching.npz")
LOSSES = ("loss_ce", "loss_bbox", "loss_giou", "loss")
WEIGHTS, NO_OBJECT_WEIGHT = (1, 5, 2), 0.1  # of the class, L1 and GIoU terms, from the model's configuration

# scikit-image's photographs, and what is in them: COCO's class, and the corners as fractions of the picture.
OBJECTS = {
    "coffee": [
        (47, 0.28, 0.04, 0.69, 0.76),
        (50, 0.53, 0.16, 0.71, 0.82),
        (67, 0, 0, 1, 1),
        (51, 0.12, 0.17, 0.8, 0.97),
    ],
    "astronaut": [(1, 0.04, 0.03, 0.72, 1)],
    "chelsea": [(17, 0, 0, 0.9, 1), (17, 0.02, 0, 0.86, 1)],  # twice, so that two ground truths want one query
}


def ground_truth():
    """Labels `[B, G]`, padded with -1, and boxes `[B, G, 4]` as `(cx, cy, w, h)`."""
    longest = max(map(len, OBJECTS.values()))
    rows = f32([found + [(-1, 0, 0, 0, 0)] * (longest - len(found)) for found in OBJECTS.values()])
    low, high = rows[..., 1:3], rows[..., 3:]
    return rows[..., 0].astype(np.int32), np.concatenate([(low + high) / 2, high - low], -1)


@jax.jit
def match_and_score(logits, boxes, labels, truths):
    valid, log_p = labels >= 0, jax.nn.log_softmax(logits)
    giou = jo.box_iou(*(jo.convert_boxes(x, "cxcywh", "xyxy") for x in (boxes, truths)), kind="giou")
    distance = abs(boxes[:, :, None] - truths[:, None]).sum(-1)
    chance = jnp.exp(jnp.take_along_axis(log_p, labels[:, None], -1))
    cost = -WEIGHTS[0] * chance + WEIGHTS[1] * distance - WEIGHTS[2] * giou
    found = jo.linear_sum_assignment(cost, col_valid=valid)

    classes = jo.take_valid(labels, found.row_to_col, fill=logits.shape[-1] - 1)
    weight = jnp.where(found.row_to_col >= 0, 1, NO_OBJECT_WEIGHT)
    paired = found.row_to_col[..., None] == jnp.arange(labels.shape[1])
    losses = [
        jnp.average(-jnp.take_along_axis(log_p, classes[..., None], -1)[..., 0], weights=weight),
        *(jnp.sum(x, where=paired) / valid.sum() for x in (distance, 1 - giou)),
    ]
    total = sum(w * x for w, x in zip(WEIGHTS, losses, strict=True))
    return found, dict(zip(LOSSES, [*losses, total], strict=True)), cost.argmin(1)


def check(logits, boxes, theirs, tolerance):
    labels, truths = ground_truth()
    found, losses, favourites = jax.device_get(match_and_score(logits, boxes, labels, truths))
    np.testing.assert_array_equal(found.rows, theirs["rows"])
    np.testing.assert_array_equal(found.cols, theirs["cols"])
    assert_close(losses, {name: theirs[name] for name in LOSSES}, tolerance)
    assert (favourites != found.col_to_row)[labels >= 0].any(), "a greedy matcher would pass too"


@pytest.fixture(scope="module")
def images():
    import skimage

    return f32([skimage.transform.resize(getattr(skimage.data, name)(), (320, 416)) for name in OBJECTS])


@pytest.fixture(scope="module")
def live(images):
    """The predictions, the pairs and the losses of `transformers`."""
    import torch
    import transformers
    from transformers.loss.loss_for_object_detection import HungarianMatcher

    model = transformers.DetrForObjectDetection.from_pretrained(detr.MODEL).eval()
    labels, truths = ground_truth()
    targets = [
        {"class_labels": torch.tensor(own[own >= 0]).long(), "boxes": torch.tensor(boxes[own >= 0])}
        for own, boxes in zip(labels, truths, strict=True)
    ]
    with torch.no_grad():
        out = model(torch.tensor(f32((images - detr.MEAN) / detr.STD)).permute(0, 3, 1, 2), labels=targets)
    matcher = HungarianMatcher(model.config.class_cost, model.config.bbox_cost, model.config.giou_cost)
    pairs = np.full((2, *labels.shape), -1, np.int32)
    for image, (rows, cols) in enumerate(matcher(out, targets)):
        pairs[:, image, : len(rows)] = rows.numpy(), cols.numpy()
    answers = {"logits": out.logits, "boxes": out.pred_boxes, "loss": out.loss, **out.loss_dict}
    return {"rows": pairs[0], "cols": pairs[1]} | {name: answers[name].numpy() for name in ("logits", "boxes", *LOSSES)}


def test_matches_the_recording(device):
    with np.load(RECORDING) as theirs:
        check(theirs["logits"], theirs["boxes"], theirs, 1e-5)


@pytest.mark.peers
def test_matches_transformers_on_its_predictions(device, live):
    check(live["logits"], live["boxes"], live, 1e-5)


@pytest.mark.peers
def test_matches_transformers_from_the_photographs_on(device, images, live):
    """The model runs in JAX too, so the predictions differ by the rounding of its layers."""
    weights, _ = detr.load(None)
    check(*jax.jit(detr.forward)(weights, images), live, 1e-3)


@pytest.mark.peers
def test_the_recording_is_what_transformers_answers(request, live):
    import transformers

    if request.config.getoption("--record"):
        np.savez_compressed(RECORDING, version=f"transformers {transformers.__version__}", **live)
    with np.load(RECORDING) as recording:
        assert_close(live, {key: recording[key] for key in recording if key != "version"}, 1e-3)
