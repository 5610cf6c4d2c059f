"""`pad_ragged` and `to_coco`."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from pycocotools.coco import COCO

import jax_ops as jo
from tests.inputs import assert_same, f32


def test_padding_keeps_rows_and_their_dtype():
    boxes, valid = jo.pad_ragged([[], jnp.ones((2, 4)), f32([[1, 2, 3, 4]]), np.zeros((0, 4))], size=3)
    assert_same(valid, np.arange(3) < np.c_[[0, 2, 1, 0]])
    assert_same(boxes[valid], f32([[1] * 4, [1] * 4, [1, 2, 3, 4]]))
    assert boxes.shape == (4, 3, 4) and not boxes[~valid].any()
    assert jo.pad_ragged([[], np.zeros((0, 4))], 2)[0].shape == (2, 2, 4)
    assert_same(jo.pad_ragged([[], np.zeros(0, np.int32)], 1, fill=-1)[0], np.int32([[-1], [-1]]))


@pytest.mark.parametrize("fill", [-1, 0.5, np.nan, [0, 0]])
def test_a_fill_keeps_its_value(fill):
    with pytest.raises(ValueError, match=r"^pad_ragged: fill must be one number that fits in uint8"):
        jo.pad_ragged([np.uint8([1])], 2, fill=fill)


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ([[1], [1, 2, 3]], 2, r"size must be at least the 3 rows of arrays\[1\], got 2"),
        ([np.ones((1, 4)), np.ones((1, 5))], None, r"arrays\[1\] must have rows of shape \(4,\)"),
        ([1, 2], None, r"arrays\[0\] must have rows"),
        ([[], []], 4, "arrays must show the shape and dtype of a row"),
        ([], None, "arrays must hold at least one"),
    ],
)
def test_nothing_is_cut_or_guessed(arrays, size, message):
    with pytest.raises(ValueError, match=f"^pad_ragged: {message}"):
        jo.pad_ragged(arrays, size)


@pytest.fixture
def found():
    scores = f32([[[0.5, 0], [0, 0.25]], [[0, 0], [0, 0]], [[0, 0], [0.75, 0]]])
    return jo.multiclass_nms(f32([[1, 2, 4, 8], [5, 0, 7, 3]]), scores, 0.5, score_threshold=0.1, max_output=4)


def test_pycocotools_loads_boxes_and_masks_from_json(found, tmp_path):
    masks = jo.paste_masks(jnp.ones((3, 4, 2, 2)), found.boxes, (9, 8))
    results = jo.to_coco(found, np.array([10, 2**40, 30]), category_ids=np.array([1, 3]), masks=masks)
    (tmp_path / "results.json").write_text(json.dumps(results))
    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": i, "height": 9, "width": 8} for i in (10, 30)], "categories": []}
    truth.createIndex()
    loaded = truth.loadRes(str(tmp_path / "results.json"))
    rows = [(x["image_id"], x["category_id"], x["bbox"], x["score"]) for x in loaded.anns.values()]
    assert rows == [(10, 1, [1, 2, 3, 6], 0.5), (10, 3, [5, 0, 2, 3], 0.25), (30, 1, [5, 0, 2, 3], 0.75)]
    assert_same(np.stack([loaded.annToMask(x) > 0 for x in loaded.anns.values()]), masks[found.valid])


def test_ids_may_be_text_and_categories_a_dict(found):
    (result,) = jo.to_coco(found[2], "frame", category_ids={0: 17})
    assert (result["image_id"], result["category_id"]) == ("frame", 17)


def test_what_coco_cannot_hold_is_refused(found):
    for options, message in [
        ({"image_ids": [1, 2]}, r"image_ids must have the shape \(3,\)"),
        ({"category_ids": [1]}, "category_ids must have an entry for the label 1"),
        ({"masks": np.ones((3, 4, 2, 2))}, r"masks must be bool\[3, 4, H, W\]"),
        ({"detections": found.replace(boxes=np.ones((3, 4, 5)))}, "detections must have upright boxes"),
    ]:
        with pytest.raises(ValueError, match=f"^to_coco: {message}"):
            jo.to_coco(**{"detections": found, "image_ids": [1, 2, 3]} | options)
