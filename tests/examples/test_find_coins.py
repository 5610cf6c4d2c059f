import jax
import numpy as np
import pytest
import skimage
from PIL import ExifTags, Image

import jax_ops as jo
from examples import find_coins, photographs


@pytest.fixture(scope="module")
def coins():
    """The photograph, and its coins' boxes as a watershed segments them."""
    image = find_coins.load(None)
    seeds = np.select([image < 30 / 255, image > 150 / 255], [1, 2])
    filled = skimage.measure.label(skimage.segmentation.watershed(skimage.filters.sobel(image), seeds) == 2)
    truth = np.array([r.bbox for r in skimage.measure.regionprops(filled) if r.area > 500])[:, [1, 0, 3, 2]]
    assert len(truth) == 24
    return image, truth


def assert_finds(image, truth):
    boxes, crops, count = find_coins.find_coins(image)
    assert count == len(truth)
    assert crops.shape == (find_coins.MAX_COINS, 48, 48)
    assert jo.box_iou(truth, boxes[: len(truth)]).max(1).min() > 0.8


@pytest.mark.parametrize("dark", [False, True])
def test_finds_each_of_the_24_coins(device, coins, dark):
    image, truth = coins
    assert_finds(1 - image if dark else image, truth)


@pytest.mark.parametrize("dark", [False, True])
def test_finds_96_coins_of_half_the_size(device, coins, dark):
    image, truth = coins
    half = skimage.transform.downscale_local_mean(image[:302], 2)
    tiled = np.pad(np.tile(half, (2, 2)), ((0, 1), (0, 0)), "edge")  # the photograph's shape, to compile only once
    assert_finds(1 - tiled if dark else tiled, np.vstack([truth / 2 + [x, y] * 2 for x in (0, 192) for y in (0, 151)]))


def test_finds_coins_that_touch_and_not_the_gaps_between_them(device):
    image, centres = np.full((303, 384), 0.8, np.float32), [(40 + 42 * i, 40 + 42 * j) for i, j in np.ndindex(3, 3)]
    for centre in centres:
        image[skimage.draw.disk(centre, 21)] = 0.25
    assert_finds(skimage.filters.gaussian(image, 0.5), np.tile(centres, 2) + 0.5 + [-21, -21, 21, 21])


def test_runs_on_a_given_image(tmp_path, monkeypatch, capsys):
    Image.new("RGBA", (90, 20), "white").save(tmp_path / "blank.png")
    monkeypatch.setattr("sys.argv", ["demo", str(tmp_path / "blank.png"), "--out", str(tmp_path / "found.png")])
    find_coins.main()
    assert f"Device: {jax.devices()[0].device_kind}\nFound 0 coins" in capsys.readouterr().out
    assert (tmp_path / "found.png").stat().st_size > 0


RAMP = np.linspace(0, 1, 6).reshape(2, 3)  # multiples of 1 / 255


@pytest.mark.parametrize(
    ("name", "white", "dtype"),
    [
        ("8.png", 255, np.uint8),
        ("8.tif", 255, np.uint8),
        ("16.png", 65535, np.uint16),
        ("16.tif", 65535, np.uint16),
        ("big_endian.tif", 65535, ">u2"),
        ("32.tif", 10**9, np.int32),
        ("float.tif", 1, np.float32),
        ("float_255.tif", 255, np.float32),
    ],
)
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, 1), (3, 2)])
def test_reads_each_depth_upright(tmp_path, name, white, dtype, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(RAMP * white, turns).round(3).astype(dtype)).save(tmp_path / name, exif=exif)
    image = photographs.read(tmp_path / name)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, np.dstack([RAMP] * 3), atol=1e-6)


def test_a_dim_float_image_stays_dim(tmp_path):
    Image.fromarray(np.float32(RAMP / 2)).save(tmp_path / "dim.tif")
    np.testing.assert_allclose(photographs.read(tmp_path / "dim.tif")[..., 0], RAMP / 2, atol=1e-6)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_laid_on_white(tmp_path, mode):
    Image.fromarray(np.uint8([[[0, 0, 0, 255], [0, 0, 0, 51], [0, 0, 0, 0]]])).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_allclose(photographs.read(tmp_path / "a.png"), [[[0] * 3, [0.8] * 3, [1] * 3]], atol=1e-6)


@pytest.mark.parametrize("pixel", [np.float32(-1), np.float32("nan"), np.float32("inf"), np.uint32(2**32 - 1)], ids=str)
def test_pixels_that_are_no_brightness_are_refused(tmp_path, pixel):
    skimage.io.imsave(tmp_path / "odd.tif", np.full((2, 2), pixel), check_contrast=False)
    with pytest.raises(SystemExit, match=r"odd\.tif: some pixels are negative, NaN, or 2\^31 and above\. Save it as"):
        photographs.read(tmp_path / "odd.tif")


def test_an_unreadable_image_gets_a_message(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    skimage.io.imsave(tmp_path / "float_rgb.tif", np.float32(np.dstack([RAMP] * 3)))
    causes = {"notes.png": "cannot identify", "float_rgb.tif": "cannot identify.*Save it as", "absent.png": "No such"}
    for name, cause in causes.items():
        with pytest.raises(SystemExit, match=f"Cannot read the image .*{name}: {cause}"):
            find_coins.load(tmp_path / name)
