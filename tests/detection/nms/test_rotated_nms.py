import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.nms import oracle
from tests.inputs import assert_same, f32, normal, rotated_clusters, spoil


@pytest.mark.parametrize(
    "options",
    [{}, {"eta": 0.9}, {"max_output": 9, "score_threshold": 0.0}],
    ids=["plain", "eta", "few"],
)
def test_matches_a_loop_over_clipped_polygons(device, implementation, rng, options):
    boxes, scores = spoil(rng, rotated_clusters(rng, 2, 150), 0.01), spoil(rng, normal(rng, 2, 150), 0.03)
    boxes[..., 4] = np.where(abs(boxes[..., 4]) > 1e5, np.nan, boxes[..., 4])
    labels = rng.integers(2, size=(2, 150))
    for threshold in 0.0, 0.6, -1.0:
        got = jo.nms(boxes, scores, threshold, labels=labels, rotated=True, **options)
        for i in range(2):
            expected = oracle.nms(boxes[i], scores[i], threshold, labels=labels[i], rotated=True, **options)
            assert got.indices[i].tolist() == expected


@pytest.mark.parametrize(
    ("batch", "n", "dtype"),
    [(1, 2100, np.float32), (300, 130, np.float32), (2, 600, np.float64), (2, 600, jnp.bfloat16)],
)
def test_tests_the_bits_that_box_iou_gives(device, rng, x64, batch, n, dtype):
    """The threshold is an IoU that occurs."""
    boxes, scores = rotated_clusters(rng, batch, n).astype(dtype), normal(rng, batch, n)
    iou = np.asarray(jo.box_iou(boxes, boxes, rotated=True))
    threshold = np.sort(iou[0][iou[0] > 0.5])[0]
    assert_same(jo.nms(boxes, scores, threshold, rotated=True), jo.nms_from_iou(iou, scores, threshold))


def test_a_box_inside_another_and_the_end_of_a_chain_are_kept(device):
    nested, chain = f32([[0, 0, 100, 100, 0.2], [0, 0, 10, 10, 0.5]]), f32([[i, i, 4, 1, np.pi / 4] for i in range(3)])
    assert jo.nms(nested, f32([2, 1]), 0.5, rotated=True).indices.tolist() == [0, 1]
    assert jo.nms(chain, f32([3, 2, 1]), 0.4, rotated=True).indices.tolist() == [0, 2, -1]


def test_five_columns_are_not_taken_for_rotated_boxes():
    with pytest.raises(ValueError, match=r"^nms: boxes must have shape \[..., N, 4\].* pass rotated=True"):
        jax.eval_shape(jo.nms, np.ones((3, 5)), np.ones(3), 0.5)
