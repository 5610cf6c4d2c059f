"""Random inputs, assertions on pytrees, and a fresh interpreter."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo

HOSTILE = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, 2.0**20, -(2.0**20), 1e-40, 0.0, -0.0], np.float32)

INTEGERS = [np.dtype(f"{kind}int{bits}") for kind in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(t) for t in (jnp.float8_e4m3fn, jnp.float8_e5m2, np.float16, jnp.bfloat16, np.float32, np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]

# One rounding of the result for 16 bits. In float32, the rounding of coordinates dominates.
REGION_TOLERANCE = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2e-5, "float64": 1e-12}


def f32(values):
    return np.array(values, np.float32)


def clustered_boxes(rng, *shape, per_object=8, dtype=np.float32):
    """Jittered copies of a few objects, since scattered boxes seldom suppress each other."""
    objects = max(shape[-1] // per_object, 1)
    corner, size = rng.uniform(0, 400, (objects, 2)), rng.uniform(10, 80, (objects, 2))
    owner = rng.integers(objects, size=shape)
    boxes = np.concatenate([corner, corner + size], -1)[owner]
    return (boxes + rng.normal(0, 0.1, (*shape, 4)) * np.tile(size, 2)[owner]).astype(dtype)


def turned(rng, boxes, spread=4):
    """Upright boxes as rotated ones. Those at about one place get about one angle, so clusters stay clusters."""
    centre, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    angle = spread * np.sin(centre.sum(-1, keepdims=True) / 150) + rng.normal(0, 0.2, (*boxes.shape[:-1], 1))
    return np.concatenate([centre, size, angle], -1).astype(boxes.dtype)


def rotated_clusters(rng, *shape, **options):
    return turned(rng, clustered_boxes(rng, *shape, **options))


def regions(rng, *shape, height, width, dtype=np.float32):
    """From much less than a pixel to the whole map, and some partly off it."""
    extent = np.array([width, height])
    centre = rng.uniform(-0.1, 1.1, (*shape, 2)) * extent
    size = np.exp(rng.uniform(np.log(0.3), np.log(extent + 1), (*shape, 2)))
    return np.concatenate([centre - size / 2, centre + size / 2], -1).astype(dtype)


def anchor_grid(n, extent=400):
    """The first `n` anchors of a square grid, row by row, with three shapes in each cell, on quarter pixels."""
    side = int(np.ceil(np.sqrt(n / 3)))
    y, x = np.indices((side, side)).reshape(2, -1, 1) * extent / max(side, 1)
    half = np.array([[16, 16], [44, 22], [24, 48]])
    centre = np.round(4 * np.stack([x, y], -1)) / 4
    return f32(np.concatenate([centre - half, centre + half], -1).reshape(-1, 4)[:n])


def ground_truth(rng, anchors, *shape, dtype=np.float32):
    """Anchors disturbed by anything from nothing to half their size, so that IoUs fall on both sides of thresholds."""
    boxes = rng.choice(anchors if len(anchors) else anchor_grid(12), shape).astype(float)
    size = np.tile(np.abs(boxes[..., 2:] - boxes[..., :2]), 2)
    return (boxes + size * rng.uniform(-1, 1, boxes.shape) * rng.choice([0, 0.05, 0.2, 0.5], (*shape, 1))).astype(dtype)


def labelled(rng, *shape, positive=0.2, negative=0.6):
    """The three fields of a `Matches`, with these shares of positives and negatives."""
    u = rng.random(shape)
    status = np.select([u < positive, u < positive + negative], [1, 0], -1).astype(np.int32)
    return status, np.where(status == 1, rng.integers(99, size=shape, dtype=np.int32), -1), f32(u)


def pyramid_regions(rng, *shape, extent, smallest, dtype=np.float32):
    """Their sides are log-uniform, from `smallest` to the image's `extent`."""
    centre = rng.uniform(0, extent, (*shape, 2))
    side = np.exp(rng.uniform(np.log(smallest), np.log(extent), (*shape, 1)))
    size = side * rng.uniform(0.7, 1.4, (*shape, 2))
    return np.concatenate([centre - size / 2, centre + size / 2], -1).astype(dtype)


def quadrilaterals(rng, *shape, height, width, radius=None, dtype=np.float32):
    """Four points round an ellipse, so convex: at any angle, half of them mirrored, and some partly off the map."""
    low, high = radius or (0.15 * max(height, width), 0.5 * max(height, width))
    angle = np.pi / 2 * (np.arange(4) + rng.uniform(-0.2, 0.2, (*shape, 4))) + rng.uniform(0, 7, (*shape, 1))
    angle *= rng.choice([-1, 1], (*shape, 1))
    centre, radii = rng.random((*shape, 1, 2)) * [width, height] - 0.5, rng.uniform(low, high, (*shape, 1, 2))
    return (centre + radii * np.stack([np.cos(angle), np.sin(angle)], -1)).astype(dtype)


def normal(rng, *shape, dtype=np.float32):
    x = rng.standard_normal(shape)
    return np.asarray(x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def normal16(rng, *shape):
    return normal(rng, *shape, dtype=jnp.bfloat16)


def complex_normal(rng, *shape):
    return normal(rng, *shape, dtype=np.complex64)


def scalar(rng, low, high):
    return np.asarray(rng.uniform(low, high), np.float32)


def raw_keys(rng, *shape):
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def sample(rng, shape, dtype):
    """Values of any dtype: all of an integer's range, or floats near 1."""
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return normal(rng, *shape, dtype=dtype)


def spoil(rng, x, share=0.15):
    """Replaces some values with NaN, infinities, extremes or, in integers, wild numbers."""
    if x.dtype == bool:
        return x
    wild = HOSTILE if x.dtype.kind in "fc" else np.array([-1, -(2**31), 2**31 - 1, 1000])
    return np.where(rng.random(x.shape) < share, rng.choice(wild, x.shape), x).astype(x.dtype)


def unaligned(x):
    """Under `jit`, `x` as a slice that starts one element into a buffer. Call as `unaligned(x)` outside, and apply the
    returned function to the returned buffer inside."""
    return np.concatenate([x.ravel()[:1], x.ravel()]), lambda buffer: buffer[1:].reshape(x.shape)


def python(code, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.run([sys.executable, *code], env=environment, capture_output=True, text=True, timeout=300)


def assert_fields(got, expected, image=()):
    """One image of a result against an oracle's fields, bit for bit."""
    assert_same({name: np.asarray(x)[image] for name, x in vars(got).items()}, expected)


def assert_same(got, expected):
    def check(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert a.dtype == b.dtype
        if a.dtype in FLOATS:  # NumPy's test does not know every format's NaN
            a, b = a.astype(float), b.astype(float)
        np.testing.assert_array_equal(a, b, strict=True)

    jax.tree.map(check, got, expected)


def assert_close(got, expected, tolerance=1e-5):
    """Relative to the largest finite expected value; integers must be equal."""

    def check(a, b):
        exact = np.asarray(a).dtype.kind in "iub"
        a, b = (np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (a, b))
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=0 if exact else tolerance * scale)

    jax.tree.map(check, got, expected)


def conv_norm(rng, *kernel_shape, dtype=np.float32):
    channels = kernel_shape[-1]
    kernel = normal(rng, *kernel_shape, dtype=dtype)
    scale, bias, mean = normal(rng, 3, channels, dtype=dtype)
    return jo.ConvNorm(kernel, scale, bias, mean, rng.uniform(0.5, 2, channels).astype(dtype))
