import itertools

import jax
import jax.numpy as jnp

import jax_ops as jo
from tests.inputs import normal, normal16, pyramid_regions, regions, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers, with_vjp
from tests.sampling.inputs import MAP, ROIS, two_maps


def paths(rng, chosen):
    # Levels of many tiles down to one pixel, an empty level, and more rois than one pass holds.
    settings = [
        ([66 // 2**k + 1 for k in range(8)], 8, 40, "NHWC"),
        ([9, 0, 3], 135, 12, "NHWC"),
        ([9, 5, 3], 136, 12, "NCHW"),
        ([128, 64], 3, 12, "NCHW"),
        ([4, 2], 8, 1100, "NHWC"),
    ]

    def run(features, rois, index, layout, smallest):
        scales = [0.5**k for k in range(len(features))]
        options = {"spatial_scales": scales, "canonical_size": smallest, "canonical_level": 0, "layout": layout}
        pooled, pull = jax.vjp(lambda *a: jo.multiscale_roi_align(*a, 3, image_index=index, **options), features, rois)
        return pull(pooled)

    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        sizes, channels, count, layout = setting
        features, smallest = (
            [two_maps(rng, dtype, size, channels, layout) for size in sizes],
            sizes[0] / 2 ** len(sizes),
        )
        rois = spoil(rng, pyramid_regions(rng, count, extent=sizes[0], smallest=smallest), 0.05)
        index = rng.integers(-1, 3, count)
        yield (dtype, setting), jax.jit(run, static_argnums=(3, 4))(features, rois, index, layout, smallest)


def pyramid(fine, coarse, rois):
    return jo.multiscale_roi_align(
        [fine, coarse], rois, 2, spatial_scales=(1, 0.5), canonical_size=8, canonical_level=1
    )


def pool_levels(levels):
    scales = [0.5**i for i in range(levels)]
    return jo.multiscale_roi_align([jnp.zeros((1, 1, 1))] * levels, jnp.zeros((1, 4)), 1, spatial_scales=scales)


SPEC = OpSpec(
    "multiscale_roi_align",
    cases=[
        Case(
            "levels",
            lambda fine, coarse, rois: jo.multiscale_roi_align(
                [fine, coarse], rois, (2, 3), spatial_scales=(0.5, 0.25), canonical_size=6, canonical_level=2
            ),
            lambda rng, n: (normal(rng, 6, 7, 4), normal(rng, 3, 4, 4), pyramid_regions(rng, n, extent=14, smallest=2)),
        )
    ],
    paths=[paths],
    large=[
        Large(
            "images",
            with_vjp(pyramid, 2),
            lambda rng: (
                normal16(rng, 7, 20, 21, 128),
                normal16(rng, 7, 10, 11, 128),
                regions(rng, 7, 5, height=20, width=21),
            ),
        )
    ],
    limits=[Limit("multiscale_roi_align: features", 8, pool_levels)],
    whole_numbers=WholeNumbers(
        {"features": [MAP], "rois": ROIS, "spatial_scales": [1], "canonical_size": 224},
        sizes={"output_size": 1, "canonical_level": 4},
        counts={"sampling_ratio": 1},
    ),
)
