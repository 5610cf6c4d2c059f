"""Calls that the point ops and torch, torchvision or transformers should answer alike."""

import itertools
from functools import partial
from importlib import import_module

import numpy as np

import jax_ops as jo
from tests.inputs import f32, normal
from tests.peers.peer import Case
from tests.sampling.points.inputs import spread

_SIZES = [(5, 7), (3, 4), (1, 2)]


def _grid_sample(mode, padding, align_corners):
    def make(rng, n):
        """On a map of 4 x 8, eighths hit whole pixels, halves and the edges."""
        points = spread(rng, 2, n, low=-1.2), spread(rng, 2, n, low=-4, high=4), rng.integers(-20, 21, (2, n, 2)) / 8
        return normal(rng, 2, 2, 4, 8), f32(np.stack(points, 2))

    def theirs(torch, x, grid):
        return torch.nn.functional.grid_sample(x, grid, mode, padding, align_corners)

    ours = partial(jo.grid_sample, mode=mode, padding=padding, align_corners=align_corners, layout="NCHW")
    return Case(make, ours, theirs, differentiated=2)


def _deform_conv(taps, offset_groups, groups=1, stride=(1, 1), padding=(1, 1), dilation=(1, 1), masked=True):
    def make(rng, n):
        size = (n % 5 + 4, 5)
        windows = (np.add(size, 2 * np.array(padding)) - np.multiply(dilation, np.subtract(taps, 1)) - 1) // stride + 1
        count = offset_groups * taps[0] * taps[1]
        offsets = np.moveaxis(spread(rng, 2, *windows, count, low=-2, high=2).reshape(2, *windows, -1), -1, 1)
        mask = [f32(rng.random((2, count, *windows)))] * masked
        return normal(rng, 2, 4, *size), offsets, normal(rng, 2, 4 // groups, *taps), normal(rng, 2), *mask

    def ours(x, offset, weight, bias, mask=None):
        def last(array, *shape):
            return array.transpose(0, 2, 3, 1).reshape(len(array), *array.shape[2:], *shape)

        result = jo.deform_conv(
            last(x, -1),
            last(offset, offset_groups, -1, 2),
            weight.transpose(2, 3, 1, 0),
            mask=None if mask is None else last(mask, offset_groups, -1),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            precision="highest",
        )
        return (result + bias).transpose(0, 3, 1, 2)

    def theirs(torchvision, x, offset, weight, bias, mask=None):
        return torchvision.ops.deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)

    return Case(make, ours, theirs, differentiated=4 + masked)


def _attention_inputs(*points):
    def make(rng, n):
        return normal(rng, 2, 49, 2, 3), spread(rng, 2, n, 2, *points), f32(rng.random((2, n, 2, *points)))

    return make


def _deformable_detr():
    def ours(value, locations, weights):
        rows = weights.shape[:3]
        result = jo.deformable_attention(value, _SIZES, locations.reshape(*rows, -1, 2), weights.reshape(*rows, -1))
        return result.reshape(*rows[:2], -1)

    def theirs(_, value, locations, weights):
        model = import_module("transformers.models.deformable_detr.modeling_deformable_detr")
        return model.MultiScaleDeformableAttention()(value, None, _SIZES, None, locations, weights, 64)

    return Case(_attention_inputs(len(_SIZES), 2), ours, theirs, differentiated=3)


def _d_fine(method, mode):
    counts = [3, 1, 2]

    def ours(value, locations, weights):
        result = jo.deformable_attention(value, _SIZES, locations, weights, points_per_level=counts, mode=mode)
        return result.reshape(*result.shape[:2], -1)

    def theirs(_, value, locations, weights):
        model = import_module("transformers.models.d_fine.modeling_d_fine")
        return model.multi_scale_deformable_attention_v2(value, _SIZES, locations, weights, counts, method)

    return Case(_attention_inputs(sum(counts)), ours, theirs, differentiated=3)


TORCH = {
    f"grid_sample-{mode}-{padding}{'-aligned' * align_corners}": _grid_sample(mode, padding, align_corners)
    for mode, padding, align_corners in itertools.product(
        ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)
    )
}
TORCHVISION = {
    "deform_conv2d-v1": _deform_conv((3, 3), 1, stride=(2, 2), masked=False),
    "deform_conv2d-grouped": _deform_conv((2, 3), 4, groups=2, stride=(3, 2), padding=(0, 2), dilation=(2, 1)),
}
TRANSFORMERS = {
    "deformable-detr": _deformable_detr(),
    "d-fine": _d_fine("default", "bilinear"),
    "d-fine-discrete": _d_fine("discrete", "discrete"),
}
