"""The overlaps of rotated boxes in float64: a polygon clip, and ProbIoU from its covariance matrices."""

import math

import numpy as np


def corners(box, origin=(0, 0)):
    x, y, w, h, t = map(float, box)
    centre, turn = complex(x - origin[0], y - origin[1]), complex(math.cos(t), math.sin(t))
    return [centre + turn * complex(i * w / 2, j * h / 2) for i, j in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _cross(u, v):
    return (u.conjugate() * v).imag


def shared_area(a, b):
    """Cuts `b` with each side of `a`, and takes the area of what is left."""
    origin = float(a[0]), float(a[1])
    polygon = corners(b, origin)
    for start, end in _edges(corners(a, origin)):
        kept = []
        for p, q in _edges(polygon):
            depth_p, depth_q = _cross(end - start, p - start), _cross(end - start, q - start)
            kept += [p] * (depth_p >= 0)
            if (depth_p >= 0) != (depth_q >= 0):
                kept.append(p + (q - p) * depth_p / (depth_p - depth_q))
        polygon = kept
    return max(sum(_cross(p, q) for p, q in _edges(polygon)) / 2, 0)


def is_real(boxes):
    longest = 2.0**62 if boxes.dtype != np.float64 else 2.0**510
    return np.isfinite(boxes).all(-1) & ((boxes[..., 2:4] > 0) & (boxes[..., 2:4].astype(float) < longest)).all(-1)


def _probiou(a, b):
    def covariance(box):
        c, s = np.cos(box[..., 4]), np.sin(box[..., 4])
        axes = np.stack([np.stack([c, -s], -1), np.stack([s, c], -1)], -2) * box[..., None, 2:4]
        return axes @ axes.mT / 12

    mean, offset = (covariance(a) + covariance(b)) / 2, (a - b)[..., :2]
    adjugate = mean[..., ::-1, ::-1] * [[1, -1], [-1, 1]]
    determinant = np.linalg.det(mean)
    apart = np.einsum("...i,...ij,...j", offset, adjugate, offset) / determinant / 8
    distance = apart + np.log(determinant / (a[..., 2:4].prod(-1) * b[..., 2:4].prod(-1) / 144)) / 2
    return 1 - np.sqrt(1 - np.exp(-np.clip(distance, 1e-7, 100)))


@np.errstate(all="ignore")
def overlap(a, b, kind="iou"):
    """Boxes that broadcast against each other."""
    real = is_real(a) & is_real(b)
    a, b = np.broadcast_arrays(a.astype(float), b.astype(float))
    if kind == "probiou":
        return np.where(real, np.nan_to_num(_probiou(a, b)), 0)
    near = real & (2 * np.hypot(*(a - b).T[:2]) <= np.hypot(*a.T[2:4]) + np.hypot(*b.T[2:4])).T
    result = np.zeros(near.shape)
    for place in map(tuple, np.argwhere(near)):
        area_a, area_b = a[place][2:4].prod(), b[place][2:4].prod()
        shared = min(shared_area(a[place], b[place]), area_a, area_b)
        result[place] = shared / (area_a if kind == "ioa" else area_a + area_b - shared)
    return result
