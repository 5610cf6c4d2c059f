import jax_ops as jo
from tests.inputs import normal, normal16
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.quantization.inputs import constant, paths

SPEC = OpSpec(
    "quantize_both",
    cases=[
        Case(
            "blocks",
            lambda x: jo.quantize_both(constant(x), "e4m3", block=(1, 128)),
            lambda rng, n: (normal(rng, n, 3, 6),),
            differentiable=False,
            smooth=False,
            any_shape=True,
            dtypes=("float8_e4m3fn", "float32"),
        )
    ],
    paths=[paths],
    large=[
        Large(
            "rows",
            lambda x: jo.quantize_both(x, "mxfp8").colwise.values,
            lambda rng: (normal16(rng, 224, 1056),),
            result_axes=1,
        )
    ],
    whole_numbers=WholeNumbers({"x": [[1.0, 2.0]], "format": "e4m3", "scale": 1}, may_refuse=True),
    takes_integers=False,
)
