import numpy as np

import jax_ops as jo
from tests.elementwise.paths import layouts
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "view",
    cases=[
        Case(
            "diagonal",
            lambda x: jo.view(x).diagonal(1, -1, -2)[..., None].broadcast_to((*np.shape(x)[:-2], 3, 2)).copy(),
            lambda rng, n: (normal(rng, n, 4, 3),),
            any_shape=True,
        )
    ],
    paths=[layouts],
    large=[Large("transposed", lambda x: jo.view(x).T.copy(), lambda rng: (normal16(rng, 7, 130),), result_axes=1)],
    whole_numbers=WholeNumbers({"x": [1, 2]}, may_refuse=True),
    uses_shared_loop=True,
)
