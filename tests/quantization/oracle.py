"""Scaled casts as their formulas read, block by block in NumPy. Values and scales come back as float64."""

import math

import jax.numpy as jnp
import numpy as np

from tests.elementwise.oracle import draws, round_part

F = np.float32
VALUES = {
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "mxfp8": jnp.float8_e4m3fn,
    "mxfp4": jnp.float4_e2m1fn,
    "nvfp4": jnp.float4_e2m1fn,
}
DEFAULT_BLOCKS = {"e4m3": (-1, -1), "e5m2": (-1, -1), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def _round(x, dtype, draw=None):
    rounding = "nearest_even" if draw is None else "stochastic"
    return round_part(np.asarray(x, np.longdouble), dtype, rounding, True, draw).astype(float)


def _multiplier(largest, size):
    return F(np.nan) if not np.isfinite(size) else min(F(largest) / size, F(2.0**126)) if size else F(1)


def _power(largest, size, rule, least):
    if size == 0:
        return least
    (fraction, exponent), (top_fraction, top_exponent) = math.frexp(size), math.frexp(largest)
    return max(exponent - top_exponent + (rule != "floor" and fraction > top_fraction), least)


@np.errstate(all="ignore")
def quantize(x, format, block=None, scale_rule=None, scale=None, key=None, first_position=0, colwise=False):
    """For one matrix: its values, scales, tensor scale and largest magnitude, and what they stand for."""
    x, largest = np.asarray(x).astype(F), float(jnp.finfo(VALUES[format]).max)
    height, width = (
        n if side == -1 else side for side, n in zip(block or DEFAULT_BLOCKS[format], x.shape, strict=True)
    )
    amax, tensor_scale = np.abs(x).max(), F(1)
    if format == "nvfp4":
        overall = _multiplier(448 * 6, amax) if scale is None else 1 / F(scale)
        tensor_scale = 1 / overall if scale is None else F(scale)
    scales = np.zeros((-(-x.shape[0] // height), -(-x.shape[1] // width)), F)
    scaled, repeated = np.zeros_like(x), np.zeros_like(x)
    for i, j in np.ndindex(scales.shape):
        part = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        size = np.abs(x[part]).max()
        if scale is not None and format != "nvfp4":
            stored = np.broadcast_to(F(scale), scales.shape)[i, j]
            multiplier = 1 / stored
        elif not np.isfinite(size):
            multiplier = stored = F(np.nan)
        elif format == "nvfp4":
            stored = F(_round(size * (overall * F(1 / 6)), jnp.float8_e4m3fn))
            multiplier = np.minimum(1 / (stored * tensor_scale), np.finfo(F).max) if stored != 0 else F(0)
        elif format.startswith("mx") or scale_rule == "ceil":
            power = _power(largest, float(size), scale_rule, -127 if format.startswith("mx") else -126)
            multiplier, stored = F(2.0**-power), F(2.0**power)
        else:
            multiplier = _multiplier(largest, size)
            stored = 1 / multiplier
        scales[i, j] = repeated[part] = stored
        scaled[part] = 0 if np.isnan(multiplier) else x[part] * multiplier
    positions = first_position + np.arange(x.size).reshape(x.shape)
    values = _round(scaled, VALUES[format], None if key is None else draws(key, positions, colwise))
    return (values, scales.astype(float), float(tensor_scale), float(amax)), F(values) * repeated * tensor_scale
