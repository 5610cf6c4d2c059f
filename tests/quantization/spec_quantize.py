import jax_ops as jo
from tests.inputs import normal, normal16, raw_keys, scalar
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.quantization.inputs import constant, paths

CONSTANT = {"differentiable": False, "smooth": False, "any_shape": True, "broadcasts": False}

SPEC = OpSpec(
    "quantize",
    cases=[
        Case(
            "mxfp8",
            lambda x: jo.quantize(constant(x), "mxfp8"),
            lambda rng, n: (normal(rng, n, 3, 40),),
            dtypes=("float8_e4m3fn", "float8_e8m0fnu", "float32"),
            **CONSTANT,
        ),
        Case(
            "nvfp4",
            lambda x, key: jo.quantize(constant(x), "nvfp4", rounding="stochastic", key=key),
            lambda rng, n: (normal(rng, n, 3, 20), raw_keys(rng)),
            kernels=2,
            dtypes=("float4_e2m1fn", "float8_e4m3fn", "float32"),
            **CONSTANT,
        ),
        Case(
            "delayed",
            lambda x, scale: jo.quantize(constant(x), "e5m2", scale=scale),
            lambda rng, n: (normal(rng, n, 3, 5), scalar(rng, 1e-5, 1e-4)[None].repeat(n)),
            dtypes=("float8_e5m2", "float32"),
            **CONSTANT,
        ),
    ],
    paths=[paths],
    large=[Large("rows", lambda x: jo.quantize(x, "mxfp8").values, lambda rng: (normal16(rng, 7, 1056),))],
    whole_numbers=WholeNumbers({"x": [[1.0, 2.0]], "format": "e4m3", "scale": 1}, may_refuse=True),
    takes_integers=False,
)
