import jax
import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, scalar
from tests.op_spec import Case, Large, OpSpec, WholeNumbers


def product(values, scales, tensor_scale):
    dtype = jnp.float64 if isinstance(values, jax.Array) and values.dtype == jnp.float64 else jnp.float32
    return jo.dequantize(jo.Quantized(values, scales, tensor_scale, tensor_scale), dtype)


SPEC = OpSpec(
    "dequantize",
    cases=[
        Case(
            "blocks",
            product,
            lambda rng, n: (normal(rng, n, 20), normal(rng, n, 2), scalar(rng, 1, 2)),
            kernels=0,
        )
    ],
    large=[
        Large(
            "rows",
            lambda x, scales: jo.dequantize(jo.Quantized(x, scales, 1.0, 1.0), jnp.bfloat16),
            lambda rng: (normal(rng, 7, 1056, dtype=jnp.float8_e4m3fn), normal(rng, 7, 33)),
        )
    ],
    whole_numbers=WholeNumbers({"q": jo.Quantized([[1, 2]], [[2**32]], 1, 1), "dtype": jnp.float32}),
)
