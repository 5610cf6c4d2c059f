from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.boxes import oracle
from tests.inputs import assert_close, assert_same, clustered_boxes, f32, normal, spoil

nan, inf = np.nan, np.inf
ANCHOR = f32([[0, 0, 16, 16]])


@pytest.mark.parametrize("pixel_offset", [False, True])
@pytest.mark.parametrize("anchor_batch", [(), (2, 3)], ids=str)
def test_coding_matches_the_formulas_and_round_trips(device, rng, pixel_offset, anchor_batch):
    boxes, anchors = clustered_boxes(rng, 2, 3, 50), clustered_boxes(rng, *anchor_batch, 50)
    for weights in [(1.0, 1.0, 1.0, 1.0), (10.0, 7.0, 5.0, 3.0)]:
        options = {"weights": weights, "pixel_offset": pixel_offset}
        deltas = np.asarray(jo.encode_boxes(boxes, anchors, **options))
        assert_close(deltas, oracle.encode_boxes(boxes, anchors, **options), 1e-6)
        assert_close(jo.decode_boxes(deltas, anchors, **options), boxes, 1e-6)
        for limit in (None, 0.5, -1.0, inf, nan):
            got = jo.decode_boxes(deltas, anchors, max_log_scale=limit, **options)
            assert_close(got, oracle.decode_boxes(deltas, anchors, max_log_scale=limit, **options), 1e-6)


def test_an_example_by_hand(device):
    deltas = f32([[10 * 0.5, 20 * -0.25, 5 * np.log(2), 2 * np.log(0.5)]])
    assert_close(jo.encode_boxes([[0, 0, 32, 8]], ANCHOR, weights=(10, 20, 5, 2)), deltas)
    assert_close(jo.decode_boxes(deltas, [[0, 0, 15, 15]], weights=(10, 20, 5, 2), pixel_offset=True), [[0, 0, 31, 7]])


def test_nan_and_infinity_follow_ieee_arithmetic(device):
    odd = f32([[nan, 0, 4, 4], [0, 0, nan, 4], [0, 0, 4, inf], [4, 4, 4, 8], [8, 0, 4, 4], [0, 0, -inf, 0]])
    plain = ANCHOR.repeat(6, 0)
    for a, b in [(odd, plain), (plain, odd), (odd, odd)]:
        assert_close(jo.encode_boxes(a, b)[:3], oracle.encode_boxes(a, b)[:3])  # the other rows are empty
        assert_close(jo.decode_boxes(a, b), oracle.decode_boxes(a, b))


@pytest.mark.parametrize("pixel_offset", [False, True])
def test_empty_boxes_and_anchors_encode_to_zeros_with_no_gradient(device, pixel_offset):
    empty = f32([[0, 0, 0, 0], [4, 4, 4, 8], [4, 4, 8, 4], [8, 0, 4, 4], [8, 8, 4, 4], [0, 0, -inf, 4]])
    empty[:, 2:] -= pixel_offset
    plain, weights = ANCHOR.repeat(6, 0), f32([10, 10, 5, 5])

    def encode(boxes, anchors, weights):
        return jo.encode_boxes(boxes, anchors, weights=weights, pixel_offset=pixel_offset)

    for a, b in [(empty, plain), (plain, empty), (empty, empty)]:
        deltas, pull = jax.vjp(encode, a, b, weights)
        tangent = jax.jvp(encode, (a, b, weights), (plain, plain, weights))[1]
        assert_same((deltas, tangent, *pull(plain + 1)), (0 * plain,) * 4 + (0 * weights,))


def test_padding_passes_through_a_box_loss_and_back(device):
    truths, proposals = f32([[0, 0, 10, 10]]), f32([[1, 1, 9, 9], [50, 50, 60, 60], [0, 0, 0, 0]])
    matched = jo.match_boxes(proposals, truths).matched
    targets, pull = jax.vjp(lambda t, p: jo.encode_boxes(jo.take_valid(t, matched), p), truths, proposals)
    assert_close(targets, [[0, 0, np.log(1.25), np.log(1.25)], [0] * 4, [0] * 4])
    assert_close(pull(jnp.ones((3, 4)))[0], [[1 / 16 - 0.1] * 2 + [1 / 16 + 0.1] * 2])
    assert_same(jo.decode_boxes(f32([[1, -2, 3, 200]]), proposals[2:]), proposals[2:])


def test_an_empty_anchor_that_is_positive_has_a_target_of_zero(device):
    options = {"key": None, "num_samples": 1, "positive_fraction": 1, "positive_iou": 0, "negative_iou": 0}
    found = jo.rpn_target_assign(0 * ANCHOR, ANCHOR, (16, 16), **options)
    assert found.status.tolist() == [1]
    assert_same(found.box_targets, 0 * ANCHOR)


@pytest.mark.parametrize("unit", [2.0**-100, 2.0**100])
def test_the_gradient_of_encoding_scales_with_the_unit_of_length(device, unit):
    gradient = jax.grad(lambda *pair: jo.encode_boxes(*pair)[0, ::2].sum(), (0, 1))
    for_box, for_anchor = gradient(f32([[4, 0, 12, 8]]) * unit, f32([[0, 0, 4, 4]]) * unit)
    assert_close((for_box * unit, for_anchor * unit), (f32([[0, 0, 0.25, 0]]), f32([[0.5, 0, -0.75, 0]])))


