"""Draws the loss curve and the detections."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jax_ops as jo
from jax_ops import plot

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
    """The first eight images, with what scores over `MIN_SCORE`. Masks span their boxes."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    for i, axes in enumerate(figure.subplots(2, 4).flat):
        height, width, _ = images[i].shape
        axes.imshow(images[i].clip(0, 1), extent=(0, width, height, 0))
        axes.set_axis_off()
        labels = np.where(found.scores[i] > MIN_SCORE, found.labels[i], -1)
        if masks is not None:
            plot.draw_masks(axes, jo.paste_masks(masks[i], found.boxes[i], (height, width)), labels=labels)
        plot.draw_boxes(axes, found[i], labels=labels)
    figure.savefig(path, dpi=100)
