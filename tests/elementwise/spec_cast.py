import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.elementwise.paths import layouts
from tests.inputs import DTYPES, complex_normal, normal, normal16, raw_keys
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def paths(rng, chosen):
    keys = jax.random.split(jax.random.key(0), 33)

    @jax.jit
    def run(x):
        options = [{}, {"rounding": "toward_zero", "saturate": True}, {"rounding": "stochastic", "key": keys[0]}]
        results = [jo.cast(x, target, **option) for target in DTYPES for option in options]
        results += [jo.cast(jo.view(x)[:, ::-1], target) for target in DTYPES]
        views = [x, x[:, :3], x[:, 0], jo.view(x)[:, :33].T]
        return results + [jo.cast(v, jnp.bfloat16, rounding="stochastic", key=keys) for v in views]

    for dtype in chosen(*(dtype.name for dtype in DTYPES)):
        noise = rng.integers(2 if dtype == "bool" else 256, size=(33, 131 * jnp.dtype(dtype).itemsize), dtype=np.uint8)
        yield dtype, run(noise.view(jnp.dtype(dtype)))


SPEC = OpSpec(
    "cast",
    cases=[
        Case(
            "view",
            lambda x: jo.cast(jo.view(x)[..., ::-2], jo.view(x).dtype, saturate=True),
            lambda rng, n: (complex_normal(rng, n, 5),),
            any_shape=True,
            dtypes=("complex64",),
        ),
        Case(
            "stochastic",
            lambda x, key: jo.cast(x, jnp.bfloat16, rounding="stochastic", key=key),
            lambda rng, n: (normal(rng, n, 3), raw_keys(rng)),
            smooth=False,
            broadcasts=False,
            dtypes=("bfloat16",),
        ),
    ],
    paths=[paths, layouts],
    large=[
        Large("flat", lambda x: jo.cast(x, jnp.int8), lambda rng: (normal16(rng, 1001) * 30,)),
        Large(
            "stochastic",
            lambda x, key: jo.cast(x, jnp.int8, rounding="stochastic", key=key),
            lambda rng: (normal16(rng, 7, 1001), raw_keys(rng, 7)),
        ),
    ],
    limits=[Limit("cast: the number of elements", 2**40, lambda n: jo.cast(jnp.zeros(n), jnp.int8))],
    whole_numbers=WholeNumbers({"x": [1, 2], "dtype": np.float32}),
    uses_shared_loop=True,
)
