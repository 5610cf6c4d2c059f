import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.masks import oracle
from tests.inputs import assert_close, assert_same, f32


@given(st.integers(0, 2**32 - 1), st.sampled_from(["gaussian", "linear"]), st.sampled_from([0.1, 0.5, 3.0]))
def test_matches_the_oracle(seed, decay, sigma):
    """The matrix is not symmetric, and has overlaps of exactly 0 and 1. Scores tie, and some are NaN."""
    rng = np.random.default_rng(seed)
    iou, scores = f32(rng.uniform(-0.5, 1.1, (14, 14)).clip(0, 1)), f32(rng.choice([np.nan, 0, 0.2, 0.5, 0.9], 14))
    labels, valid = rng.integers(2, size=14), rng.random(14) < 0.8
    got = jo.matrix_nms(iou, scores, decay=decay, sigma=sigma, labels=labels, valid=valid)
    assert_close(got, oracle.matrix_nms(iou, scores, labels, valid, decay, sigma))


def test_equal_masks_leave_only_the_best(device):
    assert_same(jo.matrix_nms(np.ones((3, 3)), f32([0.9, 0.8, 0.7]), decay="linear"), f32([0.9, 0, 0]))


def test_sigma_divides(device):
    assert_close(jo.matrix_nms(np.full((2, 2), 0.5), f32([0.8, 0.9])), f32([0.8 * np.exp(-2 * 0.5**2), 0.9]))


def test_a_nan_overlap_lowers_nothing(device):
    assert_same(jo.matrix_nms(np.full((2, 2), np.nan), f32([0.8, 0.9])), f32([0.8, 0.9]))


def test_the_factor_is_a_constant(device):
    iou, scores = np.full((3, 3), 0.25, np.float32), f32([0.8, 0.9, np.nan])
    gradients = jax.grad(lambda *args: jo.matrix_nms(*args, decay="linear").sum(), (0, 1))(iou, scores)
    assert_same(gradients, (0 * iou, f32([0.75, 1, 0])))


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"^matrix_nms: sigma must be above 0, got 0"):
        jo.matrix_nms(np.ones((2, 2)), np.ones(2), sigma=0)
    with pytest.raises(ValueError, match=r"^matrix_nms: iou must have shape \(2, 2\) to match scores"):
        jo.matrix_nms(np.ones((2, 4)), np.ones(2))
    with pytest.raises(ValueError, match=r"^matrix_nms: decay must be one of 'gaussian', 'linear'"):
        jo.matrix_nms(np.ones((2, 2)), np.ones(2), decay="hard")


def test_a_sigma_in_an_array_that_is_not_positive_gives_the_factor_0(device):
    found = jo.matrix_nms([[1, 0.9], [0.9, 1]], [[0.5, 0.25]], sigma=np.array([-1, 0, -0.0, np.nan]))
    assert found.tolist() == [[0.5, 0]] * 4
