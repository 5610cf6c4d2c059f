import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.masks.inputs import cropped
from tests.inputs import spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def cropping(rng, chosen):
    # No masks, no pixels, one table of weights, bins too large for it, and more bins than a warp has lanes.
    sizes = [(0, (3, 4), 2), (2, (0, 4), 2), (3, (31, 45), (5, 7)), (2, (75, 1601), 2), (2, (9, 901), (9, 70))]
    for dtype, (count, image, bins) in itertools.product(chosen("bool", "uint8"), sizes):
        masks, rois, matched = cropped(rng, 2, 9, masks=count, image=image)
        rois = spoil(rng, rois, 0.05)
        rois[:, 0], matched[:, 0] = (0, 0, *image[::-1]), count - 1
        options = {}, {"sampling_ratio": 2, "aligned": False}
        yield (dtype, image, bins), [jo.crop_masks(masks.astype(dtype), rois, matched, bins, **x) for x in options]


def of_zeros(side=1, rois=1):
    return jo.crop_masks(jnp.zeros((1, side, 1), bool), jnp.zeros((rois, 4)), jnp.zeros(rois, jnp.int32), 10)


SPEC = OpSpec(
    "crop_masks",
    cases=[
        Case(
            "adaptive",
            lambda *arrays: jo.crop_masks(*arrays, (2, 3)),
            lambda rng, n: cropped(rng, n, masks=3, image=(9, 11)),
            differentiable=False,
        )
    ],
    paths=[cropping],
    large=[
        Large(
            "images",
            lambda *arrays: jo.crop_masks(*arrays, 7),
            lambda rng: cropped(rng, 7, 5, masks=3, image=(201, 303)),
        )
    ],
    limits=[
        Limit("crop_masks: each side of masks", 2**16, of_zeros),
        Limit("crop_masks: the number of bins in a call", 2 * 10**7, lambda n: of_zeros(rois=n)),
    ],
    whole_numbers=WholeNumbers(
        {"masks": np.ones((1, 2, 2), bool), "rois": [[0, 0, 2, 2]], "spatial_scale": 1},
        sizes={"output_size": 2},
        indices={"matched": [0]},
    ),
)
