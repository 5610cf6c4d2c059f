"""The benchmark's rows. To add one, name a contest and its arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from benchmarks.assignment import match, rpn_targets, sample
from benchmarks.detection import box_iou, nms
from benchmarks.harness import Contest, Row
from benchmarks.heads import multiclass, proposals, retinanet
from benchmarks.layers import resnet_unit, row_conv
from benchmarks.regions import multiscale, perspective, roi_align
from benchmarks.streaming import arithmetic, cast, chain, patches, windows

CPU_SPEEDUP, CPU_STREAMING_SPEEDUP = 3, 0.9  # for every detection row, and for every other
_AIMS = {  # microseconds on an H100
    "nms-1k": 55,
    "nms-12k": 90,
    "nms-100k": 400,
    "nms-batch": 55,
    "multiclass": 100,
    "retinanet": 230,
    "proposals": 150,
    "match": 60,
    "rpn-targets": 100,
    "roi": 95,
    "roi-grad": 150,
    "roi-16": 60,
    "roi-16-grad": 100,
    "roi-adaptive": 110,
    "multiscale": 130,
    "multiscale-grad": 380,
    "cast": 530,
    "cast-fp8": 436,
    "cast-stochastic": 540,
    "cast-transposed": 540,
    "complex-multiply": 533,
    "complex-divide": 532,
    "complex-grad": 540,
    "unfold": 290,
    "fold": 300,
    "row-conv": 190,
    "row-conv-grad": 300,
    "resnet-unit": 1000,
}


def _with(contest: Callable[..., Contest], *args: Any, **options: Any) -> Callable[[bool], Contest]:
    return lambda peers: contest(peers, *args, **options)


def _target(name: str, work: str, speedup: float, build: Callable[[bool], Contest]) -> Row:
    return Row(name, work, build, speedup, CPU_SPEEDUP, aim=_AIMS.get(name))


def _streaming(name: str, work: str, speedup: float, build: Callable[[bool], Contest]) -> Row:
    return Row(name, work, build, speedup, CPU_STREAMING_SPEEDUP, aim=_AIMS.get(name))


def _like(like: str, name: str, work: str, contest: Callable[..., Contest], *args: Any, **options: Any) -> Row:
    x64 = any(arg in ("int64", "float64", "complex128") for arg in (*args, options.get("dtype")))
    return Row(name, work, _with(contest, *args, **options), like=like, x64=x64)


def _cast_variant(name: str, source: str, target: str, like: str = "cast", **options: Any) -> Row:
    work = ", ".join([f"{source} to {target}", *(f"`{key}={value!r}`" for key, value in options.items())])
    return _like(like, f"cast-{name}", work, cast, source, target, **options)


def _window_variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        _like("unfold", f"unfold-{name}", work, windows, **options),
        _like("fold", f"fold-{name}", "its transpose", windows, True, **options),
    ]


def _product(name: str, work: str, dtype: str = "complex64", **options: Any) -> Row:
    return _like("complex-multiply", f"multiply-{name}", work, arithmetic, "multiply", dtype, **options)


def _gradient(name: str, work: str, dtype: str = "complex64", op: str = "multiply", **options: Any) -> Row:
    return _like("complex-grad", f"grad-{name}", work, arithmetic, op, dtype, **_ROW_GRADIENT | options)


def _hostile(name: str, work: str, build: Callable[[bool], Contest]) -> Row:
    return Row(name, work, build, speedup=1, cpu_speedup=1)


def _roi_variant(name: str, work: str, like: str = "roi", **options: Any) -> list[Row]:
    x64 = options.get("dtype") == jnp.float64
    return [
        Row(f"roi-{name}", work, _with(roi_align, **options), like=like, x64=x64),
        Row(f"roi-{name}-grad", "its gradient", _with(roi_align, "features", **options), like=f"{like}-grad", x64=x64),
    ]


def _hostile_heads(values: str, work: str) -> list[Row]:
    return [_hostile(f"{op.__name__}-{values}", work, _with(op, values)) for op in (multiclass, retinanet, proposals)]


def _head_variants(name: str, work: str, **options: Any) -> list[Row]:
    return [
        _like(op.__name__, f"{op.__name__}-{name}", work, op, **options) for op in (multiclass, retinanet, proposals)
    ]


def _hostile_scene(scene: str, work: str) -> list[Row]:
    return [_hostile(f"{like}-{scene}", work, _with(op, scene)) for like, op in _ASSIGNMENTS.items()]


def _assignment_variants(name: str, work: str, **options: Any) -> list[Row]:
    return [_like(like, f"{like}-{name}", work, op, **options) for like, op in _ASSIGNMENTS.items()]


def _hostile_regions(op: Callable[..., Contest], name: str, work: str, **options: Any) -> list[Row]:
    return [
        _hostile(f"{op.__name__}-{name}", work, _with(op, **options)),
        _hostile(f"{op.__name__}-{name}-grad", "its gradient", _with(op, "features", **options)),
    ]


def _region_variant(op: Callable[..., Contest], name: str, work: str, **options: Any) -> list[Row]:
    like = op.__name__
    return [
        _like(like, f"{like}-{name}", work, op, **options),
        _like(f"{like}-grad", f"{like}-{name}-grad", "its gradient", op, "features", **options),
    ]


def _row_conv_variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        _like("row-conv", f"row-conv-{name}", work, row_conv, **options),
        _like("row-conv-grad", f"row-conv-{name}-grad", "its gradients", row_conv, True, **options),
    ]


def _unit_variant(name: str, work: str, **options: Any) -> Row:
    return _like("resnet-unit", f"resnet-unit-{name}", work, resnet_unit, **options)


def _tenfold(like: str, work: str, contest: Callable[..., Contest], *args: Any, job: int = 10, **options: Any) -> Row:
    return Row(f"{like}-x10", work, _with(contest, *args, **options), like=like, growth=job, gpu_only=True)


def _tenfold_regions(like: str, work: str, op: Callable[..., Contest], **options: Any) -> list[Row]:
    return [_tenfold(like, work, op, **options), _tenfold(f"{like}-grad", "its gradient", op, "features", **options)]


def _multiclass_option(**option: Any) -> Row:
    ((key, value),) = option.items()
    return Row(f"multiclass-{key}", f"`{key}={value}`", lambda _: multiclass(False, **option))


_ASSIGNMENTS = {"match": match, "rpn-targets": rpn_targets}
_BF16 = {"dtype": jnp.bfloat16}
_SMALL_SPOT, _LARGE_SPOT = {"one_spot": (600, 400, 624, 424)}, {"one_spot": (400, 200, 912, 712)}
_STOCHASTIC, _ROW_GRADIENT = {"rounding": "stochastic"}, {"other": "row", "gradient": True}
_LARGE_CAST, _LARGE_MATRIX = {"side": 51_808}, {"side": 25_904}
_CROPS = {"batch": 2, "count": 32, "stride": 1, "channels": 3, "bins": 224}

GROUPS = {
    "targets": [
        _target("nms-1k", "1,000 boxes, IoU 0.5", 2.5, _with(nms, 1000)),
        _target("nms-12k", "12,000 boxes, IoU 0.7, 2,000 out", 9, _with(nms, 12_000, 0.7, 2000)),
        _target("nms-100k", "100,000 boxes, IoU 0.5, all out", 30, _with(nms, 100_000)),
        _target(
            "nms-batch", "16 x 5,000 boxes, labels, 100 out", 9, _with(nms, 5000, 0.5, 100, batch=16, labelled=True)
        ),
        _target("multiclass", "32 x 8,400 x 80 scores above 0.001, IoU 0.7, 300 out", 30, _with(multiclass)),
        _target("retinanet", "8 x 201,600 anchors x 80 logits, defaults", 90, _with(retinanet)),
        _target("proposals", "8 x 268,569 anchors in 5 levels, defaults", 9, _with(proposals)),
        _target("match", "8 x 201,600 anchors x 50 boxes", 5, _with(match)),
        _target("rpn-targets", "8 x 268,569 anchors x 50 boxes, sampled", 9, _with(rpn_targets)),
        _target("roi", "8 x 512 rois, 50 x 84 x 256 float32, 7 x 7, ratio 2", 1.4, _with(roi_align)),
        _target("roi-grad", "its gradient for the features", 4, _with(roi_align, "features")),
        _target("roi-16", "`roi` in bfloat16 (torch: float16)", 2.2, _with(roi_align, **_BF16)),
        _target("roi-16-grad", "its gradient", 25, _with(roi_align, "features", **_BF16)),
        _target("roi-adaptive", "`roi` with `sampling_ratio=0`", 6, _with(roi_align, ratio=0)),
        _target("multiscale", "the same rois on strides 4 to 32, float32, ratio 2", 6, _with(multiscale)),
        _target("multiscale-grad", "its gradient for the features", 3, _with(multiscale, "features")),
        _target("perspective", "8 x 64 quads, 200 x 336 x 64 float32, 8 x 64 values out", 1.3, _with(perspective)),
        _target("perspective-grad", "its gradient for the features", 2, _with(perspective, "features")),
        _streaming("cast", "2^28 float32 to bfloat16", 0.97, _with(cast)),
        _streaming(
            "cast-fp8", "the same to e4m3, saturating", 0.97, _with(cast, target=jnp.float8_e4m3fn, saturate=True)
        ),
        _streaming("cast-stochastic", "the same to bfloat16, stochastic", 1.35, _with(cast, **_STOCHASTIC)),
        _streaming("cast-transposed", "a 16,384 x 16,384 View's `T`, to bfloat16", 0.95, _with(cast, transposed=True)),
        _streaming("complex-multiply", "8,192 x 8,192 complex64", 0.97, _with(arithmetic, "multiply")),
        _streaming("complex-divide", "the same", 0.97, _with(arithmetic, "divide")),
        _streaming(
            "complex-grad", "both gradients of matrix times row", 0.95, _with(arithmetic, "multiply", **_ROW_GRADIENT)
        ),
        _streaming("unfold", "128 x 480,000 float32, size 400, step 160", 0.97, _with(windows)),
        _streaming("fold", "its transpose", 2.2, _with(windows, True)),
        _streaming("row-conv", "64 x 1,000 x 1,024 float32, 20 taps", 3.5, _with(row_conv)),
        _streaming("row-conv-grad", "both gradients", 3.5, _with(row_conv, True)),
        _streaming(
            "resnet-unit",
            "128 x 56 x 56, 64 to 256, 1 x 1, bfloat16, residual, value and gradients",
            1.1,
            _with(resnet_unit),
        ),
    ],
    "hostile": [
        _hostile("nms-tied", "`nms-12k`, every score equal", _with(nms, 12_000, 0.7, 2000, equal_scores=True)),
        _hostile("nms-same", "12,000 copies of one box", _with(nms, 12_000, pitch=0)),
        _hostile("nms-chain", "12,000 boxes, each over the next", _with(nms, 12_000, pitch=0.25, equal_scores=True)),
        _hostile("nms-apart-1k", "1,000 boxes, none overlapping", _with(nms, 1000, pitch=2)),
        Row("nms-apart-100k", "100,000 boxes, none overlapping", _with(nms, 100_000, pitch=2), 1, gpu_only=True),
        *_hostile_heads("untrained", "an untrained head: every score passes"),
        *_hostile_heads("equal", "every score equal"),
        *_hostile_heads("rising", "each score above the last"),
        _hostile(
            "multiclass-spot",
            "untrained, and boxes on one spot: all 672,000 pairs are needed",
            _with(multiclass, "untrained", one_spot=True),
        ),
        _hostile("roi-spot", "every roi on one 24-pixel spot", _with(roi_align, **_SMALL_SPOT)),
        _hostile("roi-spot-grad", "its gradient", _with(roi_align, "features", **_SMALL_SPOT)),
        _hostile("roi-large", "every roi on one 512-pixel spot", _with(roi_align, **_LARGE_SPOT)),
        _hostile("roi-large-grad", "its gradient", _with(roi_align, "features", **_LARGE_SPOT)),
        *_hostile_scene("same", "50 copies of one ground truth"),
        *_hostile_scene("cover", "each ground truth covers the image"),
        *_hostile_scene("shuffled", "anchors in random order"),
        *_hostile_scene("positive", "every anchor is a copy of a ground truth"),
        _hostile("sample-half", "`sample_matches` of 8 x 268,569, half of them positive", _with(sample, 268_569, 0.5)),
        *_hostile_regions(multiscale, "spot", "every roi on one 24-pixel spot", **_SMALL_SPOT),
        *_hostile_regions(multiscale, "large", "every roi on one 512-pixel spot", **_LARGE_SPOT),
        *_hostile_regions(perspective, "spot", "every quad on one line of text", one_spot=True),
        *_hostile_regions(perspective, "tiny", "quads under half a pixel of the map high", heights=(1, 2)),
        *_hostile_regions(perspective, "huge", "quads that span the map", heights=(400, 800), keep_aspect=False),
    ],
    "detection-variants": [
        Row("nms-odd", "12,347 boxes, unaligned", _with(nms, 12_347, 0.7, 2000, unaligned=True), like="nms-12k"),
        Row("nms-16", "`nms-12k` in float16", _with(nms, 12_000, 0.7, 2000, dtype=jnp.float16), like="nms-12k"),
        Row(
            "nms-64", "`nms-12k` in float64", _with(nms, 12_000, 0.7, 2000, dtype=jnp.float64), like="nms-12k", x64=True
        ),
        Row("nms-one", "`nms-batch` at batch 1", _with(nms, 5000, 0.5, 100, labelled=True), like="nms-batch"),
        Row("nms-many", "4,096 x 100 boxes", _with(nms, 100, lists=4096), like="nms-batch"),
        *_roi_variant("odd", "509 rois, 255 channels", count=509, channels=255),
        *_roi_variant("unaligned", "a slice at an odd address", unaligned=True),
        *_roi_variant("one", "batch 1", batch=1),
        *_roi_variant("indexed", "one list of rois, with `image_index`", indexed=True),
        *_roi_variant("nchw", '`layout="NCHW"`', layout="NCHW"),
        *_roi_variant("64", "float64", dtype=jnp.float64),
        *_roi_variant("half", "float16", "roi-16", dtype=jnp.float16),
        *_roi_variant("16-odd", "bfloat16, 255 channels", "roi-16", channels=255, **_BF16),
        *_roi_variant("16-nchw", 'bfloat16, `layout="NCHW"`', "roi-16", layout="NCHW", **_BF16),
    ],
    "head-variants": [
        *_head_variants("one", "batch 1", batch=1),
        *_head_variants("16", "bfloat16", dtype="bfloat16"),
        *_head_variants("64", "float64", dtype="float64"),
        _like("retinanet", "retinanet-half", "float16", retinanet, dtype="float16"),
        _like("retinanet", "retinanet-16-untrained", "bfloat16, untrained", retinanet, "untrained", dtype="bfloat16"),
        _like("retinanet", "retinanet-odd", "odd levels, 79 classes", retinanet, odd=True),
        _like("retinanet", "retinanet-all", "`pre_nms_top_k=None`", retinanet, pre_nms_top_k=None),
        _like("proposals", "proposals-odd", "odd levels", proposals, odd=True),
        _like("multiclass", "multiclass-odd", "8,399 x 79, unaligned", multiclass, n=8399, classes=79, unaligned=True),
    ],
    "training-variants": [
        *_assignment_variants("one", "batch 1", batch=1),
        *_assignment_variants("odd", "an odd number of anchors, unaligned, 49 boxes", odd=True, unaligned=True),
        *_assignment_variants("none", "no ground truth", count=0),
        *(replace(row, pairs=2000 / 50) for row in _assignment_variants("many", "2,000 ground truths", count=2000)),
        *_assignment_variants("16", "bfloat16", dtype="bfloat16"),
        *_assignment_variants("64", "float64", dtype="float64"),
        _like("rpn-targets", "rpn-targets-inside", "`straddle_threshold=0`", rpn_targets, straddle_threshold=0),
        _like("rpn-targets", "sample-proposals", "`sample_matches` of 8 x 2,050", sample, 2050),
        _like("rpn-targets", "sample-anchors", "`sample_matches` of 8 x 268,569", sample, 268_569, 0.001),
        *_region_variant(multiscale, "one", "batch 1", batch=1),
        *_region_variant(multiscale, "odd", "509 rois, 255 channels", count=509, channels=255),
        *_region_variant(multiscale, "adaptive", "`sampling_ratio=0`", ratio=0),
        *_region_variant(multiscale, "nchw", '`layout="NCHW"`', layout="NCHW"),
        *_region_variant(multiscale, "16", "bfloat16", dtype="bfloat16"),
        *_region_variant(multiscale, "64", "float64", dtype="float64"),
        _like("multiscale-grad", "multiscale-grad-rois", "the gradient for the rois", multiscale, "regions"),
        *_region_variant(perspective, "one", "batch 1", batch=1),
        *_region_variant(perspective, "odd", "61 quads, 63 channels, 7 x 61 out", count=61, channels=63, size=(7, 61)),
        *_region_variant(perspective, "unaligned", "a slice at an odd address", unaligned=True),
        *_region_variant(perspective, "rgb", "3 channels", channels=3),
        *_region_variant(perspective, "nchw", '`layout="NCHW"`', layout="NCHW"),
        *_region_variant(perspective, "16", "bfloat16", dtype="bfloat16"),
        *_region_variant(perspective, "64", "float64", dtype="float64"),
        _like(
            "perspective-grad",
            "perspective-pointed-grad",
            "near-triangles that span the map",
            perspective,
            "features",
            heights=(400, 800),
            keep_aspect=False,
            triangles=True,
        ),
        _like("perspective-grad", "perspective-grad-quads", "the gradient for the quads", perspective, "regions"),
    ],
    "streaming-variants": [
        _cast_variant("odd", "float32", "bfloat16", side=16_383),
        _cast_variant("unaligned", "float32", "bfloat16", unaligned=True),
        _cast_variant("widen", "bfloat16", "float32"),
        _cast_variant("8", "int8", "uint8", saturate=True),
        _cast_variant("8-float", "float8_e4m3fn", "float8_e5m2"),
        _cast_variant("16", "bfloat16", "float8_e4m3fn", rounding="toward_zero"),
        _cast_variant("quantise", "float16", "int8", rounding="nearest_even"),
        _cast_variant("int32", "int32", "float16"),
        _cast_variant("int64", "int64", "bfloat16"),
        _cast_variant("64", "float64", "float16"),
        _cast_variant("complex", "complex128", "complex64", side=8192),
        _cast_variant("stochastic-8", "bfloat16", "float8_e4m3fn", "cast-stochastic", **_STOCHASTIC),
        _cast_variant(
            "stochastic-keys", "float32", "bfloat16", "cast-stochastic", side=16_383, keys=True, **_STOCHASTIC
        ),
        _cast_variant("transposed-odd", "float32", "bfloat16", "cast-transposed", side=16_383, transposed=True),
        _cast_variant("transposed-8", "int8", "uint8", "cast-transposed", transposed=True),
        _cast_variant("transposed-16", "float16", "bfloat16", "cast-transposed", transposed=True),
        _cast_variant("transposed-64", "float64", "float32", "cast-transposed", transposed=True),
        _product("odd", "8,191 x 8,191", side=8191),
        _product("unaligned", "a slice at an odd address", unaligned=True),
        _product("32", "float32", "float32"),
        _product("real", "complex64 times float32", other_dtype="float32"),
        _product("transposed", "a View's `T` times a matrix", transposed=True),
        _product("8", "int8", "int8", side=16_384),
        _product("16-row", "bfloat16 times a row, 16,383 wide", "bfloat16", side=16_383, other="row"),
        _product("16-scalar", "bfloat16 times a scalar", "bfloat16", side=16_384, other="scalar"),
        _product("rgb", "float32 pixels times 3 gains", "float32", columns=3, other="row"),
        _like("complex-divide", "divide-16", "float16", arithmetic, "divide", "float16", side=16_384),
        _like("complex-divide", "divide-128", "complex128", arithmetic, "divide", "complex128"),
        _gradient("odd", "8,191 x 8,191", side=8191),
        _gradient("unaligned", "a slice at an odd address", unaligned=True),
        _gradient("divide", "matrix over row", op="divide"),
        _gradient("same", "matrix times matrix", other="same"),
        _gradient("column", "matrix times column", other="column"),
        _gradient("scalar", "matrix times scalar", other="scalar"),
        _gradient("16", "bfloat16", "bfloat16", side=16_384),
        _gradient("32-odd", "float32, 8,191 x 8,191", "float32", side=8191),
        _gradient("rgb", "float32 pixels times 3 gains", "float32", columns=3),
        _gradient("128", "complex128", "complex128"),
        *_window_variant("odd", "size 401, step 161, unaligned", length=480_001, size=401, step=161, unaligned=True),
        *_window_variant("one", "batch 1", batch=1),
        *_window_variant("16", "bfloat16", dtype="bfloat16"),
        *_window_variant("complex", "complex64", dtype="complex64"),
        *_window_variant("short", "size 3, step 1", size=3, step=1),
        *_window_variant(
            "channels", "a middle axis of 7,500 x 64, size 40, step 16", length=7500, channels=(64,), size=40, step=16
        ),
    ],
    "layer-variants": [
        *_row_conv_variant("odd", "999 x 1,023, 19 taps, unaligned", steps=999, channels=1023, taps=19, unaligned=True),
        *_row_conv_variant("one", "batch 1", batch=1),
        *_row_conv_variant("lengths", "lengths from 500 to 999", ragged=True),
        *_row_conv_variant("narrow", "512 x 1,000 x 80, 3 taps", batch=512, channels=80, taps=3),
        *_row_conv_variant("short", "2,048 x 30 x 1,024", batch=2048, steps=30),
        *_row_conv_variant("16", "bfloat16", dtype="bfloat16"),
        *_row_conv_variant("16-odd", "bfloat16, 1,023 channels", dtype="bfloat16", channels=1023),
        *_row_conv_variant("64", "float64", dtype="float64"),
        _unit_variant("odd", "55 x 55, 250 channels out", side=55, channels=(64, 250)),
        _unit_variant("unaligned", "the residual at an odd address", unaligned=True),
        _unit_variant("one", "batch 1", batch=1),
        _unit_variant("late", "14 x 14, 256 to 1,024", side=14, channels=(256, 1024)),
        _unit_variant("32", "float32", dtype="float32"),
        _unit_variant("frozen", "`training=False`", training=False),
    ],
    "others": [
        Row(
            "perspective-described",
            "`perspective` with its mask and matrix (plain JAX: the mask)",
            _with(perspective, described=True),
        ),
        Row("row-conv-long", "`row-conv` with 100 taps", _with(row_conv, taps=100)),
        Row("nms-eta", "`nms-12k` with `eta=0.999`", _with(nms, 12_000, 0.7, 2000, eta=0.999)),
        Row("multiclass-many", "2,048 x 100 x 80, 20 out", _with(multiclass, lists=64, n=100, max_output=20)),
        _multiclass_option(best_class_only=True),
        _multiclass_option(background_class=0),
        _multiclass_option(class_agnostic=True),
        _multiclass_option(pre_nms_top_k_per_class=50),
        Row("roi-grad-rois", "the gradient of `roi` for the rois", _with(roi_align, "regions")),
        Row("crop", "2 x 32 crops of 224 x 224 from RGB images", _with(roi_align, **_CROPS)),
        Row("crop-grad", "its gradient for the images", _with(roi_align, "features", **_CROPS)),
        Row("iou", "`box_iou` of 8,000 x 8,000 boxes", _with(box_iou, 8000, 8000)),
        Row("iou-narrow", "`box_iou` of 200,000 x 50 boxes", _with(box_iou, 200_000, 50)),
        Row("patches-grad", "the gradient of 3 x 3 patches of 32 x 112 x 112 x 64 float32", patches),
        Row("chain", "`x * y + x` to bfloat16 as three calls, 8,192 x 8,192 float32", chain),
    ],
    "tenfold": [
        _tenfold("nms-1k", "10,000 boxes, all out: 100 times the pairs", nms, 10_000, job=100),
        _tenfold("nms-12k", "120,000 boxes, 2,000 out", nms, 120_000, 0.7, 2000),
        _tenfold("nms-100k", "1,000,000 boxes, all out: 100 times the pairs", nms, 1_000_000, job=100),
        _tenfold("nms-batch", "16 x 50,000 boxes", nms, 50_000, 0.5, 100, batch=16, labelled=True),
        _tenfold("multiclass", "32 x 84,000 x 80 scores", multiclass, n=84_000),
        _tenfold("retinanet", "80 images", retinanet, batch=80),
        _tenfold("proposals", "80 images", proposals, batch=80),
        _tenfold("match", "500 boxes", match, count=500),
        _tenfold("rpn-targets", "80 images", rpn_targets, batch=80),
        *_tenfold_regions("roi", "8 x 5,120 rois", roi_align, count=5120),
        *_tenfold_regions("roi-16", "80 images", roi_align, batch=80, **_BF16),
        _tenfold("roi-adaptive", "8 x 5,120 rois", roi_align, count=5120, ratio=0),
        *_tenfold_regions("multiscale", "8 x 5,120 rois", multiscale, count=5120),
        *_tenfold_regions("perspective", "8 x 640 quads", perspective, count=640),
        _tenfold("cast", "51,808 x 51,808, past 2^31 elements", cast, **_LARGE_CAST),
        _tenfold("cast-fp8", "the same", cast, target=jnp.float8_e4m3fn, saturate=True, **_LARGE_CAST),
        _tenfold("cast-stochastic", "the same", cast, **_STOCHASTIC, **_LARGE_CAST),
        _tenfold("cast-transposed", "the same", cast, transposed=True, **_LARGE_CAST),
        _tenfold("complex-multiply", "25,904 x 25,904", arithmetic, "multiply", **_LARGE_MATRIX),
        _tenfold("complex-divide", "the same", arithmetic, "divide", **_LARGE_MATRIX),
        _tenfold("complex-grad", "the same", arithmetic, "multiply", **_ROW_GRADIENT, **_LARGE_MATRIX),
        _tenfold("unfold", "128 x 4,800,000", windows, length=4_800_000),
        _tenfold("fold", "its transpose", windows, True, length=4_800_000),
        _tenfold("row-conv", "10,000 steps", row_conv, steps=10_000),
        _tenfold("row-conv-grad", "both gradients", row_conv, True, steps=10_000),
        _tenfold("resnet-unit", "1,280 images", resnet_unit, batch=1280),
    ],
}
