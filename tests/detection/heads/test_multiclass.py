from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.heads import inputs as heads
from tests.detection.heads.inputs import BATCHES, PATTERNS, TYPES, combinations, crowd, name_of, patterned
from tests.detection.heads.oracle import rank
from tests.detection.nms import oracle as nms_oracle
from tests.inputs import assert_same, clustered_boxes, f32, normal, rotated_clusters

nan, inf = np.nan, np.inf
APART = f32([[20 * i, 0, 20 * i + 10, 10] for i in range(3)])


def check(boxes, scores, iou_threshold=0.5, valid=None, **options):
    images = {"boxes": boxes, "scores": scores, "valid": valid}
    return heads.check(jo.multiclass_nms, images, iou_threshold=iou_threshold, **options)


def kept(boxes, scores, iou_threshold=0.5, **options):
    """The (box, class) pairs of one image."""
    got = jax.device_get(jo.multiclass_nms(boxes, f32(scores), iou_threshold, **options))
    return list(zip(got.indices.tolist(), got.labels.tolist(), strict=True))[: got.count]


SELECTIONS = combinations(
    pre_nms_top_k=[None, 25],
    pre_nms_top_k_per_class=[None, 9],
    background_class=[None, 1],
    best_class_only=[False, True],
    class_agnostic=[False, True],
)


@pytest.mark.parametrize("selection", SELECTIONS, ids=name_of)
def test_any_options_match_a_plain_loop(device, selection):
    """Each way to select candidates meets each of the five other options both on and off."""
    rng = np.random.default_rng(SELECTIONS.index(selection))
    flags = rng.random(5) < 0.5
    for masked, box_per_class, unfiltered, from_logits, pixel_offset in [flags, ~flags] * 2:
        boxes = clustered_boxes(rng, 2, 120, per_object=30).reshape(2, 30, 4, 4).round()
        images = {"boxes": boxes if box_per_class else boxes[:, :, 0], "scores": normal(rng, 2, 30, 4)}
        check(
            **heads.roughen(rng, images),
            **heads.any_suppression(rng),
            **selection,
            valid=rng.random((2, 30)) < 0.8 if masked else None,
            score_threshold=None if unfiltered else heads.any_score_threshold(rng),
            from_logits=from_logits,
            pixel_offset=pixel_offset,
            max_output=24,
        )


@pytest.mark.parametrize("eta", [1.0, 0.9])
def test_is_nms_of_all_pairs_with_their_classes_as_labels(device, rng, eta):
    boxes, scores = clustered_boxes(rng, 1, 90), normal(rng, 1, 90, 3).round(1)
    got = check(boxes, scores, 0.8, eta=eta)
    options = {"labels": np.arange(270) % 3, "score_threshold": 0.05, "max_output": 100, "eta": eta}
    pairs = nms_oracle.nms(boxes[0].repeat(3, 0), scores.ravel(), 0.8, **options)
    assert np.where(got.valid, 3 * got.indices + got.labels, -1).tolist() == [pairs]


@pytest.mark.parametrize("types", list(dict.fromkeys(types[::2] for types in TYPES)), ids="-".join)
def test_any_dtypes(device, rng, x64, types):
    boxes = clustered_boxes(rng, 2, 1001, per_object=100, dtype=jnp.dtype(types[1]))
    options = {"score_threshold": -0.7, "pre_nms_top_k": 1500, "max_output": 40}
    for pattern in ("random", "last-bits", "around-zero", "infinite"):
        scores = patterned(rng, pattern, 2, 1001, 3, dtype=types[0])
        check(boxes, scores, **options)
    if types[1] != "int32":
        heads.assert_reads_in_place(jo.multiclass_nms, {"boxes": boxes, "scores": scores}, iou_threshold=0.5, **options)


@pytest.mark.parametrize("batch", BATCHES)
def test_batches_with_a_threshold_for_each_image(device, rng, batch):
    images = {
        "boxes": np.stack([crowd(rng, 451, loners=3) for _ in range(batch)]),
        "scores": normal(rng, batch, 451, 7).round(2),
        "iou_threshold": f32(rng.uniform(0.6, 0.9, batch)),
        "score_threshold": f32(rng.uniform(-3, 0, batch)),
        "eta": f32(rng.choice([1, 0.9], batch)),
    }
    images["scores"][1::5] = nan  # images that finish at once must not hold up the others
    heads.check(jo.multiclass_nms, images, max_output=50, pre_nms_top_k_per_class=400)


