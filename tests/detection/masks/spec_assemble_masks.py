import itertools

import jax.numpy as jnp

import jax_ops as jo
from tests.detection.masks.inputs import assembled
from tests.inputs import spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def assembling(rng, chosen):
    # No cells, no channels, channels in whole packs and not, and more cells under a band than shared memory holds.
    sizes = [((0, 3), 2, (5, 7)), ((2, 3), 0, (5, 7)), ((9, 7), 16, (131, 301)), ((90, 70), 11, (20, 20))]
    for dtype, (cells, channels, image) in itertools.product(
        chosen("float16", "bfloat16", "float32", "float64"), sizes
    ):
        prototypes, coefficients, boxes = assembled(rng, 2, 5, cells=cells, channels=channels, image=image)
        boxes = spoil(rng, boxes, 0.05)
        boxes[:, 0] = 0, 0, *image[::-1]
        yield (dtype, cells, image), jo.assemble_masks(prototypes.astype(jnp.dtype(dtype)), coefficients, boxes, image)


def of_zeros(cells=1, channels=1):
    return jo.assemble_masks(jnp.zeros((cells, 1, channels)), jnp.zeros((1, channels)), jnp.zeros((1, 4)), (1, 1))


SPEC = OpSpec(
    "assemble_masks",
    cases=[
        Case(
            "upsampled",
            lambda *arrays: jo.assemble_masks(*arrays, (9, 11)),
            lambda rng, n: assembled(rng, n, cells=(3, 4), channels=2, image=(9, 11)),
            differentiable=False,
            dtypes=("bool",),
        )
    ],
    paths=[assembling],
    large=[
        Large(
            "images",
            lambda *arrays: jo.assemble_masks(*arrays, (201, 303)),
            lambda rng: assembled(rng, 7, 3, cells=(9, 11), channels=8, image=(201, 303)),
        )
    ],
    limits=[
        Limit("assemble_masks: each side of prototypes", 2**16, of_zeros),
        Limit("assemble_masks: the number of prototypes", 2**24, lambda n: of_zeros(channels=n)),
    ],
    whole_numbers=WholeNumbers(
        {"prototypes": [[[1], [2]]], "coefficients": [[1]], "boxes": [[0, 0, 2, 2]]}, sizes={"image_size": [2, 3]}
    ),
)
