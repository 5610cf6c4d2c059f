from functools import partial

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.heads import inputs as heads
from tests.detection.heads.inputs import BATCHES, PATTERNS, TYPES, combinations, crowd, name_of, pick, pyramid
from tests.inputs import assert_same, f32, spoil

nan, inf = np.nan, np.inf


def check(images, anchors, **options):
    return heads.check(jo.generate_proposals, images, anchors=anchors, **options)


def kept(anchors, scores, **options):
    """The indices of one level's proposals, with deltas of zero."""
    got = jo.generate_proposals(np.zeros((len(scores), 4)), f32(scores), f32(anchors), (100, 100), **options)
    return got.indices.tolist()[: got.count]


OPTIONS = combinations(sizes=[[50], [0, 40, 0, 13, 1]], pre_nms_top_k=[None, 12], pixel_offset=[False, True])


@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
def test_any_options_match_a_plain_loop(device, options):
    rng, options = np.random.default_rng(OPTIONS.index(options)), dict(options)
    sizes = options.pop("sizes")
    for _ in range(20):
        images, anchors = pyramid(rng, 2, sizes)
        check(
            heads.roughen(rng, images),
            [spoil(rng, a, 0.01) for a in anchors],
            **heads.any_suppression(rng),
            **options,
            min_size=pick(rng, 1e-3, 0.0, 30.0, pick(rng, -inf, inf, nan)),
            weights=pick(rng, (1.0, 1.0, 1.0, 1.0), (10.0, 7.0, 5.0, 3.0), (0.1, -0.3, 0.01, 0.0)),
            max_output=24,
        )


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_large_level_with_the_default_options(device, rng, pattern):
    check(*pyramid(rng, 1, [100_001, 2001, 77], pattern=pattern, boxes=partial(crowd, loners=30)))


@pytest.mark.parametrize("first", [1024, 70_000, 2_999_601])
def test_the_best_scores_side_by_side(device, rng, first):
    """The GPU splits a level among blocks, and these all fall to one, which at first keeps few more than its share."""
    images, anchors = pyramid(rng, 1, [3_000_001, 9000])
    images["scores"][0][:, first : first + 400] += 9
    check(images, anchors, pre_nms_top_k=400, max_output=800, iou_threshold=1.0)


@pytest.mark.kernels
def test_scratch_is_enough_for_a_large_top_k(device, rng, x64):
    """Lists, chunk maxima and boxes share the scratch, and these sizes leave the least to spare."""
    for dtype, n, k in [("float64", 12_900_000, 100_000), ("float32", 280_000, 100_000), ("float16", 3400, 1000)]:
        rows, scores = jax.numpy.ones((n, 4), "float16"), jax.numpy.arange(n, 0, -1).clip(max=2000).astype(dtype)
        assert jo.generate_proposals(rows, scores, rows, (9, 9), pre_nms_top_k=k, min_size=0, max_output=2).count == 2


def test_many_survivors(device, rng):
    assert check(*pyramid(rng, 1, [100_001, 2001, 77])).count[0] == 1000


@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_any_dtypes(device, rng, x64, types):
    for pattern in ("random", "last-bits", "around-zero", "infinite"):
        images, anchors = pyramid(rng, 2, [2001, 1003], pattern=pattern, types=types)
        check(images, anchors, pre_nms_top_k=20, max_output=40)
    if types[2] != "int32":
        heads.assert_reads_in_place(jo.generate_proposals, images, anchors=anchors, max_output=40)


@pytest.mark.parametrize("batch", BATCHES)
def test_batches(device, rng, batch):
    images, anchors = pyramid(rng, batch, [1301, 75], boxes=crowd)
    images["scores"][0][1::5] = nan
    check(images, anchors, pre_nms_top_k=1100, max_output=30)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([0], {}),
        ([*range(0, 46, 3)], {"pre_nms_top_k": 20}),  # 16 levels
        ([40, 9], {"max_output": 0}),
        ([40, 9], {"pre_nms_top_k": 1}),
        ([1001, 1, 5], {"max_output": 30, "shifted": True}),
    ],
    ids=str,
)
def test_extreme_sizes(device, rng, sizes, options):
    check(*pyramid(rng, 3, sizes), **options)


