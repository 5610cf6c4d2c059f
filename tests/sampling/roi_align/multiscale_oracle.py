"""Pooling from a feature pyramid: `oracle.py` on each level, with the rois that belong there."""

import math

import numpy as np

from tests.sampling.roi_align import oracle as roi


def level_of(box, spatial_scales, canonical_size=224, canonical_level=4):
    x1, y1, x2, y2 = map(float, box if len(box) == 4 else (0, 0, *box[2:4]))
    area = (x2 - x1) * (y2 - y1)
    if not area > 0:
        return 0
    k = np.floor(canonical_level + math.log2(math.sqrt(area) / canonical_size) + 1e-6)
    finest = math.floor(0.5 - math.log2(spatial_scales[0]))
    return int(min(max(k - finest, 0), len(spatial_scales) - 1))


def _levels(rois, *, spatial_scales, canonical_size=224, canonical_level=4, image_index=None, **options):
    """Yields each level's rows, and the options for them."""
    levels = np.array([level_of(box, spatial_scales, canonical_size, canonical_level) for box in rois])
    for level, scale in enumerate(spatial_scales):
        rows = np.flatnonzero(levels == level)
        index = None if image_index is None else np.asarray(image_index)[rows]
        yield rows, options | {"spatial_scale": scale, "image_index": index}


def multiscale_roi_align(features, rois, output_size, **options):
    pooled = np.zeros((len(rois), *output_size, features[0].shape[-1]))
    for level, (rows, own) in zip(features, _levels(rois, **options), strict=True):
        if level.size:
            pooled[rows] = roi.roi_align(level, rois[rows], output_size, **own)
    return pooled


def features_gradients(features, cotangent, rois, **options):
    return [
        roi.features_gradient(level.shape, cotangent[rows], rois[rows], **own) if level.size else np.zeros(level.shape)
        for level, (rows, own) in zip(features, _levels(rois, **options), strict=True)
    ]


def rois_gradient(features, cotangent, rois, **options):
    gradient = np.zeros(rois.shape)
    for level, (rows, own) in zip(features, _levels(rois, **options), strict=True):
        if level.size:
            gradient[rows] = roi.rois_gradient(level, cotangent[rows], rois[rows], **own)
    return gradient
