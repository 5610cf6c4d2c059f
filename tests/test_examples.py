import jax
import numpy as np
import pytest
import skimage
from PIL import Image

import jax_ops as jo
from examples import find_coins


def test_finds_each_of_the_24_coins(device):
    image = find_coins.load(None)
    boxes, crops, count = find_coins.find_coins(image)
    assert count == 24
    assert crops.shape == (find_coins.MAX_COINS, 48, 48)

    # The same coins, segmented by a watershed.
    seeds = np.select([image < 30 / 255, image > 150 / 255], [1, 2])
    filled = skimage.measure.label(skimage.segmentation.watershed(skimage.filters.sobel(image), seeds) == 2)
    truth = [r.bbox for r in skimage.measure.regionprops(filled) if r.area > 500]
    iou = jo.box_iou(jo.convert_boxes(truth, "yxyx", "xyxy"), boxes[:24])
    assert len(truth) == 24
    assert iou.max(1).min() > 0.8


def test_runs_on_a_given_image(tmp_path, monkeypatch, capsys):
    Image.new("RGBA", (90, 20), "white").save(tmp_path / "blank.png")
    monkeypatch.setattr("sys.argv", ["demo", str(tmp_path / "blank.png"), "--out", str(tmp_path / "found.png")])
    find_coins.main()
    assert f"Device: {jax.devices()[0].device_kind}\nFound 0 coins" in capsys.readouterr().out
    assert (tmp_path / "found.png").stat().st_size > 0


def test_an_unreadable_image_gets_a_message(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    for name, cause in (("notes.png", "cannot identify"), ("absent.png", "No such file")):
        with pytest.raises(SystemExit, match=f"Cannot read the image .*{name}: {cause}"):
            find_coins.load(tmp_path / name)
