"""The benchmark's rows. To add one, name a contest and its arguments."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from benchmarks.contests import box_iou, nms, roi_align
from benchmarks.harness import Contest, Row

CPU_SPEEDUP = 3  # for every detection row


def _with(contest: Callable[..., Contest], *args: Any, **options: Any) -> Callable[[bool], Contest]:
    return lambda peers: contest(peers, *args, **options)


def _target(name: str, work: str, speedup: float, build: Callable[[bool], Contest]) -> Row:
    return Row(name, work, build, speedup, CPU_SPEEDUP)


def _hostile(name: str, work: str, build: Callable[[bool], Contest]) -> Row:
    return Row(name, work, build, speedup=1, cpu_speedup=1)


def _roi_variant(name: str, work: str, like: str = "roi", **options: Any) -> list[Row]:
    x64 = options.get("dtype") == jnp.float64
    return [
        Row(f"roi-{name}", work, _with(roi_align, **options), like=like, x64=x64),
        Row(f"roi-{name}-grad", "its gradient", _with(roi_align, "features", **options), like=f"{like}-grad", x64=x64),
    ]


_BF16 = {"dtype": jnp.bfloat16}
_SMALL_SPOT, _LARGE_SPOT = {"one_spot": (600, 400, 624, 424)}, {"one_spot": (400, 200, 912, 712)}
_CROPS = {"batch": 2, "count": 32, "stride": 1, "channels": 3, "bins": 224}

GROUPS = {
    "targets": [
        _target("nms-1k", "1,000 boxes, IoU 0.5", 2.5, _with(nms, 1000)),
        _target("nms-12k", "12,000 boxes, IoU 0.7, 2,000 out", 9, _with(nms, 12_000, 0.7, 2000)),
        _target("nms-100k", "100,000 boxes, IoU 0.5, all out", 30, _with(nms, 100_000)),
        _target(
            "nms-batch", "16 x 5,000 boxes, labels, 100 out", 9, _with(nms, 5000, 0.5, 100, batch=16, labelled=True)
        ),
        _target("roi", "8 x 512 rois, 50 x 84 x 256 float32, 7 x 7, ratio 2", 1.4, _with(roi_align)),
        _target("roi-grad", "its gradient for the features", 4, _with(roi_align, "features")),
        _target("roi-16", "`roi` in bfloat16 (torch: float16)", 2.2, _with(roi_align, **_BF16)),
        _target("roi-16-grad", "its gradient", 25, _with(roi_align, "features", **_BF16)),
        _target("roi-adaptive", "`roi` with `sampling_ratio=0`", 6, _with(roi_align, ratio=0)),
    ],
    "hostile": [
        _hostile("nms-tied", "`nms-12k`, every score equal", _with(nms, 12_000, 0.7, 2000, equal_scores=True)),
        _hostile("nms-same", "12,000 copies of one box", _with(nms, 12_000, pitch=0)),
        _hostile("nms-chain", "12,000 boxes, each over the next", _with(nms, 12_000, pitch=0.25, equal_scores=True)),
        _hostile("nms-apart-1k", "1,000 boxes, none overlapping", _with(nms, 1000, pitch=2)),
        _hostile("nms-apart-100k", "100,000 boxes, none overlapping", _with(nms, 100_000, pitch=2)),
        _hostile("roi-spot", "every roi on one 24-pixel spot", _with(roi_align, **_SMALL_SPOT)),
        _hostile("roi-spot-grad", "its gradient", _with(roi_align, "features", **_SMALL_SPOT)),
        _hostile("roi-large", "every roi on one 512-pixel spot", _with(roi_align, **_LARGE_SPOT)),
        _hostile("roi-large-grad", "its gradient", _with(roi_align, "features", **_LARGE_SPOT)),
    ],
    "variants": [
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
    "others": [
        Row("nms-eta", "`nms-12k` with `eta=0.999`", _with(nms, 12_000, 0.7, 2000, eta=0.999)),
        Row("roi-grad-rois", "the gradient of `roi` for the rois", _with(roi_align, "rois")),
        Row("crop", "2 x 32 crops of 224 x 224 from RGB images", _with(roi_align, **_CROPS)),
        Row("crop-grad", "its gradient for the images", _with(roi_align, "features", **_CROPS)),
        Row("iou", "`box_iou` of 8,000 x 8,000 boxes", _with(box_iou, 8000, 8000)),
        Row("iou-narrow", "`box_iou` of 200,000 x 50 boxes", _with(box_iou, 200_000, 50)),
    ],
}
