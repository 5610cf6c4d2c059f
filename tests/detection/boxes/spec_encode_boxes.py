import jax_ops as jo
from tests.detection.inputs import BOXES, large_sets, two_sets
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "encode_boxes",
    cases=[Case("rows", jo.encode_boxes, lambda rng, n: two_sets(rng, n, n), kernels=0)],
    large=[Large("images", jo.encode_boxes, large_sets)],
    whole_numbers=WholeNumbers({"boxes": BOXES[::-1], "anchors": BOXES, "weights": [1, 1, 1, 1]}),
)