@pytest.mark.parametrize("pattern", ["random", "ties", "equal"])
@pytest.mark.parametrize(
    "options",
    [{"iou_threshold": 0.5}, {"iou_threshold": 0.95, "eta": 0.9}, {"iou_threshold": 1.0, "min_size": 113.0}],
    ids=name_of,
)
def test_many_waves(device, rng, pattern, options):
    """Few boxes survive suppression, or few are large enough."""
    images, anchors = pyramid(rng, 1, [30_001, 0, 7001, 301], pattern=pattern, boxes=crowd)
    assert 0 < check(images, anchors, pre_nms_top_k=None, max_output=128, **options).count[0] < 128


def test_short_forms_of_the_arguments(device, rng):
    images, anchors = pyramid(rng, 2, [30, 11])
    images["image_size"][:] = 400, 300
    run = partial(jo.generate_proposals, **images, anchors=anchors, pre_nms_top_k=9)
    expected = run()
    assert_same(run(anchors=np.concatenate(anchors), image_size=(400, 300)), expected)
    assert_same(run(deltas=np.concatenate(images["deltas"], 1), scores=np.concatenate(images["scores"], 1)), expected)
    assert_same(run(anchors=[np.stack([a, a]) for a in anchors]), expected)


def test_levels_do_not_suppress_each_other(device):
    got = jo.generate_proposals(np.zeros((4, 4)), np.ones(4), [f32([[0, 0, 5, 5]] * 2)] * 2, (9, 9), max_output=3)
    assert (got.indices.tolist(), got.labels.tolist()) == ([0, 2, -1], [0, 0, -1])


def test_small_boxes_leave_after_the_top_k_and_suppress_nothing(device):
    anchors, scores = [[0, 0, 3.5, 4], [0, 0, 4, 4], [97, 0, 150, 50], [20, 20, 40, 40]], [4, 3, 2, 1]
    assert kept(anchors, scores, min_size=4.0, pre_nms_top_k=3) == [1]
    assert kept(anchors, scores, min_size=4.0) == [1, 3]
    assert kept(anchors, scores, min_size=4.5, pixel_offset=True) == [0, 3]


def test_boxes_without_area(device):
    anchors, scores = [[5, 5, 5, 9], [5, 5, 5, 9], [4, 0, 2, 2], [nan, 0, 2, 2]], [4, 3, 2, 1]
    assert [kept(anchors, scores, min_size=size) for size in (1e-3, 0.0, -inf)] == [[], [0, 1], [0, 1, 2]]


def test_only_nan_scores_are_dropped_and_iou_equal_to_the_threshold_survives(device):
    anchors = [[0, 0, 4, 2], [0, 0, 4, 2], [0, 0, 2, 2], [2, 0, 4, 2]]
    assert kept(anchors, [nan, -3, -inf, -1], iou_threshold=0.5, pre_nms_top_k=3) == [3, 1, 2]


def test_huge_deltas_are_clamped(device):
    got = jo.generate_proposals(f32([[0, 0, 200, 0]]), f32([1]), f32([[1000, 0, 1016, 16]]), (2000, 3000))
    np.testing.assert_allclose(got.boxes[0], [508, 0, 1508, 16], rtol=1e-6)


def test_proposals_are_constants(device, rng):
    images, anchors = pyramid(rng, 2, [30, 11])
    args = heads.roughen(rng, images) | {"anchors": anchors, "weights": f32([1, 1, 2, 2]), "min_size": f32(1)}

    def floats(args):
        got = jo.generate_proposals(**args)
        return got.boxes.sum() + got.scores.sum()

    for derivative in jax.jit(lambda args: (jax.grad(floats)(args), jax.jvp(floats, [args], [args])[1]))(args):
        assert not any(np.any(x) for x in jax.device_get(jax.tree.leaves(derivative)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"anchors": [np.zeros((3, 4))] * 17}, ValueError, "anchors must have from 1 to 16 levels, got 17"),
        ({"scores": np.zeros((3, 1))}, ValueError, r"scores must have shape \[..., A\] .* got \(3, 1\)"),
        ({"deltas": np.zeros((3, 4), bool)}, TypeError, "deltas must have a floating or integer dtype"),
        ({"image_size": 9}, ValueError, r"image_size must have shape \(2,\)"),
        ({"min_size": (1, 2)}, ValueError, "min_size must be a scalar"),
        ({"pre_nms_top_k": -1}, ValueError, "pre_nms_top_k must be at least 0"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"deltas": np.zeros((3, 4)), "scores": np.zeros(3), "anchors": np.zeros((3, 4)), "image_size": (9, 9)}
    with pytest.raises(error, match=f"^generate_proposals: {message}"):
        jo.generate_proposals(**good | change)
