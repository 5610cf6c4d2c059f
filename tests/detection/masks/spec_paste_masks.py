import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.masks.inputs import pasted
from tests.inputs import scalar, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def pasting(rng, chosen):
    # No cells, images smaller than a pack, odd rows in several bands, rows longer than a band, and more cells under a
    # band than shared memory holds.
    sizes = [((0, 3), (5, 7)), ((1, 1), (1, 3)), ((7, 5), (131, 301)), ((3, 3), (2, 33_001)), ((90, 70), (20, 20))]
    for dtype, (cells, image) in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), sizes):
        masks, boxes = pasted(rng, 2, 5, cells=cells, image=image)
        boxes = spoil(rng, boxes, 0.05)
        boxes[:, 0] = 0, 0, *image[::-1]
        yield (dtype, cells, image), jo.paste_masks(masks.astype(jnp.dtype(dtype)), boxes, image)


def of_zeros(count=1, cells=1, image=(1, 1)):
    return jo.paste_masks(jnp.zeros((count, cells, 1)), jnp.zeros((count, 4)), image)


SPEC = OpSpec(
    "paste_masks",
    cases=[
        Case(
            "threshold",
            lambda masks, boxes, threshold: jo.paste_masks(masks, boxes, (9, 11), threshold=threshold),
            lambda rng, n: (*pasted(rng, n, cells=(3, 4), image=(9, 11)), scalar(rng, 0.3, 0.6)),
            differentiable=False,
            dtypes=("bool",),
        ),
        Case(
            "values",
            lambda masks, boxes: jo.paste_masks(masks, boxes, (5, 6), threshold=None),
            lambda rng, n: (
                rng.random((n, 3, 4), np.float32),
                np.float32(rng.uniform(-1, 1, (n, 4)) + np.array([0, 0, 5, 5])),
            ),
            kernels=0,
        ),
    ],
    paths=[pasting],
    large=[
        Large(
            "images",
            lambda masks, boxes: jo.paste_masks(masks, boxes, (201, 303)),
            lambda rng: pasted(rng, 7, 3, cells=(7, 7), image=(201, 303)),
        )
    ],
    limits=[
        Limit("paste_masks: each side of image_size", 2**16, lambda n: of_zeros(image=(1, n))),
        Limit("paste_masks: each side of masks", 2**16, lambda n: of_zeros(cells=n)),
        Limit("paste_masks: the number of boxes", 2**30, of_zeros),
        Limit("paste_masks: the number of rows in a call", 2 * 10**6, lambda n: of_zeros(n, image=(1000, 1))),
    ],
    whole_numbers=WholeNumbers(
        {"masks": [[[1, 2]]], "boxes": [[0, 0, 2, 2]], "threshold": 1}, sizes={"image_size": [2, 3]}
    ),
)
