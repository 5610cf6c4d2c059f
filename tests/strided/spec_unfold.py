import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.strided.paths import windows

SPEC = OpSpec(
    "unfold",
    cases=[
        Case(
            "middle",
            lambda x: jo.unfold(x, 3, 2, axis=-2),
            lambda rng, n: (normal(rng, n, 8, 2),),
            any_shape=True,
        ),
        Case(
            "patches",
            lambda x: jo.unfold(x, (3, 2), (2, 1), axis=(-2, -3), padding=[1, (0, 2)]),
            lambda rng, n: (normal(rng, n, 4, 5, 2),),
            any_shape=True,
        ),
    ],
    paths=[windows],
    large=[Large("signals", lambda x: jo.unfold(x, 400, 160), lambda rng: (normal16(rng, 7, 1001),))],
    whole_numbers=WholeNumbers({"x": [1, 2]}, sizes={"size": 1, "axis": 0}, counts={"step": 1}, may_refuse=True),
    uses_shared_loop=True,
)
