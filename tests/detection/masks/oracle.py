"""The mask ops in plain NumPy and float64, one mask at a time."""

import math

import numpy as np

from tests.sampling.roi_align import oracle as roi_oracle


def _tent(positions, cells):
    return np.maximum(1 - abs(positions[:, None] - np.arange(cells)), 0)


def _is_real(box):
    return np.isfinite(box).all() and box[2] > box[0] and box[3] > box[1]


def pasted_values(masks, boxes, image_size):
    values = np.zeros((len(boxes), *image_size))
    for out, mask, box in zip(values, np.asarray(masks, float), np.asarray(boxes, float), strict=True):
        if _is_real(box):
            down, across = (
                _tent((np.arange(pixels) + 0.5 - low) / (high - low) * cells - 0.5, cells)
                for pixels, cells, low, high in zip(image_size, mask.shape, box[1::-1], box[:1:-1], strict=True)
            )
            out[:] = down @ mask @ across.T
    return values


def assembled_logits(prototypes, coefficients, boxes, image_size):
    """Minus infinity outside the box."""
    logits = np.full((len(boxes), *image_size), -np.inf)
    y, x = (np.arange(pixels) + 0.5 for pixels in image_size)
    down, across = (
        _tent(np.clip(centres * cells / len(centres) - 0.5, 0, cells - 1), cells)
        for centres, cells in zip((y, x), prototypes.shape[:2], strict=True)
    )
    for out, mix, box in zip(logits, np.asarray(coefficients, float), np.asarray(boxes, float), strict=True):
        if _is_real(box):
            inside = np.outer((box[1] <= y) & (y < box[3]), (box[0] <= x) & (x < box[2]))
            out[inside] = (down @ (np.asarray(prototypes, float) @ mix) @ across.T)[inside]
    return logits


def crop_masks(masks, rois, matched, output_size, **options):
    return roi_oracle.roi_align((masks != 0)[..., None], rois, output_size, image_index=matched, **options)[..., 0]


def mask_iou(a, b):
    iou = np.zeros((len(a), len(b)), np.float32)
    for i, j in np.ndindex(iou.shape):
        if either := np.logical_or(a[i], b[j]).sum():
            iou[i, j] = np.float32(np.logical_and(a[i], b[j]).sum()) / np.float32(either)
    return iou


def box_of(mask, pixel_offset=False):
    rows, columns = np.nonzero(mask)
    if len(rows) == 0:
        return [0, 0, 0, 0]
    return [columns.min(), rows.min(), columns.max() + 1 - pixel_offset, rows.max() + 1 - pixel_offset]


def matrix_nms(iou, scores, labels, valid, decay, sigma):
    def f(q):
        return 1 - q if decay == "linear" else math.exp(-q * q / sigma)

    iou, result, worst = np.asarray(iou, float), np.zeros(len(scores)), {}
    for j in sorted((j for j in range(len(scores)) if valid[j] and not np.isnan(scores[j])), key=lambda j: -scores[j]):
        earlier = [i for i in worst if labels[i] == labels[j]]
        result[j] = scores[j] * min([1, *(f(iou[i, j]) / f(worst[i]) for i in earlier if f(worst[i]) > 0)])
        worst[j] = max([0, *(iou[i, j] for i in earlier)])
    return result
