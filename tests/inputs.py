"""Random inputs, and assertions on pytrees."""

import jax
import numpy as np

HOSTILE = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e9, 2.0**20, -(2.0**20), 1e-40, 0.0, -0.0], np.float32)


def f32(values):
    return np.array(values, np.float32)


def clustered_boxes(rng, *shape, per_object=8, dtype=np.float32):
    """Jittered copies of a few objects, since scattered boxes seldom suppress each other."""
    objects = max(shape[-1] // per_object, 1)
    corner, size = rng.uniform(0, 400, (objects, 2)), rng.uniform(10, 80, (objects, 2))
    owner = rng.integers(objects, size=shape)
    boxes = np.concatenate([corner, corner + size], -1)[owner]
    return (boxes + rng.normal(0, 0.1, (*shape, 4)) * np.tile(size, 2)[owner]).astype(dtype)


def regions(rng, *shape, height, width, dtype=np.float32):
    """From much less than a pixel to the whole map, and some partly off it."""
    extent = np.array([width, height])
    centre = rng.uniform(-0.1, 1.1, (*shape, 2)) * extent
    size = np.exp(rng.uniform(np.log(0.3), np.log(extent + 1), (*shape, 2)))
    return np.concatenate([centre - size / 2, centre + size / 2], -1).astype(dtype)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def spoil(rng, x, share=0.15):
    """Replaces some values with NaN, infinities, extremes or, in integers, wild numbers."""
    if x.dtype == bool:
        return x
    wild = HOSTILE if x.dtype.kind == "f" else np.array([-1, -(2**31), 2**31 - 1, 1000])
    return np.where(rng.random(x.shape) < share, rng.choice(wild, x.shape), x).astype(x.dtype)


def unaligned(x):
    """Under `jit`, `x` as a slice that starts one element into a buffer. Call as `unaligned(x)` outside, and apply the
    returned function to the returned buffer inside."""
    return np.concatenate([x.ravel()[:1], x.ravel()]), lambda buffer: buffer[1:].reshape(x.shape)


def assert_same(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True), got, expected)


def assert_close(got, expected, tolerance=1e-5):
    """Relative to the largest finite expected value; integers must be equal."""

    def check(a, b):
        exact = np.asarray(a).dtype.kind in "iub"
        a, b = np.asarray(a).astype(float), np.asarray(b).astype(float)
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=0 if exact else tolerance * scale)

    jax.tree.map(check, got, expected)
