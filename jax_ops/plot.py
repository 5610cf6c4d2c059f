"""Draws boxes and masks on Matplotlib axes. It needs the `plot` extra, and `import jax_ops` does not load it.

Pixel `(0, 0)` spans 0 to 1 in these coordinates, so show the image with `extent=(0, width, height, 0)`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.colors import to_rgb
from matplotlib.patches import Polygon

from jax_ops.core.checks import Checks
from jax_ops.detection.boxes.convert import convert_boxes
from jax_ops.detection.heads.detections import Detections

__all__ = ["draw_boxes", "draw_masks"]

_PALETTE = matplotlib.color_sequences["Set3"]  # light, so that black text can be read on each
_ONE_IMAGE = "For a batch, pass one image's, such as found[0]."


def draw_boxes(
    axes: Axes,
    boxes: Detections | ArrayLike,
    *,
    labels: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    class_names: Sequence[str] | Mapping[int, str] | None = None,
    tags: bool = True,
    **style: Any,
) -> None:
    """Outlines one image's boxes, with the first on top. Padding and boxes that are not finite are left out.

    Args:
        axes: They keep their limits if they show an image. On empty ones, y is made to point down.
        boxes: A `Detections`, or `[N, 4]` as `(x1, y1, x2, y2)`, or `[N, 5]` as `(cx, cy, w, h, angle)`.
        labels: Integers `[N]`, which choose the colours. A negative one marks padding. `Detections` brings its own.
        scores: `[N]`. `Detections` brings its own.
        class_names: The name of each label. It is drawn as plain text, whatever it holds.
        tags: Whether to write each box's class and score, where those are known.
        **style: For each `matplotlib.patches.Polygon`, such as `color` or `linewidth`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jax_ops import plot
        >>> axes = Figure().add_subplot()
        >>> plot.draw_boxes(axes, [[0, 0, 4, 2]], labels=[1], scores=[0.9], class_names=["cat", "dog"])
        >>> axes.texts[0].get_text()
        'dog 0.90'
    """
    check = Checks("draw_boxes")
    if isinstance(boxes, Detections):
        labels, scores = boxes.labels if labels is None else labels, boxes.scores if scores is None else scores
        valid, rows = check.concrete("boxes", boxes.valid), check.concrete("boxes", boxes.boxes)
    else:
        rows = check.concrete("boxes", boxes)
        valid = rows.any(-1) if rows.ndim else False
    if rows.ndim != 2 or rows.shape[1] not in (4, 5):
        check.fail(ValueError, "boxes", "have shape [N, 4] or [N, 5]", rows.shape, _ONE_IMAGE * (rows.ndim > 2))
    classes, values = _column(check, "labels", labels, len(rows)), _column(check, "scores", scores, len(rows))
    corners = np.asarray(convert_boxes(rows, "xyxy" if rows.shape[1] == 4 else "cxcywha", "xyxyxyxy")).reshape(-1, 4, 2)
    valid = valid & np.isfinite(corners).all((1, 2)) & (True if classes is None else classes >= 0)

    style = normalize_kwargs(style, Polygon)
    if axes.images:
        axes.set_autoscale_on(False)
    elif not axes.has_data():
        axes.yaxis.set_inverted(True)
    for row in np.flatnonzero(valid)[::-1]:
        label = 0 if classes is None else int(classes[row])
        colour = style.get("color", _PALETTE[label % len(_PALETTE)])
        outline = axes.add_patch(Polygon(corners[row], fill="facecolor" in style, linewidth=1.5, color=colour))
        outline.set(**style)
        words = [] if classes is None else [str(label) if class_names is None else _name(check, class_names, label)]
        words += [] if values is None else [f"{float(values[row]):.2f}"]
        if tags and words:
            _tag(axes, corners[row], " ".join(words), style.get("edgecolor", colour))
    axes.autoscale_view()


def _column(check: Checks, name: str, value: Any, length: int) -> Any:
    column = None if value is None else check.concrete(name, value)
    if column is not None and column.shape != (length,):
        check.fail(ValueError, name, f"have shape {(length,)}", column.shape)
    return column


def _name(check: Checks, class_names: Any, label: int) -> str:
    try:
        return str(class_names[label])
    except LookupError:
        check.fail(ValueError, "class_names", f"have an entry for the label {label}", f"{len(class_names)} entries")


def _tag(axes: Axes, corners: np.ndarray[Any, Any], text: str, colour: Any) -> None:
    """It sits on the highest corner, or hangs from it at the top of the picture."""
    x, y = corners[corners[:, 1].argmin()]
    top, bottom = sorted(axes.get_ylim())
    side = "top" if axes.images and y < top + (bottom - top) / 25 else "bottom"
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "in_layout": False, "clip_on": True}
    axes.text(x, y, text, fontsize=8, color="black", va=side, bbox={"color": colour, "pad": 1}, **plain)


def draw_masks(axes: Axes, masks: ArrayLike, *, labels: ArrayLike | None = None, alpha: float = 0.5) -> None:
    """Tints one image's masks, with the first on top.

    Args:
        axes: Those that show the image.
        masks: bool `[N, H, W]`, as from `paste_masks` or `assemble_masks`.
        labels: Integers `[N]`, which choose the colours as in `draw_boxes`. A negative one marks padding. Without them,
            each mask has the next colour.
        alpha: From 0 for clear to 1 for solid.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jax_ops import plot
        >>> axes = Figure().add_subplot()
        >>> plot.draw_masks(axes, [[[True, False]]])
        >>> axes.images[0].get_array()[..., 3].tolist()
        [[0.5, 0.0]]
    """
    check = Checks("draw_masks")
    bitmaps = check.concrete("masks", masks)
    if bitmaps.ndim != 3 or bitmaps.dtype != bool:
        hint = _ONE_IMAGE if bitmaps.ndim > 3 else "See paste_masks."
        check.fail(ValueError, "masks", "be bool[N, H, W]", f"{bitmaps.dtype}{list(bitmaps.shape)}", hint)
    count, height, width = bitmaps.shape
    classes = np.arange(count) if labels is None else _column(check, "labels", labels, count)
    tint = np.zeros((height, width, 4), np.float32)
    for row in np.flatnonzero(classes >= 0)[::-1]:
        tint[bitmaps[row]] = (*to_rgb(_PALETTE[int(classes[row]) % len(_PALETTE)]), alpha)
    axes.imshow(tint, extent=(0, width, height, 0), aspect=axes.get_aspect() if axes.images else None)
