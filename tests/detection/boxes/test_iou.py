from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.boxes import oracle
from tests.inputs import assert_close, assert_same, clustered_boxes, f32, normal, spoil

KINDS = ["iou", "giou", "diou", "ciou"]


@pytest.mark.parametrize(("n", "m"), [(1, 1), (600, 3), (3, 600), (257, 256), (40, 129)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_iou_is_exactly_the_formula(device, rng, x64, n, m, dtype):
    a, b = np.split(clustered_boxes(rng, 2, n + m, per_object=50, dtype=dtype), [n], axis=1)
    assert_same(jo.box_iou(a, b), oracle.box_iou(a, b))


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 2**32 - 1), pixel_offset=st.booleans())
def test_all_kinds_on_a_small_grid(device, kind, seed, pixel_offset):
    """Small integers make many boxes equal, touching, empty or inverted."""
    a, b = np.random.default_rng(seed).integers(4, size=(2, 30, 4))
    options = {"kind": kind, "pixel_offset": pixel_offset}
    expected = oracle.box_iou(a.astype(float), b.astype(float), **options)
    assert_close(jo.box_iou(a, b, **options), expected)
    assert_close(jo.box_iou(a, b, all_pairs=False, **options), expected.diagonal())
    assert np.isfinite(jax.grad(lambda a: jo.box_iou(a, b, **options).sum())(a.astype(np.float32))).all()


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_differences(device, rng, x64, kind):
    a, b = np.split(clustered_boxes(rng, 16, dtype=float), 2)
    a[0], a[1], b[0] = a[0, [2, 3, 0, 1]], a[1, [2, 1, 0, 3]], b[0, [0, 3, 2, 1]]  # inverted
    da, db, step = normal(rng, 8, 4, dtype=float), normal(rng, 8, 4, dtype=float), 1e-5
    alpha = oracle.box_iou(a, b, kind="alpha")  # held constant
    ahead, behind = (oracle.box_iou(a + h * da, b + h * db, kind=kind, alpha=alpha) for h in (step, -step))
    expected = (ahead - behind) / (2 * step)
    assert_close(jax.jvp(lambda a, b: jo.box_iou(a, b, kind=kind), (a, b), (da, db))[1], expected, 1e-6)
    for_a, for_b = jax.grad(lambda a, b: jo.box_iou(a, b, kind=kind).sum(), (0, 1))(a, b)
    assert_close((for_a * da).sum() + (for_b * db).sum(), expected.sum(), 1e-6)


@pytest.mark.parametrize("pixel_offset", [False, True])
def test_hostile_boxes_have_iou_0_and_no_gradient(device, implementation, rng, pixel_offset):
    boxes = spoil(rng, clustered_boxes(rng, 100, per_object=50), 0.2)
    iou, pull = jax.vjp(lambda boxes: jo.box_iou(boxes, boxes, pixel_offset=pixel_offset), boxes)
    assert_same(iou, oracle.box_iou(boxes, boxes, pixel_offset=pixel_offset))
    (gradient,) = pull(jnp.ones_like(iou))
    assert not gradient[~np.asarray(iou).any(1)].any()
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("pixel_offset", [False, True])
def test_the_plain_form_agrees_with_the_kernel_on_hostile_boxes(device, rng, kind, pixel_offset):
    boxes = spoil(rng, clustered_boxes(rng, 300, per_object=50), 0.2)
    boxes[abs(boxes) < 1e-38] = 0  # XLA may flush subnormals
    found = []
    for implementation in ("xla", "kernel"):
        with jo.options(implementation=implementation):
            found.append(jo.box_iou(boxes, boxes, kind=kind, pixel_offset=pixel_offset))
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6)


def test_empty_and_inverted_boxes(device):
    boxes = np.array([[0, 0, 2, 2], [5, 5, 5, 9], [5, 5, 5, 9], [4, 0, 2, 2]], np.float32)
    assert_same(jo.box_iou(boxes, boxes), np.diag(np.float32([1, 0, 0, 0])))
    assert np.isfinite(jax.grad(lambda boxes: jo.box_iou(boxes, boxes).sum())(boxes)).all()


@pytest.mark.parametrize("all_pairs", [True, False])
def test_an_inverted_box_covers_nothing_and_reaches_to_its_corners(device, all_pairs):
    inverted = f32([[80, 80, 20, 20], [80, 20, 20, 80], [20, 80, 80, 20]])
    got = jo.box_iou(inverted, f32([[40, 40, 60, 60]] * 3), kind="giou", all_pairs=all_pairs)
    assert_close(got, np.full(got.shape, -(60**2 - 20**2) / 60**2))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("all_pairs", [True, False])
def test_no_box_gains_by_being_inverted(device, rng, kind, all_pairs):
    a, b = np.split(clustered_boxes(rng, 60, per_object=20), 2)
    measure = partial(jo.box_iou, kind=kind, all_pairs=all_pairs)
    ceiling = np.minimum(measure(a, b), 0) + 1e-6
    for corners in ([2, 1, 0, 3], [0, 3, 2, 1], [2, 3, 0, 1]):
        for got in (measure(a[:, corners], b), measure(a, b[:, corners]), measure(a[:, corners], b[:, corners])):
            assert (got <= ceiling).all()
            assert (got >= (-1.5 if kind == "ciou" else -1)).all()


