import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, assert_same, f32
from tests.oracles import heads as oracle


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
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^generate_anchors: {message}"):
        jo.generate_anchors(**{"feature_size": (2, 2), "stride": 8, "sizes": [32], "aspect_ratios": [1]} | change)


def test_a_traced_argument_says_how_to_make_it_static():
    with pytest.raises(TypeError, match=r"^generate_anchors: stride must be static.*static_argnames"):
        jax.jit(lambda stride: jo.generate_anchors((2, 2), stride, [32], [1]))(8)
