"""Detects objects in a large photograph with pretrained DETR: cut overlapping tiles, run them as a batch, merge.

The weights are facebook/detr-resnet-50, by Carion et al., under Apache-2.0. The default photograph is scikit-image's
stereo_motorcycle, from the Middlebury 2014 stereo data set by Scharstein et al.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from jax import Array
from matplotlib.figure import Figure

import jax_ops as jo
from examples import detr, photographs
from jax_ops import plot

OVERLAP = 1 / 3  # the share of a tile that its neighbour covers too
BORDER = 0.01  # a box within this share of a tile from its edge counts as touching it
MAX_OBJECTS = 300

Model = Callable[[detr.Weights, Array], tuple[Array, Array]]


def tile_boxes(height: int, width: int, grid: int) -> np.ndarray:
    """The whole image, then `grid` x `grid` overlapping tiles. All have its proportions, so none is stretched."""
    whole = [(0, 0, 1, 1)]
    side = 1 / (grid - (grid - 1) * OVERLAP)
    starts = np.linspace(0, 1 - side, grid)
    parts = [(x, y, x + side, y + side) for y in starts for x in starts] if grid > 1 else []
    return (np.array(whole + parts) * (width, height, width, height)).astype(np.float32)


@partial(jax.jit, static_argnames=("model", "grid", "size"))
def detect(model: Model, weights: detr.Weights, image: Array, threshold: float, grid: int, size: int) -> jo.Detections:
    """Runs `model` on tiles of an 8-bit RGB image, each resized to about `size` ** 2 pixels, and merges the results."""
    height, width, _ = image.shape
    tiles = tile_boxes(height, width, grid)
    shape = [max(round(side * size / (height * width) ** 0.5), 1) for side in (height, width)]
    logits, boxes = model(weights, jo.roi_align(image.astype(jnp.float32) / 255, tiles, shape))
    boxes = jo.convert_boxes(boxes, "cxcywh", "xyxy").clip(0, 1)

    # A box that touches an edge inside the image holds only part of its object, and overlaps the full box too little
    # to be suppressed. Drop it: a small object is whole in a neighbouring tile, and a large one in the whole image.
    inner = ~np.isclose(tiles, (0, 0, width, height))
    cut = (inner[:, None] & (jnp.abs(boxes - jnp.array([0, 0, 1, 1])) < BORDER)).any(-1)

    origins, sizes = np.tile(tiles[:, None, :2], 2), np.tile(tiles[:, None, 2:] - tiles[:, None, :2], 2)
    scores = jax.nn.softmax(logits)
    return jo.multiclass_nms(
        (origins + boxes * sizes).reshape(-1, 4),
        scores.reshape(cut.size, -1),
        0.5,
        max_output=MAX_OBJECTS,
        score_threshold=threshold,
        valid=~cut.ravel(),
        background_class=scores.shape[-1] - 1,
        best_class_only=True,
    )


def load(path: Path | None) -> np.ndarray:
    return skimage.data.stereo_motorcycle()[0] if path is None else skimage.util.img_as_ubyte(photographs.read(path))


def draw(image: np.ndarray, tiles: np.ndarray, found: jo.Detections, names: dict[int, str], path: Path) -> None:
    height, width, _ = image.shape
    longer = max(height, width)
    inches = 10  # text keeps its share of the picture at any resolution
    figure = Figure(figsize=[max(inches * side / longer, 0.1) for side in (width, height)])
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    axes.imshow(image, extent=(0, width, height, 0), aspect="auto", interpolation="lanczos")
    plot.draw_boxes(axes, tiles[1:], color="white", alpha=0.4, linewidth=1, linestyle=":")
    plot.draw_boxes(axes, found, class_names=names, linewidth=2)
    photographs.write(figure, path, dpi=np.clip(longer, 1000, 3000) / inches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, prog="python -m examples.detect_tiles")
    add = parser.add_argument
    add("image", nargs="?", type=Path, help="default: scikit-image's motorcycle")
    add("--weights", type=Path, metavar="FOLDER", help=f"holds {' and '.join(detr.FILES)} (default: download them)")
    add("--grid", type=int, default=3, help="tiles along each side; 1 runs only the whole image (default: %(default)s)")
    add("--size", type=int, default=640, help="resize each tile to SIZE x SIZE pixels in area (default: %(default)s)")
    add("--threshold", type=float, default=0.8, help="keep scores above this (default: %(default)s)")
    add("--out", type=Path, default=Path("out/tiles.jpg"), help="the picture to write (default: %(default)s)")
    args = parser.parse_args()
    if args.grid < 1 or args.size < 1:
        parser.error("--grid and --size must be at least 1")
    if not 0 <= args.threshold <= 1:
        parser.error("--threshold must be from 0 to 1")
    image = load(args.image)
    weights, names = detr.load(args.weights)
    height, width, _ = image.shape
    tiles = tile_boxes(height, width, args.grid)

    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"Running a batch of {len(tiles)}, cut from {width:,} x {height:,} pixels.", flush=True)
    start = time.perf_counter()
    found = detect(detr.forward, weights, image, args.threshold, args.grid, args.size).unpad()
    print(f"Found {found.count} objects in {time.perf_counter() - start:.1f} s, with compilation.")

    for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
        print(f"  {names[label]:<14} {score:.2f}  {box.round().astype(int).tolist()}")
    draw(image, tiles, found, names, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
