from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jax_ops as jo
from tests.detection.nms import soft_oracle as oracle
from tests.inputs import assert_close, assert_fields, assert_same, clustered_boxes, f32, spoil

BOXES, SCORES = f32([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]), f32([0.9, 0.8, 0.6])


def check(boxes, scores, **options):
    """A batch against the oracle, bit for bit. An option that is an array has a batch axis."""
    got = jax.device_get(jo.soft_nms(boxes, scores, **options))
    for i in range(len(boxes)):
        own = {name: x[i] if isinstance(x, np.ndarray) else x for name, x in options.items()}
        assert_fields(got, oracle.soft_nms(f32(boxes[i]), f32(scores[i]), **own), i)
    return got


def images(rng, n):
    """Four kinds: clustered, tied, all overlapping, and hostile."""
    boxes, scores = clustered_boxes(rng, 4, n), f32(rng.random((4, n)))
    boxes[1], scores[1] = np.round(boxes[1] / 16), np.ceil(4 * scores[1]) / 4
    boxes[2] = rng.uniform(0, 9, (n, 4)) ** 2 * [-1, -1, 1, 1]
    boxes[3], scores[3] = spoil(rng, boxes[3], 0.05), spoil(rng, scores[3])
    return boxes, scores


@pytest.mark.parametrize(
    ("options", "indices", "scores"),
    [
        ({}, [0, 2, 1], [0.9, 0.6, 0.4852]),
        ({"sigma": 1.0}, [0, 1, 2], [0.9, 0.623, 0.6]),  # TensorFlow's soft_nms_sigma=0.5
        ({"sigma": 0.0}, [0, 2, -1], [0.9, 0.6, 0]),
        ({"decay": "linear"}, [0, 2, 1], [0.9, 0.6, 0.4]),
        ({"decay": "linear", "iou_threshold": 0.5}, [0, 1, 2], [0.9, 0.8, 0.6]),  # an equal IoU does not decay
        ({"decay": "linear", "score_threshold": 0.4}, [0, 2, -1], [0.9, 0.6, 0]),  # an equal score is dropped
        ({"score_threshold": 0.95}, [-1, -1, -1], [0, 0, 0]),
        ({"labels": [4, -7, 4]}, [0, 1, 2], [0.9, 0.8, 0.6]),
        ({"valid": [False, True, True]}, [1, 2, -1], [0.8, 0.6, 0]),
    ],
    ids=str,
)
def test_by_hand(device, options, indices, scores):
    found = jo.soft_nms(BOXES, SCORES, **options)
    assert found.indices.tolist() == indices
    np.testing.assert_allclose(found.scores, scores, atol=1e-4)


def test_only_positive_scores_take_part(device):
    assert jo.soft_nms(BOXES, f32([-0.5, 0, 0.1]), score_threshold=-1.0).indices.tolist() == [2, -1, -1]


@pytest.mark.parametrize(("n", "k"), [(0, 2), (1, None), (33, 0), (33, 40), (513, None), (2500, 400), (17_001, 9)])
def test_matches_the_oracle(device, rng, n, k):
    check(*images(rng, n), max_output=k)


@pytest.mark.parametrize("sigma", [0.5, 500.0])
def test_the_best_scores_may_lie_anywhere(device, rng, sigma):
    """The GPU shortlists the best of each warp, whose boxes come in runs of 32."""
    n = 2300
    index = np.arange(n)
    patterns = [index, n - index, 0 * index, index % 1024 < 32, index % 32 == 5, np.where(index % 97, index, np.inf)]
    boxes, scores = images(rng, n)[0], f32(patterns) + 1
    for kind in boxes[0], boxes[2]:
        check(np.tile(kind, (len(scores), 1, 1)), scores, max_output=150, sigma=sigma)


