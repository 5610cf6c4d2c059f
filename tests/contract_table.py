"""Every public op with a small example. `test_contract.py` puts each row through the rules that all ops obey."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import jax_ops as jo
from tests.inputs import clustered_boxes, normal, regions


@dataclass(frozen=True)
class Case:
    op: str  # the public name
    variant: str
    call: Callable  # takes the arrays of `make`
    make: Callable  # (rng, n) -> arrays for one batch item, with n boxes or rois
    kernels: int = 1  # custom calls in the compiled program
    differentiable: bool = True

    def batch(self, rng, *shape, n=5):
        items = [self.make(rng, n) for _ in range(max(int(np.prod(shape)), 1))]
        stacked = [np.stack(column)[: int(np.prod(shape))] for column in zip(*items, strict=True)]
        return [x.reshape(shape + x.shape[1:]) for x in stacked]


def _scalar(rng, low, high):
    return np.asarray(rng.uniform(low, high), np.float32)


def _two_sets(rng, n, m):
    boxes = clustered_boxes(rng, n + m)
    return boxes[:n], boxes[n:]


CASES = [
    Case(
        "nms",
        "plain",
        jo.nms,
        lambda rng, n: (clustered_boxes(rng, n), normal(rng, n), _scalar(rng, 0.4, 0.7)),
        differentiable=False,
    ),
    Case(
        "nms",
        "options",
        lambda boxes, scores, labels, valid, low, eta: jo.nms(
            boxes,
            scores,
            0.8,
            max_output=7,
            labels=labels,
            valid=valid,
            score_threshold=low,
            eta=eta,
            pixel_offset=True,
        ),
        lambda rng, n: (
            clustered_boxes(rng, 40 * n),
            normal(rng, 40 * n),
            rng.integers(2, size=40 * n, dtype=np.int32),
            rng.random(40 * n) < 0.9,
            _scalar(rng, -1, 2),
            _scalar(rng, 0.7, 1.1),
        ),
        differentiable=False,
    ),
    Case("box_iou", "iou", jo.box_iou, lambda rng, n: _two_sets(rng, n, 3)),
    Case("box_iou", "giou", lambda a, b: jo.box_iou(a, b, kind="giou"), lambda rng, n: _two_sets(rng, 3, n)),
    Case(
        "box_iou",
        "rows",
        lambda a, b: jo.box_iou(a, b, kind="diou", all_pairs=False),
        lambda rng, n: _two_sets(rng, n, n),
        kernels=0,
    ),
    Case(
        "roi_align",
        "plain",
        lambda features, rois, scale: jo.roi_align(features, rois, (2, 3), spatial_scale=scale),
        lambda rng, n: (normal(rng, 6, 7, 4), regions(rng, n, height=6, width=7), _scalar(rng, 0.5, 1.2)),
    ),
    Case(
        "roi_align",
        "indexed",
        lambda features, rois, index: jo.roi_align(
            features, rois, 2, sampling_ratio=2, aligned=False, image_index=index, layout="NCHW"
        ),
        lambda rng, n: (
            normal(rng, 2, 9, 5, 6),
            regions(rng, n, height=5, width=6),
            rng.integers(2, size=n, dtype=np.int32),
        ),
    ),
    Case(
        "convert_boxes",
        "cxcywh",
        lambda boxes: jo.convert_boxes(boxes, "yxyx", "cxcywh"),
        lambda rng, n: (clustered_boxes(rng, n),),
        kernels=0,
    ),
    Case(
        "take_valid",
        "rows",
        jo.take_valid,
        lambda rng, n: (normal(rng, n, 3), rng.integers(-1, max(n, 1), 6, dtype=np.int32)),
        kernels=0,
    ),
]
