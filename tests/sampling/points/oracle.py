"""The point ops in float64, one point and one tap at a time. Each returns its result and its gradients."""

import math

import numpy as np


def _to_pixels(u, size, coordinates, align_corners):
    """The position, and its derivative."""
    if coordinates == "pixel":
        return u, 1
    u, rate = (2 * u - 1, 2) if coordinates == "unit" else (u, 1)
    if align_corners:
        return (u + 1) / 2 * (size - 1), rate * (size - 1) / 2
    return ((u + 1) * size - 1) / 2, rate * size / 2


def _padded(x, size, padding, align_corners):
    """The position, and its derivative."""
    sign = 1
    if padding == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        if span == 0:
            return 0, 0
        flips, rest = divmod(abs(x - low), span)
        sign = math.copysign(1, x - low) * (-1) ** flips
        x = low + (span - rest if flips % 2 else rest)
    if padding != "zeros" and not 0 < x < size - 1:
        return min(max(x, 0), size - 1), 0
    return x, sign


def _cubic(t):
    """The weight at a distance, and its derivative."""
    if t <= 1:
        return (1.25 * t - 2.25) * t * t + 1, (3.75 * t - 4.5) * t
    return ((-0.75 * t + 3.75) * t - 6) * t + 3, (-2.25 * t + 7.5) * t - 6


def axis_taps(u, size, mode="bilinear", padding="zeros", align_corners=False, coordinates="signed"):
    """The pixel, weight and slope of each tap that is on the map."""
    if math.isnan(u) or size == 0:
        return []
    u = min(max(float(u), -1e12), 1e12)
    if mode == "discrete":
        return [(min(max(int(u * size + 0.5), 0), size - 1), 1, 0)]
    x, rate = _to_pixels(u, size, coordinates, align_corners)
    if padding == "reflection" and abs(x) > 2**20:
        return []
    if mode == "bicubic":
        taps = []
        for j in range(math.floor(x) - 1, math.floor(x) + 3):
            weight, slope = _cubic(abs(x - j))
            taps.append((_padded(j, size, padding, align_corners)[0], weight, rate * (slope if j <= x else -slope)))
    else:
        x, sign = _padded(x, size, padding, align_corners)
        j, rate = math.floor(x), rate * sign
        taps = [(round(x), 1, 0)] if mode == "nearest" else [(j, 1 - (x - j), -rate), (j + 1, x - j, rate)]
    return [(int(j), weight, slope) for j, weight, slope in taps if 0 <= j < size]


def _point(features, point, weight, cotangent, grad_features, **options):
    """One weighted sample of `[H, W, C]`, and the gradients for its point and weight. It adds that for the features."""
    value, grad_point, grad_weight = np.zeros(features.shape[-1]), np.zeros(2), 0.0
    columns = axis_taps(point[0], features.shape[1], **options)
    for i, row_weight, row_slope in axis_taps(point[1], features.shape[0], **options):
        for j, column_weight, column_slope in columns:
            value += weight * row_weight * column_weight * features[i, j]
            grad_features[i, j] += weight * row_weight * column_weight * cotangent
            dot = features[i, j] @ cotangent
            grad_point += [weight * row_weight * column_slope * dot, weight * row_slope * column_weight * dot]
            grad_weight += row_weight * column_weight * dot
    return value, grad_point, grad_weight


def _wide(*arrays):
    return [np.asarray(x).astype(float) for x in arrays]


def grid_sample(features, grid, cotangent, **options):
    features, grid, cotangent = _wide(features, grid, cotangent)
    result, grad_features, grad_grid = map(np.zeros_like, (cotangent, features, grid))
    for at in np.ndindex(grid.shape[:-1]):
        result[at], grad_grid[at], _ = _point(features, grid[at], 1, cotangent[at], grad_features, **options)
    return result, grad_features, grad_grid


def deformable_attention(value, locations, weights, cotangent, *, sizes, counts, mode="bilinear", from_logits=False):
    value, locations, weights, cotangent = _wide(value, locations, weights, cotangent)
    if from_logits:
        weights = np.exp(weights) / np.exp(weights).sum(-1, keepdims=True)
    result, grad_value, grad_locations, grad_weights = map(np.zeros_like, (cotangent, value, locations, weights))
    ends = np.cumsum([h * w for h, w in sizes])[:-1]
    levels, grad_levels = (
        [x.reshape(*size, *x.shape[1:]) for x, size in zip(np.split(whole, ends), sizes, strict=True)]
        for whole in (value, grad_value)
    )
    level_of = np.repeat(range(len(sizes)), counts)
    for q, m, k in np.ndindex(weights.shape):
        level, grad_level = levels[level_of[k]][:, :, m], grad_levels[level_of[k]][:, :, m]
        sample, grad_locations[q, m, k], grad_weights[q, m, k] = _point(
            level, locations[q, m, k], weights[q, m, k], cotangent[q, m], grad_level, mode=mode, coordinates="unit"
        )
        result[q, m] += sample
    if from_logits:
        grad_weights = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True))
    return result, grad_value, grad_locations, grad_weights


def deform_conv(x, offsets, kernel, mask, cotangent, *, stride=(1, 1), before=(0, 0), dilation=(1, 1), groups=1):
    x, offsets, kernel, mask, cotangent = _wide(x, offsets, kernel, mask, cotangent)
    result, grad_x, grad_offsets, grad_kernel, grad_mask = map(np.zeros_like, (cotangent, x, offsets, kernel, mask))
    inputs, outputs, per_offset = kernel.shape[2], kernel.shape[3] // groups, x.shape[2] // offsets.shape[2]
    for p, q, a, b, c in np.ndindex(*offsets.shape[:2], *kernel.shape[:2], x.shape[2]):
        tap, own = (p, q, c // per_offset, a * kernel.shape[1] + b), slice(c, c + 1)
        fed = slice(c // inputs * outputs, (c // inputs + 1) * outputs)
        y_x = np.multiply((p, q), stride) - before + np.multiply((a, b), dilation) + offsets[tap]
        weights = kernel[a, b, c % inputs, fed]
        pulled = np.array([weights @ cotangent[p, q, fed]])
        value, grad_point, grad_weight = _point(
            x[..., own], y_x[::-1], mask[tap], pulled, grad_x[..., own], coordinates="pixel"
        )
        result[p, q, fed] += value * weights
        grad_kernel[a, b, c % inputs, fed] += value * cotangent[p, q, fed]
        grad_offsets[tap] += grad_point[::-1]
        grad_mask[tap] += grad_weight
    return result, grad_x, grad_offsets, grad_kernel, grad_mask
