import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.inputs import BOXES
from tests.inputs import clustered_boxes, f32, scalar, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def decaying(rng, chosen):
    # No boxes, part of a warp, several rounds, more than the default shared memory, and more than any.
    sizes = [(2, 0, 3), (3, 31, 40), (2, 1500, 300), (1, 2500, 8), (1, 17_001, 4)]
    for dtype, (batch, n, k) in itertools.product(chosen("float16", "float32", "float64"), sizes):
        with np.errstate(over="ignore"):
            boxes = spoil(rng, clustered_boxes(rng, batch, n), 0.01).astype(dtype)
            scores = spoil(rng, f32(rng.random((batch, n))), 0.01).astype(dtype)
        options = {"labels": rng.integers(3, size=n), "valid": rng.random((batch, n)) < 0.8, "decay": "linear"}
        calls = {}, {"iou_threshold": -1, "pixel_offset": True}, options
        yield (dtype, batch, n), [jo.soft_nms(boxes, scores, max_output=k, **x) for x in calls]


SPEC = OpSpec(
    "soft_nms",
    cases=[
        Case(
            "labelled",
            lambda boxes, scores, labels, sigma: jo.soft_nms(boxes, scores, max_output=6, labels=labels, sigma=sigma),
            lambda rng, n: (
                clustered_boxes(rng, n),
                f32(rng.random(n)),
                rng.integers(2, size=n, dtype=np.int32),
                scalar(rng, 0.1, 0.9),
            ),
            smooth=False,  # the factors are constants, which finite differences would move
        )
    ],
    paths=[decaying],
    large=[
        Large(
            "images",
            lambda boxes, scores: jo.soft_nms(boxes, scores, max_output=4),
            lambda rng: (clustered_boxes(rng, 7, 2001), f32(rng.random((7, 2001)))),
        )
    ],
    limits=[Limit("soft_nms: the number of boxes", 2**30, lambda n: jo.soft_nms(jnp.zeros((n, 4)), jnp.zeros(n)))],
    whole_numbers=WholeNumbers(
        {"boxes": BOXES, "scores": [3, 2, 1], "sigma": 1, "iou_threshold": 0, "score_threshold": 0},
        sizes={"max_output": 3},
    ),
)
