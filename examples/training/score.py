"""Scores detections with pycocotools."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from examples.training.scenes import Scenes

Annotations = list[dict[str, Any]]


def average_precision(scenes: Scenes, found: jo.Detections) -> tuple[float, float]:
    """COCO's AP50, and its AP over the IoU thresholds from 0.5 to 0.95. The boxes may be rotated."""
    images = np.arange(len(scenes.images))
    truths, results = (jo.to_coco(x.replace(boxes=x.boxes[..., :4]), images) for x in (_truths(scenes), found))
    if found.boxes.shape[-1] == 4:
        return _evaluate(scenes, truths, results, "bbox")

    # pycocotools has no overlap of rotated boxes, so it is given ours. Detections come best first, as it sorts them.
    iou = np.asarray(jo.box_iou(found.boxes, scenes.boxes, rotated=True))
    rows, columns = np.asarray(found.labels), np.asarray(scenes.labels)
    return _evaluate(
        scenes,
        truths,
        results,
        "bbox",
        lambda image, label: iou[image][rows[image] == label][:, columns[image] == label],
    )


def mask_average_precision(scenes: Scenes, found: jo.Detections, masks: np.ndarray) -> tuple[float, float]:
    """The same for masks `[B, K, h, w]` of probabilities, each of which spans its box."""
    images, size = np.arange(len(scenes.images)), scenes.images.shape[1:3]
    truths, results = jo.to_coco(_truths(scenes), images, masks=scenes.masks), []
    for image in images.tolist():  # one at a time, since pasted masks are large
        results += jo.to_coco(found[image], image, masks=jo.paste_masks(masks[image], found.boxes[image], size))
    return _evaluate(scenes, truths, results, "segm")


def _truths(scenes: Scenes) -> jo.Detections:
    rows = jnp.where(scenes.valid, jnp.arange(scenes.valid.shape[1]), -1)
    return jo.Detections(scenes.boxes, 1.0 * scenes.valid, scenes.labels, rows, scenes.valid.sum(1))


def _evaluate(
    scenes: Scenes,
    truths: Annotations,
    results: Annotations,
    kind: str,
    overlaps: Callable[[int, int], np.ndarray] | None = None,
) -> tuple[float, float]:
    """`overlaps(image, label)` takes the place of the shapes."""
    from pycocotools.coco import COCO  # here, so that the rest of the example runs without it
    from pycocotools.cocoeval import COCOeval

    def data_set(annotations: Annotations) -> COCO:
        coco, (count, height, width, _) = COCO(), scenes.images.shape
        coco.dataset = {
            "images": [{"id": image, "height": height, "width": width} for image in range(count)],
            "categories": [{"id": label} for label in np.unique(scenes.labels).tolist() if label >= 0],
            # An id of 0 would mean "no match". The area only sorts objects into sizes, which are not reported here.
            "annotations": [x | {"id": number, "area": 1, "iscrowd": 0} for number, x in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(data_set(truths), data_set(results), kind)
        if overlaps is not None:
            evaluation.computeIoU = overlaps
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1]), float(evaluation.stats[0])
