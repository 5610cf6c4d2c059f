from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops.core.rounding import nearest_root
from tests.detection.targets import task_aligned_oracle as oracle
from tests.detection.targets.point_scenes import point_grid, point_scene, stacked
from tests.inputs import assert_close, assert_same, f32, spoil


def check(*args, tolerance=2e-5, **options):
    """A batch against the oracle. An option that is an array has a batch axis."""
    got = jax.device_get(jo.task_aligned_assign(*args, **options))
    for i in range(len(args[0])):
        own = {name: x[i] if isinstance(x, np.ndarray) else x for name, x in options.items()}
        expected = oracle.assign(*(x[i] for x in args), **own)
        assert_same((got.matched[i], got.labels[i]), (expected["matched"], expected["labels"]))
        # An overlap near 0 is a difference of float32s, so it is off by one rounding of 1 however small it is.
        error = max(tolerance * expected["scores"].max(initial=0), 8 * np.finfo(got.scores.dtype).eps)
        np.testing.assert_allclose(got.scores[i], expected["scores"], rtol=0, atol=error)
    return got


def scenes(rng, n, truths, classes=3):
    """Four kinds: usual, tied, with every truth covering the image, and hostile with its points in no order."""
    usual, tied, covering, hostile = (list(point_scene(rng, n, truths, classes)) for _ in range(4))
    tied[0], tied[1] = np.ceil(2 * tied[0]) / 2, np.tile(f32([20, 20, 70, 80]), (n, 1))
    tied[3][truths // 2 :] = tied[3][: truths - truths // 2]
    covering[3] = f32(rng.uniform(0, 9, (truths, 4)) + np.array([-10, -10, 100, 100]))
    order = rng.permutation(n)
    hostile = [spoil(rng, x[order] if i < 3 else x, 0.03) for i, x in enumerate(hostile)]
    hostile[0] = np.where(hostile[0] > 1e30, np.nan, hostile[0])  # these would tie in float32, unlike in the oracle
    return stacked([usual, tied, covering, hostile])


def test_a_contested_point_may_go_to_a_truth_that_did_not_claim_it(device):
    truths, boxes = (f32([[0, 0, 10, y] for y in heights]) for heights in ((10, 9, 7.6), (8, 7.4)))
    found = jo.task_aligned_assign(np.ones((2, 1)), boxes, [[2, 2], [4, 4]], truths, [0, 0, 0], top_k=1)
    assert found.matched.tolist() == [2, 2]


@pytest.mark.parametrize(("min_size", "count"), [(0.0, 0), (8.0, 0), (16.0, 4)])
def test_a_small_truth_holds_points_only_once_it_is_grown(device, min_size, count):
    """At a size of 8, the points are on its edges."""
    points, truth = 4 + 8 * np.indices((3, 3)).reshape(2, -1).T, f32([[5, 5, 11, 11]])
    found = jo.task_aligned_assign(np.ones((9, 1)), truth.repeat(9, 0), points, truth, [0], min_size=min_size)
    assert found.scores.tolist().count(1) == (found.matched == 0).sum() == count


@pytest.mark.parametrize(
    ("score", "box", "matched", "target"),
    [
        pytest.param(0.01, [4, 4, 6, 6], 0, 0.0116, id="a-tiny-alignment-lowers-the-target"),
        pytest.param(np.inf, [0, 0, 10, 10], 0, 1, id="infinite-score"),
        pytest.param(0, [0, 0, 10, 10], -1, 0, id="no-score"),
        pytest.param(-1, [0, 0, 10, 10], -1, 0, id="negative-score"),
        pytest.param(np.nan, [0, 0, 10, 10], -1, 0, id="nan-score"),
        pytest.param(1, [9, 9, 30, 30], -1, 0, id="negative-ciou"),
        pytest.param(1, [10, 10, 0, 0], -1, 0, id="inverted-box"),
        pytest.param(1, [0, 0, np.nan, 10], -1, 0, id="nan-box"),
    ],
)
def test_one_pair(device, score, box, matched, target):
    found = jo.task_aligned_assign(f32([[score]]), f32([box]), [[5, 5]], [[0, 0, 10, 10]], [0])
    assert found.matched.tolist() == found.labels.tolist() == [matched]
    np.testing.assert_allclose(found.scores, [target], atol=5e-5)


def test_float16_inputs_do_not_underflow(device):
    """In float16, the sixth power of this overlap would be 0."""
    args = [[1]], [[4, 4, 6, 6]], [[5, 5]], [[0, 0, 10, 10]]
    assert jo.task_aligned_assign(*map(np.float16, args), [0]).matched.tolist() == [0]


@pytest.mark.parametrize(
    ("n", "truths", "classes"), [(0, 2, 3), (9, 0, 3), (9, 2, 0), (33, 300, 3), (1000, 33, 1), (66_001, 2, 2)]
)
def test_matches_the_oracle(device, rng, n, truths, classes):
    check(*scenes(rng, n, truths, classes))


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 13, "alpha": 1, "kind": "iou"},
        {"top_k": 7, "final_top_k": 1, "kind": "diou", "alpha": 0, "beta": 2.5},
        {"top_k": 64, "final_top_k": 33, "beta": 0},
        {"top_k": 5000, "final_top_k": 5000},
        {"top_k": 0},
        {"final_top_k": 0},
    ],
    ids=str,
)
def test_options(device, rng, options):
    check(*scenes(rng, 500, 9), **options)


