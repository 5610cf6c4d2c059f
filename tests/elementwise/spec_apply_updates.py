import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.elementwise.paths import trees
from tests.elementwise.spec_cast_tree import leaf
from tests.inputs import normal, normal16, raw_keys
from tests.op_spec import Case, Large, OpSpec, WholeNumbers


def updated(x, update, key):
    """It takes one key, so its batch axes come from `vmap`. A bfloat16 gradient would be too coarse to compare."""

    def item(x, update, key):
        return jo.apply_updates([jax.lax.stop_gradient(x).astype(jnp.bfloat16)], [update], key=key)[0]

    for _ in range(key.ndim - 1):
        item = jax.vmap(item)
    return item(jnp.asarray(leaf(x)), leaf(update), key)


SPEC = OpSpec(
    "apply_updates",
    cases=[
        Case(
            "bfloat16",
            updated,
            lambda rng, n: (normal(rng, n, 3), normal(rng, n, 3), raw_keys(rng)),
            smooth=False,
            broadcasts=False,
            any_shape=True,
            dtypes=("bfloat16",),
        )
    ],
    paths=[trees],
    large=[
        Large("doubled", lambda x: jo.apply_updates(x, x, key=jax.random.key(0)), lambda rng: (normal16(rng, 1001),))
    ],
    whole_numbers=WholeNumbers({"params": 1.0, "updates": 2, "key": np.uint32([0, 1])}, may_refuse=True),
    uses_shared_loop=True,
)
