"""The mask ops against torch and torchvision, called as the mask heads of other libraries call them."""

import numpy as np
import pytest

import jax_ops as jo
from tests.detection.masks.inputs import assembled, bitmaps, cropped, pasted
from tests.inputs import assert_close, assert_same

pytestmark = pytest.mark.peers

IMAGE = HEIGHT, WIDTH = 120, 172


@pytest.fixture
def torch():
    import torch

    return torch


def assert_same_sides(got, values, threshold):
    clear = abs(values - threshold) > 1e-4
    assert clear.mean() > 0.999
    assert_same(np.asarray(got)[clear], (values > threshold)[clear])


def test_pasting_is_grid_sample_as_detectron2_calls_it(device, rng, torch):
    masks, boxes = pasted(rng, 50, cells=(28, 28), image=IMAGE)
    x1, y1, x2, y2 = torch.tensor(boxes).T[..., None, None]
    x = (torch.arange(WIDTH) + 0.5 - x1) / (x2 - x1) * 2 - 1
    y = (torch.arange(HEIGHT)[:, None] + 0.5 - y1) / (y2 - y1) * 2 - 1
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    values = torch.nn.functional.grid_sample(torch.tensor(masks)[:, None], grid, align_corners=False)[:, 0].numpy()

    assert_close(jo.paste_masks(masks, boxes, IMAGE, threshold=None), values)
    assert_same_sides(jo.paste_masks(masks, boxes, IMAGE), values, 0.5)


def test_assembling_is_interpolate_in_a_box_that_covers_the_image(device, rng, torch):
    prototypes, coefficients, _ = assembled(rng, 20, cells=(30, 43), channels=32, image=IMAGE)
    logits = torch.tensor(prototypes @ coefficients.T).permute(2, 0, 1)
    resized = torch.nn.functional.interpolate(logits[None], IMAGE, mode="bilinear")[0].numpy()

    assert_same_sides(jo.assemble_masks(prototypes, coefficients, [[0, 0, WIDTH, HEIGHT]] * 20, IMAGE), resized, 0)


def test_unaligned_targets_are_those_of_torchvision(device, rng, torch):
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    masks, rois, matched = cropped(rng, 50, masks=4, image=IMAGE)
    matched = matched.clip(0, 3)
    expected = project_masks_on_boxes(*map(torch.tensor, (masks, rois, matched)), 28).numpy()

    assert_close(jo.crop_masks(masks, rois, matched, 28, aligned=False), expected, 1e-4)


def test_boxes_with_a_pixel_offset_are_those_of_torchvision(device, rng, torch):
    from torchvision.ops import masks_to_boxes

    masks = bitmaps(rng, 30, 12, 17)
    masks[:, 5, 6] = True  # older versions refuse an empty mask

    assert_same(jo.masks_to_boxes(masks, pixel_offset=True), masks_to_boxes(torch.tensor(masks)).numpy())
