import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.masks import oracle
from tests.detection.masks.inputs import cropped
from tests.inputs import assert_close, assert_same, f32, spoil


@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2, "aligned": False}], ids=["adaptive", "fixed"])
@pytest.mark.parametrize(
    ("image", "bins"),
    # One pixel, one table of weights, bins too wide and too tall for it, and more bins than a warp has lanes.
    [((1, 1), (1, 1)), ((31, 45), (5, 7)), ((5, 1601), (1, 2)), ((90, 9), (2, 3)), ((5, 901), (9, 70))],
    ids=str,
)
def test_matches_the_oracle(device, rng, image, bins, options):
    masks, rois, matched = cropped(rng, 2, 8, masks=3, image=image)
    rois[:, 0], matched[:, 0] = (-0.75, -0.75, image[1] + 0.5, image[0] + 0.5), 2
    rois = np.round(rois * 8) / 8  # so that float32 and float64 agree on the number of samples
    got = np.asarray(jo.crop_masks(masks, rois, matched, bins, **options))
    assert got.dtype == np.float32
    for i in range(2):
        assert_close(got[i], oracle.crop_masks(masks[i], rois[i], matched[i], bins, **options), 1e-4)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(0, True), (2, True), (2, False)]), st.sampled_from([0.5, 1.0, 2.0]))
def test_rois_on_a_lattice_match_the_oracle(seed, sampling, scale):
    """Their samples fall on pixels and on the borders, and many are empty, inverted or off the mask."""
    rng = np.random.default_rng(seed)
    masks, _, matched = cropped(rng, 6, masks=3, image=(9, 11))
    rois = f32(rng.integers(-8, 28, (6, 4)) / 2)
    options = {"sampling_ratio": sampling[0], "aligned": sampling[1], "spatial_scale": scale}
    expected = oracle.crop_masks(masks, rois, matched, (2, 4), **options)
    assert_close(jo.crop_masks(masks, rois, matched, (2, 4), **options), expected)


def test_a_whole_mask_comes_back_unchanged_only_if_aligned(device):
    masks, rois = np.array([[[1, 1, 0, 0]] * 4], bool), [[0, 0, 4, 4]]
    assert_same(jo.crop_masks(masks, rois, [0], 4), f32(masks))
    assert jo.crop_masks(masks, rois, [0], 4, aligned=False).tolist() == [[[1, 0.5, 0, 0]] * 4]


def test_is_roi_align_of_the_bitmap_on_hostile_rois(device, implementation, rng):
    masks, rois, matched = cropped(rng, 40, masks=3, image=(31, 45))
    rois, matched, grey = (
        spoil(rng, rois, 0.1),
        spoil(rng, matched),
        masks * rng.integers(1, 256, masks.shape, np.uint8),
    )
    with jo.options(implementation="kernel"):
        expected = jo.roi_align(masks[..., None], rois, 3, image_index=matched)[..., 0]
    assert_close(jo.crop_masks(grey, rois, matched, 3), expected)


def test_cpu_and_gpu_give_the_same_bits(gpu, rng):
    args = cropped(rng, 200, masks=3, image=(300, 700))
    with jo.options(implementation="kernel"):
        assert_same(*(jo.crop_masks(*jax.device_put(args, device), 28) for device in (gpu, jax.devices("cpu")[0])))


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 0, 4)], ids=str)
def test_no_masks_or_no_pixels_give_zeros(device, implementation, shape):
    assert_same(jo.crop_masks(np.ones(shape, bool), [[0, 0, 4, 4]], [0], 2), np.zeros((1, 2, 2), np.float32))


def test_float_masks_are_refused_with_a_hint():
    with pytest.raises(TypeError, match=r"^crop_masks: masks must have dtype bool or uint8, got float32. .*> 0\.5"):
        jo.crop_masks(np.ones((1, 4, 4), np.float32), [[0, 0, 4, 4]], [0], 2)