@pytest.mark.parametrize(("n", "classes"), [(0, 3), (3, 0), (1, 1), (2500, 1), (5, 1203), (2, 70_001)])
@pytest.mark.parametrize("options", [{}, {"best_class_only": True}, {"pre_nms_top_k_per_class": 2}], ids=name_of)
def test_few_and_many_classes(device, rng, n, classes, options):
    check(crowd(rng, 2, n), normal(rng, 2, n, classes).round(1), 0.8, eta=0.9, **options)


@pytest.mark.parametrize("limit", ["max_output", "pre_nms_top_k", "pre_nms_top_k_per_class"])
@pytest.mark.parametrize("value", [0, 1, 5000])
def test_limits_from_zero_to_more_than_the_input(device, rng, limit, value):
    check(clustered_boxes(rng, 1, 701, per_object=2), normal(rng, 1, 701, 3), score_threshold=None, **{limit: value})


def test_unaligned_scores(device, rng):
    check(crowd(rng, 3, 1001), patterned(rng, "at-the-ends", 3, 1001, 3, dtype="float16"), shifted=True)


# The GPU takes candidates in waves, of about 1,024 at first, until it has kept `max_output` boxes.
@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_candidate_is_lost_or_repeated_between_waves(device, rng, pattern):
    """Every 64th candidate is an empty box, which is always kept. All the others are copies of one box."""
    scores = patterned(rng, pattern, 1, 140_001, 1)
    order, boxes = rank(scores), np.tile(f32([0, 0, 1, 1]), (1, 140_001, 1))
    for phase in range(64):
        empty = order[1 + phase :: 64][:127]
        boxes[0, empty] = 0
        got = jax.device_get(jo.multiclass_nms(boxes, scores, 0.5, score_threshold=None, max_output=128))
        assert got.indices[got.valid].tolist() == [order[0], *empty]
        boxes[0, empty, 2:] = 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_agnostic": True},
        {"pre_nms_top_k": 23_456},
        {"pre_nms_top_k_per_class": 3456},
        {"best_class_only": True, "background_class": 0},
        {"background_class": 0, "pre_nms_top_k_per_class": 4000, "pre_nms_top_k": 14_000, "class_agnostic": True},
    ],
    ids=name_of,
)
def test_many_waves(device, rng, options):
    options = options | {"score_threshold": None}
    for pattern, eta, lead in [("random", 1.0, 9), ("ties", 0.9, 1), ("equal", 1.0, 0)]:
        scores = patterned(rng, pattern, 1, 10_001, 5) + lead * f32(
            [1, 0, 0, 0.2, 0]
        )  # classes reach their limits apart
        valid = rng.random((1, 10_001)) < 0.7
        got = check(crowd(rng, 1, 10_001), scores, 0.6 if eta == 1 else 0.95, valid, eta=eta, **options)
        assert 1 < got.count[0] < 100


@pytest.mark.parametrize("max_output", [100, 2200])  # waves that grow three times, and that take two merge passes
def test_large_waves(device, rng, max_output):
    scores = patterned(rng, "random", 1, 7001, 91, dtype="bfloat16")
    boxes = crowd(rng, 1, 7001, 91, loners=8)
    check(boxes, scores, score_threshold=-0.5, max_output=max_output)


def test_half_precision_areas_do_not_overflow(device):
    assert kept(np.float16([[0, 0, 400, 400], [0, 0, 400, 360]]), [[0.9], [0.8]]) == [(0, 0)]


def test_classes_cost_no_precision(device):
    scores = np.zeros((3, 3000))
    scores[:, -1] = 0.9, 0.8, 0.7
    assert kept(f32([[0, 0, 1, 1], [0.1, 0, 1.1, 1], [0, 0, 1e6, 1e6]]), scores) == [(0, 2999), (2, 2999)]


def test_ties_go_to_the_lower_box_and_then_the_lower_class(device, implementation):
    zeros = partial(kept, APART, [[-0.0, 0.0], [0.0, -0.0], [0.0, 0.0]], score_threshold=-1.0)
    assert zeros(pre_nms_top_k=3) == [(0, 0), (0, 1), (1, 0)]
    assert zeros(pre_nms_top_k_per_class=1) == [(0, 0), (0, 1)]
    assert zeros(best_class_only=True) == [(0, 0), (1, 0), (2, 0)]


