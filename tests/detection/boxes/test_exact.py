"""The arithmetic of the plain forms for boxes, against NumPy's, which rounds every step correctly."""

import jax
import numpy as np
import pytest

from jax_ops.core import exp_log
from jax_ops.detection.boxes import exact, plain
from tests.detection.boxes import oracle
from tests.inputs import assert_same, clustered_boxes, spoil


def optimised(function, *arrays):
    """Only optimised code has fused multiply-adds."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})(*arrays)


@pytest.mark.parametrize("offset", [0, 1])
def test_iou_has_the_bits_of_the_formula(device, rng, offset):
    boxes = spoil(rng, clustered_boxes(rng, 300, per_object=100), 0.05)
    got = optimised(lambda x: plain.iou(plain.corners(x[:, None]), plain.corners(x), offset), boxes)
    assert_same(got, oracle.box_iou(boxes, boxes, pixel_offset=offset))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_quotient_is_compared_as_if_it_were_rounded(device, rng, x64, dtype):
    a, b = (rng.uniform(1, 2, (2, 20_000)) * 2.0 ** rng.integers(-40, 40, (2, 20_000))).astype(dtype)
    a[:5000], b[:5000] = rng.integers(1, 64, (2, 5000))
    a[5000:6000] = np.nextafter(b[5000:6000], rng.choice([0, np.inf], 1000).astype(dtype))
    bits = (a / b).view(f"i{a.itemsize}")
    near = (bits + np.arange(-12, 13, dtype=bits.dtype)[:, None]).view(dtype)
    a[-4:], b[-4:] = (0, 0, np.nan, 1), (0, -1, np.nan, np.inf)
    special = np.array([0, -0.0, -np.finfo(dtype).smallest_subnormal, -1, -np.inf, np.inf, np.nan, -np.nan], dtype)
    thresholds = np.vstack([near, np.repeat(special[:, None], len(a), 1)])
    assert_same(optimised(exact.quotient_exceeds, a, b, thresholds), np.where(a / b > 0, a / b, 0) > thresholds)


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "formula"), [("exp", np.exp), ("log", np.log), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_exp_and_log_give_the_nearest_float32(device, rng, x64, name, formula, dtype):
    x = np.r_[rng.normal(size=10_000), rng.uniform(-87, 90, 10_000), 0, 1e-20, -1e30, 1e30, -np.inf, np.inf, np.nan]
    x = (np.exp(x) if name == "log" else x).astype(dtype)
    got, expected = optimised(getattr(exp_log, name), x), formula(x.astype(float)).astype(dtype)
    np.testing.assert_allclose(got, expected, rtol=0 if dtype == np.float32 else 5e-16)