@pytest.mark.parametrize("huge", [200, 3e38, inf])
def test_huge_deltas_are_clamped_and_have_no_gradient(device, huge):
    deltas = f32([[0, 0, huge, 0]])
    assert_close(jo.decode_boxes(deltas, ANCHOR), [[-492, 0, 508, 16]])
    assert jo.decode_boxes(deltas, ANCHOR, max_log_scale=None).tolist() == [[-inf, 0, inf, 16]]
    assert jo.decode_boxes(-deltas, ANCHOR).tolist() == [[8, 0, 8, 16]]
    for derivative in (jax.grad, jax.jacfwd):
        assert_same(derivative(lambda d: jo.decode_boxes(d, ANCHOR)[0, 2])(deltas), f32([[16, 0, 0, 0]]))


def test_weights_and_the_limit_may_be_traced(device, rng):
    deltas, anchors = normal(rng, 9, 4), clustered_boxes(rng, 9)
    options = {"weights": (2.0, 3.0, 4.0, 5.0), "max_log_scale": 0.1}
    expected = oracle.decode_boxes(deltas, anchors, **options)
    assert_close(jax.jit(jo.decode_boxes)(deltas, anchors, **options), expected)
    got = jax.jit(jo.encode_boxes)(expected, anchors, weights=f32(options["weights"]))
    assert_close(got, oracle.encode_boxes(expected, anchors, weights=options["weights"]))


@pytest.mark.parametrize(
    "types", [("float16", "float16"), ("bfloat16", "int32"), ("uint8", "uint8"), ("float32", "float64")], ids="-".join
)
def test_arithmetic_is_in_float32_at_least(device, x64, types):
    a, b = np.array([[1, 2, 3, 4]], jnp.dtype(types[0])), np.array([[130, 3, 255, 250]], jnp.dtype(types[1]))
    wide, tolerance = (np.float64, 1e-14) if "float64" in types else (np.float32, 1e-6)
    for op in (jo.encode_boxes, jo.decode_boxes):
        assert op(a, b).dtype == wide
        assert_close(op(a, b), getattr(oracle, op.__name__)(a.astype(wide), b.astype(wide)), tolerance)
    assert_same(jo.clip_boxes(b, (100.125, 2049)), np.array([[130, 3, 255, 100.125]], wide))


@pytest.mark.parametrize("pixel_offset", [False, True])
def test_clip_matches_the_formula(device, rng, pixel_offset):
    boxes = spoil(rng, clustered_boxes(rng, 6, 40) - 100)
    boxes[abs(boxes) < 1e-30] = 0  # XLA may flush subnormals
    sizes = f32([[200, 100], [50.5, 300], [0, 0], [-5, inf], [nan, 80], [1, 1]])
    clip = partial(oracle.clip_boxes, pixel_offset=pixel_offset)
    assert_same(jo.clip_boxes(boxes, sizes, pixel_offset=pixel_offset), np.stack([*map(clip, boxes, sizes)]))
    assert_same(jo.clip_boxes(boxes, (200, 100), pixel_offset=pixel_offset), clip(boxes, (200, 100)))


def test_a_clipped_coordinate_passes_its_gradient_to_the_image_size(device):
    boxes = f32([[-1, 2, 30, 5], [-inf, 11, inf, 12], [0, 0, 20, 10]])  # the last one only touches the border
    got = jax.grad(lambda *args: jo.clip_boxes(*args).sum(), (0, 1))(boxes, f32([10, 20]))
    assert_same(got, (f32([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]), f32([2, 2])))


@pytest.mark.parametrize(
    ("op", "args", "options", "error", "message"),
    [
        (jo.encode_boxes, (np.zeros((1, 5)), ANCHOR), {}, ValueError, r"boxes must have shape \[..., N, 4\]"),
        (jo.encode_boxes, (ANCHOR, ANCHOR), {"weights": (1, 1)}, ValueError, r"weights must have shape \(4,\)"),
        (
            jo.decode_boxes,
            (np.zeros((3, 4)), np.zeros((2, 4))),
            {},
            ValueError,
            r"anchors must .* \(3, 4\) .* \(2, 4\)",
        ),
        (jo.decode_boxes, (ANCHOR * 1j, ANCHOR), {}, TypeError, "deltas must have a floating or integer dtype"),
        (jo.decode_boxes, (ANCHOR, ANCHOR), {"max_log_scale": (1, 2)}, ValueError, "max_log_scale must be a scalar"),
        (jo.clip_boxes, (ANCHOR, (9, 9, 3)), {}, ValueError, r"image_size must have shape \(2,\), got \(3,\)"),
        (jo.clip_boxes, (ANCHOR, (9, 9)), {"pixel_offset": 1}, TypeError, "pixel_offset must be True or False"),
    ],
)
def test_bad_arguments(op, args, options, error, message):
    with pytest.raises(error, match=f"^{op.__name__}: {message}"):
        op(*args, **options)
