import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "take_valid",
    cases=[
        Case(
            "rows",
            jo.take_valid,
            lambda rng, n: (normal(rng, n, 3), rng.integers(-1, max(n, 1), 6, dtype=np.int32)),
            kernels=0,
        )
    ],
    large=[Large("images", jo.take_valid, lambda rng: (normal16(rng, 7, 99, 65), rng.integers(-1, 99, (7, 9))))],
    limits=[
        Limit(
            "take_valid: the number of rows", 2**31 - 1, lambda n: jo.take_valid(jnp.zeros(n), jnp.zeros(1, jnp.int32))
        )
    ],
    whole_numbers=WholeNumbers({"x": np.float32([1, 2]), "fill": 0}, indices={"indices": [0, -1]}),
)
