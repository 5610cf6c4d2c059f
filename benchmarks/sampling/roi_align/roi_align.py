"""`roi_align`: its forms in plain JAX, each for one image, its contest and its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import (
    Call,
    Contest,
    batch_of,
    by_device,
    has_torch,
    jax_call,
    over_images,
    relative_error,
    tensor,
    torch,
    torch_call,
    torchvision,
)
from benchmarks.rows import Benchmark, Row, Small, job, target, tenfold
from benchmarks.sampling.bilinear import (
    Blend,
    Taps,
    blend_at_once,
    blend_by_tap,
    in_float32,
    map_regions,
    neighbours,
    reader,
)
from benchmarks.sampling.regions import (
    channels_first,
    channels_last,
    feature_maps,
    hostile_with_gradient,
    peer_tolerance,
    regions_size,
    tenfold_with_gradient,
    timed_function,
    unread_bytes,
    variant_with_gradient,
)


def roi_taps(roi: Array, height: Any, width: Any, bins: int, ratio: int) -> Taps:
    def along(low: Array, high: Array, size: Any) -> tuple[Array, Array]:
        x = low - 0.5 + (jnp.arange(bins * ratio) + 0.5) / (bins * ratio) * (high - low)
        places, weights = neighbours(x, size)
        return places.ravel(), (weights * ((x >= -1) & (x <= size))[:, None] / ratio).ravel()

    (rows, down), (columns, across) = along(roi[1], roi[3], height), along(roi[0], roi[2], width)
    shape = bins, 2 * ratio, bins, 2 * ratio
    return Taps((rows[:, None] * width + columns).reshape(shape), jnp.outer(down, across).reshape(shape), (1, 3))


def roi_align(
    features: Array, rois: Array, bins: int, scale: float, ratio: int, *, blend: Blend, looped: bool = False
) -> Array:
    """It needs a fixed sampling ratio."""

    def pool(roi: Array) -> Array:
        return blend(reader(features), roi_taps(roi, *features.shape[:2], bins, ratio)).astype(features.dtype)

    return map_regions(pool, rois * scale, looped)


def roi_align_by_products(
    features: Array, rois: Array, bins: int, scale: float, ratio: int, *, both: bool = True
) -> Array:
    """Pooling is linear along each axis, so it is two matrix products, and so is its gradient, with no scatter.

    Without `both`, the second product is a pointwise one and a sum. With `ratio=0`, a roi may be up to twice the size
    of the map.
    """

    def matrix(low: Array, high: Array, size: int) -> Array:
        """Each pixel's weight in each bin: `[rois, bins, size]`."""
        low, step = low[:, None, None], (high - low)[:, None, None] / bins
        count = ratio or jnp.maximum(jnp.ceil(lax.stop_gradient(step)), 1)
        sample = jnp.arange(ratio or -(-2 * size // bins))
        x = low - 0.5 + (jnp.arange(bins)[:, None] + (sample + 0.5) / count) * step
        share = ((sample < count) & (x >= -1) & (x <= size)) / count
        tents = jnp.maximum(1 - jnp.abs(jnp.clip(x, 0, size - 1)[..., None] - jnp.arange(size)), 0)
        return (tents * share[..., None]).sum(2).astype(features.dtype)

    x1, y1, x2, y2 = (rois * scale).T
    down, across = matrix(y1, y2, features.shape[0]), matrix(x1, x2, features.shape[1])
    columns = jnp.einsum("rqw,hwc->rqhc", across, features)
    if both:
        return jnp.einsum("rph,rqhc->rpqc", down, columns)
    return (down[:, :, None, :, None] * columns[:, None]).sum(3)


def _roi_forms(gradient: str | None, dtype: Any, **options: Any) -> list[Callable[..., Any]]:
    """The forms that can be the fastest on this device."""
    products = partial(roi_align_by_products, **options)
    if options["ratio"] == 0:
        return [products]
    at_once, by_tap = (partial(roi_align, blend=x, **options) for x in (blend_at_once, blend_by_tap))
    if gradient == "features":
        narrow = [partial(products, both=False)] * (np.dtype(dtype).itemsize == 2)
        on_cpu = [at_once, partial(at_once, looped=True)]
        return by_device(gpu=[in_float32(at_once), *narrow], cpu=list(map(in_float32, on_cpu)))
    on_cpu = [by_tap, partial(by_tap, looped=True)]
    return by_device(gpu=[at_once, by_tap], cpu=list(map(in_float32, on_cpu)))


def contest(
    peers: bool,
    gradient: str | None = None,
    *,
    batch: int = 8,
    count: int = 512,
    stride: int = workloads.STRIDE,
    channels: int = 256,
    bins: int = 7,
    ratio: int = 2,
    dtype: Any = np.float32,
    layout: str = "NHWC",
    indexed: bool = False,
    unaligned: bool = False,
    one_spot: tuple[float, ...] | None = None,
) -> Contest:
    batch, scale = batch_of(batch), 1 / stride
    rois = workloads.detections(batch, count, per_object=8)[0]
    if one_spot:
        rois[:] = one_spot
    noise = partial(feature_maps, channels, dtype, layout)
    features = noise(batch, workloads.HEIGHT // stride, workloads.WIDTH // stride)
    cotangent = noise(batch, count, bins, bins) if gradient else None
    work = partial(timed_function, gradient, cotangent, features, rois)

    def ours(features: Any, rois: Any) -> Any:
        pool = partial(jo.roi_align, output_size=bins, spatial_scale=scale, sampling_ratio=ratio, layout=layout)
        if not indexed:
            return pool(features, rois)
        pooled = pool(features, rois.reshape(-1, 4), image_index=np.arange(batch).repeat(count))
        return pooled.reshape(batch, count, *pooled.shape[1:])

    calls = {}
    if peers:
        forms = _roi_forms(gradient, dtype, bins=bins, scale=scale, ratio=ratio)
        calls["jax"] = [jax_call(*work(over_images(form)), tolerance=peer_tolerance(dtype, gradient)) for form in forms]
    if peers and has_torch() and gradient != "regions":
        calls["torch"] = [_torch_roi_align(features, rois, cotangent, bins, scale, ratio)]
    unread = unread_bytes(ours, features, rois, layout, gradient)
    return Contest(
        jax_call(*work(ours), unaligned=unaligned), calls, relative_error, regions_size(rois, features), unread
    )


def _torch_roi_align(features: Any, rois: np.ndarray, cotangent: Any, bins: int, scale: float, ratio: int) -> Call:
    """In torch's own layout. It has no bfloat16, and in float16 even its coordinates are 16 bits."""
    dtype, tolerance = (torch.float16, 0.15) if features.dtype.itemsize == 2 else (torch.float32, 1e-3)
    x = channels_first(features, dtype).requires_grad_(cotangent is not None)
    image = np.arange(len(rois)).repeat(rois.shape[1])[:, None]
    indexed = tensor(np.hstack([image, rois.reshape(-1, 4)]), dtype)
    pool = partial(torchvision.ops.roi_align, x, indexed, bins, scale, ratio, aligned=True)

    if cotangent is None:
        return torch_call(pool, lambda y: channels_last(y).reshape(*rois.shape[:2], bins, bins, -1), tolerance)
    y, g = pool(), channels_first(cotangent, dtype)
    return torch_call(lambda: torch.autograd.grad(y, x, g, retain_graph=True)[0], channels_last, tolerance)


def hostile_spots(like: str, contest: Callable[..., Contest]) -> list[Row]:
    small, large = (600, 400, 624, 424), (400, 200, 912, 712)
    return [
        *hostile_with_gradient(f"{like}-spot", "every roi on one 24-pixel spot", contest, one_spot=small),
        *hostile_with_gradient(f"{like}-large", "every roi on one 512-pixel spot", contest, one_spot=large),
    ]


def _variant(name: str, work: str, like: str = "roi", **options: Any) -> list[Row]:
    return variant_with_gradient(like, f"roi-{name}", work, contest, **options)


_BF16 = {"dtype": jnp.bfloat16}
_CROPS = {"batch": 2, "count": 32, "stride": 1, "channels": 3, "bins": 224}
_small = partial(Small, contest, count=20, channels=2, batch=2)

BENCHMARK = Benchmark(
    place=90,
    rows={
        "targets": [
            target("roi", "`roi_align`", "7 x 7 out, `sampling_ratio=2`", job(contest), 1.4, aim=95),
            target("roi-grad", "`roi_align`, gradient", "", job(contest, "features"), 4, aim=150),
            target("roi-16", "`roi_align`, 16 bits", "torch in float16", job(contest, **_BF16), 2.2, aim=60),
            target("roi-16-grad", "`roi_align`, 16 bits, gradient", "", job(contest, "features", **_BF16), 25, aim=100),
            target("roi-adaptive", "`roi_align`, adaptive", "`sampling_ratio=0`", job(contest, ratio=0), 6, aim=110),
        ],
        "uses": [target("roi-grad-rois", "`roi_align`, gradient for rois", "", job(contest, "regions"), 2.2, aim=160)],
        "hostile": hostile_spots("roi", contest),
        "detection-variants": [
            *_variant("odd", "509 rois, 255 channels", count=509, channels=255),
            *_variant("unaligned", "a slice at an odd address", unaligned=True),
            *_variant("one", "batch 1", batch=1),
            *_variant("indexed", "one list of rois, with `image_index`", indexed=True),
            *_variant("nchw", '`layout="NCHW"`', layout="NCHW"),
            *_variant("64", "float64", dtype="float64"),
            *_variant("half", "float16", "roi-16", dtype=jnp.float16),
            *_variant("16-odd", "bfloat16, 255 channels", "roi-16", channels=255, **_BF16),
            *_variant("16-nchw", 'bfloat16, `layout="NCHW"`', "roi-16", layout="NCHW", **_BF16),
        ],
        "others": [
            Row("crop", "crops of 224 x 224 from RGB images", job(contest, **_CROPS)),
            Row("crop-grad", "its gradient for the images", job(contest, "features", **_CROPS)),
        ],
        "tenfold": [
            *tenfold_with_gradient("roi", "8 x 5,120 rois", contest, count=5120),
            *tenfold_with_gradient("roi-16", "80 images", contest, batch=80, **_BF16),
            tenfold("roi-adaptive", "8 x 5,120 rois", contest, count=5120, ratio=0),
        ],
    },
    checks=[
        _small(ratio=0),
        _small(gradient="features", **_BF16),
        *(_small(gradient=gradient, ratio=1) for gradient in (None, "features", "regions")),
    ],
)
