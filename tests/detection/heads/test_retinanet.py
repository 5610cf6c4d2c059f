from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.heads import inputs as heads
from tests.detection.heads.inputs import BATCHES, PATTERNS, TYPES, combinations, crowd, name_of, pick, pyramid
from tests.inputs import assert_same, clustered_boxes, f32, normal, spoil

nan, inf = np.nan, np.inf


def check(images, anchors, **options):
    return heads.check(jo.retinanet_detection_output, images, anchors=anchors, **options)


def one_box(delta, anchor, image_size, **options):
    return jo.retinanet_detection_output([f32([delta])], [f32([[1]])], [f32([anchor])], image_size, **options).boxes[0]


OPTIONS = combinations(
    pre_nms_top_k=[None, 12],
    from_logits=[False, True],
    pixel_offset=[False, True],
    clamped=[False, True],
    thresholds=[0, 1, 4],
)


@pytest.mark.parametrize("options", OPTIONS, ids=name_of)
def test_any_options_match_a_plain_loop(device, options):
    rng, options = np.random.default_rng(OPTIONS.index(options)), dict(options)
    clamped, count = options.pop("clamped"), options.pop("thresholds")
    for _ in range(5):
        images, anchors = pyramid(rng, 2, [25, 0, 9, 1], 3)
        images["image_scale"] = f32(rng.choice([1, 2, 0.6, 1.7], 2))
        thresholds = [heads.any_score_threshold(rng) for _ in range(count)]
        check(
            heads.roughen(rng, images),
            [spoil(rng, a, 0.01) for a in anchors],
            **heads.any_suppression(rng),
            **options,
            score_threshold=thresholds[0] if count == 1 else thresholds or None,
            weights=pick(rng, (1.0, 1.0, 1.0, 1.0), (10.0, 7.0, 5.0, 3.0), (0.1, -0.3, 0.01, 0.0)),
            max_log_scale=pick(rng, 4.0, 0.01, -1.0, inf, nan) if clamped else None,
            max_output=24,
        )


# Nothing is suppressed and the result has room for every candidate, so it shows each level's whole top k.
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("k", "dtype"), [(1, "float32"), (100, "float32"), (100, "float16"), (1000, "bfloat16")])
def test_top_k_of_large_levels(device, rng, pattern, k, dtype):
    images, anchors = pyramid(rng, 2, [1101, 3], 91, pattern=pattern, types=(dtype, "float32", "float32"))
    check(images, anchors, score_threshold=None, pre_nms_top_k=k, max_output=k + min(k, 273), iou_threshold=inf)


@pytest.mark.parametrize(
    ("k", "pattern"), [(1, "at-the-ends"), (100, "crowded"), (1000, "ascending"), (1000, "random")]
)
def test_top_k_of_a_million_scores(device, rng, k, pattern):
    images, anchors = pyramid(rng, 1, [11_001], 91, pattern=pattern)
    check(images, anchors, score_threshold=-inf, pre_nms_top_k=k, max_output=k, iou_threshold=inf)


@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_any_dtypes(device, rng, x64, types):
    options = {"pre_nms_top_k": 20, "max_output": 40, "from_logits": True, "image_scale": 0.7}
    for pattern in ("random", "last-bits", "around-zero", "infinite"):
        images, anchors = pyramid(rng, 2, [2001, 1003], 3, pattern=pattern, types=types)
        check(images, anchors, **options)
    if types[2] != "int32":
        heads.assert_reads_in_place(jo.retinanet_detection_output, images, anchors=anchors, **options)


def test_levels_of_different_dtypes(device, rng):
    images, anchors = pyramid(rng, 2, [30, 20], 3)
    images["scores"][0] = images["scores"][0].astype(np.float16)
    images["deltas"][1] = images["deltas"][1].astype(jnp.bfloat16)
    check(images, anchors)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_unaligned_levels(device, rng, dtype):
    images, anchors = pyramid(rng, 8, [1001, 1, 5], 3, pattern="at-the-ends", types=(dtype,) * 3)
    check(images, anchors, pre_nms_top_k=18, max_output=36, iou_threshold=inf, shifted=True)


