import jax.numpy as jnp

import jax_ops as jo
from tests.elementwise.paths import trees
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers


def leaf(x):
    """The shared tests also pass lists for arrays, and text to see it refused."""
    return x if getattr(x, "dtype", None) == jnp.float32 else jo.cast(x, jnp.float32)


SPEC = OpSpec(
    "cast_tree",
    cases=[
        Case(
            "nearest",
            lambda x: jo.cast_tree({"x": leaf(x), "step": 1}, jnp.bfloat16)["x"],
            lambda rng, n: (normal(rng, n, 3),),
            smooth=False,
            any_shape=True,
            dtypes=("bfloat16",),
        )
    ],
    paths=[trees],
    large=[Large("flat", lambda x: jo.cast_tree([x], jnp.float8_e5m2)[0], lambda rng: (normal16(rng, 1001),))],
    whole_numbers=WholeNumbers({"tree": {"x": 1}, "dtype": jnp.float16}),
    uses_shared_loop=True,
)
