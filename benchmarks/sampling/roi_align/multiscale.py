"""`multiscale_roi_align`: its forms in plain JAX, each for one image, its contest and its rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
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
from benchmarks.rows import Benchmark, Row, Small, job, target, variant
from benchmarks.sampling.bilinear import Taps, blend_at_once, blend_by_tap, map_regions, reader
from benchmarks.sampling.regions import (
    channels_first,
    channels_last,
    feature_maps,
    peer_tolerance,
    regions_size,
    tenfold_with_gradient,
    timed_function,
    unread_bytes,
    variant_with_gradient,
)
from benchmarks.sampling.roi_align.roi_align import hostile_spots, roi_taps

_STRIDES = 4, 8, 16, 32


# Given a pyramid, it returns a function that sums taps on one of the levels.
Pyramid = Callable[[Sequence[Array]], Callable[[Array, Taps], Array]]


def joined_levels(features: Sequence[Array]) -> Callable[[Array, Taps], Array]:
    """Copies the levels into one list of pixels, which makes the gradient one scatter."""
    read = reader(jnp.concatenate([level.reshape(-1, level.shape[-1]) for level in features]))
    firsts = jnp.asarray(np.cumsum([0] + [level.shape[0] * level.shape[1] for level in features[:-1]]), jnp.int32)
    return lambda level, taps: blend_at_once(lambda places: read(firsts[level] + places), taps)


def selected_level(features: Sequence[Array]) -> Callable[[Array, Taps], Array]:
    """Reads every level and keeps one. The others' reads all go to their first pixel, which stays in the cache."""

    def blend(level: Array, taps: Taps) -> Array:
        def read(places: Array) -> Array:
            return lax.select_n(level, *(reader(x)(places * (level == i)) for i, x in enumerate(features)))

        # As `blend_by_tap`, but with the taps on one last axis, which XLA fuses better with the selection.
        places, weights = (lax.collapse(jnp.moveaxis(x, taps.axes, (2, 3)), 2) for x in (taps.places, taps.weights))
        return sum(read(places[..., tap]) * weights[..., tap, None] for tap in range(places.shape[-1]))

    return blend


def switched_level(features: Sequence[Array]) -> Callable[[Array, Taps], Array]:
    """Branches to the level, which needs a loop over the rois."""
    return lambda level, taps: lax.switch(level, [partial(blend_by_tap, reader(x), taps) for x in features])


def multiscale_roi_align(
    features: Sequence[Array],
    rois: Array,
    bins: int,
    scales: Sequence[float],
    ratio: int,
    *,
    pyramid: Pyramid,
    looped: bool = False,
    canonical_size: float = 224,
    canonical_level: int = 4,
) -> Array:
    area = lax.stop_gradient((rois[:, 2:] - rois[:, :2]).prod(1))
    octave = jnp.log2(jnp.maximum(area, 1e-9) / canonical_size**2) / 2 + canonical_level + 1e-6
    levels = jnp.clip(jnp.floor(octave) + round(np.log2(scales[0])), 0, len(features) - 1).astype(jnp.int32)
    sizes, blend = jnp.array([level.shape[:2] for level in features], jnp.int32), pyramid(features)

    def pool(roi_and_level: tuple[Array, Array]) -> Array:
        roi, level = roi_and_level
        taps = roi_taps(roi * jnp.asarray(scales, roi.dtype)[level], *sizes[level], bins, ratio)
        return blend(level, taps).astype(features[0].dtype)

    return map_regions(pool, (rois, levels), looped)


def _last_image(levels: Any) -> np.ndarray:
    """Only the last image is compared, since a whole pyramid would take longer to compare than to time."""
    return np.concatenate([np.asarray(x[-1]).ravel() for x in jax.tree.leaves(levels)])


