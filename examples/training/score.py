"""Scores detections with pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np

import jax_ops as jo
from examples.training.scenes import Scenes


def average_precision(scenes: Scenes, found: jo.Detections) -> tuple[float, float]:
    """COCO's AP50, and its AP over the IoU thresholds from 0.5 to 0.95."""
    from pycocotools.coco import COCO  # here, so that the rest of the example runs without it
    from pycocotools.cocoeval import COCOeval

    def data_set(boxes: Any, labels: Any, scores: Any) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(scenes.labels))],
            "categories": [{"id": label} for label in np.unique(scenes.labels).tolist() if label >= 0],
            "annotations": _annotations(np.asarray(boxes), np.asarray(labels), np.asarray(scores)),
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        truth = data_set(scenes.boxes, scenes.labels, np.ones(scenes.labels.shape))
        evaluation = COCOeval(truth, data_set(found.boxes, found.labels, found.scores), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1]), float(evaluation.stats[0])


def _annotations(boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> list[dict[str, Any]]:
    annotations = []
    for number, (image, row) in enumerate(np.argwhere(labels >= 0).tolist(), 1):  # an id of 0 would mean "no match"
        x1, y1, x2, y2 = boxes[image, row].tolist()
        annotations.append(
            {
                "id": number,
                "image_id": image,
                "category_id": int(labels[image, row]),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "score": float(scores[image, row]),
                "iscrowd": 0,
            }
        )
    return annotations
