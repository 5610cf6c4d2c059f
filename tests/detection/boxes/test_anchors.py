import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.boxes import oracle
from tests.inputs import assert_close, assert_same, f32


@pytest.mark.parametrize("pixel_offset", [False, True])
@pytest.mark.parametrize("feature_size", [(3, 5), (1, 1), (0, 4), (4, 0)], ids=str)
def test_matches_a_plain_loop(device, feature_size, pixel_offset):
    for stride, offset in [(16, 0.0), (8, 0.5), ((7, 12), 0.5), ((10.5, 4.25), 0.3)]:
        args = feature_size, stride, (32, 32 * 2 ** (1 / 3), 129), (0.5, 1, 2, 1 / 3)
        options = {"offset": offset, "pixel_offset": pixel_offset}
        assert_close(jo.generate_anchors(*args, **options), oracle.generate_anchors(*args, **options), 2e-7)


def test_torchvision_anchors_in_order(device):
    cell = f32([[23, 11], [45, 23], [11, 23], [23, 45]])
    centres = f32([[0, 0], [8, 0], [0, 4], [8, 4]])[:, None]
    expected = np.concatenate([centres - cell, centres + cell], -1).reshape(-1, 4)
    assert_same(jo.generate_anchors((2, 2), (4, 8), (32, 64), (0.5, 2)), expected)


def test_faster_rcnn_anchors(device):
    got = jo.generate_anchors((1, 1), 16, [128], [0.5, 1, 2], offset=0.5, pixel_offset=True)
    assert_same(got, f32([[-84, -40, 99, 55], [-56, -56, 71, 71], [-36, -80, 51, 95]]))


def test_halves_round_to_even_and_with_the_pixel_offset_away_from_zero(device):
    assert jo.generate_anchors((1, 1), 8, [5, 7], [1]).tolist() == [[-2, -2, 2, 2], [-4, -4, 4, 4]]
    assert jo.generate_anchors((1, 1), 5, [5], [4], pixel_offset=True).tolist() == [[-1, -5.5, 1, 5.5]]  # 2.5 wide
    assert jo.generate_anchors((1, 1), 9, [9], [0.5], pixel_offset=True).tolist() == [[-6, -3, 6, 3]]  # 6.5 high


@pytest.mark.parametrize("pixel_offset", [False, True])
@pytest.mark.parametrize("order", ["ratio_major", "size_major"])
def test_unrounded_anchors_have_their_exact_area_and_ratio(device, pixel_offset, order):
    sizes, ratios, o = (0.3, 2.5), (0.5, 1, 3), int(pixel_offset)
    options = {"offset": 0.5, "pixel_offset": pixel_offset, "round_sides": False, "order": order}
    anchors = np.asarray(jo.generate_anchors((2, 3), (2, 1.5), sizes, ratios, **options)).reshape(2, 3, 6, 4)
    pairs = [(s, r) for s in sizes for r in ratios]
    if order == "ratio_major":
        pairs.sort(key=lambda pair: pair[1])
    for i, j, k in np.ndindex(2, 3, 6):
        x1, y1, x2, y2 = anchors[i, j, k] + [0, 0, o, o]
        assert_close(f32([np.sqrt((x2 - x1) * (y2 - y1)), (y2 - y1) / (x2 - x1)]), f32(pairs[k]))
        assert_close(f32([x1 + x2, y1 + y2]) / 2, f32([(j + 0.5) * 1.5, (i + 0.5) * 2]))


def test_detectron2_anchors_in_order(device):
    cell = f32([[32, 8], [16, 16], [8, 32], [33, 8.25], [16.5, 16.5], [8.25, 33]])
    centres = f32([[0, 0], [4, 0]])[:, None]
    expected = np.concatenate([centres - cell, centres + cell], -1).reshape(-1, 4)
    assert_same(jo.generate_anchors((1, 2), 4, (32, 33), (0.25, 1, 4), round_sides=False, order="size_major"), expected)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (((1, 1), 0.1, 0.2, 1), {}, "width of 0 for size 0.2 and ratio 1. .* Pass round_sides=False"),
        (((1, 1), 8, (32, 4), (1, 0.05)), {}, "height of 0 for size 4 and ratio 0.05. .* Pass round_sides=False"),
        (((1, 1), 1, 32, 5), {"pixel_offset": True}, "width of 0 for size 32 and ratio 5. .* Pass round_sides=False"),
        (((1001, 1), 1000, 0.01, 1), {"round_sides": False}, r"height of 0.01 .* float32 .* coordinate of 1e\+06"),
        (((1, 1), 8, 1e-50, 1), {"round_sides": False}, "width of 1e-50 .* float32"),
        (((1, 1), 8, 1e39, 1), {}, r"width of 1e\+39 .* float32"),
    ],
)
def test_empty_anchors_are_refused(args, options, message):
    with pytest.raises(
        ValueError, match=f"^generate_anchors: .* must give anchors that are not empty, got a {message}"
    ):
        jo.generate_anchors(*args, **options)


def test_the_map_may_have_a_symbolic_size():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, w"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jo.generate_anchors(x.shape, 8, 32, (1, 2))))(shape)
    assert_same(exported.call(np.zeros((2, 3), np.float32)), oracle.generate_anchors((2, 3), 8, [32], (1, 2)))


def test_is_the_same_under_jit_and_x64(device):
    def make():
        return jo.generate_anchors((3, 2), 8, np.array([32, 40.3]), np.array([0.5, 2]), offset=0.5)

    expected = make()
    assert expected.devices() == {device}
    assert_same(jax.jit(make)(), expected)
    with jax.enable_x64(True):
        assert_same(make(), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"feature_size": (2, 2, 3)}, ValueError, r"feature_size must be \(height, width\)"),
        ({"feature_size": (2, -1)}, ValueError, "each entry of feature_size must be at least 0"),
        ({"feature_size": (2, 2.5)}, TypeError, "each entry of feature_size must be an integer"),
        ({"stride": (8, 8, 8)}, ValueError, "stride must be one number or two"),
        ({"sizes": ((32,), (64,))}, ValueError, "sizes must be a number or a flat sequence"),
        ({"aspect_ratios": (1, 0)}, ValueError, "aspect_ratios must be positive and finite"),
        ({"offset": np.nan}, ValueError, "offset must be finite"),
        ({"round_sides": 0}, TypeError, "round_sides must be True or False"),
        ({"order": "detectron2"}, ValueError, "order must be one of 'ratio_major', 'size_major'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^generate_anchors: {message}"):
        jo.generate_anchors(**{"feature_size": (2, 2), "stride": 8, "sizes": [32], "aspect_ratios": [1]} | change)


def test_a_traced_argument_says_how_to_make_it_static():
    with pytest.raises(TypeError, match=r"^generate_anchors: stride must be static.*static_argnames"):
        jax.jit(lambda stride: jo.generate_anchors((2, 2), stride, [32], [1]))(8)


@pytest.mark.parametrize("side", [5, pytest.param(23_200, marks=pytest.mark.large)])
def test_the_last_anchors_of_a_grid(side, request):
    if side > 5:
        request.getfixturevalue("gpu")
    last = jax.jit(lambda anchors: anchors[-2:])(jo.generate_anchors((side, side), 1, 2, 1))
    assert last.tolist() == [[side - 3, side - 2, side - 1, side], [side - 2, side - 2, side, side]]
