"""Region pooling in plain NumPy and float64, one sample at a time."""

import math

import numpy as np


def _points(low, high, bins, size, sampling_ratio, aligned):
    """For each bin, its points on the map as (pixel, next pixel, fraction); and the points a bin has in all."""
    start = low - 0.5 * aligned
    length = high - low if aligned else max(high - low, 1)
    n = sampling_ratio if sampling_ratio > 0 else math.ceil(length / bins)
    result = []
    for q in range(bins):
        x = start + (q + (np.arange(max(n, 0)) + 0.5) / max(n, 1)) * length / bins
        x = np.clip(x[(x >= -1) & (x <= size)], 0, size - 1)
        result.append([(int(v), min(int(v) + 1, size - 1), v - int(v)) for v in x])
    return result, n


def _taps(shape, rois, output_size, spatial_scale=1.0, sampling_ratio=0, aligned=True, image_index=None):
    """Yields (bin, pixel, weight) for the four corners of every sample."""
    images, height, width, _ = shape
    for r, roi in enumerate(np.asarray(rois, float) * float(spatial_scale)):
        image = 0 if image_index is None else int(image_index[r])
        if not (np.abs(roi) <= 2**20).all() or not 0 <= image < images:
            continue
        rows, ny = _points(roi[1], roi[3], output_size[0], height, sampling_ratio, aligned)
        columns, nx = _points(roi[0], roi[2], output_size[1], width, sampling_ratio, aligned)
        for p, q in np.ndindex(*output_size):
            for i0, i1, fy in rows[p]:
                for j0, j1, fx in columns[q]:
                    for i, wy in ((i0, 1 - fy), (i1, fy)):
                        for j, wx in ((j0, 1 - fx), (j1, fx)):
                            yield (r, p, q), (image, i, j), wy * wx / (ny * nx)


def roi_align(features, rois, output_size, **options):
    """Features are `[H, W, C]`, or `[B, H, W, C]` with `image_index`."""
    features = np.asarray(features, float).reshape(-1, *features.shape[-3:])
    pooled = np.zeros((len(rois), *output_size, features.shape[-1]))
    for place, pixel, weight in _taps(features.shape, rois, output_size, **options):
        pooled[place] += weight * features[pixel]
    return pooled


def features_gradient(shape, cotangent, rois, **options):
    cotangent, gradient = np.asarray(cotangent, float), np.zeros(shape).reshape(-1, *shape[-3:])
    for place, pixel, weight in _taps(gradient.shape, rois, cotangent.shape[1:3], **options):
        gradient[pixel] += weight * cotangent[place]
    return gradient.reshape(shape)


def rois_gradient(features, cotangent, rois, **options):
    """Forward differences, which are exact between the kinks of a piecewise linear function."""
    cotangent, rois, step = np.asarray(cotangent, float), np.asarray(rois, float), 2.0**-24

    def each_roi(moved):
        return (roi_align(features, moved, cotangent.shape[1:3], **options) * cotangent).sum((1, 2, 3))

    base = each_roi(rois)
    return np.stack([(each_roi(rois + step * unit) - base) / step for unit in np.eye(4)], -1)
