from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.boxes import oracle
from tests.detection.boxes.rotated_oracle import overlap
from tests.inputs import assert_close, assert_same, clustered_boxes, f32, rotated_clusters, spoil

pi = np.pi
all_pairs = partial(jo.box_iou, rotated=True)
row_by_row = partial(jo.box_iou, rotated=True, all_pairs=False)


def one_to_one(a, b, **options):
    """Through the kernel."""
    return all_pairs(a[:, None], b[:, None], **options)[:, 0, 0]


# Pairs on which other libraries are known to fail.
HARD = [
    ((0, 0, 180.6422271729, 136.3633728027, 0.9559648633), (0, 0, 180.6422271729, 136.3633728027, 0.9559648633), 1),
    ((934.0435, 357.7952, 8.207647, 10.506678, -1.0217344), (934.0435, 357.7952, 10.506678, 8.207647, 0.54906195), 1),
    ((281.2724, 779.695, 146.7927, 18.400873, -1.0095923), (359.39636, 655.4181, 146.7927, 18.400873, -1.0095923), 0),
    ((135.07, 406.72, 7.9445e-7, 1971.1, 1.7708), (151.008, 436.2173, 302.0159, 313.7347, 3.1184), 3e-9),
    ((0, 0, 4e-4, 2e-4, 0.5), (0, 0, 4e-4, 2e-4, 1), 0.6337),
    ((0, 0, 5, 10, pi / 6), (0, 0, 10, 5, pi / 3), 0.4058),
    ((1e7, 1e7, 4, 2, 0), (1e7 + 1, 1e7, 4, 2, 0), 0.6),
    ((0, 0, 4, 1, pi / 4), (1, 1, 4, 1, pi / 4), 0.4776),
]


@pytest.mark.parametrize("measure", [one_to_one, row_by_row])
def test_hard_pairs(device, implementation, measure):
    a, b, expected = map(f32, zip(*HARD, strict=True))
    for got in measure(a, b), measure(b, a):
        np.testing.assert_allclose(got, expected, atol=5e-5)
        np.testing.assert_allclose(got, overlap(a, b), atol=1e-6)
        assert got[0] == 1


def families(rng, n):
    """Pairs of each kind that has troubled some algorithm."""

    def boxes(ratio=4.0, size=30.0):
        sides = size * ratio ** rng.uniform(-0.5, 0.5, (n, 1)) * rng.uniform(0.7, 1.4, (n, 2))
        return np.hstack([size * rng.normal(0, 0.3, (n, 2)), sides * [1, 1 / ratio**0.5], rng.uniform(-7, 7, (n, 1))])

    def moved(a, along, across):
        step = (a[:, 2] * along + 1j * a[:, 3] * across) * np.exp(1j * a[:, 4])
        return np.column_stack([a[:, 0] + step.real, a[:, 1] + step.imag, a[:, 2:]])

    a, thin = boxes(), boxes(ratio=1e8) * [0, 0, 1, 1, 0.8]
    whole = np.hstack([rng.integers(-3, 4, (2 * n, 2)), rng.integers(1, 7, (2 * n, 2)), np.zeros((2 * n, 1))])
    quarter_turns = np.outer(rng.integers(-4, 5, 2 * n), [0, 0, 0, 0, pi / 2])
    return {
        "usual": (a, boxes()),
        "nearly equal": (a, a * (1 + 1e-6 * rng.standard_normal(a.shape))),
        "sides swapped": (a, a[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, pi / 2]),
        "collinear sides": (a, moved(a, rng.uniform(-1, 1, n), 0)),
        "a shared side": (a, moved(a, rng.uniform(-1, 1, n), 1)),
        "nested": (a, a * [1, 1, 0.1, 0.1, 2]),
        "upright": np.split(whole, 2),
        "quarter turns": np.split(whole + quarter_turns, 2),
        "thin": (thin, thin + np.outer(rng.normal(0, 1e-4, n), [0, 0, 0, 0, 1])),
        "tiny": (boxes(size=1e-12), boxes(size=1e-12)),
        "huge": (boxes(size=1e15), boxes(size=1e15)),
        "far out": (a + f32([1e6, -1e6, 0, 0, 0]), boxes() + f32([1e6, -1e6, 0, 0, 0])),
        "many turns": (a * [1, 1, 1, 1, 5000], boxes()),
    }


@pytest.mark.parametrize("kind", ["iou", "ioa"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-9)])
def test_agrees_with_a_polygon_clip(device, rng, x64, kind, dtype, tolerance):
    for name, pair in families(rng, 150).items():
        a, b = (x.astype(dtype) for x in pair)
        expected = overlap(a, b, kind)
        for measure in one_to_one, row_by_row:
            np.testing.assert_allclose(measure(a, b, kind=kind), expected, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (300, 3), (5, 257), (260, 50)])
def test_all_pairs_where_tiles_end(device, rng, n, m):
    a, b = np.split(spoil(rng, rotated_clusters(rng, n + m, per_object=20), 0.01), [n])
    a[:, 4], b[:, 4] = (np.where(abs(x[:, 4]) > 1e5, np.inf, x[:, 4]) for x in (a, b))  # such angles have no meaning
    np.testing.assert_allclose(all_pairs(a, b), oracle.box_iou(a, b), atol=3e-6)