def test_overlaps_at_the_threshold_and_boxes_without_area(device):
    def survivors(boxes, *args, **options):
        return len(kept(f32(boxes), [[0.9], [0.8]], *args, **options))

    assert survivors([[0, 0, 4, 2], [0, 0, 2, 2]], 0.5) == survivors([[0, 0, 2, 2], [2, 0, 4, 2]], 0.0) == 2
    for box in ([5, 5, 5, 9], [4, 0, 2, 2], [nan, 0, 2, 2], [0, 0, inf, 2]):
        assert survivors([box, box]) == 2
    small = [[0, 0, 0.1, 0.1], [0.2, 0, 0.3, 0.1]]
    assert (survivors(small), survivors(small, pixel_offset=True)) == (2, 1)


def test_only_nan_scores_are_dropped_and_they_take_no_place(device):
    scores = [[nan, -3], [-inf, nan], [nan, -1]]
    assert kept(APART, scores, score_threshold=None, pre_nms_top_k=3) == [(2, 1), (0, 1), (1, 0)]
    assert kept(APART, scores, score_threshold=None, best_class_only=True) == [(2, 1), (0, 1), (1, 0)]
    assert kept(APART, scores, score_threshold=-inf) == [(2, 1), (0, 1)]


def test_logits_rank_before_the_sigmoid_makes_them_equal(device):
    logits = partial(kept, APART, [[30, 0], [40, -inf], [inf, -200]], from_logits=True)
    assert logits(score_threshold=0.5) == [(2, 0), (1, 0), (0, 0)]
    assert logits(score_threshold=0.0) == logits(score_threshold=-1.0) == [(2, 0), (1, 0), (0, 0), (0, 1), (2, 1)]
    assert logits(score_threshold=1.0) == logits(score_threshold=2.0) == []


def test_logits_one_step_from_the_threshold(device, implementation, rng):
    t = f32(rng.random(200))
    edge = f32(np.log((t / (1 - t)).astype(float)))
    logits = np.stack([edge, np.nextafter(edge, f32(inf))], -1)[:, None]
    got = jo.multiclass_nms(np.ones((200, 1, 4)), logits, 0.5, score_threshold=t, from_logits=True, max_output=2)
    assert got.labels.tolist() == [[1, -1]] * 200


@pytest.mark.parametrize(("box_shape", "from_logits"), [((12,), False), ((12, 3), True)], ids=str)
def test_gradients_are_those_of_plain_indexing(device, rng, box_shape, from_logits):
    boxes, scores = clustered_boxes(rng, *box_shape), normal(rng, 12, 3)
    scores[5] = 7, 8, 9  # one box under three labels
    boxes[0], scores[0], scores[-1] = nan, nan, -inf  # the rows that padding would point to
    run = partial(jo.multiclass_nms, iou_threshold=0.5, from_logits=from_logits, max_output=40)
    got = jax.device_get(run(boxes, scores))
    n, c = got.indices[got.valid], got.labels[got.valid]
    weights = np.where(got.valid[:, None], normal(rng, 40, 5), nan)

    def loss(boxes, scores):
        got = run(boxes, scores)
        return (jnp.column_stack([got.boxes, got.scores]) * weights).sum()

    def plain(boxes, scores):
        scores = jax.nn.sigmoid(scores[n, c]) if from_logits else scores[n, c]
        return (jnp.column_stack([boxes[n, c] if boxes.ndim == 3 else boxes[n], scores]) * weights[: len(n)]).sum()

    heads.assert_same_gradients(loss, plain, boxes, scores)


def test_gradient_of_a_box_under_many_labels_sums_in_float32(device):
    """In bfloat16, 256 + 1 is 256."""

    def loss(box):
        return (jo.multiclass_nms(box, np.ones((1, 3)), 0.5, max_output=3).boxes[:, 0] * f32([256, 1, -256])).sum()

    assert_same(jax.jit(jax.grad(loss))(jnp.ones((1, 4), jnp.bfloat16)), jnp.array([[1, 0, 0, 0]], jnp.bfloat16))


