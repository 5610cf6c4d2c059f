"""Overlaps, box coding and anchors in plain NumPy.

Each step rounds to the dtype of the boxes. `exp` and `log` are computed in float64 and rounded once.
"""

import math

import numpy as np

from tests.detection.boxes import rotated_oracle

MAX_LOG_SCALE = math.log(1000 / 16)


def _size(box, o):
    return box[..., 2] - box[..., 0] + o, box[..., 3] - box[..., 1] + o


def _term(top, bottom):
    return np.where(bottom == 0, 0, top / bottom)


@np.errstate(all="ignore")
def overlap(a, b, kind="iou", pixel_offset=False, alpha=None):
    """Boxes that broadcast against each other. `alpha` overrides CIoU's weight; kind "alpha" returns it."""
    if a.shape[-1] == 5:
        return rotated_oracle.overlap(a, b, kind).astype(a.dtype)
    o = a.dtype.type(pixel_offset)
    (wa, ha), (wb, hb) = _size(a, o), _size(b, o)
    iw = np.maximum(np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0]) + o, 0)
    ih = np.maximum(np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1]) + o, 0)
    union = (np.maximum(wa, 0) * np.maximum(ha, 0) + np.maximum(wb, 0) * np.maximum(hb, 0)) - iw * ih
    iou = np.where(iw * ih / union > 0, iw * ih / union, 0)
    if kind == "iou":
        return iou
    if kind == "ioa":
        return np.where((iw * ih / (wa * ha) > 0) & (wb * hb < np.inf), iw * ih / (wa * ha), 0)
    wc, hc = (
        np.ptp(np.broadcast_arrays(a[..., i], a[..., i + 2] + o, b[..., i], b[..., i + 2] + o), axis=0) for i in (0, 1)
    )
    if kind == "giou":
        return iou - _term(wc * hc - union, wc * hc)
    d2 = (a[..., 0] + wa / 2 - b[..., 0] - wb / 2) ** 2 + (a[..., 1] + ha / 2 - b[..., 1] - hb / 2) ** 2
    diou = iou - _term(d2, wc**2 + hc**2)
    if kind == "diou":
        return diou
    v = 4 / np.pi**2 * (np.arctan2(abs(wa), abs(ha)) - np.arctan2(abs(wb), abs(hb))) ** 2
    alpha = _term(v, 1 - iou + v) if alpha is None else alpha
    return alpha if kind == "alpha" else diou - alpha * v


def box_iou(a, b, **options):
    return overlap(a[..., :, None, :], b[..., None, :, :], **options)


def in_float64(function, x):
    return function(x.astype(float)).astype(x.dtype)


def round_half_away(x):
    return np.trunc(x) + np.sign(x) * (abs(x - np.trunc(x)) >= 0.5)


def centre_and_size(boxes, pixel_offset):
    size = boxes[..., 2:] - boxes[..., :2] + int(pixel_offset)
    return boxes[..., :2] + size / 2, size


@np.errstate(all="ignore")
def encode_boxes(boxes, anchors, *, weights=(1, 1, 1, 1), pixel_offset=False):
    k = np.array(weights, boxes.dtype)
    (centre, size), (origin, unit) = centre_and_size(boxes, pixel_offset), centre_and_size(anchors, pixel_offset)
    return np.concatenate([k[:2] * (centre - origin) / unit, k[2:] * in_float64(np.log, size / unit)], -1)


@np.errstate(all="ignore")
def decode_boxes(deltas, anchors, *, weights=(1, 1, 1, 1), max_log_scale=MAX_LOG_SCALE, pixel_offset=False):
    origin, unit = centre_and_size(anchors, pixel_offset)
    shift, growth = np.split(deltas / np.array(weights, deltas.dtype), 2, -1)
    if max_log_scale is not None:
        limit = deltas.dtype.type(max_log_scale)
        growth = np.where(growth > limit, limit, growth)
    centre, size = shift * unit + origin, in_float64(np.exp, growth) * unit
    return np.concatenate([centre - size / 2, centre + size / 2 - int(pixel_offset)], -1)


def clip_boxes(boxes, image_size, *, pixel_offset=False):
    height, width = np.array(image_size, boxes.dtype) - int(pixel_offset)
    limit = np.array([width, height, width, height])
    boxes = np.where(boxes > limit, limit, boxes)
    return np.where(boxes < 0, 0, boxes)


def generate_anchors(feature_size, stride, sizes, aspect_ratios, *, offset=0.0, pixel_offset=False):
    (sy, sx), anchors = np.broadcast_to(stride, 2), []
    for i, j in np.ndindex(*feature_size):
        cx, cy = j * sx + offset * (sx - pixel_offset), i * sy + offset * (sy - pixel_offset)
        for r in aspect_ratios:
            for s in sizes:
                if pixel_offset:
                    bw = round_half_away(math.sqrt(sx * sy / r))
                    ex, ey = (bw * s / sx - 1) / 2, (round_half_away(bw * r) * s / sy - 1) / 2
                else:
                    ex, ey = np.rint(s / math.sqrt(r) / 2), np.rint(s * math.sqrt(r) / 2)
                anchors.append([cx - ex, cy - ey, cx + ex, cy + ey])
    return np.array(anchors, np.float32).reshape(-1, 4)