@pytest.mark.parametrize("batch", BATCHES)
def test_batches_with_everything_for_each_image(device, rng, batch):
    images, _ = pyramid(rng, batch, [301, 75, 19], 7)
    images["scores"][0][1::5] = nan
    images |= {
        "anchors": [clustered_boxes(rng, batch, a, per_object=100) for a in (301, 75, 19)],
        "image_scale": f32(rng.uniform(0.5, 2, batch)),
        "score_threshold": f32(rng.uniform(-2, 1, (batch, 3))),
    }
    heads.check(jo.retinanet_detection_output, images, max_output=50)


@pytest.mark.parametrize(
    ("sizes", "classes", "options"),
    [
        ([0], 3, {}),
        ([0, 0], 3, {"pre_nms_top_k": None}),
        ([4], 0, {}),
        ([3001, 7], 1, {}),
        ([9, 2], 1203, {}),
        ([*range(150, -1, -10)], 3, {"pre_nms_top_k": 70}),  # 16 levels
        ([*range(0, 151, 10)], 3, {"pre_nms_top_k": None}),
        ([40, 9], 3, {"max_output": 0}),
        ([40, 9], 3, {"pre_nms_top_k": 0}),
        ([40, 9], 3, {"max_output": 3000, "pre_nms_top_k": 2**30}),
    ],
    ids=str,
)
def test_extreme_sizes(device, rng, sizes, classes, options):
    check(*pyramid(rng, 2, sizes, classes), **options)


@pytest.mark.parametrize("k", [None, 1025, 17_000])  # waves, two sorted runs a level, and two merge passes
def test_many_candidates_and_few_survivors(device, rng, k):
    for pattern, eta in [("random", 1.0), ("ties", 0.9), ("equal", 1.0), ("ascending", 0.9)]:
        images, anchors = pyramid(rng, 1, [9001, 0, 2001, 301], 3, pattern=pattern, boxes=partial(crowd, loners=5))
        options = {"score_threshold": [-2.0, 0.0, -inf, 0.3], "iou_threshold": 0.5 if eta == 1 else 0.9, "eta": eta}
        assert check(images, anchors, pre_nms_top_k=k, **options).count[0] < 100