def test_sweeping_a_threshold_does_not_recompile(rng):
    run = partial(jo.multiclass_nms, clustered_boxes(rng, 40), normal(rng, 40, 2))
    counts = [run(0.1, score_threshold=0.0).count]
    with jax.no_tracing():
        counts += [run(t, score_threshold=-t, eta=t + 0.39).count for t in (0.6, 0.9)]
    assert counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": np.zeros(3)}, ValueError, r"scores must have shape \[..., N, C\], got \(3,\). .* use nms"),
        ({"scores": np.zeros((3, 2), complex)}, TypeError, "scores must have a floating or integer dtype"),
        ({"boxes": np.zeros((3, 8))}, ValueError, r"boxes must have shape \(3, 4\) or \(3, 2, 4\) .* got \(3, 8\)"),
        ({"valid": np.ones((3, 2), bool)}, ValueError, r"valid must have shape \(3,\)"),
        ({"valid": np.ones(3)}, TypeError, "valid must have dtype bool"),
        ({"score_threshold": [0.1, 0.2]}, ValueError, "score_threshold must be a scalar"),
        ({"background_class": 2}, ValueError, "background_class must be one of the 2 classes"),
        ({"background_class": -1}, ValueError, "background_class must .* got -1. Pass None"),
        ({"pre_nms_top_k": -1}, ValueError, "pre_nms_top_k must be at least 0, got -1. Pass None"),
        ({"pre_nms_top_k_per_class": 2.0}, TypeError, "pre_nms_top_k_per_class must be an integer"),
        ({"max_output": None}, TypeError, "max_output must be an integer"),
        ({"class_agnostic": "no"}, TypeError, "class_agnostic must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^multiclass_nms: {message}"):
        jo.multiclass_nms(**{"boxes": np.zeros((3, 4)), "scores": np.zeros((3, 2)), "iou_threshold": 0.5} | change)


def test_a_limit_for_each_class_counts_survivors(device):
    boxes, scores = APART[[0, 0, 1]], [[0.9], [0.8], [0.7]]
    assert kept(boxes, scores, max_output_per_class=2) == [(0, 0), (2, 0)]
    assert kept(boxes, scores, pre_nms_top_k_per_class=2) == [(0, 0)]
    assert kept(boxes, scores, max_output_per_class=0) == []


def test_a_box_over_its_class_limit_suppresses_nothing(device):
    found = kept(APART[[0, 1, 1]], [[0.9, 0], [0.8, 0], [0, 0.7]], max_output_per_class=1, class_agnostic=True)
    assert found == [(0, 0), (2, 1)]


@pytest.mark.parametrize("class_agnostic", [False, True])
@pytest.mark.parametrize(("batch", "n", "most"), [(2, 40, 3), (300, 20, 1), (1, 3000, 25)])
def test_a_limit_for_each_class_matches_a_plain_loop(device, implementation, rng, class_agnostic, batch, n, most):
    """One class has all the best scores, so the others' boxes come in later waves."""
    boxes, scores = clustered_boxes(rng, batch, n), normal(rng, batch, n, 3) + f32([9, 0, 0])
    for threshold, eta in (0.4, 1.0), (0.9, 0.95), (-1.0, 1.0):
        check(
            boxes, scores, threshold, eta=eta, max_output=60, max_output_per_class=most, class_agnostic=class_agnostic
        )


@pytest.mark.parametrize("box_per_class", [False, True])
def test_small_boxes_take_no_part(device, rng, box_per_class):
    boxes = clustered_boxes(rng, 2, 120).reshape(2, 30, 4, 4).round()
    boxes[:, :3], boxes[:, 3:6, :, 2] = 0, nan
    boxes, scores = boxes if box_per_class else boxes[:, :, 0], normal(rng, 2, 30, 4)
    check(boxes, scores, min_size=0.01)
    check(boxes, scores, min_size=40, pixel_offset=True, pre_nms_top_k=9, valid=rng.random((2, 30)) < 0.8)
    check(boxes, scores, min_size=40, best_class_only=True)


@pytest.mark.parametrize(
    ("batch", "n", "dtype", "options"),
    [
        (2, 40, np.float32, {"min_size": 25, "max_output_per_class": 4}),
        (300, 12, np.float16, {"class_agnostic": True}),
        (1, 700, np.float64, {"max_output": 30}),
    ],
)
def test_rotated_boxes_match_a_plain_loop(device, rng, x64, batch, n, dtype, options):
    boxes, scores = rotated_clusters(rng, batch, 3 * n).astype(dtype).reshape(batch, n, 3, 5), normal(rng, batch, n, 3)
    boxes[..., 4] += 20  # it comes back as it was given
    for given in boxes, boxes[:, :, 0]:
        check(given, scores, 0.4, rotated=True, **options)
