import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.masks.inputs import bitmaps
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "mask_iou",
    cases=[
        Case(
            "pairs",
            jo.mask_iou,
            lambda rng, n: (bitmaps(rng, n, 4, 5), bitmaps(rng, 3, 4, 5)),
            kernels=0,
            differentiable=False,
            smooth=False,
        )
    ],
    large=[Large("images", jo.mask_iou, lambda rng: (bitmaps(rng, 7, 8, 64, 64), bitmaps(rng, 7, 4, 64, 64)))],
    limits=[
        Limit(
            "mask_iou: the number of pixels in a mask",
            2**15,
            lambda n: jo.mask_iou(*[jnp.zeros((1, n, 2**15), bool)] * 2),
        )
    ],
    whole_numbers=WholeNumbers(dict.fromkeys("ab", np.ones((1, 2, 2), bool))),
)
