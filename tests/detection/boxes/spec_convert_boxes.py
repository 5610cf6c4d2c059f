import jax_ops as jo
from tests.detection.inputs import BOXES, large_sets
from tests.inputs import clustered_boxes, rotated_clusters
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "convert_boxes",
    cases=[
        Case(
            "cxcywh",
            lambda boxes: jo.convert_boxes(boxes, "yxyx", "cxcywh"),
            lambda rng, n: (clustered_boxes(rng, n),),
            kernels=0,
        ),
        Case(
            "corners",
            lambda boxes: jo.convert_boxes(boxes, "cxcywhr", "xyxyxyxy"),
            lambda rng, n: (rotated_clusters(rng, n),),
            kernels=0,
        ),
    ],
    large=[Large("images", lambda x: jo.convert_boxes(x, "xyxy", "cxcywh"), lambda rng: large_sets(rng)[:1])],
    whole_numbers=WholeNumbers({"boxes": BOXES, "source": "xyxy", "target": "xywh"}),
)
