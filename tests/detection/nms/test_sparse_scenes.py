"""Scenes in which thousands of boxes survive, so that the kernels arrange the candidates by position."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.inputs import large_scene, scattered_boxes
from tests.detection.nms import oracle
from tests.inputs import normal, spoil, turned

COUNT = 7000


@pytest.mark.parametrize(
    ("threshold", "options"),
    [
        (0.2, {}),
        (0.0, {"pixel_offset": True}),
        (0.2, {"labels": np.arange(COUNT) % 2 * 251}),
        (0.2, {"labels": np.arange(COUNT) % 3 // 2, "max_output": 5000}),
        (0.9, {"eta": 0.9999}),
    ],
    ids=["plain", "touching", "one-shelf", "two-shelves", "adaptive"],
)
def test_matches_greedy_loop(device, rng, threshold, options):
    boxes, scores = spoil(rng, scattered_boxes(rng, COUNT), 0.01), normal(rng, COUNT)
    expected = oracle.nms(boxes, scores, threshold, **options)
    assert 4096 < sum(i >= 0 for i in expected) < COUNT - 20
    assert jo.nms(boxes, scores, threshold, **options).indices.tolist() == expected


def test_rotated_boxes_match_the_matrix_of_their_overlaps(device, rng):
    boxes, scores = spoil(rng, turned(rng, scattered_boxes(rng, COUNT)), 0.01), normal(rng, COUNT)
    iou, kept = np.asarray(jo.box_iou(boxes, boxes, rotated=True)), []
    dropped = np.zeros(COUNT, bool)
    for i in np.argsort(-scores, kind="stable").tolist():
        if not dropped[i]:
            kept.append(i)
            dropped |= iou[i] > np.float32(0.2)
    found = jo.nms(boxes, scores, 0.2, rotated=True)
    assert 4096 < len(kept) < COUNT - 20
    assert found.indices[: found.count].tolist() == kept


def greedy(boxes, scores, threshold, labels):
    """A loop that is quick enough for the GPU's tree, which starts at 16,385 boxes."""
    order = np.argsort(-scores, kind="stable")
    (x1, y1, x2, y2), labels, alive = boxes[order].T.copy(), labels[order], np.ones(len(order), bool)
    areas = (x2 - x1) * (y2 - y1)
    for i in range(len(order)):
        if alive[i]:
            j = i + 1 + np.flatnonzero((x1[i + 1 :] < x2[i]) & (x2[i + 1 :] > x1[i]))
            width = np.minimum(x2[i], x2[j]) - np.maximum(x1[i], x1[j])
            shared = width.clip(0) * (np.minimum(y2[i], y2[j]) - np.maximum(y1[i], y1[j])).clip(0)
            alive[j[(shared / (areas[i] + areas[j] - shared) > threshold) & (labels[j] == labels[i])]] = False
    return order[alive]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "threshold", "classes", "max_output"),
    [(np.float32, 0.1, 1, None), (np.float32, 0.0, 3, 9000), (np.float64, 0.3, 1, None)],
)
def test_a_large_scene_of_mixed_sizes_with_a_long_chain(device, x64, rng, dtype, threshold, classes, max_output):
    boxes, scores = large_scene(rng, 36_000, dtype)
    labels = rng.integers(classes, size=len(boxes))
    expected = greedy(boxes, scores, dtype(threshold), labels)
    assert 12_000 < len(expected) < len(boxes) - 1000
    found = jo.nms(np.stack([boxes] * 2), np.stack([scores] * 2), threshold, labels=[labels] * 2, max_output=max_output)
    for item in found.unpad():
        np.testing.assert_array_equal(item.indices, expected[:max_output])


def test_a_large_rotated_scene_gives_the_same_boxes_as_on_the_cpu(gpu, rng):
    boxes, scores = large_scene(rng, 20_000, np.float32)
    arrays = turned(rng, boxes), scores
    on_gpu, on_cpu = (jo.nms(*jax.device_put(arrays, x), 0.1, rotated=True) for x in (gpu, jax.devices("cpu")[0]))
    assert 12_000 < on_cpu.count < 19_500
    np.testing.assert_array_equal(on_gpu.indices, on_cpu.indices)
