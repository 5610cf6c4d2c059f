import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, normal16, scalar, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def matrices(rng, chosen):
    for dtype, (batch, n) in itertools.product(chosen("float16", "float32", "float64"), [(1, 0), (3, 100), (1, 1100)]):
        iou, scores = (rng.random((batch, n, n)) ** 50).astype(dtype), spoil(rng, normal(rng, batch, n))
        yield (dtype, batch, n), jo.nms_from_iou(iou, scores, 0.5, labels=rng.integers(2, size=(batch, n)))


SPEC = OpSpec(
    "nms_from_iou",
    cases=[
        Case(
            "masked",
            lambda iou, scores, threshold, valid: jo.nms_from_iou(iou, scores, threshold, valid=valid),
            lambda rng, n: (rng.random((n, n), np.float32), normal(rng, n), scalar(rng, 0.4, 0.9), rng.random(n) < 0.9),
            differentiable=False,
        )
    ],
    paths=[matrices],
    large=[
        Large(
            "images",
            lambda iou, scores: jo.nms_from_iou(iou, scores, 2.0),
            lambda rng: (normal16(rng, 7, 127, 127), normal16(rng, 7, 127)),
        )
    ],
    limits=[
        Limit(
            "nms_from_iou: the number of elements", 2**20, lambda n: jo.nms_from_iou(jnp.zeros((n, n)), jnp.zeros(n), 0)
        )
    ],
    whole_numbers=WholeNumbers(
        {"iou": [[1, 1], [1, 1]], "scores": [1, 2000], "iou_threshold": 0, "score_threshold": 0},
        sizes={"max_output": 3},
        indices={"labels": [1024, 1024]},
    ),
)
