"""`paste_masks` and `assemble_masks`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.detection.masks import oracle
from tests.detection.masks.inputs import assembled, pasted
from tests.inputs import assert_close, assert_same, f32, spoil, unaligned

BOX = f32([[2, 2, 6, 6]])
VOID = f32([[0, 0, 0, 0], [2, 2, 2, 6], [6, 2, 2, 6], [6, 6, 2, 2], [2, np.nan, 6, 6], [-np.inf, 2, np.inf, 6]])

# The map and the image: smaller than a pack, odd rows in several bands, rows longer than a band, and more cells under
# a band than shared memory holds.
SIZES = [((1, 1), (1, 3)), ((28, 28), (131, 301)), ((3, 2), (3, 33_001)), ((90, 70), (20, 23))]


def assert_thresholded(got, values, threshold, margin=1e-4):
    """Rounding may decide a pixel only where its value is right at the threshold."""
    assert (got.dtype, got.shape) == (bool, values.shape)
    clear = abs(values - threshold) > margin
    assert (~clear).sum() <= 2 + 0.002 * clear.size
    np.testing.assert_array_equal(np.asarray(got)[clear], (values > threshold)[clear])


@pytest.mark.parametrize(("cells", "image"), SIZES, ids=str)
def test_pasting_matches_the_oracle(device, rng, cells, image):
    masks, boxes = pasted(rng, 2, 9, cells=cells, image=image)
    boxes[:, 0] = -1, -1, image[1] + 1, image[0] + 1
    thresholds = f32([0.5, 0.3])
    got = jo.paste_masks(masks, boxes, image, threshold=thresholds)
    for i, threshold in enumerate(thresholds):
        assert_thresholded(got[i], oracle.pasted_values(masks[i], boxes[i], image), threshold)


@pytest.mark.parametrize("channels", [3, 32])
@pytest.mark.parametrize(("cells", "image"), SIZES, ids=str)
def test_assembling_matches_the_oracle(device, rng, cells, image, channels):
    arrays = assembled(rng, 2, 9, cells=cells, channels=channels, image=image)
    arrays[2][:, 0] = -1, -1, image[1] + 1, image[0] + 1
    got = np.asarray(jo.assemble_masks(*arrays, image))
    for i in range(2):
        assert_thresholded(got[i], oracle.assembled_logits(*(x[i] for x in arrays), image), 0)


@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 8]))
def test_boxes_on_a_lattice_match_the_oracle(seed, steps):
    """Their edges fall on the edges and centres of pixels, and many are empty, inverted or off the image."""
    rng, image = np.random.default_rng(seed), (13, 21)
    boxes = f32(rng.integers(-8 * steps, 30 * steps, (12, 4)) / steps)
    masks, _ = pasted(rng, 12, cells=(4, 5), image=image)
    values = oracle.pasted_values(masks, boxes, image)
    assert_thresholded(jo.paste_masks(masks, boxes, image), values, 0.5)
    assert_close(jo.paste_masks(masks, boxes, image, threshold=None), values)
    head = assembled(rng, 12, cells=(4, 5), channels=4, image=image)[:2]
    assert_thresholded(jo.assemble_masks(*head, boxes, image), oracle.assembled_logits(*head, boxes, image), 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_are_sampled_in_float32_at_least(device, rng, x64, dtype):
    image, dtype = (40, 300), jnp.dtype(dtype)
    margin = 1e-12 if dtype == np.float64 else 1e-4
    masks, boxes = pasted(rng, 6, cells=(7, 7), image=image)
    masks = masks.astype(dtype)
    values = oracle.pasted_values(masks, boxes, image)
    assert_thresholded(jo.paste_masks(masks, boxes, image), values, 0.5, margin)
    soft = jo.paste_masks(masks, boxes, image, threshold=None)
    assert soft.dtype == dtype
    assert_close(soft, values, max(float(jnp.finfo(dtype).eps), 1e-12))
    head = [x.astype(dtype) for x in assembled(rng, 6, cells=(5, 9), channels=19, image=image)[:2]]
    assert_thresholded(jo.assemble_masks(*head, boxes, image), oracle.assembled_logits(*head, boxes, image), 0, margin)


def test_a_mask_of_ones_fills_its_box_and_no_more(device):
    expected = np.zeros((1, 8, 8), bool)
    expected[0, 2:6, 2:6] = True
    assert_same(jo.paste_masks(np.ones((1, 28, 28)), BOX, (8, 8)), expected)


def test_values_reach_half_a_cell_past_the_box(device):
    line = jo.paste_masks(np.ones((1, 2, 2)), BOX, (8, 8), threshold=None)[0, 4]
    assert line.tolist() == [0, 0.25, 0.75, 1, 1, 0.75, 0.25, 0]


@pytest.mark.parametrize(("threshold", "first"), [(1, 3), (0.75, 2), (0.25, 1), (0, 1), (-np.inf, 1), (np.nan, 4)])
def test_a_value_at_the_threshold_passes_but_no_pixel_off_the_mask_does(device, implementation, threshold, first):
    line = jo.paste_masks(np.ones((1, 2, 2)), BOX, (8, 8), threshold=float(threshold))[0, 4]
    assert np.flatnonzero(line).tolist() == list(range(first, 8 - first))


def test_a_nan_is_false_only_where_it_has_weight(device):
    masks = np.ones((1, 4, 4), np.float32)
    masks[0, 1, 2] = np.nan
    assert_same(jo.paste_masks(masks, [[0, 0, 4, 4]], (4, 4)), masks == 1)
    assert_same(jo.assemble_masks(masks[0, ..., None], [[1]], [[0, 0, 4, 4]], (4, 4)), masks == 1)


def test_void_boxes_give_nothing_whatever_their_masks_hold(device):
    masks = np.ones((len(VOID), 3, 3), np.float32)
    assert not jo.paste_masks(masks, VOID, (8, 8), threshold=-1).any()
    assert not jo.assemble_masks(masks.T, masks[:, :1, 0] * np.ones(len(VOID)), VOID, (8, 8)).any()
    values, pull = jax.vjp(partial(jo.paste_masks, image_size=(8, 8), threshold=None), masks * np.nan, VOID)
    assert not any(np.any(x) for x in (values, *pull(jnp.ones_like(values))))


def test_an_assembled_box_has_its_low_edges_and_a_logit_of_0_is_false(device):
    got = jo.assemble_masks(np.ones((2, 2, 1)), [[1], [0]], [[1.5, 0, 3.5, 1]] * 2, (1, 5))
    assert got.astype(int).tolist() == [[[0, 1, 1, 0, 0]], [[0, 0, 0, 0, 0]]]


def test_the_plain_forms_set_the_same_pixels(device, rng):
    """The values are few and not exact in binary, so many samples are within a rounding of the threshold."""
    image = (37, 45)
    boxes = spoil(rng, f32(rng.integers(-6, 20, (60, 4)) + np.array([0, 0, 20, 20])), 0.03)
    masks = spoil(rng, f32(rng.choice([0.3, 0.3, 0.3, 0.1, 0.5], (60, 7, 6))), 0.01)
    prototypes, coefficients = (f32(rng.integers(-1, 2, shape) / 3) for shape in ((9, 7, 35), (60, 35)))
    results = []
    for implementation in ("kernel", "xla"):
        with jo.options(implementation=implementation):
            drawn = jo.paste_masks(masks, boxes, image, threshold=0.3)
            results.append((drawn, jo.assemble_masks(prototypes, coefficients, boxes, image)))
    assert_same(*results)


def test_prototypes_may_be_unaligned(device, rng):
    prototypes, *rest = assembled(rng, 5, cells=(6, 7), channels=8, image=(24, 28))
    buffer, view = unaligned(prototypes)
    got = jax.jit(lambda buffer: jo.assemble_masks(view(buffer), *rest, (24, 28)))(buffer)
    assert_thresholded(got, oracle.assembled_logits(prototypes, *rest, (24, 28)), 0)


def test_empty_axes(device, implementation):
    assert jo.paste_masks(np.ones((1, 2, 2)), BOX, (0, 8)).shape == (1, 0, 8)
    nothing = np.zeros((1, 8, 8), bool)
    assert_same(jo.paste_masks(np.ones((1, 0, 2)), BOX, (8, 8), threshold=-1), nothing)
    for shape in ((0, 2, 1), (2, 2, 0)):
        assert_same(jo.assemble_masks(np.ones(shape), np.ones((1, shape[2])), BOX, (8, 8)), nothing)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"^paste_masks: masks must have shape \(1, h, w\) .* pick each box's own"):
        jo.paste_masks(np.ones((1, 5, 2, 2)), BOX, (8, 8))
    with pytest.raises(ValueError, match=r"^paste_masks: image_size must be \(height, width\), got 8"):
        jo.paste_masks(np.ones((1, 2, 2)), BOX, 8)
    with pytest.raises(TypeError, match=r"^paste_masks: .*image_size must be .*static"):
        jax.jit(jo.paste_masks)(np.ones((1, 2, 2)), BOX, (8, 8))
    with pytest.raises(ValueError, match=r"^assemble_masks: coefficients must .* channels must come last"):
        jo.assemble_masks(np.ones((32, 4, 4)), np.ones((1, 32)), BOX, (8, 8))
