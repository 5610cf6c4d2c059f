import jax_ops as jo
from tests.op_spec import Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "generate_anchors",
    limits=[
        Limit("generate_anchors: the number of anchors", 2**15, lambda n: jo.generate_anchors((n, 2**15), 1, 8, 1))
    ],
    whole_numbers=WholeNumbers(
        {"stride": 4, "sizes": [8], "aspect_ratios": [1], "offset": 0}, sizes={"feature_size": [1, 2]}
    ),
)
