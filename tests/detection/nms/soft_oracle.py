"""Soft NMS for one image, as its paper has it. Each step rounds to the dtype of the boxes, and `exp` rounds once."""

import numpy as np

from tests.detection.boxes.oracle import in_float64, overlap


@np.errstate(all="ignore")
def soft_nms(
    boxes,
    scores,
    *,
    max_output=None,
    decay="gaussian",
    sigma=0.5,
    iou_threshold=0.0,
    score_threshold=1e-3,
    labels=None,
    valid=None,
    pixel_offset=False,
):
    number, n = boxes.dtype.type, len(boxes)
    size, tiny = n if max_output is None else max_output, np.finfo(number).tiny
    labels = np.zeros(n, np.int32) if labels is None else labels
    scores, left, kept = scores.copy(), np.ones(n, bool) if valid is None else valid.copy(), []
    while len(kept) < size:
        left &= (scores > number(score_threshold)) & (scores >= tiny)
        if not left.any():
            break
        best = np.flatnonzero(left)[scores[left].argmax()]
        kept.append(best)
        left[best] = False
        iou = overlap(boxes[best], boxes, pixel_offset=pixel_offset)
        if decay == "linear":
            factor = 1 - iou
        else:
            factor = in_float64(np.exp, -(iou * iou) / number(sigma)) if sigma > 0 else np.zeros_like(iou)
        hit = left & (labels == labels[best]) & (iou > number(iou_threshold))
        scores[hit] *= np.where(factor >= tiny, factor, 0)[hit]

    def padded(x, fill):
        return np.concatenate([x[kept], np.full((size - len(kept), *x.shape[1:]), fill, x.dtype)])

    return {
        "boxes": padded(boxes, 0),
        "scores": padded(scores, 0),
        "labels": padded(np.int32(labels), -1),
        "indices": padded(np.arange(n, dtype=np.int32), -1),
        "count": np.int32(len(kept)),
    }
