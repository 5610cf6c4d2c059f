import numpy as np

import jax_ops as jo
from tests.elementwise.paths import layouts
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.strided.inputs import overlapping
from tests.strided.paths import windows

SPEC = OpSpec(
    "as_strided",
    cases=[
        Case(
            "overlapping",
            lambda x: jo.as_strided(x, (*np.shape(x)[:-1], 3, 2), *overlapping(x)),
            lambda rng, n: (normal(rng, n, 4),),
            any_shape=True,
        )
    ],
    paths=[layouts, windows],
    large=[
        Large(
            "flat",
            lambda x: jo.as_strided(x, (x.size // 403, 400), (403, -1), 399),
            lambda rng: (normal16(rng, 7 * 403),),
        )
    ],
    whole_numbers=WholeNumbers({"x": [1, 2]}, sizes={"shape": [2], "strides": [1], "offset": 0}, may_refuse=True),
    uses_shared_loop=True,
)
