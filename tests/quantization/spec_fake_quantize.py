import jax_ops as jo
from tests.inputs import normal, normal16, raw_keys, scalar
from tests.op_spec import Case, Large, OpSpec, WholeNumbers
from tests.quantization.inputs import paths

SPEC = OpSpec(
    "fake_quantize",
    cases=[
        Case(
            "tensor",
            lambda x: jo.fake_quantize(x, "e4m3"),
            lambda rng, n: (normal(rng, n, 5),),
            smooth=False,
            any_shape=True,
            kernels=2,
        ),
        Case(
            "given",
            lambda x, scale, key: jo.fake_quantize(x, "nvfp4", scale=scale, rounding="stochastic", key=key),
            lambda rng, n: (normal(rng, n, 20), scalar(rng, 4e-4, 6e-4), raw_keys(rng)),
            smooth=False,
            broadcasts=False,
        ),
    ],
    paths=[paths],
    large=[Large("rows", lambda x: jo.fake_quantize(x, "mxfp4"), lambda rng: (normal16(rng, 7, 1056),))],
    whole_numbers=WholeNumbers({"x": [[1.0, 2.0]], "format": "e4m3", "scale": 1}, may_refuse=True),
    takes_integers=False,
)
