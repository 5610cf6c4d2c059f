"""Task-aligned targets and assembled masks are those that Ultralytics gives.

`make test` reads its recorded answers, and `make test-peers` calls it.
"""

from pathlib import Path

import numpy as np
import pytest

import jax_ops as jo
from tests.detection.masks.inputs import assembled
from tests.inputs import assert_close, f32, turned

RECORDING = Path(__file__).with_name("ultralytics.npz")
STRIDES, SIDE, CLASSES = (8, 16, 32), 160, 5

# Our options for each of its heads.
HEADS = {
    "one-to-many": {"top_k": 10},
    "one-to-one": {"top_k": 1},
    "trimmed": {"top_k": 7, "final_top_k": 1},
    "oriented": {"top_k": 10, "rotated": True},
}
IMAGE = 48, 64


def scene(head):
    """Three images with 12, 5 and no truths. They overlap each other, and some are smaller than a cell."""
    rng = np.random.default_rng(0)
    points = np.vstack([(np.indices((SIDE // s,) * 2)[::-1].reshape(2, -1).T + 0.5) * s for s in STRIDES])
    centres, sides = (
        rng.uniform(40, 120, (3, 12, 2)),
        np.exp(rng.uniform(1.5, 4.5, (3, 12, 1))) * rng.uniform(0.6, 1, (3, 12, 2)),
    )
    truths, valid = np.concatenate([centres - sides / 2, centres + sides / 2], -1), np.arange(12) < np.c_[[12, 5, 0]]
    nearest = (abs(points[:, None] - centres[:, None]) / np.maximum(sides, 16)[:, None]).max(-1).argmin(-1)[..., None]
    error = rng.normal(0, 0.1, (3, len(points), 4)) * np.take_along_axis(np.tile(sides, 2), nearest, 1)
    boxes, scores = np.take_along_axis(truths, nearest, 1) + error, rng.random((3, len(points), CLASSES))
    if "rotated" in HEADS[head]:
        boxes, truths = turned(rng, boxes), turned(rng, truths)
    return *map(f32, (scores, boxes, points, truths * valid[..., None])), rng.integers(CLASSES, size=(3, 12)), valid


def check(head, theirs):
    *args, valid = scene(head)
    found = jo.task_aligned_assign(*args, gt_valid=valid, min_size=STRIDES[1], **HEADS[head])
    matched, targets = theirs[f"{head}-matched"], theirs[f"{head}-targets"]
    assert_close(found.scores[..., None] * (found.labels[..., None] == np.arange(CLASSES)), targets)
    # It may also claim a point whose alignment is 0, which we leave as background.
    np.testing.assert_array_equal(found.matched, np.where(targets.any(-1), matched, -1))
    assert (found.matched >= 0).sum() > 10


def mask_head():
    return assembled(np.random.default_rng(0), 12, cells=(12, 16), channels=8, image=IMAGE)


def check_masks(theirs):
    """It crops by a pixel's index, which is half a pixel before its centre."""
    prototypes, coefficients, boxes = mask_head()
    np.testing.assert_array_equal(jo.assemble_masks(prototypes, coefficients, boxes + 0.5, IMAGE), theirs["masks"])
    assert theirs["masks"].sum() > 400


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # On import, it would otherwise test the network, and write settings to the home folder.
        patch.setenv("YOLO_OFFLINE", "1")
        patch.setenv("YOLO_AUTOINSTALL", "0")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        import torch
        import ultralytics
        from ultralytics.utils.ops import process_mask
        from ultralytics.utils.tal import RotatedTaskAlignedAssigner, TaskAlignedAssigner

    answers = {"version": f"ultralytics {ultralytics.__version__}"}
    prototypes, *rest = map(torch.tensor, mask_head())
    answers["masks"] = process_mask(prototypes.permute(2, 0, 1).contiguous(), *rest, IMAGE, upsample=True).numpy() > 0
    for head, options in HEADS.items():
        scores, boxes, points, truths, labels, valid = map(torch.tensor, scene(head))
        assigner = (RotatedTaskAlignedAssigner if "rotated" in options else TaskAlignedAssigner)(
            options["top_k"], CLASSES, 0.5, 6.0, list(STRIDES), topk2=options.get("final_top_k")
        )
        *_, targets, foreground, matched = assigner(
            scores, boxes, points, labels[..., None], truths, valid[..., None].float()
        )
        answers[f"{head}-matched"] = np.where(foreground.numpy(), matched.numpy(), -1).astype(np.int32)
        answers[f"{head}-targets"] = targets.numpy()
    return answers


@pytest.mark.parametrize("head", HEADS)
def test_matches_the_recording(device, head):
    with np.load(RECORDING) as theirs:
        check(head, theirs)


@pytest.mark.peers
@pytest.mark.parametrize("head", HEADS)
def test_matches_ultralytics(device, live, head):
    check(head, live)


def test_masks_match_the_recording(device):
    with np.load(RECORDING) as theirs:
        check_masks(theirs)


@pytest.mark.peers
def test_masks_match_ultralytics(device, live):
    check_masks(live)


@pytest.mark.peers
def test_the_recording_is_what_ultralytics_answers(request, live):
    if request.config.getoption("--record"):
        np.savez_compressed(RECORDING, **live)
    with np.load(RECORDING) as recording:
        for name in live.keys() - {"version"}:
            assert_close(live[name], recording[name])
