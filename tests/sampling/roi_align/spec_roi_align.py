import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, normal16, regions, scalar, spoil, unaligned
from tests.op_spec import SUMMED, Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.inputs import MAP, ROIS, any_angle, two_maps


def _pool_and_gradients(rng, dtype, size, channels, count, bins, layout="NHWC", ratio=0, offset=False, rotated=False):
    features = two_maps(rng, dtype, size, channels, layout)
    features, view = unaligned(features) if offset else (features, lambda x: x)
    rois = regions(rng, count, height=size, width=size)
    rois[0] = [-20 * size, -30 * size, 30 * size, 20 * size]  # too large for the kernel's tables of weights
    rois = any_angle(rng, rois) if rotated else rois
    rois[1:] = spoil(rng, rois[1:], 0.05)
    options = {"image_index": rng.integers(-1, 3, count), "layout": layout, "sampling_ratio": ratio, "rotated": rotated}

    @jax.jit
    def run(features, rois):
        pooled, pull = jax.vjp(lambda x, rois: jo.roi_align(view(x), rois, bins, **options), features, rois)
        return pull(pooled)

    return run(features, rois)


def paths(rng, chosen):
    settings = [
        {"size": 6, "channels": 264, "count": 6, "bins": 7},
        {"size": 6, "channels": 135, "count": 6, "bins": 3, "offset": True},
        {"size": 6, "channels": 136, "count": 6, "bins": 7, "layout": "NCHW", "ratio": 2},
        {"size": 6, "channels": 13, "count": 6, "bins": (2, 3), "layout": "NCHW"},
        {"size": 66, "channels": 8, "count": 6, "bins": 3},
        {"size": 66, "channels": 8, "count": 200, "bins": 7},
        {"size": 19, "channels": 136, "count": 6, "bins": (2, 9), "layout": "NCHW"},
        {"size": 30, "channels": 140, "count": 6, "bins": 7, "layout": "NCHW"},
        {"size": 18, "channels": 13, "count": 6, "bins": 3, "layout": "NCHW"},
        {"size": 128, "channels": 3, "count": 12, "bins": (50, 45), "ratio": 2},
        {"size": 3, "channels": 8, "count": 1100, "bins": 2, "ratio": 1},
    ]
    settings += [settings[i] | {"rotated": True} for i in (0, 1, 2, 8, 9, 10)]
    settings.append({"size": 3, "channels": 8, "count": 200, "bins": 7, "ratio": 3, "rotated": True})  # crowded
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        yield (dtype, setting), _pool_and_gradients(rng, dtype, **setting)
    for channels, layout in (1, "NHWC"), (135, "NHWC"), (3, "NCHW"):
        image, rois = two_maps(rng, "float32", 18, channels, layout)[0] > 0, regions(rng, 9, height=18, width=18)
        pool = partial(jo.roi_align, output_size=3, layout=layout)
        yield ("bytes", channels), (pool(image, spoil(rng, rois)), pool(image, any_angle(rng, rois), rotated=True))
    rois = regions(rng, 9, 2, height=6, width=6)
    shared = jax.grad(lambda x: jax.vmap(lambda rois: jo.roi_align(x, rois, 2))(rois).sum())
    yield "a shared map", shared(normal(rng, 6, 6, 8))
    features, rois = normal(rng, 40, 40, 4100), spoil(rng, regions(rng, 9, height=40, width=40), 0.05)
    for bins in 3, 14:
        yield ("a map as large as the cache", bins), jo.roi_align(features, rois, bins)


def far_rois(rng):
    """In the last rows of a map of 96 x 96, where the offsets are largest."""
    return regions(rng, 5, height=12, width=12) + 83


def pool(x, rois, **options):
    return jo.roi_align(x, rois, 7, **options)


def pool_zeros(features=(4, 4, 1), rois=1, output_size=1, **options):
    return jo.roi_align(jnp.zeros(features), jnp.zeros((rois, 4)), output_size, **options)


