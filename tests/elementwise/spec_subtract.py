import jax_ops as jo
from tests.elementwise.paths import broadcasts, layouts
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers

SPEC = OpSpec(
    "subtract",
    cases=[Case("outer", jo.subtract, lambda rng, n: (normal(rng, n, 1), normal(rng, 1, 4)))],
    paths=[layouts, broadcasts],
    large=[Large("flat", jo.subtract, lambda rng: (normal16(rng, 1001), normal16(rng, 1001)))],
    whole_numbers=WholeNumbers({"x": [3, 4], "y": 2}, may_refuse=True),
    uses_shared_loop=True,
)
