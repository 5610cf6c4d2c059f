import jax_ops as jo
from tests.elementwise.paths import broadcasts, layouts
from tests.inputs import complex_normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers, with_vjp

SPEC = OpSpec(
    "multiply",
    cases=[
        Case(
            "windows",
            lambda x, window: jo.multiply(jo.view(x).unfold(3, 2), jo.view(window)[..., None, None, :]),
            lambda rng, n: (complex_normal(rng, n, 8), complex_normal(rng, 3)),
            dtypes=("complex64",),
        )
    ],
    paths=[layouts, broadcasts],
    large=[Large("rows", with_vjp(jo.multiply, 2), lambda rng: (normal16(rng, 7, 130), normal16(rng, 7, 1)))],
    whole_numbers=WholeNumbers({"x": [3, 4], "y": 2}, may_refuse=True),
    uses_shared_loop=True,
)