def stack_gradient(images):
    rois, index = jnp.zeros((1, 4)), jnp.zeros(1, jnp.int32)
    return jax.grad(lambda x: jo.roi_align(x, rois, 1, image_index=index).sum())(jnp.zeros((images, 2, 4, 1)))


SPEC = OpSpec(
    "roi_align",
    cases=[
        Case(
            "plain",
            lambda features, rois, scale: jo.roi_align(features, rois, (2, 3), spatial_scale=scale),
            lambda rng, n: (normal(rng, 6, 7, 4), regions(rng, n, height=6, width=7), scalar(rng, 0.5, 1.2)),
        ),
        Case(
            "indexed",
            lambda features, rois, index: jo.roi_align(
                features, rois, 2, sampling_ratio=2, aligned=False, image_index=index, layout="NCHW"
            ),
            lambda rng, n: (
                normal(rng, 2, 9, 5, 6),
                regions(rng, n, height=5, width=6),
                rng.integers(2, size=n, dtype=np.int32),
            ),
        ),
        Case(
            "rotated",
            lambda features, rois, scale: jo.roi_align(features, rois, (2, 3), spatial_scale=scale, rotated=True),
            lambda rng, n: (
                normal(rng, 6, 7, 4),
                any_angle(rng, regions(rng, n, height=6, width=7)),
                scalar(rng, 0.5, 1.2),
            ),
        ),
    ],
    paths=[paths],
    large=[
        Large(
            "images",
            with_vjp(pool, 2),
            lambda rng: (normal16(rng, 7, 9, 10, 128), regions(rng, 7, 2, height=9, width=10)),
        ),
        Large(
            "rotated",
            with_vjp(partial(pool, rotated=True), 2),
            lambda rng: (normal16(rng, 7, 9, 10, 128), any_angle(rng, regions(rng, 7, 2, height=9, width=10))),
        ),
        Large(
            "channels",
            with_vjp(pool, 2),
            lambda rng: (normal16(rng, 96, 96, 56), far_rois(rng)),
            axes=(2, None),
            result_axes=(3, 2, SUMMED),
        ),
        Large(
            "channels-first",
            with_vjp(partial(pool, layout="NCHW")),
            lambda rng: (normal16(rng, 7, 96, 96), far_rois(rng)),
            axes=(0, None),
            result_axes=(1, 0),
        ),
    ],
    limits=[
        Limit("roi_align: the number of regions", 2**29, lambda n: pool_zeros(rois=n)),
        Limit("roi_align: the number of pixels", 2**15, lambda n: pool_zeros((n, 2**15, 1))),
        Limit("roi_align: the number of channels", 2**24, lambda n: pool_zeros((1, 1, n))),
        Limit("roi_align: the number of bins in output_size", 2**12, lambda n: pool_zeros(output_size=(n, 2**12))),
        Limit("roi_align: the number of bins in a call", 2 * 10**7, lambda n: pool_zeros(rois=n, output_size=10)),
        Limit(
            "roi_align: a side of output_size",
            2**11,
            lambda n: jo.roi_align(jnp.zeros((1, 1, 1)), jnp.zeros((1, 5)), (1, n), sampling_ratio=2, rotated=True),
        ),
        Limit("roi_align: sampling_ratio", 2**20, lambda n: pool_zeros(sampling_ratio=n)),
        Limit(
            "roi_align: the length of an axis",
            2**31 - 1,
            lambda n: pool_zeros((n, 1, 1, 1), image_index=jnp.zeros(1, jnp.int32)),
        ),
        Limit("roi_align: the length of an axis", 2**31 - 1, lambda n: pool_zeros((0, n, 1))),
        Limit("roi_align_grad_features: the number of tiles", 2 * 10**9, stack_gradient),
    ],
    whole_numbers=WholeNumbers(
        {"features": [MAP], "rois": ROIS, "spatial_scale": 1},
        sizes={"output_size": 1},
        counts={"sampling_ratio": 1},
        indices={"image_index": [0]},
    ),
)
