from functools import partial

import jax_ops as jo
from tests.detection.inputs import IMAGE, head_arrays, large_sets
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "clip_boxes",
    cases=[Case("sizes", jo.clip_boxes, lambda rng, n: head_arrays(rng, n)[2:], kernels=0)],
    large=[Large("images", partial(jo.clip_boxes, image_size=(300, 300)), lambda rng: large_sets(rng)[:1])],
    whole_numbers=WholeNumbers({"boxes": [[0, 0, 3000, 3000]], "image_size": IMAGE}),
)
