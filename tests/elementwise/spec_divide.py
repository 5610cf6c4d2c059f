import jax_ops as jo
from tests.elementwise.paths import broadcasts, layouts
from tests.inputs import complex_normal, normal16
from tests.op_spec import SUMMED, Case, Large, OpSpec, WholeNumbers, with_vjp

SPEC = OpSpec(
    "divide",
    cases=[
        Case(
            "columns",
            jo.divide,
            lambda rng, n: (complex_normal(rng, n, 3), complex_normal(rng, n, 1) + 3),
            dtypes=("complex64",),
        )
    ],
    paths=[layouts, broadcasts],
    large=[
        Large(
            "columns",
            with_vjp(jo.divide, 2),
            lambda rng: (normal16(rng, 7, 130), abs(normal16(rng, 130)) + 1),
            axes=(0, None),
            result_axes=(0, 0, SUMMED),
        )
    ],
    whole_numbers=WholeNumbers({"x": [3, 4], "y": 2}, may_refuse=True),
    uses_shared_loop=True,
)
