import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from jax_ops.detection.targets import match_plain
from tests.detection.targets import oracle
from tests.inputs import anchor_grid, assert_fields, assert_same, clustered_boxes, f32, ground_truth, spoil

nan, inf = np.nan, np.inf
CORE_RANKS = {"boxes": 2, "gt_boxes": 2, "valid": 1, "gt_valid": 1}


def check(boxes, gt_boxes, **options):
    """On one batch axis, which any argument but `gt_boxes` may leave out."""
    args = {"boxes": boxes, "gt_boxes": gt_boxes, **options}
    got = jax.device_get(jo.match_boxes(**args))
    for i in range(len(gt_boxes)):
        image = {name: x[i] if np.ndim(x) > CORE_RANKS.get(name, 0) else x for name, x in args.items()}
        assert_fields(got, oracle.match_boxes(**image), i)
    return got


def labels(boxes, gt_boxes, **options):
    got = check(f32(boxes), f32([gt_boxes]), **options)
    return got.status[0].tolist(), got.matched[0].tolist()


def strips(*spans):
    """Boxes of height 1, whose IoUs are ratios of lengths."""
    return [[start, 0, end, 1] for start, end in spans]


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 64, 65, 300, 1025, 4100])
def test_any_number_of_ground_truths(device, rng, count):
    anchors = anchor_grid(1201)
    gt_boxes = ground_truth(rng, anchors, 2, count)
    gt_valid = rng.random((2, count)) < [[1], [20 / max(count, 40)]]
    check(anchors, gt_boxes, gt_valid=gt_valid, positive_iou=0.9, negative_iou=0.6)


