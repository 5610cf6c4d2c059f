import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.nms import oracle
from tests.inputs import clustered_boxes, f32, normal, spoil

nan, inf = np.nan, np.inf


def check(boxes, scores, threshold, **options):
    got = jo.nms(boxes, scores, threshold, **options)
    expected = oracle.nms(boxes, scores, threshold, **options)
    assert got.indices.tolist() == expected
    assert got.valid.tolist() == [i >= 0 for i in expected]
    assert got.count == sum(i >= 0 for i in expected)


def disjoint_boxes(n, pitch=20):
    x, y = pitch * (np.arange(n) % 500), 20 * (np.arange(n) // 500)
    return f32(np.stack([x, y, x + 10, y + 10], -1))


# Around the ends of a mask word, the two block sizes, and the first and second merge passes.
@pytest.mark.parametrize("n", [0, 1, 2, 31, 32, 33, 128, 129, 1000, 1024, 1025, 4100, 16385])
@pytest.mark.parametrize("pixel_offset", [False, True])
def test_matches_greedy_loop(device, rng, n, pixel_offset):
    scores = f32(rng.integers(50, size=n))  # few values, so many ties
    check(clustered_boxes(rng, n, per_object=max(8, n // 200)), scores, 0.5, pixel_offset=pixel_offset)


@pytest.mark.parametrize("early", [0, 1, 1100])
@pytest.mark.parametrize("labelled", [False, True])
def test_late_candidates_face_every_kept_box(device, rng, early, labelled):
    """On the GPU, candidates far past `max_output` are looked at only once the earlier ones have run out."""
    spots = np.concatenate([np.arange(5000) % max(early, 1), rng.integers(1150, size=6000)])
    labels = rng.integers(2, size=len(spots)) * (np.arange(len(spots)) >= 10_900) if labelled else None
    check(disjoint_boxes(1150)[spots], f32(-np.arange(len(spots))), 0.5, max_output=1200 if early else 9, labels=labels)


@pytest.mark.parametrize("n", [100, 513, 16_400])
@pytest.mark.parametrize("eta", [1.0, 0.99])
def test_float64_keeps_its_precision(device, rng, x64, n, eta):
    boxes = 1e9 + clustered_boxes(rng, n, per_object=30, dtype=float)
    check(boxes, 1 + 1e-12 * rng.integers(-500, 500, n), 0.7, eta=eta, score_threshold=1 - 3e-10)


@given(
    seed=st.integers(0, 2**32 - 1),
    n=st.sampled_from([40, 700]),
    threshold=st.sampled_from([-0.5, 0.0, 1e-40, 0.3, 0.5, 0.7, 0.95, 1.0, inf, nan]),
    eta=st.sampled_from([1.0, 1.0, 0.99, 0.8, 0.0, -1.0, 2.0, nan]),
    max_output=st.sampled_from([None, 20]),
    filtered=st.booleans(),
    hostile=st.booleans(),
)
def test_any_options_match_greedy_loop(device, implementation, seed, n, threshold, eta, max_output, filtered, hostile):
    rng = np.random.default_rng(seed)
    boxes, scores = clustered_boxes(rng, n), normal(rng, n).round(1)
    if hostile:
        boxes, scores = spoil(rng, boxes.round(-1), 0.03), spoil(rng, scores)
    options = {"labels": rng.integers(-2, 2, n) * 251, "valid": rng.random(n) < 0.8, "score_threshold": -0.5}
    check(boxes, scores, threshold, eta=eta, max_output=max_output, **(options if filtered else {}))


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("eta", [0.9, 0.9997])
def test_eta_over_many_rounds(device, rng, labelled, eta):
    labels = rng.integers(3, size=5000) if labelled else None
    check(clustered_boxes(rng, 5000), normal(rng, 5000), 0.9, eta=eta, labels=labels)


def test_eta_tests_earlier_boxes_at_the_current_threshold(device):
    """Boxes 0 and 2 have IoU 0.6. Keeping box 0 lowers the threshold to 0.72, and box 1 lowers it to 0.576."""
    boxes, scores = f32([[0, 0, 10, 10], [50, 0, 60, 10], [0, 0, 10, 6]]), f32([3, 2, 1])
    assert jo.nms(boxes, scores, 0.9, eta=0.8).indices.tolist() == [0, 1, -1]
    assert jo.nms(boxes, scores, 0.9, eta=0.8, labels=[0, 1, 0]).indices.tolist() == [0, 1, 2]


@pytest.mark.parametrize("max_output", [0, 1, 100, 1500, 5000])
def test_max_output(device, rng, max_output):
    check(clustered_boxes(rng, 4000, per_object=2), normal(rng, 4000), 0.6, max_output=max_output)


@pytest.mark.parametrize("passing", [0, 1, 1024, 2999])
def test_few_scores_pass(device, rng, passing):
    check(disjoint_boxes(3000), f32(rng.permutation(3000)), 0.5, score_threshold=2999.5 - passing)


@pytest.mark.parametrize(("batch", "n"), [(3, 2500), (70, 1100), (300, 200)])  # an item gets several blocks, or one
def test_batches(device, rng, batch, n):
    boxes, scores = clustered_boxes(rng, batch, n, per_object=20), normal(rng, batch, n)
    labels, thresholds = rng.integers(2, size=(batch, n)), f32(rng.uniform(0.2, 0.8, batch))
    scores[1] = nan  # an item that finishes at once must not hold up the others
    got = np.asarray(jo.nms(boxes, scores, thresholds, labels=labels).indices)
    for i in {0, 1, batch // 2, batch - 1}:
        assert got[i].tolist() == oracle.nms(boxes[i], scores[i], thresholds[i], labels=labels[i])


@pytest.mark.parametrize("max_output", [None, 2])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_few_boxes_suppress_most(device, rng, labelled, max_output):
    boxes = np.vstack([clustered_boxes(rng, 3000, per_object=1000), clustered_boxes(rng, 500)])
    scores = f32(rng.integers(20, size=3500) + 20 * (np.arange(3500) < 3000))
    order, labels = rng.permutation(3500), rng.integers(2, size=3500) if labelled else None
    check(boxes[order], scores[order], 0.3, labels=labels, max_output=max_output)


def test_nothing_overlaps(device, rng):
    scores = normal(rng, 20_000)
    np.testing.assert_array_equal(jo.nms(disjoint_boxes(20_000), scores, 0.0).indices, np.argsort(-scores, stable=True))


def test_a_chain_in_which_each_box_frees_the_next(device):
    x = np.arange(3000)
    got = jo.nms(f32(np.stack([x, 0 * x, x + 4, 0 * x + 1], -1)), f32(-x), 0.5)  # IoU 3/5, then 2/6
    assert got.indices.tolist() == list(range(0, 3000, 2)) + [-1] * 1500


@pytest.mark.parametrize("pixel_offset", [False, True])
@pytest.mark.parametrize("scale", [1.0, 1e-21, 1e17])  # areas that are ordinary, subnormal and near overflow
def test_tests_exactly_the_value_of_box_iou(device, implementation, rng, pixel_offset, scale):
    if implementation == "xla" and scale < 1:
        pytest.skip("a plain form is not exact for subnormal areas")
    pairs = clustered_boxes(rng, 2000, 2) * f32(scale)
    iou = np.asarray(jo.box_iou(pairs[:, :1], pairs[:, 1:], pixel_offset=pixel_offset))[:, 0, 0]
    scores = np.tile(f32([2, 1]), (2000, 1))
    assert (jo.nms(pairs, scores, iou, pixel_offset=pixel_offset).count == 2).all()
    assert (jo.nms(pairs, scores, np.nextafter(iou, f32(-1)), pixel_offset=pixel_offset).count == 1).all()


@pytest.mark.parametrize("box_dtype", ["float16", "bfloat16", "float32", "float64", "int32"])
@pytest.mark.parametrize("score_dtype", ["float16", "bfloat16", "float32", "float64"])
def test_any_pair_of_dtypes(device, rng, x64, box_dtype, score_dtype):
    boxes = clustered_boxes(rng, 2, 301, dtype=jnp.dtype(box_dtype))
    scores = normal(rng, 2, 301, dtype=jnp.dtype(score_dtype))
    wide = float if "float64" in (box_dtype, score_dtype) else np.float32
    expected = [
        oracle.nms(b.astype(wide), s.astype(wide), 0.6, score_threshold=-0.7)
        for b, s in zip(boxes, scores, strict=True)
    ]
    assert jo.nms(boxes, scores, 0.6, score_threshold=-0.7).indices.tolist() == expected


def test_half_precision_areas_do_not_overflow(device):
    boxes = jnp.array([[0, 0, 400, 400], [0, 0, 400, 360]], jnp.float16)
    assert jo.nms(boxes, f32([0.9, 0.8]).astype(jnp.bfloat16), 0.5).indices.tolist() == [0, -1]


@pytest.mark.parametrize(("dtype", "label"), [(jnp.float16, 20), (jnp.float32, 2_000_000)])
def test_labels_cost_no_precision(device, dtype, label):
    boxes = jnp.array([[0, 0, 10, 10], [1, 0, 11, 10], [0, 0, 4000, 4000]], dtype)
    assert jo.nms(boxes, f32([0.9, 0.8, 0.7]), 0.5, labels=[label, label, 0]).indices.tolist() == [0, 2, -1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_labels_of_any_width(device, x64, dtype):
    top = np.iinfo(dtype).max
    labels = np.array([top, top // 2, top, 0], dtype)  # the first two differ in one high bit
    assert jo.nms(np.tile(f32([0, 0, 1, 1]), (4, 1)), f32([4, 3, 2, 1]), 0.5, labels=labels).indices.tolist() == [
        0,
        1,
        3,
        -1,
    ]


def test_ties_go_to_the_lower_index(device):
    boxes = np.tile(f32([0, 0, 5, 5]), (3000, 1))
    assert jo.nms(boxes, np.ones(3000), 0.5, max_output=2).indices.tolist() == [0, -1]
    assert jo.nms(boxes[:2], f32([-0.0, 0.0]), 0.5).indices.tolist() == [0, -1]


def test_iou_equal_to_the_threshold_survives(device):
    assert jo.nms([[0, 0, 4, 2], [0, 0, 2, 2]], [0.9, 0.8], 0.5).indices.tolist() == [0, 1]
    assert jo.nms([[0, 0, 2, 2], [2, 0, 4, 2]], [0.9, 0.8], 0).indices.tolist() == [0, 1]


def test_400k_boxes_need_linear_memory(device, implementation):
    boxes, scores = disjoint_boxes(4)[np.arange(400_000) % 4], np.ones(400_000, np.float32)
    run = jax.jit(lambda boxes, scores: jo.nms(boxes, scores, 0.5, max_output=6))
    assert run(boxes, scores).indices.tolist() == [0, 1, 2, 3, -1, -1]
    for_each_box = {"kernel": 64, "xla": 160}[implementation]
    assert run.lower(boxes, scores).compile().memory_analysis().temp_size_in_bytes <= for_each_box * 400_000


def test_the_number_of_boxes_may_be_symbolic(device, implementation, rng):
    (n,) = jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, 4), np.float32), jax.ShapeDtypeStruct((n,), np.float32)
    run = jax.jit(lambda boxes, scores: jo.nms(boxes, scores, 0.5).indices)
    exported = jax.export.export(run, disabled_checks=jo.export_checks())(*shapes)
    boxes, scores = clustered_boxes(rng, 1500), normal(rng, 1500)
    assert exported.call(boxes, scores).tolist() == oracle.nms(boxes, scores, 0.5)


def test_exactly_8192_boxes(device, implementation, rng):
    """The plain form adds a box that takes no part."""
    check(clustered_boxes(rng, 8192, per_object=2000), normal(rng, 8192), 0.3, max_output=16)


def test_empty_and_inverted_boxes_overlap_nothing(device):
    boxes = f32([[0, 0, 2, 2], [5, 5, 5, 9], [5, 5, 5, 9], [4, 0, 2, 2]])
    assert jo.nms(boxes, f32([0.9, 0.8, 0.7, 0.6]), 0.5).indices.tolist() == [0, 1, 2, 3]


def test_only_nan_scores_are_dropped(device, implementation):
    scores = f32([-3, nan, -1, -inf, inf, 1e-44, 0])
    assert jo.nms(disjoint_boxes(7), scores, 0.5).indices.tolist() == [4, 5, 6, 2, 0, 3, -1]
    assert jo.nms(disjoint_boxes(7), scores, 0.5, score_threshold=0.0).indices.tolist() == [4, 5] + [-1] * 5


def test_pixel_offset_is_off_by_default(device):
    boxes, scores = f32([[0, 0, 0.1, 0.1], [0.2, 0, 0.3, 0.1]]), f32([0.9, 0.8])
    assert jo.nms(boxes, scores, 0.5).indices.tolist() == [0, 1]
    assert jo.nms(boxes, scores, 0.5, pixel_offset=True).indices.tolist() == [0, -1]


def test_sweeping_a_threshold_does_not_recompile(rng):
    boxes, scores = clustered_boxes(rng, 77), normal(rng, 77)
    counts = [jo.nms(boxes, scores, 0.1, score_threshold=0.0).count]
    with jax.no_tracing():
        counts += [jo.nms(boxes, scores, t, score_threshold=-t, eta=t + 0.39).count for t in (0.6, 0.9)]
    assert counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": np.zeros((3, 5))}, ValueError, r"boxes must have shape \[..., N, 4\], got \(3, 5\)"),
        ({"boxes": np.zeros((3, 4), complex)}, TypeError, "boxes must have a floating or integer dtype, got complex"),
        ({"boxes": [[0, 0, 1, 1], [0]]}, TypeError, "boxes must be an array"),
        ({"scores": np.zeros((3, 80))}, ValueError, r"scores must have shape \(3,\) .* got \(3, 80\). For a score per"),
        ({"scores": None}, TypeError, "scores must be an array of numbers, got NoneType"),
        ({"labels": np.zeros(3)}, TypeError, "labels must have an integer dtype, got float64"),
        ({"labels": np.array([0, 1, 2**32])}, ValueError, "labels must fit in int32"),
        ({"valid": np.ones(3, int)}, TypeError, "valid must have dtype bool"),
        ({"iou_threshold": np.zeros(3)}, ValueError, r"iou_threshold must be a scalar, got shape \(3,\)"),
        ({"max_output": -1}, ValueError, "max_output must be at least 0, got -1"),
        ({"max_output": 2.0}, TypeError, "max_output must be an integer, got 2.0"),
        ({"max_output": 2**31}, ValueError, "max_output must be at most"),
        ({"pixel_offset": "no"}, TypeError, "pixel_offset must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^nms: {message}"):
        jo.nms(**{"boxes": np.zeros((3, 4)), "scores": np.zeros(3), "iou_threshold": 0.5} | change)


def test_a_traced_max_output_says_how_to_make_it_static():
    with pytest.raises(TypeError, match=r"max_output must be a static integer.*static_argnames"):
        jax.jit(lambda k: jo.nms(np.zeros((3, 4)), np.zeros(3), 0.5, max_output=k))(2)
