import jax.numpy as jnp

import jax_ops as jo
from tests.elementwise.paths import broadcasts, layouts
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers

SPEC = OpSpec(
    "add",
    cases=[Case("rows", jo.add, lambda rng, n: (normal(rng, n, 3), normal(rng, 1, 3)))],
    paths=[layouts, broadcasts],
    large=[Large("outer", jo.add, lambda rng: (normal16(rng, 7, 1), normal16(rng, 130)), axes=(0, None))],
    limits=[
        Limit("add: the number of elements", 2**20, lambda n: jo.add(jnp.zeros((n, 1)), jnp.zeros(2**20))),
        Limit("add: the number of axes", 8, lambda n: jo.add(jnp.zeros((2**26, *[2] * (n - 1))), 1)),
    ],
    whole_numbers=WholeNumbers({"x": [3, 4], "y": 2}, may_refuse=True),
    uses_shared_loop=True,
)
