import jax.numpy as jnp

import jax_ops as jo
from tests.detection.heads.inputs import HEAD, large_head, two_levels
from tests.detection.heads.paths import heads
from tests.detection.inputs import head_arrays
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def propose_zeros(*sizes):
    return jo.generate_proposals(*([jnp.zeros((n, *row)) for n in sizes] for row in ((4,), (), (4,))), (9, 9))


SPEC = OpSpec(
    "generate_proposals",
    cases=[
        Case(
            "levels",
            lambda deltas, scores, anchors, size: jo.generate_proposals(
                deltas, two_levels(scores, -1), anchors, size, pre_nms_top_k=2, max_output=6
            ),
            head_arrays,
            differentiable=False,
        )
    ],
    paths=[heads],
    large=[
        Large(
            "images",
            lambda *large_head: jo.generate_proposals(*large_head, (400, 400), pre_nms_top_k=100, max_output=20),
            lambda rng: large_head(rng, 40_001),
            axes=(0, 0, None),
        )
    ],
    limits=[
        Limit("generate_proposals: the number of scores", 2**29, lambda n: propose_zeros(2**29, n)),
        Limit("generate_proposals: deltas", 16, lambda n: propose_zeros(*[1] * n)),
    ],
    whole_numbers=WholeNumbers(
        HEAD | {"scores": [1, 2000, 3000], "min_size": 0}, sizes={"max_output": 3}, counts={"pre_nms_top_k": 3}
    ),
)
