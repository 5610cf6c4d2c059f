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


def _rotated_taps(height, width, roi, angle, output_size, sampling_ratio, aligned):
    """Yields (bin, pixel, weight) for one roi."""
    cx, cy, *sides = roi
    w, h = sides if aligned else np.maximum(sides, 1)
    ny, nx = (sampling_ratio or max(math.ceil(side / bins), 0) for side, bins in zip((h, w), output_size, strict=True))
    p, q = np.indices((ny * output_size[0], nx * output_size[1]))
    local = w * ((q + 0.5) / p.shape[1] - 0.5) + 1j * h * ((p + 0.5) / p.shape[0] - 0.5)
    at = complex(cx, cy) - (0.5 + 0.5j) * aligned + local * np.exp(1j * angle)
    on_map = (at.real >= -1) & (at.real <= width) & (at.imag >= -1) & (at.imag <= height)
    for row, column, point in zip(p[on_map] // max(ny, 1), q[on_map] // max(nx, 1), at[on_map], strict=True):
        (fy, i0), (fx, j0) = math.modf(np.clip(point.imag, 0, height - 1)), math.modf(np.clip(point.real, 0, width - 1))
        for i, wy in ((int(i0), 1 - fy), (min(int(i0) + 1, height - 1), fy)):
            for j, wx in ((int(j0), 1 - fx), (min(int(j0) + 1, width - 1), fx)):
                yield (row, column), (i, j), wy * wx / (ny * nx)


def _taps(shape, rois, output_size, spatial_scale=1.0, sampling_ratio=0, aligned=True, image_index=None, rotated=False):
    """Yields (bin, pixel, weight) for the four corners of every sample."""
    images, height, width, _ = shape
    for r, roi in enumerate(np.asarray(rois, float)[:, :4] * float(spatial_scale)):
        image = 0 if image_index is None else int(image_index[r])
        if not (np.abs(roi) <= 2**20).all() or not 0 <= image < images:
            continue
        if rotated:
            taps = _rotated_taps(height, width, roi, float(rois[r, 4]), output_size, sampling_ratio, aligned)
            yield from (((r, *place), (image, *pixel), weight) for place, pixel, weight in taps)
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
    return np.stack([(each_roi(rois + step * unit) - base) / step for unit in np.eye(rois.shape[1])], -1)
