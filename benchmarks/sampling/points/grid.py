"""`grid_sample`: its forms in plain JAX and torch, its contest and its rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, dimensions, has_torch, torch
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant
from benchmarks.sampling.points import shared
from benchmarks.sampling.points.shared import Blend, Calls, Taps, channels_first, channels_last


def _taps(xp: Any, features: Any, grid: Any) -> Taps:
    batch, height, width, _ = features.shape
    x, y = (grid[..., :1] + 1) * (width / 2) - 0.5, (grid[..., 1:] + 1) * (height / 2) - 0.5
    return shared.corners(
        xp, x, y, height, width, shared.counter(xp, grid)(batch)[:, None, None, None] * height * width
    )


def _in_pixels(features: Array, grid: Array) -> Array:
    return (grid + 1) * np.float32(features.shape[2:0:-1]) / 2 - 0.5


def sample_by_gather(features: Array, grid: Array, blend: Blend) -> Array:
    return blend(features.reshape(-1, features.shape[-1]), _taps(jnp, features, grid))


def sample_by_window(features: Array, grid: Array) -> Array:
    return jax.vmap(shared.by_window)(features, _in_pixels(features, grid))


def sample_by_map_coordinates(features: Array, grid: Array) -> Array:
    def plane(values: Array, points: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(values, [points[..., 1], points[..., 0]], 1)

    return jax.vmap(jax.vmap(plane, (2, None), 2))(features, _in_pixels(features, grid))


def _torch_forms(calls: Calls) -> list[Any]:
    def native(features: Any, grid: Any) -> Any:
        return torch.nn.functional.grid_sample(features, grid, align_corners=False)

    def by_gather(features: Any, grid: Any) -> Any:
        return shared.gathered(features.flatten(0, 2), _taps(torch, features, grid))

    def viewed(features: Any, grid: Any, *cotangent: Any) -> list[Any]:
        return [channels_first(features), grid, *map(channels_first, cotangent)]

    def back(first: Any, *rest: Any) -> list[Any]:
        return [channels_last(first), *rest]

    return [
        *calls.in_torch(native, there=lambda *tensors: [x.contiguous() for x in viewed(*tensors)], back=back),
        *calls.in_torch(native, there=viewed, back=back, compiled=False),
        *calls.in_torch(by_gather, eager=False),
    ]


def _grid(kind: str, batch: int, side: int) -> np.ndarray:
    """The usual one is a smooth flow of about 3% of the width, with a quarter of a pixel of noise."""
    rng, shape = np.random.default_rng(0), (batch, side, side, 2)
    if kind == "usual":
        flow = jax.image.resize(rng.standard_normal((batch, 8, 8, 2), np.float32) * side / 32, shape, "bicubic")
        own = np.float32(np.indices((side, side))[::-1].transpose(1, 2, 0))
        pixels = own + np.asarray(flow) + 0.25 * rng.standard_normal(shape, np.float32)
    else:
        pixels = side * (rng.random(shape, np.float32) if kind == "scattered" else np.full(shape, 0.4, np.float32))
    return (2 * shared.off_whole_pixels(pixels) + 1) / side - 1


def contest(
    peers: bool,
    gradient: bool = False,
    *,
    batch: int = 8,
    side: int = 256,
    channels: int = 64,
    dtype: Any = np.float32,
    grid: str = "usual",
    unaligned: bool = False,
    compiled: bool = True,
    **options: Any,
) -> Contest:
    """The peers take none of the op's `options`."""
    batch = batch_of(batch)
    shape = (batch, channels, side, side) if options.get("layout") == "NCHW" else (batch, side, side, channels)
    features, cotangent = workloads.noise(shape, dtype), workloads.noise(shape, dtype, 1) if gradient else None
    calls, forms = Calls((features, _grid(grid, batch, side)), cotangent, 1e-3, compiled), {}
    if peers and not options:
        gathers = [partial(sample_by_gather, blend=blend) for blend in shared.blends(gradient)]
        forms["jax"] = [*map(calls.in_jax, (*gathers, sample_by_window, sample_by_map_coordinates))]
        forms["torch"] = _torch_forms(calls) if has_torch() else []
    ours = calls.in_jax(partial(jo.grid_sample, **options), unaligned)
    return Contest(ours, forms, shared.distance, f"{dimensions(*shape)} {features.dtype}")


_IMAGES = {"batch": 32, "side": 512, "channels": 3}
# The name, the title, the contest's options, and the speedup and aim for the op and for its gradients.
_TARGETS = [
    ("grid-64", "`grid_sample`, features", {}, (1.05, 95), (1.5, 200)),
    ("grid-3", "`grid_sample`, images", _IMAGES, (1.15, 100), (1, 400)),
]


def _variant(like: str, name: str, work: str, **options: Any) -> list[Row]:
    return [
        variant(like, f"{like}-{name}", work, contest, **options),
        variant(f"{like}-grad", f"{like}-{name}-grad", "its gradients", contest, True, **options),
    ]


BENCHMARK = Benchmark(
    rows={
        "targets": [
            row
            for name, title, options, forward, backward in _TARGETS
            for row in (
                target(name, title, "", job(contest, **options), *forward),
                target(f"{name}-grad", f"{title}, gradients", "both", job(contest, True, **options), *backward),
            )
        ],
        "hostile": [
            hostile(f"{name}-{kind}{'-grad' * gradient}", work, job(contest, gradient, grid=kind, **options))
            for name, _, options, *_ in _TARGETS
            for kind, work in (("crowded", "all points in one cell"), ("scattered", "points anywhere"))
            for gradient in (False, True)
        ],
        "detection-variants": [
            *_variant("grid-64", "odd", "255 x 255 x 63, unaligned", side=255, channels=63, unaligned=True),
            *_variant("grid-64", "first", "channels first", layout="NCHW"),
            *_variant("grid-64", "16", "bfloat16", dtype="bfloat16"),
            *_variant("grid-64", "one", "batch 1", batch=1),
            *_variant("grid-3", "first", "channels first", layout="NCHW", **_IMAGES),
            *_variant("grid-3", "16", "float16", dtype="float16", **_IMAGES),
            *_variant("grid-3", "reflected", "reflection", padding="reflection", **_IMAGES),
        ],
        "others": [
            Row(f"grid-3-{mode}{'-grad' * gradient}", mode, job(contest, gradient, mode=mode, **_IMAGES))
            for mode in ("nearest", "bicubic")
            for gradient in (False, True)
        ],
        "tenfold": [
            tenfold(name + suffix, work, contest, bool(suffix), **options | {"batch": 10 * options.get("batch", 8)})
            for name, _, options, *_ in _TARGETS
            for suffix, work in (("", "ten times the images"), ("-grad", "its gradients"))
        ],
    },
    checks=[
        Small(contest, gradient=gradient, batch=2, side=12, channels=3, compiled=False) for gradient in (False, True)
    ],
)
