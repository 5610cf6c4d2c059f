"""Arrays of more than 2^31 elements give right answers.

Each row repeats a small problem along one axis, so its results must be the small ones repeated, which the CPU computes.
The period has the factor 7, so an offset that wraps at a power of two lands on other values. Large arrays are made and
checked on the GPU, and at most 40 GB are alive at once. The normal suite runs three repeats on the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.contract_table import CASES
from tests.inputs import anchor_grid, clustered_boxes, ground_truth, labelled, normal, quadrilaterals, regions

ELEMENTS = 2**31 + 2**26
SUMMED = "summed"

half = partial(normal, dtype=jnp.bfloat16)


@dataclass(frozen=True)
class Row:
    op: str
    variant: str
    call: Callable
    make: Callable  # (rng) -> the small arguments
    axes: tuple | int = 0  # along which each argument repeats; None for one that does not
    result_axes: tuple | int = 0  # likewise, or SUMMED for a gradient that adds up the repeats


def with_pull(function, count=1):
    """The result, and its gradients for the first `count` arguments with itself as the cotangent."""

    def run(*args):
        result, pull = jax.vjp(lambda *moving: function(*moving, *args[count:]), *args[:count])
        return result, *pull(result)

    return run


def keys(rng):
    return rng.integers(2**32, size=(7, 2), dtype=np.uint32)


def head(rng, n, *classes):
    return half(rng, 7, n, 4) / 4, half(rng, 7, n, *classes), anchor_grid(n)


def scene(rng, n):
    return anchor_grid(n), ground_truth(rng, anchor_grid(n), 7, 3)


def far_rois(rng):
    """In the last rows of a map of 96 x 96, where the offsets are largest."""
    return regions(rng, 5, height=12, width=12) + 83


def far_quads(rng):
    return quadrilaterals(rng, 5, height=12, width=12) + 83


def pool(x, rois, **options):
    return jo.roi_align(x, rois, 7, **options)


def pyramid(fine, coarse, rois):
    return jo.multiscale_roi_align(
        [fine, coarse], rois, 2, spatial_scales=(1, 0.5), canonical_size=8, canonical_level=1
    )


def warp(x, quads, **options):
    return jo.roi_perspective_transform(x, quads, 7, **options).values


def unit(x, scale, kernel):
    return jo.resnet_unit(x, jo.ConvNorm(kernel, scale, scale / 2, scale, scale), training=True).y


def unit_arrays(rng):
    """Small integers, so that the convolution is exact in 16 bits."""
    x, kernel = (rng.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in ((7, 15, 15, 8), (1, 1, 8, 64)))
    return x, normal(rng, 64), kernel


def two_sets(rng):
    return clustered_boxes(rng, 7, 99), clustered_boxes(rng, 7, 99)


ROWS = [
    # It needs the largest single allocation, so it goes first, before the pool is cut up.
    Row(
        "nms",
        "images",
        lambda boxes, scores: jo.nms(boxes, scores, 0.5, max_output=20),
        lambda rng: (clustered_boxes(rng, 7, 127, dtype=np.float16), half(rng, 7, 127)),
    ),
    Row(
        "match_boxes",
        "images",
        jo.match_boxes,
        lambda rng: scene(rng, 5001),
        (None, 0),
    ),
    Row(
        "sample_matches",
        "images",
        lambda status, matched, key: jo.sample_matches(jo.Matches(status, matched, status), key=key),
        lambda rng: (*labelled(rng, 7, 20_001)[:2], keys(rng)),
    ),
    Row(
        "rpn_target_assign",
        "images",
        lambda anchors, truths, key: jo.rpn_target_assign(anchors, truths, (400, 400), key=key, num_samples=16),
        lambda rng: (anchor_grid(5001) + normal(rng, 7, 1, 1), scene(rng, 5001)[1], keys(rng)),
    ),
    Row(
        "multiclass_nms",
        "images",
        lambda boxes, scores: jo.multiclass_nms(boxes, scores, 0.5, max_output=20),
        lambda rng: (clustered_boxes(rng, 7, 2001), half(rng, 7, 2001, 81)),
    ),
    Row(
        "retinanet_detection_output",
        "images",
        lambda *head: jo.retinanet_detection_output(*head, (400, 400), pre_nms_top_k=100, max_output=20),
        lambda rng: head(rng, 2001, 81),
        (0, 0, None),
    ),
    Row(
        "generate_proposals",
        "images",
        lambda *head: jo.generate_proposals(*head, (400, 400), pre_nms_top_k=100, max_output=20),
        lambda rng: head(rng, 40_001),
        (0, 0, None),
    ),
    Row("box_iou", "rows", jo.box_iou, lambda rng: np.split(clustered_boxes(rng, 4106), [7]), (0, None)),
    Row("box_iou", "columns", jo.box_iou, lambda rng: np.split(clustered_boxes(rng, 9), [2]), (None, 0), 1),
    Row("box_iou", "images", jo.box_iou, two_sets),
    Row("encode_boxes", "images", jo.encode_boxes, two_sets),
    Row("decode_boxes", "images", jo.decode_boxes, lambda rng: (half(rng, 7, 99, 4), anchor_grid(99)), (0, None)),
    Row("clip_boxes", "images", partial(jo.clip_boxes, image_size=(300, 300)), lambda rng: two_sets(rng)[:1]),
    Row("convert_boxes", "images", lambda x: jo.convert_boxes(x, "xyxy", "cxcywh"), lambda rng: two_sets(rng)[:1]),
    Row("take_valid", "images", jo.take_valid, lambda rng: (half(rng, 7, 99, 65), rng.integers(-1, 99, (7, 9)))),
    Row(
        "roi_align",
        "images",
        with_pull(pool, 2),
        lambda rng: (half(rng, 7, 9, 10, 128), regions(rng, 7, 2, height=9, width=10)),
    ),
    Row(
        "roi_align",
        "channels",
        with_pull(pool, 2),
        lambda rng: (half(rng, 96, 96, 56), far_rois(rng)),
        (2, None),
        (3, 2, SUMMED),
    ),
    Row(
        "roi_align",
        "channels-first",
        with_pull(partial(pool, layout="NCHW")),
        lambda rng: (half(rng, 7, 96, 96), far_rois(rng)),
        (0, None),
        (1, 0),
    ),
    Row(
        "multiscale_roi_align",
        "images",
        with_pull(pyramid, 2),
        lambda rng: (half(rng, 7, 20, 21, 128), half(rng, 7, 10, 11, 128), regions(rng, 7, 5, height=20, width=21)),
    ),
    Row(
        "roi_perspective_transform",
        "images",
        with_pull(warp, 2),
        lambda rng: (half(rng, 7, 9, 10, 128), quadrilaterals(rng, 7, 2, height=9, width=10)),
    ),
    Row(
        "roi_perspective_transform",
        "channels",
        with_pull(warp),
        lambda rng: (half(rng, 96, 96, 56), far_quads(rng)),
        (2, None),
        (3, 2),
    ),
    Row(
        "row_conv",
        "sequences",
        with_pull(lambda x, kernel, lengths: jo.row_conv(x, kernel, lengths=lengths), 2),
        lambda rng: (half(rng, 7, 99, 130), half(rng, 5, 130), rng.integers(50, 100, 7)),
        (0, None, 0),
        (0, 0, SUMMED),
    ),
    Row("row_conv", "channels", with_pull(jo.row_conv, 2), lambda rng: (half(rng, 301, 14), half(rng, 5, 14)), 1, 1),
    Row("resnet_unit", "images", with_pull(unit, 2), unit_arrays, (0, None, None), (0, 0, SUMMED)),
    Row("cast", "flat", lambda x: jo.cast(x, jnp.int8), lambda rng: (half(rng, 1001) * 30,)),
    Row(
        "cast",
        "stochastic",
        lambda x, key: jo.cast(x, jnp.int8, rounding="stochastic", key=key),
        lambda rng: (half(rng, 7, 1001), keys(rng)),
    ),
    Row("view", "transposed", lambda x: jo.view(x).T.copy(), lambda rng: (half(rng, 7, 130),), 0, 1),
    Row("add", "outer", jo.add, lambda rng: (half(rng, 7, 1), half(rng, 130)), (0, None)),
    Row("subtract", "flat", jo.subtract, lambda rng: (half(rng, 1001), half(rng, 1001))),
    Row("multiply", "rows", with_pull(jo.multiply, 2), lambda rng: (half(rng, 7, 130), half(rng, 7, 1))),
    Row(
        "divide",
        "columns",
        with_pull(jo.divide, 2),
        lambda rng: (half(rng, 7, 130), abs(half(rng, 130)) + 1),
        (0, None),
        (0, 0, SUMMED),
    ),
    Row("unfold", "signals", lambda x: jo.unfold(x, 400, 160), lambda rng: (half(rng, 7, 1001),)),
    Row("fold", "signals", lambda x: jo.fold(x, 1001, 160), lambda rng: (half(rng, 7, 4, 400),)),
    Row(
        "as_strided",
        "flat",
        lambda x: jo.as_strided(x, (x.size // 403, 400), (403, -1), 399),
        lambda rng: (half(rng, 7 * 403),),
    ),
    Row(
        "as_strided_add",
        "flat",
        lambda x, updates: jo.as_strided_add(x, updates, (403, 1)),
        lambda rng: (half(rng, 7 * 403), half(rng, 7, 400)),
    ),
]


def one_each(axes, arrays):
    return axes if isinstance(axes, tuple) else (axes,) * len(arrays)


@partial(jax.jit, static_argnums=(1, 2))
def repeated(args, axes, repeats):
    return [
        x if axis is None else jnp.tile(x, [repeats if a == axis else 1 for a in range(x.ndim)])
        for x, axis in zip(args, axes, strict=True)
    ]


@partial(jax.jit, static_argnums=(2, 3))
def are_repeats(results, small, axes, repeats):
    """Integers must be equal. 16-bit floats may differ by a few roundings, since sums take another order."""

    def check(got, expected, axis):
        tolerance = 2.0**-6 if any(x.dtype == jnp.bfloat16 for x in small) else 1e-5
        if axis == SUMMED:
            expected = expected.astype(np.float32) * repeats
        else:
            got = got.reshape(*expected.shape[:axis], repeats, *expected.shape[axis:])
            expected = jnp.expand_dims(expected, axis)
        if not jnp.issubdtype(got.dtype, jnp.floating):
            return (got == expected).all()
        got, expected = got.astype(np.float32), expected.astype(np.float32)
        return (abs(got - expected) <= tolerance * abs(expected).max()).all()

    return [check(*each) for each in zip(results, small, axes, strict=True)]


def assert_repeats(row, rng, device, elements=None):
    args = row.make(rng)
    with jax.default_device(jax.devices("cpu")[0]):
        small = jax.device_get(jax.tree.leaves(jax.jit(row.call)(*args)))
    assert small[0].any()
    axes, result_axes = one_each(row.axes, args), one_each(row.result_axes, small)
    periods = [x.size for x, axis in zip((*args, *small), axes + result_axes, strict=True) if isinstance(axis, int)]
    repeats = 3 if elements is None else elements // max(periods) + 1

    with jax.default_device(device):
        # To tune a matrix product, XLA would make further copies of its arrays.
        run = jax.jit(row.call, compiler_options={"xla_gpu_autotune_level": 0})
        results = jax.tree.leaves(run(*repeated(args, axes, repeats)))
        same = jax.device_get(are_repeats(results, small, result_axes, repeats))
    del results  # a failure's traceback would keep them
    assert all(same), same


each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.variant}")


def test_every_op_has_a_row():
    assert {row.op for row in ROWS} == {case.op for case in CASES}


@each_row
def test_three_repeats(row, rng):
    assert_repeats(row, rng, jax.devices("cpu")[0])


@pytest.mark.large
@each_row
def test_past_2_to_the_31_elements(row, rng, gpu):
    assert_repeats(row, rng, gpu, ELEMENTS)


@pytest.mark.parametrize("side", [5, pytest.param(23_200, marks=pytest.mark.large)])
def test_the_last_anchors_of_a_grid(side, request):
    if side > 5:
        request.getfixturevalue("gpu")
    last = jax.jit(lambda anchors: anchors[-2:])(jo.generate_anchors((side, side), 1, 2, 1))
    assert last.tolist() == [[side - 3, side - 2, side - 1, side], [side - 2, side - 2, side, side]]
