"""Calls that jax_ops and torchvision should answer alike, each with its gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import clustered_boxes, normal, regions


@dataclass(frozen=True)
class Case:
    make: Callable  # (rng, n) -> arrays
    ours: Callable  # (*arrays) -> result
    theirs: Callable  # (torchvision.ops, *tensors) -> result
    differentiated: int = 0  # how many leading arrays


def _weights(shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def run_ours(case, arrays):
    """The result, then the gradients of a weighted sum of it."""
    moving, fixed = arrays[: case.differentiated], arrays[case.differentiated :]
    if not moving:
        return [np.asarray(case.ours(*arrays))]
    result, pull = jax.vjp(lambda *moving: case.ours(*moving, *fixed), *moving)
    return [np.asarray(x) for x in (result, *pull(jnp.asarray(_weights(result.shape))))]


def run_theirs(case, arrays):
    import torch
    import torchvision

    tensors = [torch.tensor(x, requires_grad=i < case.differentiated) for i, x in enumerate(arrays)]
    result = case.theirs(torchvision.ops, *tensors)
    moving = tensors[: case.differentiated]
    gradients = torch.autograd.grad(result, moving, torch.tensor(_weights(result.shape))) if moving else ()
    return [x.detach().numpy() for x in (result, *gradients)]


def _detections(rng, n):
    return clustered_boxes(rng, 8 * n), normal(rng, 8 * n), rng.integers(3, size=8 * n, dtype=np.int32)


def _kept(*args, **options):
    selection = jo.nms(*args, **options)
    return selection.indices[: selection.count]


def _two_sets(rng, n):
    return np.split(clustered_boxes(rng, 2 * n), 2)


def _roi_align(sampling_ratio, aligned):
    def make(rng, n):
        rois = np.hstack([rng.integers(2, size=(n, 1)), regions(rng, n, height=28, width=36)])
        return normal(rng, 2, 2, 7, 9), rois.astype(np.float32)

    options = {"output_size": (2, 3), "spatial_scale": 0.25, "sampling_ratio": sampling_ratio, "aligned": aligned}
    return Case(
        make,
        lambda x, rois: jo.roi_align(x, rois[:, 1:], image_index=rois[:, 0].astype(int), layout="NCHW", **options),
        lambda ops, x, rois: ops.roi_align(x, rois, **options),
        differentiated=1,  # torchvision has no gradient for the rois
    )


def _box_iou(kind, name):
    return Case(_two_sets, partial(jo.box_iou, kind=kind), lambda ops, a, b: getattr(ops, name)(a, b), 2)


def _loss(kind, name):
    return Case(
        _two_sets,
        lambda a, b: 1 - jo.box_iou(a, b, kind=kind, all_pairs=False),
        lambda ops, a, b: getattr(ops, f"{name}_loss")(a, b),
        differentiated=2,
    )


def _convert(source, target):
    return Case(
        lambda rng, n: [clustered_boxes(rng, n)],
        lambda boxes: jo.convert_boxes(boxes, source, target),
        lambda ops, boxes: ops.box_convert(boxes, source, target),
        differentiated=1,
    )


_NAMES = {"giou": "generalized_box_iou", "diou": "distance_box_iou", "ciou": "complete_box_iou"}
CASES = {
    "nms": Case(_detections, lambda b, s, _: _kept(b, s, 0.5), lambda ops, b, s, _: ops.nms(b, s, 0.5)),
    "nms-labels": Case(
        _detections,
        lambda b, s, labels: _kept(b, s, 0.5, labels=labels),
        lambda ops, b, s, labels: ops.boxes._batched_nms_vanilla(b, s, labels, 0.5),
    ),
    **{f"roi_align-{ratio}-{aligned}": _roi_align(ratio, aligned) for ratio in (-1, 2) for aligned in (False, True)},
    **{f"box_iou-{kind}": _box_iou(kind, name) for kind, name in ({"iou": "box_iou"} | _NAMES).items()},
    **{f"loss-{kind}": _loss(kind, name) for kind, name in _NAMES.items()},
    **{f"convert-{a}-{b}": _convert(a, b) for a, b in [("xyxy", "cxcywh"), ("cxcywh", "xywh"), ("xywh", "xyxy")]},
}
