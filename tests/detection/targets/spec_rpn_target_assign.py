import numpy as np

import jax_ops as jo
from tests.detection.inputs import BOXES, IMAGE
from tests.detection.targets.inputs import MATCH, large_scene, scene
from tests.detection.targets.paths import matching
from tests.inputs import anchor_grid, normal, raw_keys
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "rpn_target_assign",
    cases=[
        Case(
            "keys",
            lambda anchors, gt_boxes, size, key: jo.rpn_target_assign(
                anchors, gt_boxes, size, key=key, num_samples=4, straddle_threshold=50.0
            ),
            lambda rng, n: (*scene(rng, n), rng.uniform(0, 60, 2).astype(np.float32), raw_keys(rng)),
        )
    ],
    paths=[matching],
    large=[
        Large(
            "images",
            lambda anchors, truths, key: jo.rpn_target_assign(anchors, truths, (400, 400), key=key, num_samples=16),
            lambda rng: (anchor_grid(5001) + normal(rng, 7, 1, 1), large_scene(rng, 5001)[1], raw_keys(rng, 7)),
        )
    ],
    whole_numbers=WholeNumbers(
        MATCH | {"anchors": BOXES, "image_size": IMAGE, "key": None, "straddle_threshold": 0, "weights": [1, 1, 1, 1]},
        sizes={"num_samples": 3},
        fractions={"positive_fraction": 1},
    ),
)
