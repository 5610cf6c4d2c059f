"""Runs each CUDA kernel down each of its paths on small, partly hostile inputs, for `make sanitize`.

The test suite covers the same paths, but at sizes that would take racecheck hours. Arguments narrow it to
some ops or dtypes, so that several processes can share the work.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import clustered_boxes, normal, regions, spoil, unaligned

rng = np.random.default_rng(0)


def chosen(*names):
    return [name for name in names if name in sys.argv[1:]] or names


def nms():
    for dtype, eta in itertools.product(chosen("float32", "float64"), [1.0, 0.9]):
        # No boxes, a small block, a team, a merge pass, and lone large blocks.
        for batch, n, size in [(1, 0, 3), (3, 100, None), (2, 300, None), (1, 1100, 300), (70, 140, 20)]:
            boxes, scores = spoil(rng, clustered_boxes(rng, batch, n), 0.02), spoil(rng, normal(rng, batch, n))
            options = {"max_output": size, "eta": eta, "labels": rng.integers(2, size=(batch, n))}
            yield (dtype, eta, batch, n), jo.nms(boxes.astype(dtype), scores, 0.7, **options)
    boxes, scores = clustered_boxes(rng, 2, 301, dtype=np.float16), normal(rng, 2, 301, dtype=jnp.bfloat16)
    yield "16 bits", jo.nms(boxes, scores, 0.5)
    yield "two merge passes", jo.nms(clustered_boxes(rng, 8200, dtype=float), normal(rng, 8200), 0.5, max_output=5)


def box_iou():
    for dtype, kind, (n, m) in itertools.product(chosen("float32", "float64"), ["iou", "ciou"], [(600, 3), (35, 300)]):
        a, b = (spoil(rng, clustered_boxes(rng, 2, size)).astype(dtype) for size in (n, m))
        yield (dtype, kind, n, m), jo.box_iou(a, b, kind=kind)


def _pool_and_gradients(dtype, size, channels, count, bins, layout="NHWC", ratio=0, offset=False):
    shape = (2, size, size + 1, channels) if layout == "NHWC" else (2, channels, size, size + 1)
    features = normal(rng, *shape, dtype=jnp.dtype(dtype))
    features, view = unaligned(features) if offset else (features, lambda x: x)
    rois = spoil(rng, regions(rng, count, height=size, width=size), 0.05)
    rois[0] = [-20 * size, -30 * size, 30 * size, 20 * size]  # too large for the tables
    options = {"image_index": rng.integers(-1, 3, count), "layout": layout, "sampling_ratio": ratio}

    @jax.jit
    def run(features, rois):
        pooled, pull = jax.vjp(lambda x, rois: jo.roi_align(view(x), rois, bins, **options), features, rois)
        return pull(pooled)

    return run(features, rois)


def roi_align():
    settings = [
        {"size": 6, "channels": 264, "count": 6, "bins": 7},
        {"size": 6, "channels": 135, "count": 6, "bins": 3, "offset": True},
        {"size": 6, "channels": 136, "count": 6, "bins": 7, "layout": "NCHW", "ratio": 2},
        {"size": 6, "channels": 13, "count": 6, "bins": (2, 3), "layout": "NCHW"},
        {"size": 66, "channels": 8, "count": 6, "bins": 3},
        {"size": 128, "channels": 3, "count": 12, "bins": (50, 45), "ratio": 2},
        {"size": 3, "channels": 8, "count": 1100, "bins": 2, "ratio": 1},
    ]
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        yield (dtype, setting), _pool_and_gradients(dtype, **setting)
    rois = regions(rng, 9, 2, height=6, width=6)
    shared = jax.grad(lambda x: jax.vmap(lambda rois: jo.roi_align(x, rois, 2))(rois).sum())
    yield "a shared map", shared(normal(rng, 6, 6, 8))


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        print("JAX sees no GPU, so this runs the CPU kernels.")
    with jax.enable_x64(True):
        ops = {op.__name__: op for op in (nms, box_iou, roi_align)}
        for op in chosen(*ops):
            for setting, result in ops[op]():
                jax.block_until_ready(result)
                print(op, setting, flush=True)
