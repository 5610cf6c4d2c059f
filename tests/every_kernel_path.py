"""Runs each kernel down each of its paths on small, partly hostile inputs, for `make sanitize` and `sanitize-cpu`.

The test suite covers the same paths, but at sizes that would take racecheck hours. Arguments narrow it to some of the
functions below, to some dtypes, or to some rows of the contract table, so that several processes can share the work.
"""

import itertools
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from jax_ops.layers.norm import Branch, Mode, normalize_and_add, statistics
from tests.contract_table import CASES
from tests.elementwise.layouts import BROADCASTS, LAYOUTS
from tests.gradients import of_floats, with_gradients
from tests.inputs import (
    DTYPES,
    anchor_grid,
    clustered_boxes,
    ground_truth,
    labelled,
    normal,
    pyramid_regions,
    quadrilaterals,
    regions,
    sample,
    spoil,
    unaligned,
)
from tests.oracles.strided import places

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
    boxes = clustered_boxes(rng, 16_500, per_object=5000, dtype=float)
    yield "two merge passes, and past the horizon", jo.nms(boxes, normal(rng, 16_500), 0.3, max_output=50)


def _head(batch, sizes, classes, dtype):
    """Deltas, scores and anchors. The boxes crowd on a few objects, so that few are kept and waves follow."""
    deltas = [spoil(rng, normal(rng, batch, n, 4) / 50, 0.01).astype(dtype) for n in sizes]
    scores = [spoil(rng, normal(rng, batch, n, classes), 0.01).astype(dtype) for n in sizes]
    return deltas, scores, [clustered_boxes(rng, n, per_object=max(n // 3, 1)) for n in sizes]


def heads():
    for dtype in map(jnp.dtype, chosen("float16", "bfloat16", "float32", "float64")):
        # Teams with chunk maxima, lone large blocks, and small blocks.
        for batch, sizes, classes, k in [(2, (4801, 0, 99), 7, 20), (70, (67,), 3, 150), (3, (9, 4), 3, 5)]:
            arrays = _head(batch, sizes, classes, dtype)
            yield (dtype, batch, "retinanet"), jo.retinanet_detection_output(*arrays, (400, 400), pre_nms_top_k=k)
        deltas, scores, anchors = _head(1, (2100, 700), 1, dtype)
        for k in (700, None):
            found = jo.generate_proposals(deltas, [x[..., 0] for x in scores], anchors, (300, 300), pre_nms_top_k=k)
            yield (dtype, k, "proposals"), found
        (deltas,), (scores,), anchors = _head(1, (1_200_001,), 1, dtype)
        scores[:, 1024:1424] += 9  # in one block's part, so that it must be searched again
        yield (dtype, "parts"), jo.generate_proposals(deltas, scores[..., 0], anchors, (300, 300), pre_nms_top_k=400)
        _, (scores,), (boxes,) = _head(2, (4801,), 7, dtype)
        boxes, valid = np.stack([boxes, boxes]), rng.random((2, 4801)) < 0.2
        quotas = {"pre_nms_top_k": 1500, "pre_nms_top_k_per_class": 250, "eta": 0.9}
        for options in [quotas, {"valid": valid, "background_class": 2}, {"valid": valid, "best_class_only": True}]:
            yield (dtype, *options), jo.multiclass_nms(boxes, scores, 0.6, **options)


def box_iou():
    for dtype, kind, (n, m) in itertools.product(chosen("float32", "float64"), ["iou", "ciou"], [(600, 3), (35, 300)]):
        a, b = (spoil(rng, clustered_boxes(rng, 2, size)).astype(dtype) for size in (n, m))
        yield (dtype, kind, n, m), jo.box_iou(a, b, kind=kind)


def matching():
    # No anchors, no ground truth, one tile of each, several of each, and many images.
    sizes = [(2, 0, 3), (2, 70, 0), (2, 31, 33), (2, 4099, 70), (1, 600, 1100), (150, 40, 2)]
    for dtype, (batch, n, objects) in itertools.product(chosen("float32", "float64"), sizes):
        anchors = anchor_grid(n)
        gt_boxes = spoil(rng, ground_truth(rng, anchors, batch, objects), 0.03).astype(dtype)
        shuffled = spoil(rng, np.stack([rng.permutation(anchors) for _ in range(batch)]), 0.01)
        gt_valid, is_crowd = rng.random((batch, objects)) < 0.8, rng.random((batch, objects)) < 0.2
        options = {"valid": rng.random((batch, n)) < 0.8, "gt_valid": gt_valid, "keep_best": False}
        found = [jo.match_boxes(anchors, gt_boxes), jo.match_boxes(shuffled, gt_boxes, **options)]
        options = {"gt_valid": gt_valid, "is_crowd": is_crowd, "straddle_threshold": 0.0, "pixel_offset": True}
        found += [
            jo.rpn_target_assign(anchors, gt_boxes, (400, 400), key=None, num_samples=16),
            jo.rpn_target_assign(shuffled, gt_boxes, (300, 400), key=jax.random.key(0), **options),
        ]
        yield (dtype, batch, n, objects), found
    yield "every pair overlaps", jo.match_boxes(*(np.tile([0.0, 0, 9, 9], (n, 1)) for n in (1100, 300)))
    buffer, view = unaligned(anchor_grid(330_001))
    run = jax.jit(lambda x: jo.rpn_target_assign(view(x), view(x)[::110_000], (400, 400), key=jax.random.key(0)))
    yield "unaligned, and more runs than warps", run(buffer)


def sampling():
    """Each batch has images with many and few of either kind, and with none."""
    positive, negative = np.array([[0.3, 0.002, 0.9, 1, 0, 0], [0.6, 0.9, 0.002, 0, 1, 0]])[..., None]
    for n, size in [(0, 4), (33, 0), (31, 64), (2100, 512), (9001, 5000), (330_001, 256)]:
        status, matched, iou = labelled(rng, 6, n, positive=positive, negative=negative)
        found = jo.Matches(spoil(rng, status, 0.01), matched, iou)
        for key in None, jax.random.key(0), jax.random.split(jax.random.key(0), 6):
            yield (n, size), jo.sample_matches(found, key=key, num_samples=size)
    fractions = np.array([np.nan, -1, 2, np.inf, 0, 1])
    yield "wild fractions", jo.sample_matches(found, key=key, positive_fraction=fractions)


def _stack(dtype, size, channels, layout):
    shape = (2, size, size + 1, channels) if layout == "NHWC" else (2, channels, size, size + 1)
    return normal(rng, *shape, dtype=jnp.dtype(dtype))


def _pool_and_gradients(dtype, size, channels, count, bins, layout="NHWC", ratio=0, offset=False):
    features = _stack(dtype, size, channels, layout)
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
        {"size": 66, "channels": 8, "count": 200, "bins": 7},
        {"size": 19, "channels": 136, "count": 6, "bins": (2, 9), "layout": "NCHW"},
        {"size": 30, "channels": 140, "count": 6, "bins": 7, "layout": "NCHW"},
        {"size": 18, "channels": 13, "count": 6, "bins": 3, "layout": "NCHW"},
        {"size": 128, "channels": 3, "count": 12, "bins": (50, 45), "ratio": 2},
        {"size": 3, "channels": 8, "count": 1100, "bins": 2, "ratio": 1},
    ]
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        yield (dtype, setting), _pool_and_gradients(dtype, **setting)
    rois = regions(rng, 9, 2, height=6, width=6)
    shared = jax.grad(lambda x: jax.vmap(lambda rois: jo.roi_align(x, rois, 2))(rois).sum())
    yield "a shared map", shared(normal(rng, 6, 6, 8))
    features, rois = normal(rng, 40, 40, 4100), spoil(rng, regions(rng, 9, height=40, width=40), 0.05)
    for bins in 3, 14:
        yield ("a map as large as the cache", bins), jo.roi_align(features, rois, bins)


def multiscale():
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
        features, smallest = [_stack(dtype, size, channels, layout) for size in sizes], sizes[0] / 2 ** len(sizes)
        rois = spoil(rng, pyramid_regions(rng, count, extent=sizes[0], smallest=smallest), 0.05)
        index = rng.integers(-1, 3, count)
        yield (dtype, setting), jax.jit(run, static_argnums=(3, 4))(features, rois, index, layout, smallest)


def _warp_and_gradients(dtype, size, channels, count, output_size, layout="NHWC", offset=False):
    features = _stack(dtype, size, channels, layout)
    features, view = unaligned(features) if offset else (features, lambda x: x)
    quads = spoil(rng, quadrilaterals(rng, count, height=size, width=size), 0.02)
    quads[0] = [[1, 1], [9e5, -7e5], [1e6, 8e5], [1, 3]]  # far larger than the map
    quads[1] = [[2, 2], [2.01, 2], [2.01, 2.01], [2, 2.01]]  # far smaller than a pixel
    quads[2] = [[0, 0], [size, 1], [size, 1.001], [0, size]]  # close to its horizon
    index = np.concatenate([[0, 1, 1], rng.integers(-1, 3, count - 3)])

    def warp(x, quads):
        return jo.roi_perspective_transform(view(x), quads, output_size, image_index=index, layout=layout).values

    @jax.jit
    def run(features, quads):
        values, pull = jax.vjp(warp, features, quads)
        return pull(values), jax.jvp(warp, (features, quads), (features, quads))

    return run(features, quads)


def perspective():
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
        yield (dtype, setting), _warp_and_gradients(dtype, **setting)


def row_conv():
    @partial(jax.jit, static_argnums=3)
    def run(x, kernel, lengths, shape):
        x = x[x.size - np.prod(shape) :].reshape(shape)
        y, pull = jax.vjp(partial(jo.row_conv, lengths=lengths), x, kernel)
        return pull(y), jax.grad(lambda kernel: jo.row_conv(x, kernel).sum())(kernel)

    settings = [((4, 150, 70), 20, 0), ((4, 150, 6), 5, 1), ((4, 90, 3), 70, 0), ((4, 3, 2), 9, 0), ((4, 0, 2), 2, 0)]
    for dtype, setting in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), settings):
        shape, taps, offset = setting
        x, kernel = (
            normal(rng, *size, dtype=jnp.dtype(dtype)) for size in ([np.prod(shape) + offset], [taps, shape[2]])
        )
        yield (dtype, setting), run(x, kernel, np.array([shape[1] // 2, -5, 0, 2**31 - 1]), shape)


def resnet_unit():
    """Without its convolution, whose kernels are not ours."""

    @jax.jit
    def run(x, k):
        def forms(x, residual, k):
            training, frozen = Mode(True, True, None), Mode(False, False, None)
            main, other = (Branch(a, k, k, *statistics(training, a)) for a in (x, residual))
            settings = [(training, [main], residual), (training, [main, other], None), (frozen, [other], None)]
            return [normalize_and_add(*setting, k[0] ** 2)[0] for setting in settings]

        ys, pull = jax.vjp(forms, x, -x, k)
        return pull(ys)

    shapes = [(2, 333, 24), (2, 9, 520), (3, 131, 3), (1, 70, 261)]
    for dtype, shape in itertools.product(chosen("float16", "bfloat16", "float32", "float64"), shapes):
        constants = normal(rng, shape[2], dtype=np.float64 if dtype == "float64" else np.float32)
        yield (dtype, shape), run(normal(rng, *shape, dtype=jnp.dtype(dtype)), constants)


def cast():
    keys = jax.random.split(jax.random.key(0), 33)

    @jax.jit
    def run(x):
        options = [{}, {"rounding": "toward_zero", "saturate": True}, {"rounding": "stochastic", "key": keys[0]}]
        results = [jo.cast(x, target, **option) for target in DTYPES for option in options]
        results += [jo.cast(jo.view(x)[:, ::-1], target) for target in DTYPES]
        views = [x, x[:, :3], x[:, 0], jo.view(x)[:, :33].T]
        return results + [jo.cast(v, jnp.bfloat16, rounding="stochastic", key=keys) for v in views]

    for dtype in chosen(*(dtype.name for dtype in DTYPES)):
        noise = rng.integers(2 if dtype == "bool" else 256, size=(33, 131 * jnp.dtype(dtype).itemsize), dtype=np.uint8)
        yield dtype, run(noise.view(jnp.dtype(dtype)))


def _tight(dtype, shape, strides, offset):
    """A base that ends where the layout does, so that reading on leaves the allocation."""
    return sample(rng, (places(shape, strides, offset).max() + 1,), jnp.dtype(dtype))


def layouts():
    def run(x, y, layout):
        view = lambda x: jo.view(x).as_strided(*layout)  # noqa: E731
        quotient, pull = jax.vjp(lambda x, y: jo.divide(view(x), y), x, y)
        rounded = jo.cast(view(x), jnp.int8, rounding="stochastic", key=jax.random.key(0))
        return pull(quotient), rounded, jo.add(view(x), view(x)), jo.as_strided_add(x, view(x).copy(), *layout[1:])

    for dtype in chosen("int8", "bfloat16", "float32", "complex64", "complex128"):
        arrays = [(_tight(dtype, *x), sample(rng, x[0][-1:], jnp.dtype(dtype))) for x in LAYOUTS.values()]
        yield dtype, jax.jit(lambda arrays: [run(*a, x) for a, x in zip(arrays, LAYOUTS.values(), strict=True)])(arrays)


def broadcasts():
    run = jax.jit(lambda x, y: [jax.vjp(op, x, y)[1](x) for op in (jo.multiply, jo.divide)])
    for dtype, shapes in itertools.product(chosen("bfloat16", "float64", "complex64", "complex128"), BROADCASTS):
        yield (dtype, shapes), run(*(normal(rng, *shape, dtype=jnp.dtype(dtype)) for shape in shapes))
    yield "an empty sum", run(normal(rng, 0, 5), normal(rng, 5))


def windows():
    settings = [(2000, 400, 160, 1), (2001, 401, 161, 1), (999, 5, 9, 1), (99, 1, 3, 1), (7, 2, 1, 1), (99, 12, 4, 300)]
    for dtype, setting in itertools.product(chosen("int8", "bfloat16", "float32", "int64", "complex128"), settings):
        length, size, step, channels = setting
        x = sample(rng, (3, length, channels), jnp.dtype(dtype))
        yield (dtype, setting), jo.fold(jo.unfold(x, size, step, axis=1), length, step, axis=1)
    buffer, view = unaligned(normal(rng, 96, 128))
    yield (
        "unaligned",
        jax.jit(lambda x: (jo.fold(view(x), 888, 8), jo.add(view(x), 1), jo.view(view(x)).T.copy()))(buffer),
    )
    yield "64-bit indices", jo.as_strided_add(jnp.zeros(2**27, jnp.int8), jnp.ones((3, 9), jnp.int8), (2**25, 1))


def _rows():
    cases = {case.name: case for case in CASES}
    return [cases[name] for name in chosen(*cases)]


def hostile():
    """Each row of the contract table and its derivatives, on slices that are unaligned, inverted and spoiled."""

    @partial(jax.jit, static_argnums=(0, 1))
    def run(call, views, buffers):
        args = [view(x) for view, x in zip(views, buffers, strict=True)]
        narrowed, floats = of_floats(call, args)
        return with_gradients(call)(*args), jax.tree.leaves(jax.jvp(narrowed, floats, floats)[1])[0]

    for case in _rows():
        args = case.batch(rng, 3, n=7)
        views = tuple(unaligned(x)[1] for x in args)
        for share, step in itertools.product([0, 0.03, 0.2, 1], [1, -1]):
            buffers = [unaligned(spoil(rng, x[..., ::step], share))[0] for x in args]
            yield (case.name, share, step), run(case.call, views, buffers)


def _shrunk(args):
    """The arguments with 0 or 1 entries left on one axis, or on all axes of one length."""
    axes = [(i, axis) for i, x in enumerate(args) for axis in range(x.ndim)]
    alike = {tuple((j, b) for j, b in axes if args[j].shape[b] == args[i].shape[a]) for i, a in axes}
    for group, size in itertools.product(sorted(alike | {(axis,) for axis in axes}), [0, 1]):
        yield [x[tuple(slice(size if (i, a) in group else None) for a in range(x.ndim))] for i, x in enumerate(args)]


def odd_shapes():
    """Each row with a kernel and its gradients, on all of those shapes that it takes."""

    def takes(call, args):
        try:
            jax.eval_shape(call, *args)
        except (ValueError, TypeError):
            return False
        return True

    for case in filter(lambda case: case.kernels, _rows()):
        taken = [args for args in _shrunk(case.batch(rng, 9, n=11)) if takes(case.call, args)]
        run = jax.jit(lambda taken, call=case.call: [with_gradients(call)(*args) for args in taken])
        yield (case.name, len(taken)), run(taken)


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        print("JAX sees no GPU, so this runs the CPU kernels.")
    with jax.enable_x64(True):
        ops = {
            op.__name__: op
            for op in (
                nms,
                heads,
                box_iou,
                matching,
                sampling,
                roi_align,
                multiscale,
                perspective,
                row_conv,
                resnet_unit,
                cast,
                layouts,
                broadcasts,
                windows,
                hostile,
                odd_shapes,
            )
        }
        for op in chosen(*ops):
            for setting, result in ops[op]():
                jax.block_until_ready(result)
                print(op, setting, flush=True)
