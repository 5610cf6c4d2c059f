"""The sanitizers' calls for the three ops that return `Detections`, which share their kernels."""

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import clustered_boxes, normal, spoil, turned


def _crowded_head(rng, batch, sizes, classes, dtype):
    """Deltas, scores and anchors. The boxes crowd on a few objects, so few are kept and more candidates are fetched."""
    deltas = [spoil(rng, normal(rng, batch, n, 4) / 50, 0.01).astype(dtype) for n in sizes]
    scores = [spoil(rng, normal(rng, batch, n, classes), 0.01).astype(dtype) for n in sizes]
    return deltas, scores, [clustered_boxes(rng, n, per_object=max(n // 3, 1)) for n in sizes]


def heads(rng, chosen):
    for dtype in map(jnp.dtype, chosen("float16", "bfloat16", "float32", "float64")):
        # An image gets a team of blocks that reads chunk maxima, one large block, or one small block.
        for batch, sizes, classes, k in [(2, (4801, 0, 99), 7, 20), (70, (67,), 3, 150), (3, (9, 4), 3, 5)]:
            arrays = _crowded_head(rng, batch, sizes, classes, dtype)
            yield (dtype, batch, "retinanet"), jo.retinanet_detection_output(*arrays, (400, 400), pre_nms_top_k=k)
        deltas, scores, anchors = _crowded_head(rng, 1, (2100, 700), 1, dtype)
        for k in (700, None):
            found = jo.generate_proposals(deltas, [x[..., 0] for x in scores], anchors, (300, 300), pre_nms_top_k=k)
            yield (dtype, k, "proposals"), found
        (deltas,), (scores,), anchors = _crowded_head(rng, 1, (1_200_001,), 1, dtype)
        scores[:, 1024:1424] += 9  # in one block's part, so that it must be searched again
        yield (dtype, "parts"), jo.generate_proposals(deltas, scores[..., 0], anchors, (300, 300), pre_nms_top_k=400)
        _, (scores,), (boxes,) = _crowded_head(rng, 2, (4801,), 7, dtype)
        boxes, valid = np.stack([boxes, boxes]), rng.random((2, 4801)) < 0.2
        limits = {"pre_nms_top_k": 1500, "pre_nms_top_k_per_class": 250, "eta": 0.9}
        for options in [limits, {"valid": valid, "background_class": 2}, {"valid": valid, "best_class_only": True}]:
            yield (dtype, *options), jo.multiclass_nms(boxes, scores, 0.6, **options)
        for n, agnostic in (4801, False), (4801, True), (20, False):
            some, capped = boxes[:, :n], {"max_output_per_class": 2, "class_agnostic": agnostic}
            found = [jo.multiclass_nms(turned(rng, some), scores[:, :n], 0.6, rotated=True, **x) for x in ({}, capped)]
            yield (dtype, n, "rotated or capped"), (found, jo.multiclass_nms(some, scores[:, :n], 0.6, **capped))
