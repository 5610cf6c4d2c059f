import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, normal16, quadrilaterals, scalar, spoil, unaligned
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.inputs import MAP, two_maps


def some_void_quads(rng, n):
    """Some cross themselves, and so are void."""
    quads = quadrilaterals(rng, n, height=6, width=7)
    quads[2::5] = quads[2::5, [0, 2, 1, 3]]
    return quads


def _transform_and_gradients(rng, dtype, size, channels, count, output_size, layout="NHWC", offset=False):
    features = two_maps(rng, dtype, size, channels, layout)
    features, view = unaligned(features) if offset else (features, lambda x: x)
    quads = spoil(rng, quadrilaterals(rng, count, height=size, width=size), 0.02)
    quads[0] = [[1, 1], [9e5, -7e5], [1e6, 8e5], [1, 3]]  # far larger than the map
    quads[1] = [[2, 2], [2.01, 2], [2.01, 2.01], [2, 2.01]]  # far smaller than a pixel
    quads[2] = [[0, 0], [size, 1], [size, 1.001], [0, size]]  # nearly a triangle, so the projection's divisor nears 0
    index = np.concatenate([[0, 1, 1], rng.integers(-1, 3, count - 3)])

    def transform(x, quads):
        return jo.roi_perspective_transform(view(x), quads, output_size, image_index=index, layout=layout).values

    @jax.jit
    def run(features, quads):
        values, pull = jax.vjp(transform, features, quads)
        return pull(values), jax.jvp(transform, (features, quads), (features, quads))

    return run(features, quads)


def paths(rng, chosen):
    settings = [
        {"size": 6, "channels": 264, "count": 8, "output_size": (4, 7)},
        {"size": 6, "channels": 135, "count": 8, "output_size": 3, "offset": True},
        {"size": 6, "channels": 40, "count": 8, "output_size": (1, 9), "layout": "NCHW"},
        {"size": 9, "channels": 64, "count": 8, "output_size": (20, 30)},
        {"size": 128, "channels": 3, "count": 12, "output_size": (32, 70)},
        {"size": 128, "channels": 7, "count": 300, "output_size": (9, 1), "layout": "NCHW"},
        {"size": 3, "channels": 8, "count": 1100, "output_size": 2},
        {"size": 2, "channels": 1, "count": 40, "output_size": (20, 30)},
        {"size": 1, "channels": 3, "count": 40, "output_size": 5, "layout": "NCHW"},
    ]
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        yield (dtype, setting), _transform_and_gradients(rng, dtype, **setting)


def far_quads(rng):
    return quadrilaterals(rng, 5, height=12, width=12) + 83


def transform(x, quads, **options):
    return jo.roi_perspective_transform(x, quads, 7, **options).values


def transform_zeros(features=(4, 4, 1), quads=1, output_size=1):
    return jo.roi_perspective_transform(jnp.zeros(features), jnp.zeros((quads, 4, 2)), output_size)


SPEC = OpSpec(
    "roi_perspective_transform",
    cases=[
        Case(
            "plain",
            lambda features, quads, scale: jo.roi_perspective_transform(features, quads, (3, 4), spatial_scale=scale),
            lambda rng, n: (normal(rng, 6, 7, 4), some_void_quads(rng, n), scalar(rng, 0.5, 1.2)),
            dtypes=("float32", "bool"),
        )
    ],
    paths=[paths],
    large=[
        Large(
            "images",
            with_vjp(transform, 2),
            lambda rng: (normal16(rng, 7, 9, 10, 128), quadrilaterals(rng, 7, 2, height=9, width=10)),
        ),
        Large(
            "channels",
            with_vjp(transform),
            lambda rng: (normal16(rng, 96, 96, 56), far_quads(rng)),
            axes=(2, None),
            result_axes=(3, 2),
        ),
    ],
    limits=[
        Limit("roi_perspective_transform: the number of regions", 2**29, lambda n: transform_zeros(quads=n)),
        Limit(
            "roi_perspective_transform: the number of bins in a call",
            2 * 10**7,
            lambda n: transform_zeros(quads=n, output_size=10),
        ),
    ],
    whole_numbers=WholeNumbers(
        {"features": [MAP], "quads": [[[0, 0], [1, 0], [1, 1], [0, 1]]], "spatial_scale": 1},
        sizes={"output_size": 2},
        indices={"image_index": [0]},
    ),
)
