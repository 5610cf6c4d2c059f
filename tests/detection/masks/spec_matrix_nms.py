import numpy as np

import jax_ops as jo
from tests.op_spec import Case, Large, OpSpec, WholeNumbers


def candidates(rng, n):
    iou, scores = rng.random((n, n), np.float32), rng.random(n, np.float32)
    return iou, scores, rng.integers(2, size=n, dtype=np.int32), rng.random(n) < 0.8


SPEC = OpSpec(
    "matrix_nms",
    cases=[
        Case(
            "gaussian",
            lambda iou, scores, labels, valid: jo.matrix_nms(iou, scores, labels=labels, valid=valid),
            candidates,
            kernels=0,
            smooth=False,  # finite differences would see the factor change
        )
    ],
    large=[
        Large(
            "images", jo.matrix_nms, lambda rng: (rng.random((7, 99, 99), np.float32), rng.random((7, 99), np.float32))
        )
    ],
    whole_numbers=WholeNumbers({"iou": [[1, 1], [1, 1]], "scores": [2, 1], "sigma": 1}),
)
