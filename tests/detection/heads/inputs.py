"""Inputs and assertions shared by the tests and specs of the three ops that return `Detections`."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.heads import oracle
from tests.detection.inputs import BOXES, IMAGE
from tests.inputs import (
    anchor_grid,
    assert_close,
    assert_same,
    clustered_boxes,
    f32,
    normal,
    normal16,
    spoil,
    unaligned,
)

nan, inf = np.nan, np.inf

BATCHES = [1, 3, 40, 140, 600]  # the GPU picks its team and block sizes by the number of images
TYPES = [  # of scores, of deltas, and of anchors or boxes
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "bfloat16"),
    ("float64", "float64", "float64"),
    ("float16", "bfloat16", "float32"),
    ("bfloat16", "float32", "int32"),
    ("float32", "float16", "bfloat16"),
    ("float16", "float32", "float64"),
    ("bfloat16", "float16", "float64"),
    ("float32", "bfloat16", "float64"),
    ("float64", "float32", "float32"),
    ("float32", "float64", "float16"),
]

# Arguments in whole numbers.
SCORES = [[3000], [2000], [1]]
HEAD = {"deltas": [[1, 0, 1, 1]] * 3, "anchors": BOXES, "image_size": IMAGE, "weights": [1, 1, 1, 1]}
HEAD |= {"iou_threshold": 0, "eta": 1}


def two_levels(x, axis):
    return jnp.split(jnp.asarray(x), [np.shape(x)[axis] // 3], axis)


def large_head(rng, n, *classes):
    return normal16(rng, 7, n, 4) / 4, normal16(rng, 7, n, *classes), anchor_grid(n)


def _last_bits(rng, i, dtype):
    return 1 + float(jnp.finfo(dtype).eps) * rng.integers(3, size=i.size)


def _around_zero(rng, i, dtype):
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    return np.where(rng.random(i.size) < 20 / i.size, tiny, rng.choice([0.0, -0.0, -tiny], i.size))


# Scores for the flat indices `i` of one level of one image.
PATTERNS = {
    "random": lambda rng, i, _: rng.standard_normal(i.size),
    "ties": lambda rng, i, _: rng.integers(-3, 4, i.size),
    "equal": lambda rng, i, _: 0 * i + 0.5,
    "ascending": lambda rng, i, _: i / i.size,
    "descending": lambda rng, i, _: -i / i.size,
    "last-bits": _last_bits,
    "around-zero": _around_zero,
    "infinite": lambda rng, i, _: rng.choice([inf, 0, nan, -nan, -inf], i.size, p=[1e-4, 1e-4, 0.2, 0.2, 0.5998]),
    "mostly-nan": lambda rng, i, _: np.where(rng.random(i.size) < 60 / i.size, -rng.random(i.size), nan),
    "crowded": lambda rng, i, _: rng.random(i.size) + ((i + rng.integers(i.size)) % (i.size // 3 + 1) < 400),
    "far-apart": lambda rng, i, _: rng.random(i.size) + (i % 257 == 0),
    "at-the-ends": lambda rng, i, _: rng.random(i.size) + ((i < 9) | (i >= i.size - 9)),
}


def patterned(rng, pattern, batch, *shape, dtype="float32"):
    i, dtype = np.arange(math.prod(shape)), jnp.dtype(dtype)
    return np.stack([PATTERNS[pattern](rng, i, dtype).reshape(shape) for _ in range(batch)]).astype(dtype)


def crowd(rng, *shape, loners=12):
    """Near copies of one box, and a few boxes elsewhere: survivors are rare, and appear at any rank."""
    boxes = f32([100, 100, 200, 200]) + f32(rng.uniform(-6, 6, (*shape, 4)))
    rows = boxes.reshape(-1, 4)
    corners = rng.uniform(200, 390, (min(loners, len(rows)), 2))
    rows[rng.choice(len(rows), len(corners), replace=False)] = np.hstack([corners, corners + 8])
    return boxes


def pyramid(rng, batch, sizes, *classes, pattern="random", types=("float32",) * 3, boxes=clustered_boxes):
    """The arguments that have a batch axis, and the anchors."""
    images = {
        "deltas": [(0.03 * normal(rng, batch, a, 4)).astype(jnp.dtype(types[1])) for a in sizes],
        "scores": [patterned(rng, pattern, batch, a, *classes, dtype=types[0]) for a in sizes],
        "image_size": f32(rng.integers(380, 480, (batch, 2))),
    }
    return images, [boxes(rng, a).astype(jnp.dtype(types[2])) for a in sizes]


def combinations(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def name_of(options):
    return ",".join(f"{name}={value}" for name, value in options.items() if value is not None and value is not False)


def pick(rng, *values):
    return values[rng.integers(len(values))]


def any_suppression(rng):
    return {
        "iou_threshold": pick(rng, 0.3, 0.5, 0.7, 0.9, 0.9, pick(rng, -0.5, 0.0, 1.0, inf, nan)),
        "eta": pick(rng, 1.0, 1.0, 0.95, 0.8, pick(rng, 0.0, -1.0, 2.0, nan)),
    }


def any_score_threshold(rng):
    return pick(rng, 0.05, 0.3, 0.5, pick(rng, -inf, -0.5, 0.0, 1.0, 2.0, nan))


def roughen(rng, images):
    """Makes scores tie, and gives the last image hostile values in every argument."""
    images = images | {"scores": jax.tree.map(lambda x: x.round(1), images["scores"])}
    return jax.tree.map(lambda x: np.concatenate([x[:-1], spoil(rng, x[-1:], 0.08)]), images)


def check(op, images, *, shifted=False, **shared):
    """Compares `op` with its oracle, on a sample of a large batch. Only the arguments in `images` have a batch axis."""
    if shifted:
        leaves, tree = jax.tree.flatten(images)
        buffers, views = zip(*map(unaligned, leaves), strict=True)
        got = jax.jit(lambda *b: op(**tree.unflatten(v(x) for v, x in zip(views, b, strict=True)), **shared))(*buffers)
    else:
        got = op(**images, **shared)
    fields = {name: np.asarray(x) for name, x in vars(got).items()}
    batch = len(fields["count"])
    for i in np.linspace(0, batch - 1, min(batch, 8), dtype=int):
        image, result = jax.tree.map(lambda x, i=i: x[i], (images, fields))
        expected = getattr(oracle, op.__name__)(**image, **shared)
        for name in ("indices", "labels", "count", "scores", "boxes"):
            if result[name].dtype == expected[name].dtype == np.float64:  # two `exp`s may differ in the last bits
                assert_close(result[name], expected[name], 1e-15)
            else:
                assert_same(result[name], expected[name])
    assert_same(got.valid, np.arange(fields["indices"].shape[1]) < fields["count"][:, None])
    return jax.device_get(got)


def assert_reads_in_place(op, images, **shared):
    """No conversion or concatenation makes an array of 1,000 elements. Every level must be larger than that."""
    with jo.options(implementation="kernel"):
        text = jax.jit(lambda images: op(**images, **shared)).lower(images).as_text()
    assert "custom_call @jax_ops_" in text
    for line in re.findall(r"stablehlo\.(?:convert|concatenate) .*", text):
        assert math.prod(map(int, re.findall(r"(\d+)x", line.rpartition("tensor<")[2]))) < 1000, line


def assert_same_gradients(loss, plain, *args):
    """Close everywhere, and exactly zero in the same places."""
    got, expected = (jax.jit(jax.grad(f, range(len(args))))(*args) for f in (loss, plain))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_close(got, expected)
    assert_same(*jax.tree.map(lambda x: np.asarray(x) == 0, (got, expected)))
