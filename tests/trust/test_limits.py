"""The size limits of docs/ops.md: the largest size is taken, and the next is refused while tracing."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.contract_table import CASES
from tests.gradients import with_gradients
from tests.inputs import assert_close

KERNEL_CASES = [case for case in CASES if case.kernels]
LOOP_OPS = {"cast", "add", "subtract", "multiply", "divide", "as_strided", "as_strided_add", "unfold", "fold", "view"}

zeros, ints = jnp.zeros, partial(jnp.zeros, dtype=jnp.int32)


def pool(features=(4, 4, 1), rois=1, output_size=1, **options):
    return jo.roi_align(zeros(features), zeros((rois, 4)), output_size, **options)


def warp(features=(4, 4, 1), quads=1, output_size=1):
    return jo.roi_perspective_transform(zeros(features), zeros((quads, 4, 2)), output_size)


def pyramid(levels):
    scales = [0.5**i for i in range(levels)]
    return jo.multiscale_roi_align([zeros((1, 1, 1))] * levels, zeros((1, 4)), 1, spatial_scales=scales)


def proposals(*sizes):
    return jo.generate_proposals(*([zeros((n, *row)) for n in sizes] for row in ((4,), (), (4,))), (9, 9))


def unit(width=1, channels=1):
    weights = jo.ConvNorm(zeros((1, 1, 1, channels)), *[zeros(channels)] * 4)
    return jo.resnet_unit(zeros((1, 1, width, 1)), weights, training=True)


def stack_gradient(images):
    return jax.grad(lambda x: jo.roi_align(x, zeros((1, 4)), 1, image_index=ints(1)).sum())(zeros((images, 2, 4, 1)))


def sample(boxes=1, **options):
    return jo.sample_matches(jo.Matches(ints(boxes), ints(boxes), zeros(boxes)), key=None, **options)


LIMITS = [
    ("nms: the number of boxes", 2**30, lambda n: jo.nms(zeros((n, 4)), zeros(n), 0.5)),
    ("nms: max_output", 2**30, lambda n: jo.nms(zeros((1, 4)), zeros(1), 0.5, max_output=n)),
    ("box_iou: the number of boxes in a", 2**30, lambda n: jo.box_iou(zeros((n, 4)), zeros((1, 4)))),
    ("box_iou: the number of boxes in b", 2**30, lambda n: jo.box_iou(zeros((1, 4)), zeros((n, 4)))),
    ("box_iou: the number of elements", 2**20, lambda n: jo.box_iou(zeros((n, 4)), zeros((2**20, 4)))),
    ("box_iou: the batch size", 2**30, lambda n: jo.box_iou(zeros((n, 1, 4)), zeros((1, 4)))),
    ("multiclass_nms: the number of scores", 2**27, lambda n: jo.multiclass_nms(zeros((n, 4)), zeros((n, 8)), 0.5)),
    ("generate_proposals: the number of scores", 2**29, lambda n: proposals(2**29, n)),
    ("generate_proposals: deltas", 16, lambda n: proposals(*[1] * n)),
    ("match_boxes: the number of boxes", 2**30, lambda n: jo.match_boxes(zeros((n, 4)), zeros((1, 4)))),
    ("match_boxes: the number of ground truths", 2**30, lambda n: jo.match_boxes(zeros((1, 4)), zeros((n, 4)))),
    ("sample_matches: the number of boxes", 2**30, sample),
    ("sample_matches: num_samples", 2**30, lambda n: sample(num_samples=n)),
    ("generate_anchors: the number of anchors", 2**15, lambda n: jo.generate_anchors((n, 2**15), 1, 8, 1)),
    ("take_valid: the number of rows", 2**31 - 1, lambda n: jo.take_valid(zeros(n), ints(1))),
    ("roi_align: the number of regions", 2**29, lambda n: pool(rois=n)),
    ("roi_align: the number of pixels", 2**15, lambda n: pool((n, 2**15, 1))),
    ("roi_align: the number of channels", 2**24, lambda n: pool((1, 1, n))),
    ("roi_align: the number of bins in output_size", 2**12, lambda n: pool(output_size=(n, 2**12))),
    ("roi_align: the number of bins in a call", 2 * 10**7, lambda n: pool(rois=n, output_size=10)),
    ("roi_align: sampling_ratio", 2**20, lambda n: pool(sampling_ratio=n)),
    ("roi_align: the length of an axis", 2**31 - 1, lambda n: pool((n, 1, 1, 1), image_index=ints(1))),
    ("roi_align: the length of an axis", 2**31 - 1, lambda n: pool((0, n, 1))),
    ("roi_align_grad_features: the number of tiles", 2 * 10**9, stack_gradient),
    ("multiscale_roi_align: features", 8, pyramid),
    ("roi_perspective_transform: the number of regions", 2**29, lambda n: warp(quads=n)),
    ("roi_perspective_transform: the number of bins in a call", 2 * 10**7, lambda n: warp(quads=n, output_size=10)),
    ("row_conv: the number of steps and taps", 2**30 - 1, lambda n: jo.row_conv(zeros((n, 1)), zeros((1, 1)))),
    ("row_conv: the number of channels", 2**24, lambda n: jo.row_conv(zeros((1, n)), zeros((1, n)))),
    ("resnet_unit: the number of pixels", 2**30, unit),
    ("resnet_unit: the number of channels", 2**24, lambda n: unit(channels=n)),
    ("cast: the number of elements", 2**40, lambda n: jo.cast(zeros(n), jnp.int8)),
    ("add: the number of elements", 2**20, lambda n: jo.add(zeros((n, 1)), zeros(2**20))),
    ("add: the number of axes", 8, lambda n: jo.add(zeros((2**26, *[2] * (n - 1))), 1)),
    ("fold: the number of elements", 2**20, lambda n: jo.fold(zeros((2**20, 1, 2)), n, 2**20)),
    ("as_strided_add: the batch size", 2**30, lambda n: jo.fold(zeros((n, 2, 63)), 64)),
]


@pytest.mark.parametrize(("message", "most", "call"), LIMITS, ids=[row[0] for row in LIMITS])
def test_the_limit_is_taken_and_one_more_is_refused(message, most, call):
    jax.eval_shape(lambda: call(most))
    with pytest.raises(ValueError, match=f"^{message}.* must (be at most|have from 1 to) "):
        jax.eval_shape(lambda: call(most + 1))


@pytest.mark.parametrize("case", KERNEL_CASES, ids=lambda case: case.name)
def test_limits_count_the_axes_of_vmap(case, rng):
    size, what = (2**40, "the number of elements") if case.op in LOOP_OPS else (2**31, "the batch size")
    shapes = [jax.ShapeDtypeStruct((2**16, size >> 16, *x.shape), x.dtype) for x in case.batch(rng)]
    with pytest.raises(ValueError, match=f"^{case.kernel or case.op}: {what} must be at most"):
        jax.eval_shape(jax.vmap(jax.vmap(case.call)), *shapes)


def in_turn(function, depth):
    """Nested `vmap`s that map the first argument, then the second, and so on."""
    for axes in itertools.islice(itertools.cycle([(0, None), (None, 0)]), depth):
        function = jax.vmap(function, axes)
    return function


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jo.row_conv, [(3, 1), (2, 1)]),
        (lambda x, rois: jo.roi_align(x, rois, 1), [(2, 2, 1), (1, 4)]),
        (lambda x, updates: jo.as_strided_add(x, updates, (1, 1)), [(3,), (2, 2)]),
    ],
    ids=["row_conv", "roi_align", "as_strided_add"],
)
def test_eight_axes_may_be_mapped_and_shared_in_turn(function, shapes, device, rng):
    def spread_out(x, y):
        x, y = x[None, :, None, :, None, :, None, :], y[:, None, :, None, :, None, :, None]
        flat = (jnp.broadcast_to(a, (2,) * 8 + a.shape[8:]).reshape(256, *a.shape[8:]) for a in (x, y))
        result = jax.vmap(function)(*flat)
        return result.reshape((2,) * 8 + result.shape[1:])

    x, y = (rng.random((2,) * 4 + shape, np.float32) for shape in shapes)
    assert_close(*(jax.jit(with_gradients(run))(x, y) for run in (in_turn(function, 8), spread_out)))
    with pytest.raises(ValueError, match="in turn mapped and shared must be at most 8, got 9"):
        jax.eval_shape(in_turn(function, 9), np.stack([x, x]), y)


def test_short_items_of_a_fold_may_be_more_than_a_batch():
    assert jax.eval_shape(lambda: jo.fold(zeros((2**32, 2, 2)), 3)).shape == (2**32, 3)
