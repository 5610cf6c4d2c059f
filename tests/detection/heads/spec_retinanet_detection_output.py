import jax_ops as jo
from tests.detection.heads.inputs import HEAD, SCORES, large_head, two_levels
from tests.detection.heads.paths import heads
from tests.detection.inputs import head_arrays
from tests.inputs import scalar
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "retinanet_detection_output",
    cases=[
        Case(
            "levels",
            lambda deltas, scores, anchors, size, scale: jo.retinanet_detection_output(
                deltas, two_levels(scores, -2), anchors, size, image_scale=scale, pre_nms_top_k=4, max_output=6
            ),
            lambda rng, n: (*head_arrays(rng, n, 3), scalar(rng, 0.8, 1.2)),
        )
    ],
    paths=[heads],
    large=[
        Large(
            "images",
            lambda *large_head: jo.retinanet_detection_output(
                *large_head, (400, 400), pre_nms_top_k=100, max_output=20
            ),
            lambda rng: large_head(rng, 2001, 81),
            axes=(0, 0, None),
        )
    ],
    whole_numbers=WholeNumbers(
        HEAD | {"scores": SCORES, "image_scale": 1, "score_threshold": 0, "max_log_scale": 1},
        sizes={"max_output": 3},
        counts={"pre_nms_top_k": 3},
    ),
)
