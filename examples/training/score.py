"""Scores detections with pycocotools."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np

import jax_ops as jo
from examples.training.scenes import Scenes

Describe = Callable[[int, np.ndarray], list[dict[str, Any]]]  # the shapes in some rows of an image, as COCO has them


def average_precision(scenes: Scenes, found: jo.Detections) -> tuple[float, float]:
    """COCO's AP50, and its AP over the IoU thresholds from 0.5 to 0.95. The boxes may be rotated."""
    if found.boxes.shape[-1] == 5:  # pycocotools has no such overlap
        return _evaluate(
            scenes, found, "bbox", overlaps=np.asarray(jo.box_iou(found.boxes, scenes.boxes, rotated=True))
        )

    def describe(boxes: Any) -> Describe:
        boxes = np.asarray(jo.convert_boxes(boxes, "xyxy", "xywh"))
        return lambda image, rows: [{"bbox": box} for box in boxes[image, rows].tolist()]

    return _evaluate(scenes, found, "bbox", describe(scenes.boxes), describe(found.boxes))


def mask_average_precision(scenes: Scenes, found: jo.Detections, masks: np.ndarray) -> tuple[float, float]:
    """The same for masks `[B, K, h, w]` of probabilities, each of which spans its box."""
    from pycocotools.mask import encode

    def describe(bitmaps_of: Callable[[int], Any]) -> Describe:
        def encoded(image: int, rows: np.ndarray) -> list[dict[str, Any]]:
            bitmaps = np.asarray(bitmaps_of(image))[rows].transpose(1, 2, 0)
            return [{"segmentation": runs} for runs in encode(np.asfortranarray(bitmaps, np.uint8))]

        return encoded

    def pasted(image: int) -> Any:
        return jo.paste_masks(masks[image], found.boxes[image], scenes.images.shape[1:3])

    return _evaluate(scenes, found, "segm", describe(lambda image: scenes.masks[image]), describe(pasted))


def _evaluate(
    scenes: Scenes,
    found: jo.Detections,
    kind: str,
    of_truths: Describe | None = None,
    of_found: Describe | None = None,
    overlaps: np.ndarray | None = None,
) -> tuple[float, float]:
    """`overlaps`, `[B, K, G]`, take the place of the shapes."""
    from pycocotools.coco import COCO  # here, so that the rest of the example runs without it
    from pycocotools.cocoeval import COCOeval

    def data_set(labels: Any, scores: Any, describe: Describe | None) -> COCO:
        coco, (count, height, width, _) = COCO(), scenes.images.shape
        coco.dataset = {
            "images": [{"id": image, "height": height, "width": width} for image in range(count)],
            "categories": [{"id": label} for label in np.unique(scenes.labels).tolist() if label >= 0],
            "annotations": _annotations(np.asarray(labels), np.asarray(scores), describe),
        }
        coco.createIndex()
        return coco

    def given_overlaps(image: int, label: int) -> np.ndarray:
        """The detections come best first, as pycocotools sorts them."""
        return overlaps[image][np.ix_(found.labels[image] == label, scenes.labels[image] == label)]

    with contextlib.redirect_stdout(io.StringIO()):
        truth = data_set(scenes.labels, np.ones(scenes.labels.shape), of_truths)
        evaluation = COCOeval(truth, data_set(found.labels, found.scores, of_found), kind)
        if overlaps is not None:
            evaluation.computeIoU = given_overlaps
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1]), float(evaluation.stats[0])


def _annotations(labels: np.ndarray, scores: np.ndarray, describe: Describe | None) -> list[dict[str, Any]]:
    annotations: list[dict[str, Any]] = []
    for image in range(len(labels)):
        rows = np.flatnonzero(labels[image] >= 0)
        for row, shape in zip(rows, describe(image, rows) if describe else [{}] * len(rows), strict=True):
            number = len(annotations) + 1  # an id of 0 would mean "no match"
            facts = {"category_id": int(labels[image, row]), "score": float(scores[image, row])}
            # The area only sorts objects into sizes, which are not reported here.
            annotations.append({"id": number, "image_id": image, "area": 1, "iscrowd": 0} | facts | shape)
    return annotations
