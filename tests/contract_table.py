"""Every public op with a small example. `test_contract.py` puts each row through the rules that all ops obey."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import (
    anchor_grid,
    clustered_boxes,
    ground_truth,
    labelled,
    normal,
    pyramid_regions,
    quadrilaterals,
    regions,
)


@dataclass(frozen=True)
class Case:
    op: str  # the public name
    variant: str
    call: Callable  # takes the arrays of `make`, or lists in their place
    make: Callable  # (rng, n) -> arrays for one batch item, with n boxes, rois or rows
    kernels: int = 1  # custom calls in the compiled program
    differentiable: bool = True
    smooth: bool = True  # whether finite differences see the gradient
    any_shape: bool = False  # whether the op never sees a wrong shape of the first argument
    dtypes: tuple[str, ...] = ("int32", "float32")  # of the results
    kernel: str = ""  # the name of its kernel, if that is not the op's

    @property
    def name(self):
        return f"{self.op}-{self.variant}"

    def batch(self, rng, *shape, n=5):
        items = [self.make(rng, n) for _ in range(max(int(np.prod(shape)), 1))]
        stacked = [np.stack(column)[: int(np.prod(shape))] for column in zip(*items, strict=True)]
        return [x.reshape(shape + x.shape[1:]) for x in stacked]


def _scalar(rng, low, high):
    return np.asarray(rng.uniform(low, high), np.float32)


def _two_sets(rng, n, m):
    boxes = clustered_boxes(rng, n + m)
    return boxes[:n], boxes[n:]


def _head(rng, n, *classes):
    """Deltas, scores, anchors and an image size."""
    size = rng.uniform(200, 400, 2).astype(np.float32)
    return normal(rng, n, 4) / 4, normal(rng, n, *classes), clustered_boxes(rng, n), size


def _two_levels(x, axis):
    return jnp.split(jnp.asarray(x), [np.shape(x)[axis] // 3], axis)


def _scene(rng, n):
    """Anchors, and three ground truths near them."""
    anchors = anchor_grid(n, extent=60) + normal(rng, n, 4)
    return anchors, ground_truth(rng, anchors, 3) + normal(rng, 3, 4)


def _quads(rng, n):
    """Some cross themselves, and so are void."""
    quads = quadrilaterals(rng, n, height=6, width=7)
    quads[2::5] = quads[2::5, [0, 2, 1, 3]]
    return quads


def _key(rng):
    return rng.integers(2**32, size=2, dtype=np.uint32)


def _complex(rng, *shape):
    return normal(rng, *shape, dtype=np.complex64)


def _overlapping(x):
    """Three reversed pairs from each row of 4, two of which overlap."""
    rows = [4 * math.prod(np.shape(x)[axis + 1 : -1]) for axis in range(np.ndim(x) - 1)]
    return (*rows, 1, -1), 1


def _unit(x, kernel, scale, residual, shortcut=None, **options):
    """It has no batch axes of its own, so these are mapped."""
    if np.ndim(x) > 4:
        return jax.vmap(partial(_unit, **options))(x, kernel, scale, residual, shortcut)
    scale = jnp.asarray(scale)
    main, other = (
        k if k is None else jo.ConvNorm(k, scale, scale / 2, scale / 4, abs(scale) + 1) for k in (kernel, shortcut)
    )
    with jax.default_matmul_precision("highest"):
        return jo.resnet_unit(x, main, residual=residual, shortcut=other, **options).y


def _unit_arrays(rng, n):
    return normal(rng, n, 2, 3, 2), normal(rng, 1, 1, 2, 3), normal(rng, 3), normal(rng, n, 2, 3, 3)


_COMPLEX = {"dtypes": ("complex64",)}

CASES = [
    Case(
        "cast",
        "view",
        lambda x: jo.cast(jo.view(x)[..., ::-2], jo.view(x).dtype, saturate=True),
        lambda rng, n: (_complex(rng, n, 5),),
        any_shape=True,
        **_COMPLEX,
    ),
    Case(
        "cast",
        "stochastic",
        lambda x, key: jo.cast(x, jnp.bfloat16, rounding="stochastic", key=key),
        lambda rng, n: (normal(rng, n, 3), _key(rng)),
        smooth=False,
        dtypes=("bfloat16",),
    ),
    Case("add", "rows", jo.add, lambda rng, n: (normal(rng, n, 3), normal(rng, 1, 3))),
    Case("subtract", "outer", jo.subtract, lambda rng, n: (normal(rng, n, 1), normal(rng, 1, 4))),
    Case(
        "multiply",
        "windows",
        lambda x, window: jo.multiply(jo.view(x).unfold(3, 2), jo.view(window)[..., None, None, :]),
        lambda rng, n: (_complex(rng, n, 8), _complex(rng, 3)),
        **_COMPLEX,
    ),
    Case("divide", "columns", jo.divide, lambda rng, n: (_complex(rng, n, 3), _complex(rng, n, 1) + 3), **_COMPLEX),
    Case(
        "as_strided",
        "overlapping",
        lambda x: jo.as_strided(x, (*np.shape(x)[:-1], 3, 2), *_overlapping(x)),
        lambda rng, n: (normal(rng, n, 4),),
        any_shape=True,
    ),
    Case(
        "as_strided_add",
        "overlapping",
        lambda x, updates: jo.as_strided_add(x, updates, *_overlapping(x)),
        lambda rng, n: (normal(rng, n, 4), normal(rng, n, 3, 2)),
        any_shape=True,
    ),
    Case(
        "unfold",
        "middle",
        lambda x: jo.unfold(x, 3, 2, axis=-2),
        lambda rng, n: (normal(rng, n, 8, 2),),
        any_shape=True,
        kernel="as_strided",
    ),
    Case("fold", "last", lambda x: jo.fold(x, 8, 2), lambda rng, n: (normal(rng, n, 3, 3),), kernel="as_strided_add"),
    Case(
        "view",
        "diagonal",
        lambda x: jo.view(x).diagonal(1, -1, -2)[..., None].broadcast_to((*np.shape(x)[:-2], 3, 2)).copy(),
        lambda rng, n: (normal(rng, n, 4, 3),),
        any_shape=True,
        kernel="as_strided",
    ),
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
    Case(
        "multiclass_nms",
        "plain",
        lambda boxes, scores, threshold: jo.multiclass_nms(boxes, scores, threshold, max_output=6),
        lambda rng, n: (clustered_boxes(rng, n), normal(rng, n, 3), _scalar(rng, 0.4, 0.7)),
    ),
    Case(
        "multiclass_nms",
        "options",
        lambda boxes, scores, valid, low: jo.multiclass_nms(
            boxes,
            scores,
            0.6,
            max_output=6,
            score_threshold=low,
            valid=valid,
            pre_nms_top_k=8,
            pre_nms_top_k_per_class=2,
            background_class=1,
            from_logits=True,
        ),
        lambda rng, n: (clustered_boxes(rng, n, 4), normal(rng, n, 4), rng.random(n) < 0.9, _scalar(rng, 0.1, 0.5)),
    ),
    Case(
        "retinanet_detection_output",
        "levels",
        lambda deltas, scores, anchors, size, scale: jo.retinanet_detection_output(
            deltas, _two_levels(scores, -2), anchors, size, image_scale=scale, pre_nms_top_k=4, max_output=6
        ),
        lambda rng, n: (*_head(rng, n, 3), _scalar(rng, 0.8, 1.2)),
    ),
    Case(
        "generate_proposals",
        "levels",
        lambda deltas, scores, anchors, size: jo.generate_proposals(
            deltas, _two_levels(scores, -1), anchors, size, pre_nms_top_k=2, max_output=6
        ),
        _head,
        differentiable=False,
    ),
    Case(
        "match_boxes",
        "masked",
        lambda boxes, gt_boxes, valid, gt_valid, high: jo.match_boxes(
            boxes, gt_boxes, valid=valid, gt_valid=gt_valid, positive_iou=high
        ),
        lambda rng, n: (*_scene(rng, n), rng.random(n) < 0.8, rng.random(3) < 0.8, _scalar(rng, 0.4, 0.7)),
        differentiable=False,
    ),
    Case(
        "sample_matches",
        "keys",
        lambda status, matched, key, fraction: jo.sample_matches(
            jo.Matches(status, matched, None),
            key=key,
            num_samples=3,
            positive_fraction=fraction,
        ),
        lambda rng, n: (*labelled(rng, n, positive=0.4)[:2], _key(rng), _scalar(rng, 0.2, 0.9)),
        differentiable=False,
    ),
    Case(
        "rpn_target_assign",
        "keys",
        lambda anchors, gt_boxes, size, key: jo.rpn_target_assign(
            anchors, gt_boxes, size, key=key, num_samples=4, straddle_threshold=50.0
        ),
        lambda rng, n: (*_scene(rng, n), rng.uniform(0, 60, 2).astype(np.float32), _key(rng)),
    ),
    Case("encode_boxes", "rows", jo.encode_boxes, lambda rng, n: _two_sets(rng, n, n), kernels=0),
    Case(
        "decode_boxes",
        "limited",
        lambda deltas, anchors, limit: jo.decode_boxes(deltas, anchors, weights=(2, 2, 3, 3), max_log_scale=limit),
        lambda rng, n: (normal(rng, n, 4), clustered_boxes(rng, n), _scalar(rng, 0.1, 0.5)),
        kernels=0,
    ),
    Case("clip_boxes", "sizes", jo.clip_boxes, lambda rng, n: _head(rng, n)[2:], kernels=0),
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
        "multiscale_roi_align",
        "levels",
        lambda fine, coarse, rois: jo.multiscale_roi_align(
            [fine, coarse], rois, (2, 3), spatial_scales=(0.5, 0.25), canonical_size=6, canonical_level=2
        ),
        lambda rng, n: (normal(rng, 6, 7, 4), normal(rng, 3, 4, 4), pyramid_regions(rng, n, extent=14, smallest=2)),
        kernel="roi_align",
    ),
    Case(
        "roi_perspective_transform",
        "plain",
        lambda features, quads, scale: jo.roi_perspective_transform(features, quads, (3, 4), spatial_scale=scale),
        lambda rng, n: (normal(rng, 6, 7, 4), _quads(rng, n), _scalar(rng, 0.5, 1.2)),
        dtypes=("float32", "bool"),
    ),
    Case(
        "row_conv",
        "lengths",
        lambda x, kernel, lengths: jo.row_conv(x, kernel, lengths=lengths),
        lambda rng, n: (normal(rng, n, 3), normal(rng, 2, 3), np.asarray(rng.integers(n // 2, n + 2), np.int32)),
    ),
    Case(
        "resnet_unit",
        "training",
        partial(_unit, training=True),
        lambda rng, n: _unit_arrays(rng, n),
        kernels=2,
        any_shape=True,
        kernel="resnet_unit_moments",
    ),
    Case(
        "resnet_unit",
        "shortcut",
        partial(_unit, training=False),
        lambda rng, n: (*_unit_arrays(rng, n), normal(rng, 1, 1, 3, 3)),
        any_shape=True,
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