def contest(
    peers: bool,
    gradient: str | None = None,
    *,
    batch: int = 8,
    count: int = 512,
    channels: int = 256,
    ratio: int = 2,
    dtype: Any = np.float32,
    layout: str = "NHWC",
    one_spot: tuple[float, ...] | None = None,
) -> Contest:
    batch, scales = batch_of(batch), [1 / stride for stride in _STRIDES]
    rois = workloads.detections(batch, count, per_object=8)[0]
    if one_spot:
        rois[:] = one_spot
    noise = partial(feature_maps, channels, dtype, layout)
    features = [noise(batch, workloads.HEIGHT // stride, workloads.WIDTH // stride) for stride in _STRIDES]
    cotangent = noise(batch, count, 7, 7) if gradient else None
    work = partial(timed_function, gradient, cotangent, features, rois)

    calls = {}
    if peers:
        pool = partial(multiscale_roi_align, bins=7, scales=scales, ratio=ratio)
        if gradient:
            forms = [partial(pool, pyramid=joined_levels)]
            forms += by_device(gpu=[], cpu=[partial(pool, pyramid=joined_levels, looped=True)])
        else:
            forms = [partial(pool, pyramid=selected_level)]
            forms += by_device(gpu=[], cpu=[partial(pool, pyramid=switched_level, looped=True)])
        check = {"tolerance": peer_tolerance(dtype, gradient), "answer": _last_image}
        calls["jax"] = [jax_call(*work(over_images(form)), **check) for form in forms]
    if peers and has_torch() and gradient != "regions":
        calls["torch"] = [_torch_multiscale(features, rois, cotangent, ratio)]
    ours = partial(jo.multiscale_roi_align, output_size=7, spatial_scales=scales, sampling_ratio=ratio, layout=layout)
    unread = unread_bytes(ours, features, rois, layout, gradient)
    return Contest(
        jax_call(*work(ours), answer=_last_image), calls, relative_error, regions_size(rois, features), unread
    )


def _torch_multiscale(features: list[Any], rois: np.ndarray, cotangent: Any, ratio: int) -> Call:
    """It has no `aligned`, so each roi is first moved by half a pixel of its level."""
    side = np.sqrt((rois[..., 2:] - rois[..., :2]).prod(-1, keepdims=True))
    stride = np.take(_STRIDES, np.searchsorted([112, 224, 448], side, "right"))
    boxes = list(tensor(rois - stride / 2, torch.float32))
    maps = [channels_first(level).requires_grad_(cotangent is not None) for level in features]
    named = dict(zip(map(str, _STRIDES), maps, strict=True))
    pooler = torchvision.ops.MultiScaleRoIAlign(list(named), 7, ratio)
    pool = partial(pooler, named, boxes, [(workloads.HEIGHT, workloads.WIDTH)] * len(rois))
    if cotangent is None:
        return torch_call(pool, lambda y: channels_last(y[-rois.shape[1] :]).ravel(), 1e-3)
    y, g = pool(), channels_first(cotangent)
    return torch_call(
        lambda: torch.autograd.grad(y, maps, g, retain_graph=True),
        lambda levels: _last_image([channels_last(x[-1:]) for x in levels]),
        1e-3,
    )


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return variant_with_gradient("multiscale", f"multiscale-{name}", work, contest, **options)


BENCHMARK = Benchmark(
    place=100,
    rows={
        "targets": [
            target("multiscale", "`multiscale_roi_align`", "7 x 7 out, `sampling_ratio=2`", job(contest), 6, aim=130),
            target("multiscale-grad", "`multiscale_roi_align`, gradient", "", job(contest, "features"), 3, aim=380),
        ],
        "hostile": hostile_spots("multiscale", contest),
        "training-variants": [
            *_variant("one", "batch 1", batch=1),
            *_variant("odd", "509 rois, 255 channels", count=509, channels=255),
            *_variant("adaptive", "`sampling_ratio=0`", ratio=0),
            *_variant("nchw", '`layout="NCHW"`', layout="NCHW"),
            *_variant("16", "bfloat16", dtype="bfloat16"),
            *_variant("64", "float64", dtype="float64"),
            variant("multiscale-grad", "multiscale-grad-rois", "the gradient for the rois", contest, "regions"),
        ],
        "tenfold": tenfold_with_gradient("multiscale", "8 x 5,120 rois", contest, count=5120),
    },
    checks=[Small(contest, gradient=x, count=20, channels=2, ratio=1, batch=2) for x in (None, "features", "regions")],
)
