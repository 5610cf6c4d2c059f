"""Matching and sampling for one image, in plain NumPy. Box arithmetic rounds to the working type at each step."""

import math

import numpy as np

from tests.detection.boxes.oracle import encode_boxes, overlap


def _promoted(*arrays):
    real = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    return [x.astype(real) for x in arrays]


def _rows(mask, n):
    return np.arange(n) if mask is None else np.flatnonzero(mask)


@np.errstate(all="ignore")
def match_boxes(
    boxes,
    gt_boxes,
    *,
    valid=None,
    gt_valid=None,
    positive_iou=0.5,
    negative_iou=0.4,
    keep_best=True,
    pixel_offset=False,
):
    boxes, gt_boxes = _promoted(boxes, gt_boxes)
    real, rows, objects = boxes.dtype.type, _rows(valid, len(boxes)), _rows(gt_valid, len(gt_boxes))
    anchors = np.asfortranarray(boxes[rows])
    iou, arg, best = np.zeros(len(rows), real), np.full(len(rows), -1), np.zeros(len(rows), bool)
    for g in objects:
        q = overlap(anchors, gt_boxes[g], pixel_offset=pixel_offset)
        better = (q > iou) | (arg < 0)
        iou[better], arg[better] = q[better], g
        if keep_best:
            best |= (q > 0) & (q.max(initial=0) - q < real(1e-5))
    rules = [arg < 0, (iou >= real(positive_iou)) | best, iou < real(negative_iou)]
    status = np.select(rules, [0, 1, 0], -1)

    def everywhere(x, fill, dtype):
        result = np.full(len(boxes), fill, dtype)
        result[rows] = x
        return result

    return {
        "status": everywhere(status, -1, np.int32),
        "matched": everywhere(np.where(status == 1, arg, -1), -1, np.int32),
        "iou": everywhere(iou, 0, real),
    }


def sample_matches(status, matched, *, num_samples=512, positive_fraction=0.25, drawn=None):
    """Takes the lowest indices, or prefers those in `drawn`. Any legal draw therefore comes back as it is, in the right
    order and with the right fields, and any other does not."""

    def take(wanted, limit):
        pool = np.flatnonzero(status == wanted)
        if drawn is not None:
            pool = pool[np.argsort(~np.isin(pool, drawn), stable=True)]
        return sorted(pool[:limit].tolist())

    positives = take(1, math.floor(np.float32(positive_fraction) * np.float32(num_samples)))
    negatives = take(0, num_samples - len(positives))

    def padded(values):
        return np.array([*values, *[-1] * (num_samples - len(values))], np.int32)

    return {
        "indices": padded(positives + negatives),
        "status": padded([1] * len(positives) + [0] * len(negatives)),
        "matched": padded(matched[positives]),
        "count": np.int32(len(positives) + len(negatives)),
    }


@np.errstate(all="ignore")
def inside(anchors, image_size, threshold, pixel_offset=False):
    if threshold is None:
        return np.ones(len(anchors), bool)
    t = anchors.dtype.type(threshold)
    far = np.array(image_size, anchors.dtype)[::-1] + t
    within = anchors[:, 2:] < far if pixel_offset else anchors[:, 2:] <= far
    return ((anchors[:, :2] >= -t) & within).all(-1)


def rpn_target_assign(
    anchors,
    gt_boxes,
    image_size,
    *,
    gt_valid=None,
    is_crowd=None,
    num_samples=256,
    positive_fraction=0.5,
    positive_iou=0.7,
    negative_iou=0.3,
    straddle_threshold=None,
    weights=(1, 1, 1, 1),
    pixel_offset=False,
    drawn=None,
):
    anchors, gt_boxes = _promoted(anchors, gt_boxes)
    real_objects = np.ones(len(gt_boxes), bool) if gt_valid is None else gt_valid
    matches = match_boxes(
        anchors,
        gt_boxes,
        valid=inside(anchors, image_size, straddle_threshold, pixel_offset),
        gt_valid=real_objects if is_crowd is None else real_objects & ~is_crowd,
        positive_iou=positive_iou,
        negative_iou=negative_iou,
        pixel_offset=pixel_offset,
    )
    samples = sample_matches(
        matches["status"], matches["matched"], num_samples=num_samples, positive_fraction=positive_fraction, drawn=drawn
    )
    targets, positive = np.zeros((num_samples, 4), anchors.dtype), samples["status"] == 1
    pairs = gt_boxes[samples["matched"][positive]], anchors[samples["indices"][positive]]
    targets[positive] = encode_boxes(*pairs, weights=weights, pixel_offset=pixel_offset)
    return samples | {"box_targets": targets}
