"""Draws the loss curve and the detections."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

import jax_ops as jo

MIN_SCORE = 0.5


def draw_losses(history: np.ndarray, names: Sequence[str], path: Path) -> None:
    """`history` has a row a step and a column a name. Neighbouring steps are averaged, down to 200 points."""
    runs = np.array_split(np.arange(len(history)), min(len(history), 200))
    steps, means = [run.mean() + 1 for run in runs], np.stack([history[run].mean(0) for run in runs])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss", yscale="log")
    axes.plot(steps, means.sum(1), color="black", label="total")
    axes.plot(steps, means, linewidth=1, label=names)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def draw_detections(images: np.ndarray, found: jo.Detections, masks: np.ndarray | None, path: Path) -> None:
    """The first eight images, with what scores over `MIN_SCORE`. Masks span their boxes, and are drawn as outlines."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    palette = matplotlib.color_sequences["Set3"]
    for i, axes in enumerate(figure.subplots(2, 4).flat):
        height, width, _ = images[i].shape
        axes.imshow(images[i].clip(0, 1), extent=(0, width, height, 0))
        axes.set_axis_off()
        axes.set_autoscale_on(False)
        corners = jo.convert_boxes(found.boxes[i], "xyxy" if found.boxes.shape[-1] == 4 else "cxcywha", "xyxyxyxy")
        bitmaps = None if masks is None else np.asarray(jo.paste_masks(masks[i], found.boxes[i], (height, width)))
        for row in np.flatnonzero(found.scores[i] > MIN_SCORE)[::-1]:  # the best on top
            outline, label = np.asarray(corners)[row].reshape(4, 2), found.labels[i, row]
            axes.add_patch(Polygon(outline, fill=False, color=palette[label], linewidth=1.5))
            if bitmaps is not None:
                axes.contour(
                    np.arange(width) + 0.5, np.arange(height) + 0.5, bitmaps[row], [0.5], colors=[palette[label]]
                )
            text, tag = f"{label}: {found.scores[i, row]:.2f}", {"color": palette[label], "pad": 1}
            axes.text(
                *outline[outline[:, 1].argmin()],
                text,
                fontsize=8,
                verticalalignment="bottom",
                bbox=tag,
                in_layout=False,
            )
    figure.savefig(path, dpi=100)