@pytest.mark.parametrize("options", [{}, {"decay": "linear", "pixel_offset": True}], ids=["gaussian", "linear"])
def test_options_for_each_image(device, implementation, rng, options):
    """With a score threshold of 0, scores decay until they underflow."""
    for sigma, iou_threshold, score_threshold in [
        ([0.5, 0.1, 0.05, 0.5], [0, 0.25, 0, 0], [0.1, 0.25, 0, -1]),
        ([0, np.inf, np.nan, -1], [-1, -1e-40, 0.3, np.nan], [0, 0, 0, 0.5]),
    ]:
        settings = {"sigma": f32(sigma), "iou_threshold": f32(iou_threshold), "score_threshold": f32(score_threshold)}
        masks = {"labels": rng.integers(-1, 1, size=(4, 90)), "valid": rng.random((4, 90)) < 0.9}
        found = check(*images(rng, 90), max_output=70, **settings, **masks, **options)
        assert found.count.max() > 32


@pytest.mark.parametrize("pixel_offset", [False, True])
@given(
    boxes=arrays(np.float32, (1, 12, 4), elements=st.sampled_from([0, 0.5, 1, 2, 3, 5, np.inf]), fill=st.nothing()),
    scores=arrays(np.float32, (1, 12), elements=st.sampled_from([-1, 0, 0.25, 0.5, 1, np.nan]), fill=st.nothing()),
    sigma=st.sampled_from([0, 0.01, 0.5]),
    iou_threshold=st.sampled_from([-1, 0, 0.25, 0.5]),
)
def test_any_small_image(boxes, scores, sigma, iou_threshold, pixel_offset):
    boxes = boxes + f32([0, 0, 1, 1])
    found = check(boxes, scores, sigma=float(sigma), iou_threshold=float(iou_threshold), pixel_offset=pixel_offset)
    assert (np.diff(found.scores) <= 0).all()


def test_a_sigma_of_zero_is_nms(device, rng):
    boxes, scores = images(rng, 513)
    soft = jo.soft_nms(boxes, scores, sigma=0.0, iou_threshold=0.5)
    assert_same(soft.indices, jo.nms(boxes, scores, 0.5, score_threshold=1e-3).indices)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_inputs_are_widened(device, rng, dtype):
    check(*(x[:3].astype(dtype) for x in images(rng, 90)), max_output=40)


def test_float64(device, x64, rng):
    boxes, scores = clustered_boxes(rng, 600, dtype=float), 1 - 1e-10 * rng.random(600)
    found = jo.soft_nms(boxes, scores, max_output=200)
    assert found.scores.dtype == np.float64
    assert_close(vars(found), oracle.soft_nms(boxes, scores, max_output=200), 1e-14)


def test_gradients_treat_the_factors_as_constants(device):
    def total(boxes, scores):
        found = jo.soft_nms(boxes, scores, decay="linear", max_output=4, score_threshold=0.1)
        return found.boxes.sum() + found.scores @ jnp.arange(1.0, 5)

    of_boxes, of_scores = jax.jit(jax.grad(total, (0, 1)))(BOXES, f32([np.inf, 0.8, 0.05]))
    assert_same((of_boxes, of_scores), (f32([[1] * 4, [1] * 4, [0] * 4]), f32([1, 2 * 0.5, 0])))


def test_exports_with_a_symbolic_number_of_boxes(implementation):
    (n,) = jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, 4), np.float32), jax.ShapeDtypeStruct((n,), np.float32)
    call = partial(jo.soft_nms, decay="linear")
    exported = jax.export.export(jax.jit(call), disabled_checks=jo.export_checks())(*shapes)
    assert exported.call(BOXES, SCORES).indices.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": np.ones((3, 2))}, ValueError, "scores must have shape .* flatten the pairs"),
        ({"boxes": np.ones((3, 5))}, ValueError, "boxes must have shape"),
        ({"labels": [1, 2]}, ValueError, "labels must have shape"),
        ({"decay": "hard"}, ValueError, "decay must be one of"),
        ({"sigma": [1.0, 2.0]}, ValueError, "sigma must be a scalar"),
        ({"max_output": -1}, ValueError, "max_output must be at least 0"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"^soft_nms: {message}"):
        jo.soft_nms(**{"boxes": BOXES, "scores": SCORES} | changes)
