import jax.numpy as jnp

import jax_ops as jo
from tests.detection.inputs import BOXES
from tests.detection.targets.inputs import MATCH, large_scene, scene
from tests.detection.targets.paths import matching
from tests.inputs import scalar, turned
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "match_boxes",
    cases=[
        Case(
            "masked",
            lambda boxes, gt_boxes, valid, gt_valid, high: jo.match_boxes(
                boxes, gt_boxes, valid=valid, gt_valid=gt_valid, positive_iou=high
            ),
            lambda rng, n: (*scene(rng, n), rng.random(n) < 0.8, rng.random(3) < 0.8, scalar(rng, 0.4, 0.7)),
            differentiable=False,
        ),
        Case(
            "rotated",
            lambda boxes, gt_boxes: jo.match_boxes(boxes, gt_boxes, rotated=True),
            lambda rng, n: [turned(rng, x) for x in scene(rng, n)],
            differentiable=False,
        ),
    ],
    paths=[matching],
    large=[Large("images", jo.match_boxes, lambda rng: large_scene(rng, 5001), axes=(None, 0))],
    limits=[
        Limit(
            "match_boxes: the number of boxes", 2**30, lambda n: jo.match_boxes(jnp.zeros((n, 4)), jnp.zeros((1, 4)))
        ),
        Limit(
            "match_boxes: the number of ground truths",
            2**30,
            lambda n: jo.match_boxes(jnp.zeros((1, 4)), jnp.zeros((n, 4))),
        ),
    ],
    whole_numbers=WholeNumbers(MATCH | {"boxes": BOXES}),
)