def differences(a, b, kind, step):
    """The gradient of each row's overlap for `a`, by central differences in float64."""
    a, b = a.astype(float), b.astype(float)
    overlap = partial(oracle.overlap, b=b, kind=kind, alpha=oracle.overlap(a, b, "alpha"))
    return np.stack([overlap(a + step * e) - overlap(a - step * e) for e in np.eye(4)], -1) / (2 * step)


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_and_huge_boxes_have_the_exact_gradient(device, rng, kind):
    """In float32 the squares of these areas overflow or underflow, and at the extremes the areas themselves."""
    boxes = np.split(clustered_boxes(rng, 16, per_object=8), 2)
    rows = partial(jo.box_iou, kind=kind, all_pairs=False)
    for unit in (1e-30, 1e-20, 1e-12, 1e12, 1e20, 1e30):
        a, b = (f32(x * unit) for x in boxes)
        expected = differences(a, b, kind, 1e-6 * unit)
        assert_close(rows(a, b), oracle.overlap(a.astype(float), b.astype(float), kind))
        assert_close(jax.grad(lambda a, b: rows(a, b).sum())(a, b), expected)
        assert_close(jax.jvp(rows, (a, b), (f32([[0, 0, 1, 0]] * 8), 0 * b))[1], expected[:, 2])
        if 1e-20 <= unit < 1e20:
            assert_close(jax.grad(lambda a, b: jo.box_iou(a, b, kind=kind).trace())(a, b), expected)


@pytest.mark.parametrize("kind", ["iou", "giou"])
def test_thin_boxes_have_the_exact_gradient(device, rng, kind):
    a, b = np.split(clustered_boxes(rng, 16, per_object=8), 2)
    unit = f32([2.0**-100, 2.0**20] * 2)
    got = jax.grad(lambda a: jo.box_iou(a, b * unit, kind=kind, all_pairs=False).sum())(a * unit)
    assert_close(got * unit, differences(a, b, kind, 1e-6))


@pytest.mark.parametrize("all_pairs", [True, False])
@pytest.mark.parametrize("side", [1e-20, 1e-35])
def test_ciou_gradient_of_a_box_that_collapses_beside_a_plain_one(device, all_pairs, side):
    a, b = f32([[0, 0, side, 2 * side]]), f32([[-0.1, -0.1, 0.5, 0.2]])
    got = jax.grad(lambda a: jo.box_iou(a, b, kind="ciou", all_pairs=all_pairs).sum())(a)
    assert_close(got, differences(a, b, "ciou", 1e-6 * side))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.int16, jnp.uint8])
def test_narrow_boxes_are_promoted(device, dtype):
    a, b = jnp.array([[0, 0, 250, 240]], dtype), jnp.array([[0, 0, 250, 120]], dtype)
    assert_same(jo.box_iou(a, b), np.float32([[0.5]]))
    assert_same(jo.box_iou(a, b, all_pairs=False), np.float32([0.5]))


def test_one_set_may_be_shared_by_the_batch(device, rng):
    shared, batch = clustered_boxes(rng, 5), clustered_boxes(rng, 2, 3, 5)
    assert_same(jo.box_iou(shared, batch), oracle.box_iou(shared, batch))
    assert_same(jo.box_iou(batch, shared), oracle.box_iou(batch, shared))
    with jax.numpy_rank_promotion("raise"):
        assert_close(jo.box_iou(batch, shared, all_pairs=False), oracle.overlap(batch, shared))


@pytest.mark.parametrize("kind", KINDS)
def test_padding_boxes_make_no_nan_on_the_way(kind):
    with jax.debug_nans(True), jax.disable_jit():
        gradient = jax.grad(lambda a: jo.box_iou(a, a, kind=kind, all_pairs=False).sum())(jnp.zeros((2, 4)))
    assert not gradient.any()


def test_reverse_mode_saves_nothing_per_pair(rng):
    a, b = clustered_boxes(rng, 200), clustered_boxes(rng, 300)
    _, pull = jax.vjp(lambda a, b: jo.box_iou(a, b, kind="ciou"), a, b)
    assert sum(leaf.size for leaf in jax.tree.leaves(pull)) < 200 * 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "jaccard"}, "kind must be one of 'iou', 'giou', 'diou', 'ciou', .*got 'jaccard'"),
        ({"a": np.zeros(4)}, r"a must have shape \[..., N, 4\], got \(4,\)"),
        ({"b": np.zeros((3, 3, 4))}, r"b must have shape \(2, 3, 4\) to match the batch axes"),
        ({"b": np.zeros((2, 2, 4)), "all_pairs": False}, r"b must have shape \(2, 3, 4\) to match a .* row by row"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=f"^box_iou: {message}"):
        jo.box_iou(**{"a": np.zeros((2, 3, 4)), "b": np.zeros((2, 3, 4))} | change)


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou", "ioa"])
@pytest.mark.parametrize(("n", "m", "pixel_offset"), [(1100, 37, False), (9, 1300, True)])
def test_the_gradient_of_all_pairs_is_the_sum_of_each_pairs(device, rng, kind, n, m, pixel_offset):
    """Whole corners give many ties, and some boxes are empty or inverted. Row by row, JAX differentiates a formula."""
    a, b = (f32(rng.integers(0, 12, (size, 4)) + np.int32([0, 0, 5, 5])) for size in (n, m))
    cotangent, overlap = normal(rng, n, m), partial(jo.box_iou, kind=kind, pixel_offset=pixel_offset)
    expected = jax.vjp(lambda a, b: overlap(a[:, None], b[None], all_pairs=False), a, b)[1](cotangent)
    assert_close(jax.vjp(overlap, a, b)[1](cotangent), expected)


@pytest.mark.kernels
def test_the_gradient_of_all_pairs_has_no_scratch_for_pairs(device):
    boxes, pairs = (jax.ShapeDtypeStruct((10_000, size), np.float32) for size in (4, 10_000))
    gradient = jax.jit(lambda a, b, cotangent: jax.vjp(partial(jo.box_iou, kind="giou"), a, b)[1](cotangent))
    assert gradient.lower(boxes, boxes, pairs).compile().memory_analysis().temp_size_in_bytes < 5e6