@pytest.mark.parametrize("outsiders", [0, 2, 9])
def test_nearly_every_pair_may_overlap(device, rng, outsiders):
    boxes = f32([0, 0, 9, 7, 0]) + f32(rng.random((70, 5)))
    boxes[rng.choice(70, outsiders), 0], boxes[rng.choice(70, outsiders), 2] = 100, np.nan
    np.testing.assert_allclose(all_pairs(boxes, boxes), oracle.box_iou(boxes, boxes), atol=3e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_plain_form_has_the_bits_of_the_cpus_kernel(device, rng, x64, dtype):
    a, b = (np.vstack(side).astype(dtype) for side in zip(*families(rng, 300).values(), strict=True))
    a[::7, 4] *= 1e30
    with jax.default_device(jax.devices("cpu")[0]):
        expected = one_to_one(a, b)
    for implementation in "kernel", "xla":
        with jo.options(implementation=implementation):
            assert_same(one_to_one(a, b), expected)


@given(st.lists(st.floats(width=32), min_size=10, max_size=10))
def test_any_numbers_give_a_share(numbers):
    a, b = f32(numbers).reshape(2, 1, 5)
    for kind in "iou", "ioa", "probiou":
        assert 0 <= all_pairs(a, b, kind=kind).item() <= 1


def gradients(measure, a, b, **options):
    return jax.grad(lambda a, b: measure(a, b, **options).sum(), (0, 1))(a, b)


@pytest.mark.parametrize("measure", [one_to_one, row_by_row])
def test_gradients_for_parallel_sides_and_equal_boxes(device, measure):
    a, b = f32([[0, 0, 4, 2, 0], [3, 4, 5, 2, 0.7]]), f32([[1, 0.5, 4, 2, 0], [3, 4, 5, 2, 0.7]])
    of_a, of_b = gradients(measure, a, b)
    assert of_b[0, 4] == pytest.approx(0.1361, abs=1e-4)
    np.testing.assert_allclose([of_a[1], of_b[1]], 0, atol=1e-7)


@pytest.mark.parametrize("kind", ["iou", "ioa", "probiou"])
def test_gradients_are_the_oracles_differences(device, rng, x64, kind):
    a, b = np.split(rotated_clusters(rng, 60, per_object=60, dtype=float), 2)
    b[:10, 4] = a[:10, 4]
    steps = 1e-7 * np.eye(5)[:, None]
    expected = [
        (overlap(a + steps, b, kind) - overlap(a - steps, b, kind)).T / 2e-7,
        (overlap(a, b + steps, kind) - overlap(a, b - steps, kind)).T / 2e-7,
    ]
    assert_close(list(gradients(row_by_row, a, b, kind=kind)), expected, 1e-5)


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_void_and_distant_boxes_have_no_overlap_and_no_gradient(device, kind):
    good = f32([0, 0, 4, 2, 0.3])
    changes = [(i, x) for i in range(5) for x in (np.nan, np.inf)] + [(2, 0), (3, -1), (2, 3e38), (0, 3e38)]
    bad = np.stack([np.where(np.arange(5) == i, f32(x), good) for i, x in changes])
    good = np.broadcast_to(good, bad.shape)
    for measure in one_to_one, row_by_row:
        for a, b in (good, bad), (bad, good):
            assert not measure(a, b, kind=kind).any()
            assert not np.any(gradients(measure, a, b, kind=kind))


@pytest.mark.parametrize("kind", ["iou", "probiou"])
@pytest.mark.parametrize("unit", [2.0**-80, 2.0**50])
def test_the_unit_of_length_does_not_matter_row_by_row(device, rng, kind, unit):
    a, b = np.split(rotated_clusters(rng, 20, per_object=20), 2)
    scale = f32([unit] * 4 + [1])
    assert_same(row_by_row(a * scale, b * scale, kind=kind), row_by_row(a, b, kind=kind))
    scaled = gradients(row_by_row, a * scale, b * scale, kind=kind)
    assert_close([x * scale for x in scaled], list(gradients(row_by_row, a, b, kind=kind)))


def test_probiou(device, rng):
    for name, (a, b) in families(rng, 100).items():
        if name != "thin":  # for which the oracle's matrices cancel
            np.testing.assert_allclose(row_by_row(a, b, kind="probiou"), overlap(f32(a), f32(b), "probiou"), atol=3e-6)
    a, b = np.split(rotated_clusters(rng, 2, 8), [5], 1)
    assert_close(all_pairs(a, b[0], kind="probiou"), oracle.box_iou(a, b[0], kind="probiou"))


def test_upright_intersection_over_area(device, rng, implementation):
    a, b = np.split(spoil(rng, clustered_boxes(rng, 300, per_object=50), 0.02), [40])
    for offset in False, True:
        assert_close(
            jo.box_iou(a, b, kind="ioa", pixel_offset=offset), oracle.box_iou(a, b, kind="ioa", pixel_offset=offset)
        )

    def covered(a):
        return jo.box_iou(a, jnp.array([2, -5, 9, 9]), kind="ioa", all_pairs=False)

    assert_same(jax.value_and_grad(covered)(f32([0, 0, 4, 2])), (f32(0.5), f32([0.125, 0, 0.125, 0])))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (5, {}, r"a must have shape \[..., N, 4\], got \(1, 5\). If they are .* pass rotated=True."),
        (4, {"rotated": True}, r"a must have shape \[..., N, 5\], got \(1, 4\). Convert upright boxes with"),
        (5, {"rotated": True, "pixel_offset": True}, "pixel_offset must be False for rotated boxes"),
        (5, {"rotated": True, "kind": "giou"}, "kind must be one of 'iou', 'ioa', 'probiou' for rotated boxes"),
        (4, {"kind": "probiou"}, "kind must be one of .* unless rotated is True"),
    ],
)
def test_a_mix_of_the_two_kinds_of_box_is_refused(columns, options, message):
    with pytest.raises(ValueError, match="^box_iou: " + message):
        jo.box_iou(np.ones((1, columns)), np.ones((1, columns)), **options)
