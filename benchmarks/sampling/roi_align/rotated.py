"""`roi_align` of rotated rois: its forms in plain JAX and torch, its contest and its rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import (
    Contest,
    batch_of,
    by_device,
    has_torch,
    jax_call,
    over_images,
    relative_error,
    tensor,
    torch,
    torch_forms,
)
from benchmarks.rows import Benchmark, Row, Small, job, target
from benchmarks.sampling.bilinear import Blend, Taps, blend_at_once, blend_by_tap, map_regions, neighbours, reader
from benchmarks.sampling.regions import (
    feature_maps,
    hostile_with_gradient,
    peer_tolerance,
    regions_size,
    tenfold_with_gradient,
    timed_function,
    unread_bytes,
    variant_with_gradient,
)

BINS, RATIO = 7, 2


def _points(xp: Any, rois: Any, fractions: Any, height: int, width: int) -> tuple[Any, Any, Any]:
    """The samples' x and y, each `[..., BINS, BINS, RATIO**2]`, and whether they count."""
    cx, cy, w, h, angle = (rois[..., i, None, None, None] for i in range(5))
    u, v, cos, sin = w * fractions[0], h * fractions[1], xp.cos(angle), xp.sin(angle)
    x, y = (cx + u * cos - v * sin) / workloads.STRIDE - 0.5, (cy + u * sin + v * cos) / workloads.STRIDE - 0.5
    return x, y, (x >= -1) & (x <= width) & (y >= -1) & (y <= height)


def _fractions() -> np.ndarray:
    """Of a roi's width and height, from its centre to each sample."""
    p, q, i, j = np.indices((BINS, BINS, RATIO, RATIO)).reshape(4, BINS, BINS, -1)
    return np.float32((np.stack([q * RATIO + j, p * RATIO + i]) + 0.5) / (BINS * RATIO) - 0.5)


def roi_align(features: Array, rois: Array, *, blend: Blend, looped: bool) -> Array:
    height, width, _ = features.shape

    def pool(roi: Array) -> Array:
        x, y, counts = _points(jnp, roi, _fractions(), height, width)
        (rows, down), (columns, across) = neighbours(y, height), neighbours(x, width)
        places = lax.collapse(rows[..., None] * width + columns[..., None, :], -2)
        weights = lax.collapse(down[..., None] * across[..., None, :], -2) * counts[..., None] / RATIO**2
        return blend(reader(features), Taps(*lax.optimization_barrier((places, weights)), (2, 3)))

    return map_regions(pool, rois, looped)


def _torch_roi_align(features: Any, rois: Any, fractions: Any) -> Any:
    """Channels last, as a bag of weighted pixels for each bin."""
    batch, height, width, channels = features.shape
    x, y, counts = _points(torch, rois, fractions, height, width)
    x, y = x.clamp(0, width - 1), y.clamp(0, height - 1)
    i, j, first = y.long(), x.long(), torch.arange(batch, device=x.device).view(-1, 1, 1, 1, 1) * height
    rows = (first + i, 1 - (y - i)), (first + (i + 1).clamp(max=height - 1), y - i)
    columns = (j, 1 - (x - j)), ((j + 1).clamp(max=width - 1), x - j)
    taps = [
        (row * width + column, down * across * counts / RATIO**2) for row, down in rows for column, across in columns
    ]
    places, weights = (torch.cat(part, -1).flatten(0, -2) for part in zip(*taps, strict=True))
    bags = torch.nn.functional.embedding_bag(places, features.flatten(0, -2), per_sample_weights=weights, mode="sum")
    return bags.view(*rois.shape[:2], BINS, BINS, channels)


def contest(
    peers: bool,
    gradient: str | None = None,
    *,
    batch: int = 8,
    count: int = 512,
    channels: int = 256,
    ratio: int = RATIO,
    dtype: Any = np.float32,
    layout: str = "NHWC",
    one_spot: bool = False,
) -> Contest:
    batch = batch_of(batch)
    rois = workloads.rotated_detections(batch, count, per_object=8)[0]
    if one_spot:
        rois[..., :4] = 600, 400, 24, 24
    noise = partial(feature_maps, channels, dtype, layout)
    features = noise(batch, workloads.HEIGHT // workloads.STRIDE, workloads.WIDTH // workloads.STRIDE)
    cotangent = noise(batch, count, BINS, BINS) if gradient else None
    work, tolerance = partial(timed_function, gradient, cotangent, features, rois), peer_tolerance(dtype, gradient)
    options = {"spatial_scale": 1 / workloads.STRIDE, "sampling_ratio": ratio, "layout": layout, "rotated": True}
    ours = partial(jo.roi_align, output_size=BINS, **options)

    calls = {}
    if peers and ratio == RATIO:
        blends = [blend_at_once] if gradient else [blend_at_once, blend_by_tap]
        loops = by_device(gpu=[False], cpu=[False] if gradient else [False, True])
        forms = [partial(roi_align, blend=blend, looped=looped) for blend in blends for looped in loops]
        calls["jax"] = [jax_call(*work(over_images(form)), tolerance=tolerance) for form in forms]
    if peers and ratio == RATIO and has_torch():
        calls["torch"] = torch_forms(
            partial(_torch_roi_align, rois=tensor(rois), fractions=tensor(_fractions())),
            tensor(features),
            answer=lambda found: found[0].detach().cpu().numpy(),
            tolerance=tolerance,
            cotangent=None if cotangent is None else tensor(cotangent),
            compiled=cotangent is None,
        )
    unread = unread_bytes(ours, features, rois, layout, gradient)
    return Contest(jax_call(*work(ours)), calls, relative_error, regions_size(rois, features), unread)


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return variant_with_gradient("rotated-roi", f"rotated-roi-{name}", work, contest, **options)


_small = partial(Small, contest, count=20, channels=2, batch=2)

BENCHMARK = Benchmark(
    place=113,
    rows={
        "targets": [
            target("rotated-roi", "`roi_align`, rotated", "7 x 7 out, `sampling_ratio=2`", job(contest), 1.15, aim=130),
            target("rotated-roi-grad", "`roi_align`, rotated, gradient", "", job(contest, "features"), 2.5, aim=300),
        ],
        "hostile": hostile_with_gradient("rotated-roi-spot", "every roi on one 24-pixel spot", contest, one_spot=True),
        "detection-variants": [
            *_variant("odd", "509 rois, 255 channels", count=509, channels=255),
            *_variant("nchw", '`layout="NCHW"`', layout="NCHW"),
            *_variant("16", "bfloat16", dtype=jnp.bfloat16),
        ],
        "others": [Row("rotated-roi-adaptive", "`rotated-roi` with `sampling_ratio=0`", job(contest, ratio=0))],
        "tenfold": tenfold_with_gradient("rotated-roi", "8 x 5,120 rois", contest, count=5120),
    },
    checks=[_small(), _small(gradient="features")],
)
