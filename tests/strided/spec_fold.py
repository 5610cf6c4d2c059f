import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers
from tests.strided.paths import windows

SPEC = OpSpec(
    "fold",
    cases=[
        Case("last", lambda x: jo.fold(x, 8, 2), lambda rng, n: (normal(rng, n, 3, 3),)),
        Case(
            "tiles",
            lambda x: jo.fold(x, (5, 4), (2, 1), padding=[1, 0]),
            lambda rng, n: (normal(rng, n, 3, 3, 3, 2),),
        ),
    ],
    paths=[windows],
    large=[Large("signals", lambda x: jo.fold(x, 1001, 160), lambda rng: (normal16(rng, 7, 4, 400),))],
    limits=[
        Limit("fold: the number of elements", 2**20, lambda n: jo.fold(jnp.zeros((2**20, 1, 2)), n, 2**20)),
        Limit("fold: the batch size", 2**30, lambda n: jo.fold(jnp.zeros((n, 2, 63)), 64)),
    ],
    whole_numbers=WholeNumbers(
        {"windows": [[1, 2]]}, sizes={"length": 2, "axis": 0}, counts={"step": 1}, may_refuse=True
    ),
    uses_shared_loop=True,
)
