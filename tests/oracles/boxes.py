"""Box arithmetic and suppression in plain NumPy, in the dtype of the boxes."""

import numpy as np


def _size(box, o):
    return box[..., 2] - box[..., 0] + o, box[..., 3] - box[..., 1] + o


def _term(top, bottom):
    return np.where(bottom == 0, 0, top / bottom)


@np.errstate(all="ignore")
def overlap(a, b, kind="iou", pixel_offset=False, alpha=None):
    """Boxes that broadcast against each other. `alpha` overrides CIoU's weight; kind "alpha" returns it."""
    o = a.dtype.type(pixel_offset)
    (wa, ha), (wb, hb) = _size(a, o), _size(b, o)
    iw = np.maximum(np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0]) + o, 0)
    ih = np.maximum(np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1]) + o, 0)
    union = (wa * ha + wb * hb) - iw * ih
    iou = np.where(iw * ih / union > 0, iw * ih / union, 0)
    if kind == "iou":
        return iou
    wc = np.maximum(a[..., 2], b[..., 2]) - np.minimum(a[..., 0], b[..., 0]) + o
    hc = np.maximum(a[..., 3], b[..., 3]) - np.minimum(a[..., 1], b[..., 1]) + o
    if kind == "giou":
        return iou - _term(wc * hc - union, wc * hc)
    d2 = (a[..., 0] + wa / 2 - b[..., 0] - wb / 2) ** 2 + (a[..., 1] + ha / 2 - b[..., 1] - hb / 2) ** 2
    diou = iou - _term(d2, wc**2 + hc**2)
    if kind == "diou":
        return diou
    v = 4 / np.pi**2 * (np.arctan2(wa, ha) - np.arctan2(wb, hb)) ** 2
    alpha = _term(v, 1 - iou + v) if alpha is None else alpha
    return alpha if kind == "alpha" else diou - alpha * v


def box_iou(a, b, **options):
    return overlap(a[..., :, None, :], b[..., None, :, :], **options)


@np.errstate(invalid="ignore")
def nms(
    boxes,
    scores,
    threshold,
    *,
    max_output=None,
    labels=None,
    score_threshold=None,
    valid=None,
    eta=1.0,
    pixel_offset=False,
):
    """The padded indices, as a list."""
    real, n = boxes.dtype.type, len(boxes)
    size = n if max_output is None else max_output
    takes_part = ~np.isnan(scores) if score_threshold is None else scores > real(score_threshold)
    if valid is not None:
        takes_part &= valid
    kept, rivals, thresholds = [], {}, {}
    for i in sorted(np.flatnonzero(takes_part).tolist(), key=lambda i: (-scores[i], i)):
        if len(kept) == size:
            break
        label = 0 if labels is None else int(labels[i])
        t, others = thresholds.setdefault(label, real(threshold)), rivals.get(label, boxes[:0])
        if not (overlap(boxes[i], others, pixel_offset=pixel_offset) > t).any():
            kept.append(i)
            rivals[label] = np.vstack([others, boxes[i]])
            if eta < 1 and t > 0.5:
                thresholds[label] = t * real(eta)
    return kept + [-1] * (size - len(kept))
