"""Finds bright round objects in a photograph, with no trained model: score boxes, suppress, refine, crop."""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from jax import Array
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import jax_ops as jo

SIDE = 384  # images are resized to this many pixels on their longer side
SIZES = (36, 42, 49, 57, 66)  # of candidate boxes
MAX_COINS = 48
GRID, MARGIN = 12, 1.4  # a box is judged on GRID x GRID bins that cover MARGIN times its size


def coin_score(image: Array, boxes: Array) -> Array:
    """How well each box's surroundings correlate with a bright disc that just fills the box."""
    centres, sizes = jnp.split(jo.convert_boxes(boxes, "xyxy", "cxcywh"), 2, axis=-1)
    wider = jo.convert_boxes(jnp.hstack([centres, sizes * MARGIN]), "cxcywh", "xyxy")
    padding = max(SIZES)  # so that the edge of the image is not taken for the edge of a coin
    patches = jo.roi_align(jnp.pad(image, padding, "edge")[..., None], wider + padding, GRID, sampling_ratio=2)[..., 0]
    patches -= patches.mean((1, 2), keepdims=True)

    steps = (jnp.arange(GRID) + 0.5 - GRID / 2) * 2 * MARGIN / GRID
    disc = jax.nn.sigmoid(20 * (1 - jnp.hypot(steps, steps[:, None])))
    disc -= disc.mean()
    return (patches * disc).sum((1, 2)) / jnp.sqrt(((patches**2).sum((1, 2)) + 0.1) * (disc**2).sum())


def candidates(height: int, width: int) -> Array:
    y, x, size = jnp.meshgrid(jnp.arange(0, height, 4), jnp.arange(0, width, 4), jnp.array(SIZES))
    return jo.convert_boxes(jnp.stack([x, y, size, size], -1).reshape(-1, 4), "cxcywh", "xyxy")


@jax.jit
def find_coins(image: Array) -> tuple[Array, Array, Array]:
    """Returns boxes, crops and the number of coins; rows past that number are padding."""
    boxes = candidates(*image.shape)
    kept = jo.nms(boxes, coin_score(image, boxes), 0.1, score_threshold=0.6, max_output=MAX_COINS)
    boxes = jo.take_valid(boxes, kept.indices)

    uphill = jax.grad(lambda boxes: coin_score(image, boxes).sum())  # through roi_align's coordinates
    boxes = jax.lax.fori_loop(0, 30, lambda _, boxes: boxes + 20 * uphill(boxes), boxes)
    return boxes, jo.roi_align(image[..., None], boxes, 48)[..., 0], kept.count


def load(path: Path | None) -> np.ndarray:
    """A grey image with values from 0 to 1."""
    if path is None:
        return skimage.util.img_as_float32(skimage.data.coins())
    try:
        with Image.open(path) as file:
            grey = ImageOps.exif_transpose(file).convert("F")
    except OSError as error:
        raise SystemExit(f"Cannot read the image {path}: {error.strerror or error}") from None
    image = np.asarray(grey.resize([max(round(side * SIDE / max(grey.size)), 1) for side in grey.size]))
    return image / (image.max() or 1)


def draw(image: np.ndarray, boxes: np.ndarray, crops: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.18])
    left.imshow(image, cmap="gray", extent=(0, image.shape[1], image.shape[0], 0))
    for x1, y1, x2, y2 in boxes:
        left.plot([x1, x2, x2, x1, x1], [y1, y1, y2, y2, y1], color="#ffb000", linewidth=1.2)
    if len(crops):
        grid = (-(-len(crops) // 6), 6)
        right.imshow(skimage.util.montage(crops, grid_shape=grid, padding_width=2, fill=1), cmap="gray")
    left.set_title(f"nms and gradient ascent: {len(boxes)} found")
    right.set_title("roi_align crops")
    for axes in (left, right):
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: scikit-image's coins")
    parser.add_argument("--out", type=Path, default=Path("out/coins.png"), help="the picture to write")
    args = parser.parse_args()
    image = load(args.image)

    milliseconds = []
    for _ in range(4):
        start = time.perf_counter()
        boxes, crops, count = jax.device_get(find_coins(image))
        milliseconds.append(1000 * (time.perf_counter() - start))
    draw(image, boxes[:count], crops[:count], args.out)

    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"Found {count} coins among {len(candidates(*image.shape)):,} candidate boxes.")
    print(f"First call, with compilation: {milliseconds[0]:,.0f} ms. After that: {min(milliseconds[1:]):.1f} ms.")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
