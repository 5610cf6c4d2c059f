"""The tiled detection example, with a stand-in for the model: no weights and no network."""

import sys
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from examples import detect_tiles, detr

COLOURS = ["red", "green", "blue"]


def colour_model(weights, images):
    """One proposal a channel: the box around its lit pixels, or "no object". It is surest of what fills its view."""
    lit = jnp.moveaxis(images, -1, 1) > 0.5

    def extent(line):
        start, end = line.argmax(-1) / line.shape[-1], 1 - line[..., ::-1].argmax(-1) / line.shape[-1]
        return (start + end) / 2, end - start

    (x, width), (y, height) = extent(lit.any(2)), extent(lit.any(3))
    seen = (8 + width * height)[..., None] * jnp.eye(3, 4)
    return jnp.where(lit.any((2, 3))[..., None], seen, 8 * jnp.eye(4)[3]), jnp.stack([x, y, width, height], -1)


def paint(boxes):
    image = np.zeros((140, 210, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2, channel] = 255
    return image


def run(monkeypatch, *arguments):
    monkeypatch.setattr(detr, "load", lambda folder: ({}, COLOURS))
    monkeypatch.setattr(detr, "forward", colour_model)
    monkeypatch.setattr("sys.argv", ["detect", "--size=100", *map(str, arguments)])
    detect_tiles.main()


@pytest.mark.parametrize("grid", [2, 3, 7])
def test_tiles_cover_the_image_overlap_and_keep_its_proportions(grid):
    whole, *tiles = detect_tiles.tile_boxes(333, 1001, grid)
    tiles = np.reshape(tiles, (grid, grid, 4))
    width, height = size = tiles[0, 0, 2:]
    assert whole.tolist() == [*tiles[0, 0, :2], *tiles[-1, -1, 2:]] == [0, 0, 1001, 333]
    assert np.allclose(tiles[..., 2:] - tiles[..., :2], size)
    assert np.isclose(width / height, 1001 / 333)
    assert np.allclose(tiles[:, :-1, 2] - tiles[:, 1:, 0], width * detect_tiles.OVERLAP)
    assert np.allclose(tiles[:-1, :, 3] - tiles[1:, :, 1], height * detect_tiles.OVERLAP)


def test_a_grid_of_one_is_the_whole_image():
    assert detect_tiles.tile_boxes(30, 40, 1).tolist() == [[0, 0, 40, 30]]


def test_each_object_is_found_once_and_whole(device):
    boxes = [(20, 15, 190, 120), (68, 45, 82, 55), (80, 70, 110, 95)]  # larger than a tile, in four tiles, on an edge
    found = detect_tiles.detect(colour_model, {}, paint(boxes), 0.8, grid=3, size=170)
    assert found.count == 3
    np.testing.assert_allclose(found.boxes[np.argsort(found.labels[:3])], boxes, atol=1)


@pytest.mark.parametrize("box", [(0, 0, 3, 3), (207, 137, 210, 140)])
def test_tiles_find_a_speck_in_a_corner_that_the_whole_image_misses(device, box):
    assert detect_tiles.detect(colour_model, {}, paint([box]), 0.8, grid=1, size=35).count == 0
    found = detect_tiles.detect(colour_model, {}, paint([box]), 0.8, grid=3, size=35)
    assert found.count == 1
    np.testing.assert_allclose(found.boxes[0], box, atol=1)


@pytest.mark.parametrize("boxes", [[], [(20, 15, 190, 120)]])
def test_runs_on_a_given_image(tmp_path, monkeypatch, capsys, boxes):
    Image.fromarray(paint(boxes)).convert("RGBA").save(tmp_path / "in.png")
    run(monkeypatch, tmp_path / "in.png", "--out", tmp_path / "new" / "found.jpg")
    printed = capsys.readouterr().out
    assert f"Found {len(boxes)} object" in printed
    assert printed.count("  red ") == len(boxes)
    assert (tmp_path / "new" / "found.jpg").stat().st_size > 0


def test_loads_the_default_and_a_16_bit_image(tmp_path):
    assert detect_tiles.load(None).shape == (500, 741, 3)
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save(tmp_path / "deep.png")
    assert detect_tiles.load(tmp_path / "deep.png").tolist() == [[[0] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize("option", ["--grid=0", "--size=0", "--threshold=80"])
def test_a_bad_option_gets_a_message(monkeypatch, capsys, option):
    with pytest.raises(SystemExit):
        run(monkeypatch, option)
    assert " must be " in capsys.readouterr().err


def test_an_unreadable_image_gets_a_message(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    for name, cause in (("notes.png", "cannot identify"), ("absent.png", "No such file")):
        with pytest.raises(SystemExit, match=f"Cannot read the image .*{name}: {cause}"):
            detect_tiles.load(tmp_path / name)


def test_an_unwritable_picture_gets_a_message(tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot write the picture .*found\.txt: .*not supported"):
        detect_tiles.draw(paint([]), np.zeros((1, 4)), np.zeros((0, 4)), {}, tmp_path / "found.txt")


def test_a_folder_without_the_weights_gets_a_message(tmp_path):
    for name in detr.FILES:
        with pytest.raises(SystemExit, match=rf"Cannot find .*{name}\. The folder must hold"):
            detr.load(tmp_path)
        (tmp_path / name).touch()


def test_no_network_gets_a_message(monkeypatch):
    def refuse(*_):
        raise ConnectionError("no route")

    hub = SimpleNamespace(hf_hub_download=refuse, try_to_load_from_cache=lambda *_: None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    with pytest.raises(SystemExit, match=r"Cannot download facebook/detr-resnet-50: no route\n.*--weights FOLDER"):
        detr.load(None)


def test_a_missing_package_gets_a_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SystemExit, match="pip install huggingface_hub safetensors"):
        detr.load(None)
