import numpy as np

import jax_ops as jo
from tests.detection.masks.inputs import bitmaps
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "masks_to_boxes",
    cases=[
        Case(
            "bitmaps",
            jo.masks_to_boxes,
            lambda rng, n: (bitmaps(rng, n, 6, 7),),
            kernels=0,
            differentiable=False,
            smooth=False,
            any_shape=True,
        )
    ],
    large=[Large("masks", jo.masks_to_boxes, lambda rng: [bitmaps(rng, 7, 201, 303)])],
    whole_numbers=WholeNumbers({"masks": np.ones((2, 2), bool)}),
)