EVERY_STEP = [{"final_top_k": 4}, {"kind": "giou", "alpha": 0.3, "beta": 1.0, "from_logits": True}]


@pytest.mark.parametrize("options", EVERY_STEP, ids=["products", "exponentials"])
def test_the_plain_form_has_the_kernels_bits(device, rng, options):
    args = scenes(rng, 1100, 70)
    options = options | {"gt_valid": rng.random((4, 70)) < 0.95, "min_size": f32([30, 0, np.nan, 20])}
    with jo.options(implementation="kernel"):
        expected = check(*args, **options)
    with jo.options(implementation="xla"):
        assert_same(jo.task_aligned_assign(*args, **options), expected)
    assert (expected.matched >= 64).any()


@given(seed=st.integers(0, 2**32), min_size=st.sampled_from([0.0, 50.0]))
def test_any_small_image(seed, min_size):
    found = check(*scenes(np.random.default_rng(seed), 40, 6), top_k=3, min_size=min_size)
    assert ((found.scores >= 0) & (found.scores <= 1)).all()


def test_the_overlap_is_box_ious_at_every_aspect_ratio(device, rng):
    """With exponents of 0, each target is the overlap of its pair."""
    half = f32(np.exp(rng.uniform(-4, 4, (500, 1, 2)) + rng.uniform(-0.5, 0.5, (2, 500, 1, 2))))
    boxes, truths = np.concatenate([-half, half], -1)
    found = jo.task_aligned_assign(np.ones((500, 1, 1)), boxes, [[0, 0]], truths, [0], alpha=0, beta=0)
    assert_close(found.scores, jo.box_iou(boxes, truths, kind="ciou")[..., 0], 3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_square_root_is_corrected_from_three_ulps_off(x64, rng, dtype):
    """A GPU's may be approximate."""
    powers = dtype(2.0 ** np.arange(-126, 127))
    x = np.concatenate(
        [dtype(np.exp(rng.uniform(-87, 88, 999))), powers, *(np.nextafter(powers[1:], to) for to in (0, np.inf))]
    )
    bits = np.sqrt(x).view(f"i{x.itemsize}")
    estimates = (bits + np.arange(-3, 4, dtype=bits.dtype)[:, None]).view(dtype)
    assert_same(jax.jit(nearest_root)(estimates, x), np.tile(np.sqrt(x), (7, 1)))


def test_bfloat16_predictions_are_widened(device, rng):
    scores, boxes, *rest = scenes(rng, 500, 9)
    check(scores.astype(jnp.bfloat16), boxes.astype(jnp.bfloat16), *rest)


def test_float64(device, x64, rng):
    *floats, labels = (x[:3] for x in scenes(rng, 500, 9))
    found = check(*(x.astype(float) for x in floats), labels, top_k=40, final_top_k=35, alpha=0.7, tolerance=1e-13)
    assert found.scores.dtype == np.float64


def test_memory_does_not_grow_with_pairs(implementation):
    points, truths = 33_600, 2000
    shapes = [jax.ShapeDtypeStruct(x, np.float32) for x in ((points, 4), (points, 4), (points, 2), (truths, 4))]
    run = jax.jit(partial(jo.task_aligned_assign, gt_labels=np.zeros(truths, np.int32), kind="iou", alpha=1))
    assert run.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < points * truths / 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": np.ones(9)}, ValueError, r"scores must have shape \[..., A, C\]"),
        ({"boxes": np.ones((8, 4))}, ValueError, r"boxes must have shape \(9, 4\)"),
        ({"points": point_grid(9).T}, ValueError, r"points must have shape \(9, 2\)"),
        ({"gt_boxes": np.ones((2, 5))}, ValueError, "gt_boxes must have shape"),
        ({"gt_labels": [[0], [0]]}, ValueError, r"gt_labels must have shape \(2,\)"),
        ({"alpha": -1.0}, ValueError, "alpha must be a number from 0"),
        ({"beta": np.nan}, ValueError, "beta must be a number from 0"),
        ({"beta": [1, 2]}, ValueError, "beta must be a number from 0"),
        ({"kind": "probiou"}, ValueError, "kind must be one of"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer"),
    ],
)
def test_bad_arguments_are_named(rng, changes, error, message):
    args = dict(zip(("scores", "boxes", "points", "gt_boxes", "gt_labels"), point_scene(rng, 9, 2), strict=True))
    with pytest.raises(error, match=f"^task_aligned_assign: {message}"):
        jo.task_aligned_assign(**args | changes)


def test_a_traced_exponent_is_refused(rng):
    with pytest.raises(TypeError, match=r"^task_aligned_assign: alpha must be static"):
        jax.jit(jo.task_aligned_assign)(*point_scene(rng, 9, 2), alpha=1.0)
