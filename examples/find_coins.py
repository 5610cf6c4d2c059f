"""Finds round objects, bright or dark, with no trained model: score boxes, suppress, refine, crop."""

import argparse
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from jax import Array
from matplotlib.figure import Figure

import jax_ops as jo
from examples import photographs
from jax_ops import plot

SIDE = 384  # images are resized to this many pixels on their longer side
SIZES = np.geomspace(14, 128, 14)  # of candidate boxes
MAX_COINS = 256
GRID, MARGIN = 12, 1.4  # a box is judged on GRID x GRID bins that cover MARGIN times its size


def coin_score(image: Array, boxes: Array) -> Array:
    """The share of the circle in each box that lies on an edge, with the same side brighter all the way round."""
    centres, sizes = jnp.split(jo.convert_boxes(boxes, "xyxy", "cxcywh"), 2, axis=-1)
    wider = jo.convert_boxes(jnp.hstack([centres, sizes * MARGIN]), "cxcywh", "xyxy")
    padding = SIDE // 4  # so that the edge of the image is not taken for the edge of a coin
    patches = jo.roi_align(jnp.pad(image, padding, "edge")[..., None], wider + padding, GRID, sampling_ratio=2)[..., 0]
    down, across = jnp.diff(patches, axis=1), jnp.diff(patches, axis=2)
    dy, dx = down[:, :, 1:] + down[:, :, :-1], across[:, 1:] + across[:, :-1]  # where four bins meet
    energy = dx**2 + dy**2
    strength = jnp.sqrt(energy + 0.2 * energy.mean((1, 2), keepdims=True) + 1e-3)  # faint edges count for less

    y, x = (np.mgrid[1:GRID, 1:GRID] - GRID / 2) * 2 * MARGIN / GRID
    angle, rim = np.arctan2(y, x), np.exp(-(((np.hypot(x, y) - 1) / 0.15) ** 2))
    cosine = (dx * np.cos(angle) + dy * np.sin(angle)) / strength
    return jnp.abs((cosine**5 * rim).sum((1, 2))) / rim.sum()  # the power rules out the gaps between coins


def candidates(height: int, width: int) -> Array:
    """Squares of each size, an eighth of that size apart."""
    shapes = {size: (math.ceil(8 * height / size), math.ceil(8 * width / size)) for size in SIZES}
    return jnp.vstack([jo.generate_anchors(shapes[size], size / 8, size, 1, round_sides=False) for size in SIZES])


@jax.jit
def find_coins(image: Array) -> tuple[Array, Array, Array]:
    """Returns boxes, crops and the number of coins; rows past that number are padding."""
    boxes = candidates(*image.shape)
    kept = jo.nms(boxes, coin_score(image, boxes), 0.1, score_threshold=0.38, max_output=MAX_COINS)
    boxes = jo.take_valid(boxes, kept.indices)

    uphill = jax.grad(lambda boxes: coin_score(image, boxes).sum())  # through roi_align's coordinates
    rate = (boxes[:, 2:3] - boxes[:, :1]) ** 2 / 200  # so that a step moves each box by the same share of its size
    boxes = jax.lax.fori_loop(0, 30, lambda _, boxes: boxes + rate * uphill(boxes), boxes)
    return boxes, jo.roi_align(image[..., None], boxes, 48)[..., 0], kept.count


def load(path: Path | None) -> np.ndarray:
    """A grey image with values from 0 to 1."""
    if path is None:
        return skimage.util.img_as_float32(skimage.data.coins())
    grey = skimage.color.rgb2gray(photographs.read(path))
    image = skimage.transform.resize(grey, [max(round(side * SIDE / max(grey.shape)), 1) for side in grey.shape])
    return image / (image.max() or 1)


def draw(image: np.ndarray, boxes: np.ndarray, crops: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.18])
    left.imshow(image, cmap="gray", extent=(0, image.shape[1], image.shape[0], 0))
    plot.draw_boxes(left, boxes, color="#ffb000", linewidth=1.2)
    if len(crops):
        columns = math.ceil(math.sqrt(1.5 * len(crops)))
        grid = (math.ceil(len(crops) / columns), columns)
        right.imshow(skimage.util.montage(crops, grid_shape=grid, padding_width=2, fill=1), cmap="gray")
    left.set_title(f"nms and gradient ascent: {len(boxes)} found")
    right.set_title("roi_align crops")
    for axes in (left, right):
        axes.set_axis_off()
    photographs.write(figure, path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, prog="python -m examples.find_coins")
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
