import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.inputs import BOXES, large_scene, scattered_boxes
from tests.inputs import clustered_boxes, normal, normal16, rotated_clusters, scalar, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def paths(rng, chosen):
    for dtype, eta in itertools.product(chosen("float32", "float64"), [1.0, 0.9]):
        # No boxes, a small block, a team of blocks, a sort that must merge, and one large block an image.
        for batch, n, size in [(1, 0, 3), (3, 100, None), (2, 300, None), (1, 1100, 300), (70, 140, 20)]:
            boxes, scores = spoil(rng, clustered_boxes(rng, batch, n), 0.02), spoil(rng, normal(rng, batch, n))
            options = {"max_output": size, "eta": eta, "labels": rng.integers(2, size=(batch, n))}
            yield (dtype, eta, batch, n), jo.nms(boxes.astype(dtype), scores, 0.7, **options)
            boxes = spoil(rng, rotated_clusters(rng, batch, n), 0.02).astype(dtype)
            yield (dtype, eta, batch, n, "rotated"), jo.nms(boxes, scores, 0.7, rotated=True, **options)
    boxes, scores = clustered_boxes(rng, 2, 301, dtype=np.float16), normal(rng, 2, 301, dtype=jnp.bfloat16)
    yield "16 bits", jo.nms(boxes, scores, 0.5)
    boxes = clustered_boxes(rng, 16_500, per_object=5000, dtype=float)
    yield "the tree of candidates", jo.nms(spoil(rng, scattered_boxes(rng, 7000), 0.01), normal(rng, 7000), 0.2)
    yield "the GPU's tree", jo.nms(*large_scene(rng, 16_500, np.float32), 0.3)
    yield "two merge passes, and deferred candidates", jo.nms(boxes, normal(rng, 16_500), 0.3, max_output=50)


SPEC = OpSpec(
    "nms",
    cases=[
        Case(
            "plain",
            jo.nms,
            lambda rng, n: (clustered_boxes(rng, n), normal(rng, n), scalar(rng, 0.4, 0.7)),
            differentiable=False,
        ),
        Case(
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
                scalar(rng, -1, 2),
                scalar(rng, 0.7, 1.1),
            ),
            differentiable=False,
        ),
        Case(
            "rotated",
            lambda boxes, scores: jo.nms(boxes, scores, 0.5, rotated=True),
            lambda rng, n: (rotated_clusters(rng, n), normal(rng, n)),
            differentiable=False,
        ),
    ],
    paths=[paths],
    large=[
        Large(
            "images",
            lambda boxes, scores: jo.nms(boxes, scores, 0.5, max_output=20),
            lambda rng: (clustered_boxes(rng, 7, 127, dtype=np.float16), normal16(rng, 7, 127)),
            goes_first=True,
        )
    ],
    limits=[
        Limit("nms: the number of boxes", 2**30, lambda n: jo.nms(jnp.zeros((n, 4)), jnp.zeros(n), 0.5)),
        Limit("nms: max_output", 2**30, lambda n: jo.nms(jnp.zeros((1, 4)), jnp.zeros(1), 0.5, max_output=n)),
    ],
    whole_numbers=WholeNumbers(
        {"boxes": BOXES, "scores": [1, 2000, 3000], "iou_threshold": 0, "eta": 1, "score_threshold": 0},
        sizes={"max_output": 3},
        indices={"labels": [1024, 1024, 0]},
    ),
)
