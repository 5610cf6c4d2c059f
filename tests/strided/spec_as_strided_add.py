import jax_ops as jo
from tests.elementwise.paths import layouts
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.strided.inputs import overlapping
from tests.strided.paths import windows

SPEC = OpSpec(
    "as_strided_add",
    cases=[
        Case(
            "overlapping",
            lambda x, updates: jo.as_strided_add(x, updates, *overlapping(x)),
            lambda rng, n: (normal(rng, n, 4), normal(rng, n, 3, 2)),
            broadcasts=False,
            any_shape=True,
        )
    ],
    paths=[layouts, windows],
    large=[
        Large(
            "flat",
            lambda x, updates: jo.as_strided_add(x, updates, (403, 1)),
            lambda rng: (normal16(rng, 7 * 403), normal16(rng, 7, 400)),
        )
    ],
    whole_numbers=WholeNumbers({"x": [1, 2], "updates": 1}, sizes={"strides": (), "offset": 0}, may_refuse=True),
    uses_shared_loop=True,
)
