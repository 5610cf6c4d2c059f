import jax_ops as jo
from tests.detection.inputs import BOXES
from tests.inputs import anchor_grid, clustered_boxes, normal, normal16, scalar
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "decode_boxes",
    cases=[
        Case(
            "limited",
            lambda deltas, anchors, limit: jo.decode_boxes(deltas, anchors, weights=(2, 2, 3, 3), max_log_scale=limit),
            lambda rng, n: (normal(rng, n, 4), clustered_boxes(rng, n), scalar(rng, 0.1, 0.5)),
            kernels=0,
        )
    ],
    large=[Large("images", jo.decode_boxes, lambda rng: (normal16(rng, 7, 99, 4), anchor_grid(99)), axes=(0, None))],
    whole_numbers=WholeNumbers(
        {"deltas": [[1, 1, 1, 1]] * 3, "anchors": BOXES, "weights": [1, 1, 1, 1], "max_log_scale": 1}
    ),
)
