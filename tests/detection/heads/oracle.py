"""Detection outputs for one image, in plain NumPy.

Each step rounds to the working type. `exp`, `log` and the sigmoid are computed in float64 and rounded once.
"""

from collections import Counter

import numpy as np

from tests.detection.boxes.oracle import centre_and_size, clip_boxes, decode_boxes, in_float64, overlap, round_half_away


def _working_type(*arrays):
    return np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32


def rank(scores, threshold=None, from_logits=False):
    """The flat indices of the scores that pass, best first."""
    scores = scores.ravel()
    if threshold is None:
        passing = np.flatnonzero(~np.isnan(scores))
    else:
        t = scores.dtype.type(threshold)
        if from_logits:
            t = np.clip(t, 0, 1)
            t = in_float64(np.log, t / (1 - t))
        passing = np.flatnonzero(scores > t)
    return passing[np.argsort(-scores[passing], stable=True)]


def _greedy(boxes, groups, iou_threshold, eta, max_output, pixel_offset, classes=None, most=None):
    """As the oracle of `nms` on ranked boxes, but with one array operation for each kept box, not each candidate."""
    if iou_threshold == np.inf and eta == 1 and most is None:
        return list(range(len(boxes)))[:max_output]
    real, kept, thresholds = boxes.dtype.type, [], {}
    worst = np.full(len(boxes), -np.inf, real)  # the largest IoU with a kept box of the same group
    start = real(iou_threshold)
    for i, group in enumerate(groups.tolist()):
        if len(kept) == max_output:
            break
        t = thresholds.get(group, start)
        if not worst[i] > t and (most is None or (classes[kept] == classes[i]).sum() < most):
            kept.append(i)
            rivals = i + np.flatnonzero(groups[i:] == group)
            worst[rivals] = np.maximum(worst[rivals], overlap(boxes[rivals], boxes[i], pixel_offset=pixel_offset))
            if real(eta) < 1 and t > 0.5:
                thresholds[group] = t * real(eta)
    return kept


def _detections(boxes, scores, labels, indices, kept, max_output, from_logits=False):
    def padded(x, fill):
        return np.concatenate([x, np.full((max_output - len(kept), *x.shape[1:]), fill, x.dtype)])

    scores = in_float64(lambda x: 1 / (1 + np.exp(-x)), scores[kept]) if from_logits else scores[kept]
    return {
        "boxes": padded(boxes[kept], 0),
        "scores": padded(scores, 0),
        "labels": padded(labels[kept].astype(np.int32), -1),
        "indices": padded(indices[kept].astype(np.int32), -1),
        "count": np.int32(len(kept)),
    }


def _first_of_each(keys, limit):
    seen, mask = Counter(), []
    for key in keys.tolist():
        seen[key] += 1
        mask.append(seen[key] <= limit)
    return np.array(mask, bool)


@np.errstate(all="ignore")
def multiclass_nms(
    boxes,
    scores,
    iou_threshold,
    *,
    max_output=100,
    max_output_per_class=None,
    score_threshold=0.05,
    pre_nms_top_k=None,
    pre_nms_top_k_per_class=None,
    valid=None,
    min_size=None,
    rotated=False,
    background_class=None,
    best_class_only=False,
    class_agnostic=False,
    from_logits=False,
    eta=1.0,
    pixel_offset=False,
):
    real, classes = _working_type(boxes, scores), scores.shape[1]
    boxes, scores = boxes.astype(real), scores.astype(real)
    pairs = rank(scores, score_threshold, from_logits)  # a box's best pair passes if any of its pairs does
    if valid is not None:
        pairs = pairs[valid[pairs // classes]]
    if min_size is not None:
        sides = boxes[..., 2:4] if rotated else boxes[..., 2:] - boxes[..., :2] + real(pixel_offset)
        pairs = pairs[(sides >= real(min_size)).all(-1).ravel()[pairs if boxes.ndim == 3 else pairs // classes]]
    if background_class is not None:
        pairs = pairs[pairs % classes != background_class]
    if best_class_only:
        pairs = pairs[_first_of_each(pairs // classes, 1)]
    if pre_nms_top_k_per_class is not None:
        pairs = pairs[_first_of_each(pairs % classes, pre_nms_top_k_per_class)]
    n, c = np.divmod(pairs[:pre_nms_top_k], classes)
    boxes = boxes[n, c] if boxes.ndim == 3 else boxes[n]
    kept = _greedy(
        boxes, 0 * c if class_agnostic else c, iou_threshold, eta, max_output, pixel_offset, c, max_output_per_class
    )
    return _detections(boxes, scores[n, c], c, n, kept, max_output, from_logits)


def _best_of_levels(deltas, scores, anchors, top_k, thresholds=None, from_logits=False, **coding):
    """Decoded boxes, scores, classes, box indices and levels, in rank order."""
    real, rows, first = _working_type(*deltas, *scores, *anchors), [], 0
    for level, arrays in enumerate(zip(deltas, scores, anchors, strict=True)):
        d, s, a = (x.astype(real) for x in arrays)
        threshold = None if thresholds is None else np.broadcast_to(thresholds, len(scores))[level]
        n, c = np.divmod(rank(s, threshold, from_logits)[:top_k], s.shape[1])
        rows.append((decode_boxes(d[n], a[n], **coding), s[n, c], c, first + n, np.full(len(n), level)))
        first += len(s)
    columns = [np.concatenate(column) for column in zip(*rows, strict=True)]
    order = rank(columns[1])  # equal scores are in order of index already
    return [column[order] for column in columns]


@np.errstate(all="ignore")
def retinanet_detection_output(
    deltas,
    scores,
    anchors,
    image_size,
    *,
    image_scale=1.0,
    score_threshold=0.05,
    pre_nms_top_k=1000,
    max_output=100,
    iou_threshold=0.5,
    eta=1.0,
    from_logits=False,
    pixel_offset=False,
    **coding,
):
    boxes, scores, labels, indices, _ = _best_of_levels(
        deltas, scores, anchors, pre_nms_top_k, score_threshold, from_logits, pixel_offset=pixel_offset, **coding
    )
    scale = boxes.dtype.type(image_scale)
    boxes = clip_boxes(
        boxes / scale, round_half_away(np.array(image_size, boxes.dtype) / scale), pixel_offset=pixel_offset
    )
    kept = _greedy(boxes, labels, iou_threshold, eta, max_output, pixel_offset)
    return _detections(boxes, scores, labels, indices, kept, max_output, from_logits)


@np.errstate(all="ignore")
def generate_proposals(
    deltas,
    scores,
    anchors,
    image_size,
    *,
    pre_nms_top_k=2000,
    max_output=1000,
    iou_threshold=0.7,
    min_size=1e-3,
    eta=1.0,
    weights=(1, 1, 1, 1),
    pixel_offset=False,
):
    boxes, *columns = _best_of_levels(
        deltas, [s[:, None] for s in scores], anchors, pre_nms_top_k, weights=weights, pixel_offset=pixel_offset
    )
    boxes = clip_boxes(boxes, image_size, pixel_offset=pixel_offset)
    large = (centre_and_size(boxes, pixel_offset)[1] >= boxes.dtype.type(min_size)).all(-1)
    boxes, scores, labels, indices, levels = (x[large] for x in (boxes, *columns))
    kept = _greedy(boxes, levels, iou_threshold, eta, max_output, pixel_offset)
    return _detections(boxes, scores, labels, indices, kept, max_output)