def test_past_2_to_the_31_scores(gpu):
    """Image 2048 starts at element 2^31. In image `b`, anchor `b // 3` has the only score, in class `b % 1024`."""

    @jax.jit
    def make_scores():
        b, a, c = jnp.ogrid[:2049, :1024, :1024]
        return ((a == b // 3) & (c == b % 1024)).astype(jnp.float16)

    scores, boxes, b = make_scores(), jnp.ones((2049, 1024, 4)), np.arange(2049)
    for got in (
        jo.retinanet_detection_output([boxes], [scores], [boxes[0]], (9, 9), pre_nms_top_k=10, max_output=2),
        jo.multiclass_nms(boxes, scores, 0.5, max_output=2),
        jo.multiclass_nms(boxes, scores, 0.5, max_output=2, best_class_only=True),
    ):
        assert got.indices.tolist() == [[i, -1] for i in b // 3]
        assert got.labels.tolist() == [[i, -1] for i in b % 1024]


def test_short_forms_of_the_arguments(device, rng):
    images, anchors = pyramid(rng, 2, [30, 11], 3)  # as many images as levels
    images["image_size"][:] = 400, 300
    run = partial(jo.retinanet_detection_output, **images, anchors=anchors, pre_nms_top_k=9)
    expected = run()
    assert_same(run(anchors=np.concatenate(anchors), image_size=(400, 300)), expected)
    assert_same(run(scores=np.concatenate(images["scores"], 1), deltas=tuple(images["deltas"])), expected)
    first = {"deltas": images["deltas"][0], "scores": images["scores"][0], "anchors": anchors[0]}
    assert_same(run(**first), run(**{name: [x] for name, x in first.items()}))
    for short in (f32([0.1, 1.5]), f32([[0.1], [1.5]])):  # for each level, and for each image
        assert_same(run(score_threshold=short), run(score_threshold=np.broadcast_to(short, (2, 2))))


def test_huge_deltas_are_clamped(device):
    huge = partial(one_box, [0, 0, 200, 0], [1000, 0, 1016, 16], (2000, 3000))
    np.testing.assert_allclose(huge(), [508, 0, 1508, 16], rtol=1e-6)
    assert huge(max_log_scale=None).tolist() == [0, 0, 3000, 16]


def test_the_scaled_image_size_rounds_halves_away_from_zero(device):
    scaled = partial(one_box, [0, 0, 0, 0], [2, 2, 50, 50], (5, 13), image_scale=2.0)
    assert scaled().tolist() == [1, 1, 7, 3]
    assert scaled(pixel_offset=True).tolist() == [1, 1, 6, 2]


def test_boxes_clipped_to_nothing_stay(device):
    got = jo.retinanet_detection_output(np.zeros((2, 4)), np.ones((2, 1)), [f32([[20, 0, 30, 5]] * 2)], (9, 9))
    assert got.boxes[: got.count].tolist() == [[9, 0, 9, 5]] * 2


def test_half_precision_areas_do_not_overflow(device):
    anchors = np.float16([[0, 0, 400, 400], [0, 0, 400, 360]])
    assert jo.retinanet_detection_output(0 * anchors, np.float16([[0.9], [0.8]]), anchors, (500, 500)).count == 1


@pytest.mark.parametrize("flag", [False, True])
def test_gradients_are_those_of_plain_indexing(device, rng, flag):
    images, anchors = pyramid(rng, 1, [9, 0, 6], 3)
    deltas, scores, size = jax.tree.map(lambda x: x[0], (images["deltas"], images["scores"], images["image_size"]))
    scores[2][2], deltas[2][2, 2] = (4, 5, 6), 2000  # one box under three labels, with a clamped width
    for level, row in [(0, 0), (2, 0), (2, -1)]:  # the rows that padding would point to
        deltas[level][row] = scores[level][row] = anchors[level][row] = nan
    args = deltas, scores, anchors, f32(0.8), f32([2, 3, 4, 5]), f32(1.5)

    def run(deltas, scores, anchors, scale, weights, limit):
        options = {"weights": weights, "max_log_scale": limit, "from_logits": flag, "pixel_offset": flag}
        return jo.retinanet_detection_output(deltas, scores, anchors, size, image_scale=scale, max_output=32, **options)

    got = jax.device_get(run(*args))
    n, c = got.indices[got.valid], got.labels[got.valid]
    assert 3 < got.count < 32
    factors = np.where(got.valid[:, None], normal(rng, 32, 5), nan)

    def loss(*args):
        got = run(*args)
        return (jnp.column_stack([got.boxes, got.scores]) * factors).sum()

    def plain(deltas, scores, anchors, scale, weights, limit):
        deltas, scores, anchors = (jnp.concatenate(levels)[n] for levels in (deltas, scores, anchors))
        boxes = jo.decode_boxes(deltas, anchors, weights=weights, max_log_scale=limit, pixel_offset=flag)
        boxes = jo.clip_boxes(boxes / scale, np.floor(size / 0.8 + 0.5), pixel_offset=flag)
        scores = scores[np.arange(len(n)), c]
        return (jnp.column_stack([boxes, jax.nn.sigmoid(scores) if flag else scores]) * factors[: len(n)]).sum()

    heads.assert_same_gradients(loss, plain, *args)


def test_sweeping_a_number_does_not_recompile(rng):
    images, anchors = pyramid(rng, 1, [30, 11], 3)

    def run(t):
        numbers = dict.fromkeys(["image_scale", "score_threshold", "iou_threshold", "eta", "max_log_scale"], t)
        return jo.retinanet_detection_output(**images, anchors=anchors, weights=(t, t, t, t), **numbers)

    run(0.5)
    with jax.no_tracing():
        run(0.7)


def zeros(*shapes):
    return [np.zeros(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"deltas": zeros((3, 4)) * 17}, ValueError, "deltas must have from 1 to 16 levels, got 17"),
        ({"scores": []}, ValueError, "scores must have from 1 to 16 levels, got 0"),
        ({"scores": zeros((3, 2))}, ValueError, "scores must have 2 levels to match deltas, got 1"),
        ({"scores": zeros((3, 2), (1, 5))}, ValueError, r"scores\[1\] must have shape \(1, 2\) .* got \(1, 5\)"),
        ({"scores": zeros(3, 1)}, ValueError, r"scores must have shape \[..., A, C\]"),
        ({"deltas": zeros((3, 4), (2, 1, 4))}, ValueError, r"deltas\[1\] must have shape \(1, 4\)"),
        ({"deltas": [np.zeros((3, 4)), None]}, TypeError, r"deltas\[1\] must be an array"),
        ({"anchors": zeros((3, 4), (2, 4))}, ValueError, r"anchors\[1\] must have shape \(1, 4\)"),
        ({"anchors": np.zeros((5, 4))}, ValueError, r"anchors must cover the 4 anchors .* got \(5, 4\)"),
        ({"image_size": (9, 9, 1)}, ValueError, r"image_size must have shape \(2,\), got \(3,\)"),
        ({"image_scale": (1, 2)}, ValueError, "image_scale must be a scalar"),
        ({"score_threshold": (0.1, 0.1, 0)}, ValueError, r"score_threshold must have shape \(2,\), got \(3,\)"),
        ({"weights": (1, 1)}, ValueError, r"weights must have shape \(4,\)"),
        ({"from_logits": 1}, TypeError, "from_logits must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"deltas": zeros((3, 4), (1, 4)), "scores": zeros((3, 2), (1, 2)), "anchors": np.zeros((4, 4))}
    with pytest.raises(error, match=f"^retinanet_detection_output: {message}"):
        jo.retinanet_detection_output(**good | {"image_size": (9, 9)} | change)


def test_overflowed_boxes_and_padding_images_have_finite_gradients(device):
    """The first image's box is infinitely wide, and is clipped. The second image has size 0, scale 0 and no scores."""
    arrays = f32([[[0, 0, 89, 0]], [[0, 0, 0, 0]]]), f32([[4, 4, 12, 12]]), f32([1, 1, 1, 1]), f32([1, 0])

    def total(deltas, anchors, weights, scale):
        scores, size = f32([[[0.9]], [[0]]]), f32([[16, 32], [0, 0]])
        options = {"weights": weights, "image_scale": scale, "max_log_scale": None, "max_output": 2}
        return jo.retinanet_detection_output(deltas, scores, anchors, size, **options).boxes.sum()

    value, gradients = jax.jit(jax.value_and_grad(total, range(4)))(*arrays)
    assert value == 0 + 4 + 32 + 12
    expected = [[[0, 16, 0, 0]], [[0, 0, 0, 0]]], [[0, 1, 0, 1]], [0, 0, 0, 0], [-16, 0]
    assert [x.tolist() for x in gradients] == list(expected)


def test_scores_of_the_wrong_rank_are_named_when_deltas_are_one_array():
    rows = np.zeros((1, 2, 4))
    with pytest.raises(ValueError, match=r"scores must have shape \[..., A, C\] .* deltas \(1, 2, 4\), got \(1, 2\)"):
        jo.retinanet_detection_output(rows, [np.zeros((1, 2))], rows[0], (9, 9))
    with pytest.raises(ValueError, match=r"scores must have shape \[..., A\] .* got \(1, 2, 1\)"):
        jo.generate_proposals(rows, [np.zeros((1, 2, 1))], rows[0], (9, 9))
