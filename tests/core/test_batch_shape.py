"""Batch axes that are left out, and rows that broadcast. The contract suite has axes of size 1, for every op."""

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.gradients import with_gradients
from tests.inputs import assert_close, clustered_boxes, normal, quadrilaterals, regions

SIZES = np.float32([[300, 200], [100, 250]])


def boxes(*shape):
    return lambda rng: clustered_boxes(rng, *shape)


def floats(*shape):
    return lambda rng: normal(rng, *shape)


def labels(*shape):
    return lambda rng: rng.integers(-1, 5, shape, np.int32)


# Each has the op, its operands, and the shapes that NumPy would broadcast them to.
CALLS = {
    "layers of queries": (jo.box_iou, [boxes(3, 2, 5), boxes(2, 4)], [(3, 2, 5, 4), (3, 2, 4, 4)]),
    "one box against rows": (lambda a, b: jo.box_iou(a, b, all_pairs=False), [boxes(1), boxes(2, 5)], [(2, 5, 4)] * 2),
    "deltas for each class": (jo.decode_boxes, [floats(2, 5, 3, 4), boxes(2, 5, 1)], [(2, 5, 3, 4)] * 2),
    "shared boxes to encode": (jo.encode_boxes, [boxes(5), boxes(2, 5)], [(2, 5, 4)] * 2),
    "boxes for each class": (jo.clip_boxes, [boxes(2, 5, 3), lambda _: SIZES[:, None]], [(2, 5, 3, 4), (2, 5, 2)]),
    "one table": (jo.take_valid, [floats(5), labels(2, 7)], [(2, 5), (2, 7)]),
    "one table of rows": (jo.take_valid, [floats(1, 1, 5, 2), labels(5, 3, 7)], [(5, 3, 5, 2), (5, 3, 7)]),
    "shared boxes to suppress": (
        lambda *args: jo.multiclass_nms(*args, 0.5, max_output=4),
        [boxes(6), floats(2, 6, 3)],
        [(2, 6, 4), (2, 6, 3)],
    ),
    "thresholds to try": (
        jo.nms,
        [boxes(1, 9), floats(9), lambda _: np.float32([0.1, 0.9])],
        [(2, 9, 4), (2, 9), (2,)],
    ),
    "shared ground truths": (
        lambda anchors, truths: jo.rpn_target_assign(anchors, truths, (400, 400), key=jax.random.key(0), num_samples=4),
        [boxes(2, 9), boxes(3)],
        [(2, 9, 4), (2, 3, 4)],
    ),
    "one map for rois": (
        lambda x, rois: jo.roi_align(x, rois, 2),
        [floats(6, 6, 2), lambda rng: regions(rng, 2, 3, height=6, width=6)],
        [(2, 6, 6, 2), (2, 3, 4)],
    ),
    "one map for quads": (
        lambda x, quads: jo.roi_perspective_transform(x, quads, 2),
        [floats(6, 6, 2), lambda rng: quadrilaterals(rng, 2, 3, height=6, width=6)],
        [(2, 6, 6, 2), (2, 3, 4, 2)],
    ),
    "one signal for kernels": (jo.row_conv, [floats(5, 3), floats(2, 2, 3)], [(2, 5, 3), (2, 2, 3)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_equals_the_call_on_copies(device, rng, name):
    op, makers, shapes = CALLS[name]
    args = [make(rng) for make in makers]

    def on_copies(*args):
        return op(*map(jax.numpy.broadcast_to, args, shapes))

    with jax.numpy_rank_promotion("raise"):
        assert_close(*(jax.jit(with_gradients(function))(*args) for function in (op, on_copies)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jo.clip_boxes(np.ones((2, 2, 3, 4)), SIZES), r"image_size must have shape \(2,\) or \(2, 2, 2\)"),
        (lambda: jo.nms(np.ones((3, 4)), np.ones((3, 3)), 0.5), "For a score per class"),
        (lambda: jo.roi_align(np.ones((2, 4, 4, 3)), np.ones((2, 4)), 2), "pass image_index"),
        (lambda: jo.take_valid(np.ones((5, 4)), np.ones((2, 3), int)), r"pass x\[None\]"),
        (lambda: jo.take_valid(np.ones((2, 7)), np.ones((6, 2, 5), int)), r"x must have shape \(6, 2, N, ...\)"),
        (lambda: jo.nms(np.ones((1, 3, 4)), np.ones((2, 3)), np.ones(3)), r"iou_threshold .* \(2,\), got shape \(3,\)"),
        (
            lambda: jo.sample_matches(jo.Matches(*np.ones((3, 2, 5), int)), key=jax.random.key(0)[None]),
            r"key must be one key, or keys of shape \(2,\)",
        ),
    ],
)
def test_likely_mistakes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)], ids=str)
def test_a_table_of_numbers_on_an_explicit_mesh(rng, shape):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    args, run = (normal(rng, *shape), labels(2, 4)(rng)), jax.jit(with_gradients(jo.take_valid))
    expected = run(*args)
    with jax.set_mesh(mesh):
        assert_close(run(*(jax.device_put(x, jax.P("a") if len(x) == 2 else jax.P()) for x in args)), expected)
