import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.inputs import assert_same, clustered_boxes, f32, normal, spoil


def greedy(iou, scores, threshold, labels, valid, size):
    kept = []
    for j in np.argsort(-scores, stable=True):
        if valid[j] and scores[j] > -1 and not (iou[kept, j][labels[kept] == labels[j]] > threshold).any():
            kept.append(j)
    return [*kept, *[-1] * size][:size]


def check(rng, batch, n, threshold, dtype=np.float32, size=40):
    iou = spoil(rng, f32(rng.random((batch, n, n)) ** 20), 0.003)
    with np.errstate(over="ignore"):
        iou, scores = (
            iou.astype(dtype),
            spoil(rng, normal(rng, batch, n).round(1), 0.03).astype(np.promote_types(dtype, np.float32)),
        )
    labels, valid = rng.integers(3, size=(batch, n)), rng.random((batch, n)) < 0.9
    got = jo.nms_from_iou(iou, scores, threshold, max_output=size, labels=labels, valid=valid, score_threshold=-1)
    for i in range(min(batch, 4)):
        assert got.indices[i].tolist() == greedy(iou[i].astype(float), scores[i], threshold, labels[i], valid[i], size)


@pytest.mark.parametrize(
    ("batch", "n", "dtype"),
    [(2, 0, "float32"), (300, 33, "float16"), (2, 257, jnp.bfloat16), (1, 1100, "float32"), (2, 600, "float64")],
)
def test_matches_a_loop_on_a_matrix_that_is_not_symmetric(device, implementation, rng, x64, batch, n, dtype):
    for threshold in 0.25, 0.0, -1.0, np.nan:
        check(rng, batch, n, threshold, dtype, size=n + 1)


@given(st.integers(0, 2**32), st.sampled_from([0.0, 2.0**-20, 0.125, 1.0]))
def test_any_matrix(seed, threshold):
    check(np.random.default_rng(seed), 1, 50, threshold)


def test_is_nms_on_the_overlaps_of_boxes(device, rng):
    boxes, scores = clustered_boxes(rng, 2, 300), normal(rng, 2, 300)
    assert_same(jo.nms_from_iou(jo.box_iou(boxes, boxes), scores, 0.5), jo.nms(boxes, scores, 0.5))


def test_the_kept_one_gives_the_row(device, implementation):
    assert jo.nms_from_iou(f32([[1, 0], [1, 1]]), f32([2, 1]), 0.5).indices.tolist() == [0, 1]
    assert jo.nms_from_iou(f32([[1, 0], [1, 1]]), f32([1, 2]), 0.5).indices.tolist() == [1, -1]


def test_the_matrix_must_be_square():
    with pytest.raises(ValueError, match=r"^nms_from_iou: iou must have shape \[..., N, N\], got \(3, 4\)"):
        jo.nms_from_iou(np.ones((3, 4)), np.ones(3), 0.5)