@pytest.mark.parametrize("count", [0, 1, 31, 33, 255, 257, 1024, 4099, 40_001, 300_007])
def test_any_number_of_anchors_in_any_order(device, rng, count):
    anchors = anchor_grid(count, extent=400 + count // 300)
    gt_boxes = ground_truth(rng, anchors, 2, 9)
    gt_boxes[0, 4] = [-50, -50, 2000, 2000]  # holds every anchor, so a third of them tie for its best
    check(anchors, gt_boxes)
    check(rng.permutation(anchors), gt_boxes)


def test_many_anchors_and_many_ground_truths(device, rng):
    anchors = anchor_grid(20_011, extent=900)
    got = check(np.stack([anchors, rng.permutation(anchors)]), ground_truth(rng, anchors, 2, 530), positive_iou=0.7)
    assert set(got.status.ravel()) == {-1, 0, 1}


def test_many_images(device, rng):
    anchors = anchor_grid(75, extent=100)
    check(anchors, ground_truth(rng, anchors, 700, 3), gt_valid=rng.random((700, 3)) < 0.6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("keep_best", "pixel_offset"), [(True, False), (True, True), (False, False), (False, True)])
@pytest.mark.parametrize("extremes", [False, pytest.param(True, marks=pytest.mark.kernels)], ids=["normal", "extreme"])
def test_options_masks_and_hostile_boxes(device, rng, x64, dtype, keep_best, pixel_offset, extremes):
    """Corners near the ends of float32's range give subnormal IoUs, which only the kernels keep."""

    def spoiled(x, share):
        x = spoil(rng, x, share)
        return x if extremes else np.where((abs(x) < 1e-30) | (np.isfinite(x) & (abs(x) > 1e30)), 0, x)

    for share in (0, 0, 0.002, 0.02, 0.2):
        boxes = np.stack([anchor_grid(700), clustered_boxes(rng, 700), rng.uniform(0, 9, (700, 4))]).astype(dtype)
        gt_boxes = np.stack([ground_truth(rng, image, 40, dtype=dtype) for image in boxes])
        valid, gt_valid = rng.random((3, 700)) < 0.8, rng.random((3, 40)) < 0.7
        boxes[~valid & (rng.random((3, 700)) < 0.5)] = nan
        gt_boxes[~gt_valid & (rng.random((3, 40)) < 0.5)] = nan
        check(
            spoiled(boxes, share),
            spoiled(gt_boxes, share),
            valid=valid,
            gt_valid=gt_valid,
            positive_iou=rng.uniform(0.5, 0.9, 3).astype(dtype),
            negative_iou=rng.uniform(0.1, 0.5, 3).astype(dtype),
            keep_best=keep_best,
            pixel_offset=pixel_offset,
        )


THRESHOLDS = st.sampled_from([0.25, 1 / 3, 0.5, 0.75, 1.0, 0.0, -1.0, 2.0, inf, -inf, nan, 1e-40])


@given(seed=st.integers(0, 2**32 - 1), high=THRESHOLDS, low=THRESHOLDS, pixel_offset=st.booleans())
def test_boxes_on_a_lattice(device, implementation, seed, high, low, pixel_offset):
    """Small whole numbers give ties, IoUs right on the thresholds, and boxes that touch, are empty or are inverted."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(6, size=(4, 75, 2))
    boxes = f32(np.concatenate([corners, corners + rng.integers(-1, 5, corners.shape)], -1))
    masks = {"valid": rng.random((4, 70)) < 0.8, "gt_valid": rng.random((4, 5)) < 0.6}
    check(boxes[:, :70], boxes[:, 70:], **masks, positive_iou=high, negative_iou=low, pixel_offset=pixel_offset)


@pytest.mark.parametrize(
    "types",
    [
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("int32", "int16"),
        ("float32", "bfloat16"),
        ("float32", "float64"),
        ("float64", "int32"),
    ],
    ids="-".join,
)
def test_boxes_are_promoted(device, rng, x64, types):
    """These areas overflow float16 and int16."""
    anchors = 9 * anchor_grid(301)
    check(anchors.astype(jnp.dtype(types[0])), ground_truth(rng, anchors, 2, 9, dtype=jnp.dtype(types[1])))


def test_identical_boxes(device, implementation):
    """The first valid ground truth takes every anchor, and every anchor is a best one."""
    anchors, gt_boxes = np.tile(f32([0, 0, 9, 9]), (3000, 1)), np.tile(f32([5, 5, 20, 20]), (2, 200, 1))
    got = check(anchors, gt_boxes, gt_valid=np.arange(200) >= [[0], [133]])
    assert (got.matched == [[0], [133]]).all()


def test_the_thresholds_themselves(device):
    anchors = strips((0, 8), (0, 4), (0, 2), (0, 1))
    assert labels(anchors, strips((0, 8)), negative_iou=0.25) == ([1, 1, -1, 0], [0, 0, -1, -1])


def test_the_best_anchor_is_positive_however_poor(device):
    anchors, gt_boxes = strips((0, 1), (0, 2), (50, 52), (200, 202)), strips((0, 100))
    assert labels(anchors, gt_boxes) == ([0, 1, 1, 0], [-1, 0, 0, -1])
    assert labels(anchors, gt_boxes, keep_best=False) == ([0] * 4, [-1] * 4)
    assert labels(anchors, gt_boxes, valid=np.array([[True, False, False, True]])) == ([1, -1, -1, 0], [0, -1, -1, -1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_anchors_within_1e_5_of_the_best_are_best_too(device, implementation, rng, x64, dtype):
    """The IoUs step down from 0.25 by a tenth of the allowance, and the anchors lie far apart in the array."""
    anchors, places = np.tile([-9.0, 0, -8, 1], (9001, 1)), rng.choice(9001, 20, replace=False)
    anchors[places] = strips(*((0, 0.25 - 1.01e-6 * step) for step in range(20)))
    got = check(anchors.astype(dtype), np.array([strips((0, 1))], dtype))
    assert got.status[0, places].tolist() == [1] * 10 + [0] * 10


def test_the_plain_form_is_exact_where_division_is_not(device, monkeypatch):
    """A GPU's quotients may be off in their last bits. The second anchor crosses the allowance a bit at a time."""
    estimate = match_plain._estimated_quotient
    monkeypatch.setattr(match_plain, "_estimated_quotient", lambda a, b: estimate(a, b) * (1 + (b != 1) * 2.0**-22))
    ends = f32(0.25 - 1e-5) + 2.0**-26 * np.arange(-8, 8)
    with jo.options(implementation="xla"):
        seen = {labels(strips((0, 0.25), (0, end), *[(5, 6)] * 5), strips((0, 1)))[0][1] for end in ends}
    assert seen == {0, 1}


def test_an_iou_of_0_is_never_best_even_within_1e_5(device):
    assert labels(strips((0, 1), (0, 4), (-2, -1), (-1, 0)), strips((0, 1e6)))[0] == [1, 1, 0, 0]


def test_a_best_anchor_keeps_its_own_ground_truth(device):
    """Anchor 1 is all that ground truth 0 overlaps, but it overlaps ground truth 1 more."""
    anchors = strips((0, 10), (7, 17), (40, 41), (50, 51))
    assert labels(anchors, strips((16, 30), (0, 10))) == ([1, 1, 0, 0], [1, 1, -1, -1])


def test_ground_truth_that_overlaps_nothing_makes_no_positives(device):
    """One lies away from the anchors, and one is a row of zeros that nobody masked."""
    anchors = strips((0, 5), (5, 10), (10, 15), (15, 20))
    assert labels(anchors, [[70, 70, 80, 80], [0, 0, 0, 0]]) == ([0] * 4, [-1] * 4)


def test_without_ground_truth_every_anchor_is_negative_whatever_the_thresholds(device, implementation):
    anchors, options = strips((0, 5), (5, 10), (10, 15), (15, 20)), {"positive_iou": 0.0, "negative_iou": 0.0}
    assert labels(anchors, np.zeros((0, 4)), **options) == ([0] * 4, [-1] * 4)
    assert labels(anchors, anchors[:2], gt_valid=np.array([[False, False]]), **options) == ([0] * 4, [-1] * 4)
    assert labels(anchors, anchors[:2], gt_valid=np.array([[False, True]]), **options) == ([1] * 4, [1] * 4)


def test_the_iou_is_a_constant(device, rng):
    anchors = anchor_grid(30, extent=60)
    gradients = jax.grad(lambda *a: jo.match_boxes(*a).iou.sum(), (0, 1))(anchors, ground_truth(rng, anchors, 3))
    assert_same(gradients, (0 * anchors, np.zeros((3, 4), np.float32)))


def test_sweeping_thresholds_does_not_recompile(rng):
    anchors = anchor_grid(30, extent=60)
    gt_boxes = ground_truth(rng, anchors, 1, 3)
    check(anchors, gt_boxes)
    with jax.no_tracing():
        for t in (0.1, 0.3, 0.8):
            check(anchors, gt_boxes, positive_iou=t, negative_iou=t / 2)


@pytest.mark.kernels
def test_memory_holds_neither_an_iou_matrix_nor_copies_of_the_anchors(device):
    anchors, gt_boxes = jax.ShapeDtypeStruct((100_000, 4), np.float32), jax.ShapeDtypeStruct((8, 500, 4), np.float32)
    for run in jo.match_boxes, jax.vmap(jo.match_boxes, (None, 0)):
        assert jax.jit(run).lower(anchors, gt_boxes).compile().memory_analysis().temp_size_in_bytes < 8 * 100_000 * 16


@pytest.mark.parametrize("rotated", [False, True])
def test_the_plain_forms_memory_does_not_grow_with_the_pairs(device, rotated):
    anchors, gt_boxes = (jax.ShapeDtypeStruct((*shape, 4 + rotated), np.float32) for shape in ([100_000], [8, 5000]))
    with jo.options(implementation="xla"):
        compiled = jax.jit(lambda *boxes: jo.match_boxes(*boxes, rotated=rotated)).lower(anchors, gt_boxes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 100_000 * 128


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": np.zeros((5, 3))}, ValueError, r"boxes must have shape .* got \(5, 3\)"),
        ({"boxes": np.zeros((3, 5, 4))}, ValueError, r"(gt_)?boxes must have shape .*\(3, 5, 4\)"),
        ({"boxes": np.zeros((5, 4), complex)}, TypeError, "boxes must have a floating or integer dtype"),
        ({"gt_boxes": np.zeros(4)}, ValueError, r"gt_boxes must have shape .* got \(4,\)"),
        ({"gt_boxes": np.zeros((2, 3, 5))}, ValueError, r"gt_boxes must have shape .* got \(2, 3, 5\)"),
        ({"valid": np.ones((2, 3), bool)}, ValueError, r"valid must have shape .*\(2, 5\).* got \(2, 3\)"),
        ({"valid": np.ones((2, 5))}, TypeError, "valid must have dtype bool"),
        ({"gt_valid": np.ones((2, 5), bool)}, ValueError, r"gt_valid must have shape .*\(2, 3\).* got \(2, 5\)"),
        ({"gt_valid": np.ones((2, 3), int)}, TypeError, "gt_valid must have dtype bool"),
        ({"positive_iou": np.ones(3)}, ValueError, "positive_iou must be a scalar"),
        ({"negative_iou": "low"}, TypeError, "negative_iou must be"),
        ({"keep_best": 1}, TypeError, "keep_best must be True or False"),
        ({"pixel_offset": None}, TypeError, "pixel_offset must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^match_boxes: {message}"):
        jo.match_boxes(**{"boxes": np.zeros((5, 4)), "gt_boxes": np.zeros((2, 3, 4))} | change)
