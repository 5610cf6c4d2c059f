"""Perspective transforms in plain NumPy and float64, one quad at a time.

Every decision looks only at real parts, so a tiny imaginary step in a corner gives its derivative to full precision.
"""

import math

import numpy as np


def _cross(u, v):
    return u[0] * v[1] - u[1] * v[0]


def _is_void(p):
    if not (np.abs(p) <= 2**20).all():
        return True
    bends = np.array([_cross(p[n - 1] - p[n - 2], p[n] - p[n - 1]) for n in range(4)])
    return not ((bends > 0).all() or (bends < 0).all())


def _columns(sides, h, w, keep_aspect):
    top, right, bottom, left = sides
    nw = math.floor(float((top + bottom) * (max(h, 2) - 1) / (right + left)) + 0.5) + 1 if keep_aspect else w
    return max(min(nw, w), 2)


def _matrix(p, nh, nw):
    e, f, s = p[1] - p[2], p[3] - p[2], p[0] - p[1] + p[2] - p[3]
    a, b = _cross(s, f) / _cross(e, f), _cross(e, s) / _cross(e, f)
    across, down = np.append(p[1] - p[0] + a * p[1], a), np.append(p[3] - p[0] + b * p[3], b)
    return np.stack([across / (nw - 1), down / (nh - 1), np.append(p[0], 1)], -1)


def float32_matrices(quads, output_size):
    """The one oracle that rounds as the kernels must: to float32, at each step. No quad may be void."""
    (h, w), matrices = output_size, []
    for p in quads:
        sides = np.sqrt(((p - np.roll(p, -1, 0)) ** 2).sum(1))
        matrices.append(_matrix(p, h, _columns(sides, h, w, keep_aspect=True)))
    return np.array(matrices, np.float32)


def _neighbours(x, size):
    x = np.where(x.real < 0, 0, np.where(x.real > size - 1, size - 1, x))
    low = np.floor(x.real).astype(int)
    return (low, 1 - (x - low)), (np.minimum(low + 1, size - 1), x - low)


def _transforms(shape, quads, output_size, spatial_scale=1.0, keep_aspect=True, image_index=None):
    """Yields (row, matrix, mask, taps) for each quad that is not void. A tap is (pixels, weights) for the mask."""
    (images, height, width, _), (h, w) = shape, output_size
    with np.errstate(invalid="ignore"):
        scaled = quads.astype(np.result_type(quads.dtype, float)) * float(spatial_scale)
    for r, p in enumerate(scaled):
        image = 0 if image_index is None else int(image_index[r])
        if _is_void(p.real) or not 0 <= image < images:
            continue
        sides = [math.dist(p[n].real, p[(n + 1) % 4].real) for n in range(4)]
        nw = _columns(sides, h, w, keep_aspect)
        matrix = _matrix(p, max(h, 2), nw)
        row, column = np.indices((h, w))
        points = np.stack([column, row, np.ones((h, w))], -1) @ matrix.T
        with np.errstate(all="ignore"):
            x, y = points[..., 0] / points[..., 2], points[..., 1] / points[..., 2]
        mask = (column < nw) & (x.real > -0.5) & (x.real < width - 0.5) & (y.real > -0.5) & (y.real < height - 0.5)
        rows, columns = _neighbours(y[mask], height), _neighbours(x[mask], width)
        yield r, matrix, mask, [((image, i, j), (wy * wx)[:, None]) for i, wy in rows for j, wx in columns]


def roi_perspective_transform(features, quads, output_size, **options):
    """Features are `[H, W, C]`, or `[B, H, W, C]` with `image_index`."""
    features, number = np.array(features, float, ndmin=4), np.result_type(quads.dtype, float)
    values = np.zeros((len(quads), *output_size, features.shape[-1]), number)
    masks, matrices = np.zeros(values.shape[:3], bool), np.zeros((len(quads), 3, 3), number)
    for r, matrix, mask, taps in _transforms(features.shape, quads, output_size, **options):
        values[r, mask] = sum(weights * features[pixels] for pixels, weights in taps)
        masks[r], matrices[r] = mask, matrix
    return {"values": values, "mask": masks, "matrix": matrices}


def features_gradient(shape, cotangent, quads, **options):
    cotangent, gradient = np.asarray(cotangent, float), np.array(np.zeros(shape), ndmin=4)
    for r, _, mask, taps in _transforms(gradient.shape, quads, cotangent.shape[1:3], **options):
        for pixels, weights in taps:
            np.add.at(gradient, pixels, weights * cotangent[r, mask])
    return gradient.reshape(shape)


def quads_gradient(features, cotangent, matrix_cotangent, quads, **options):
    cotangent, step = np.asarray(cotangent, float), 1e-30

    def each_quad(unit):
        moved = roi_perspective_transform(features, quads + 1j * step * unit, cotangent.shape[1:3], **options)
        through_values = np.where(moved["mask"][..., None], moved["values"].imag * cotangent, 0).sum((1, 2, 3))
        return (through_values + (moved["matrix"].imag * matrix_cotangent).sum((1, 2))) / step

    return np.stack([each_quad(unit.reshape(4, 2)) for unit in np.eye(8)], -1).reshape(quads.shape)
