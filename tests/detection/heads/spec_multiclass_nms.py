import jax.numpy as jnp

import jax_ops as jo
from tests.detection.heads.inputs import SCORES
from tests.detection.heads.paths import heads
from tests.detection.inputs import BOXES
from tests.inputs import clustered_boxes, normal, normal16, rotated_clusters, scalar
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "multiclass_nms",
    cases=[
        Case(
            "plain",
            lambda boxes, scores, threshold: jo.multiclass_nms(boxes, scores, threshold, max_output=6),
            lambda rng, n: (clustered_boxes(rng, n), normal(rng, n, 3), scalar(rng, 0.4, 0.7)),
        ),
        Case(
            "options",
            lambda boxes, scores, valid, low: jo.multiclass_nms(
                boxes,
                scores,
                0.6,
                max_output=6,
                score_threshold=low,
                valid=valid,
                pre_nms_top_k=8,
                pre_nms_top_k_per_class=2,
                background_class=1,
                from_logits=True,
            ),
            lambda rng, n: (clustered_boxes(rng, n, 4), normal(rng, n, 4), rng.random(n) < 0.9, scalar(rng, 0.1, 0.5)),
        ),
        Case(
            "rotated",
            lambda boxes, scores, least: jo.multiclass_nms(
                boxes, scores, 0.6, max_output=6, max_output_per_class=2, min_size=least, rotated=True
            ),
            lambda rng, n: (rotated_clusters(rng, n, 3), normal(rng, n, 3), scalar(rng, 5, 15)),
        ),
    ],
    paths=[heads],
    large=[
        Large(
            "images",
            lambda boxes, scores: jo.multiclass_nms(boxes, scores, 0.5, max_output=20),
            lambda rng: (clustered_boxes(rng, 7, 2001), normal16(rng, 7, 2001, 81)),
        )
    ],
    limits=[
        Limit(
            "multiclass_nms: the number of scores",
            2**27,
            lambda n: jo.multiclass_nms(jnp.zeros((n, 4)), jnp.zeros((n, 8)), 0.5),
        )
    ],
    whole_numbers=WholeNumbers(
        {"boxes": BOXES, "scores": SCORES, "iou_threshold": 0, "eta": 1, "score_threshold": 0, "min_size": 1},
        sizes={"max_output": 3},
        counts={"pre_nms_top_k": 3, "pre_nms_top_k_per_class": 3, "max_output_per_class": 3},
    ),
)
