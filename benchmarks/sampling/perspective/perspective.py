"""`roi_perspective_transform`: its forms in plain JAX, each for one image, its contest and its rows."""

from collections.abc import Callable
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
    has_torch,
    jax_call,
    over_images,
    relative_error,
    tensor,
    torch,
    torch_call,
)
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, variant
from benchmarks.sampling.bilinear import Blend, Taps, blend_at_once, blend_by_tap, neighbours, reader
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


def perspective_points(quad: Array, size: tuple[int, int], keep_aspect: bool = True) -> tuple[Array, Array, Array]:
    """The `x` and `y` that each output pixel reads, and which columns are in use. The quad must be convex."""
    (height, width), (p0, p1, p2, p3) = size, quad
    used = width
    if keep_aspect:
        top, right, bottom, left = jnp.linalg.norm(lax.stop_gradient(quad - jnp.roll(quad, -1, 0)), axis=1)
        used = jnp.clip(jnp.floor((top + bottom) * (height - 1) / (right + left) + 1.5), 2, width)

    def cross(u: Array, v: Array) -> Array:
        return u[0] * v[1] - u[1] * v[0]

    skew, determinant = p0 - p1 + p2 - p3, cross(p1 - p2, p3 - p2)
    a, b = cross(skew, p3 - p2) / determinant, cross(p1 - p2, skew) / determinant
    columns = jnp.arange(width)
    u, v = jnp.minimum(columns, used - 1) / (used - 1), jnp.arange(height)[:, None] / (height - 1)
    x, y = (
        (p0[i] + u * ((1 + a) * p1[i] - p0[i]) + v * ((1 + b) * p3[i] - p0[i])) / (1 + a * u + b * v) for i in (0, 1)
    )
    return x, y, columns < used


def roi_perspective_transform(
    features: Array, quads: Array, size: tuple[int, int], scale: float, keep_aspect: bool = True, *, blend: Blend
) -> tuple[Array, Array]:
    """Returns the values and the mask."""
    height, width, _ = features.shape

    def transform(quad: Array) -> tuple[Array, Array]:
        x, y, used = perspective_points(quad, size, keep_aspect)
        mask = used & (x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5)
        (rows, down), (columns, across) = neighbours(y, height), neighbours(x, width)
        weights = down[..., None] * across[..., None, :] * mask[..., None, None]
        taps = Taps(rows[..., None] * width + columns[..., None, :], weights, (2, 3))
        return blend(reader(features), taps).astype(features.dtype), mask

    return jax.vmap(transform)(quads * scale)


def contest(
    peers: bool,
    gradient: str | None = None,
    *,
    batch: int = 8,
    count: int = 64,
    channels: int = 64,
    size: tuple[int, int] = (8, 64),
    heights: tuple[float, float] = (16, 64),
    keep_aspect: bool = True,
    dtype: Any = np.float32,
    layout: str = "NHWC",
    unaligned: bool = False,
    one_spot: bool = False,
    triangles: bool = False,
    described: bool = False,
) -> Contest:
    """`heights` are the least and greatest of a line of text, in the image. The map has a stride of 4."""
    batch, scale = batch_of(batch), 1 / 4
    quads = workloads.text_lines(batch, count, heights)
    if one_spot:
        quads[:] = (600, 400), (790, 420), (788, 445), (598, 424)
    if triangles:
        quads[..., 1, :] = quads[..., 0, :] + (quads[..., 1, :] - quads[..., 0, :]) * 1e-4
    noise = partial(feature_maps, channels, dtype, layout)
    features = noise(batch, workloads.HEIGHT // 4, workloads.WIDTH // 4)
    cotangent = noise(batch, count, *size) if gradient else None
    if triangles:  # float32 cannot place the points of the far side, so no two libraries agree on them
        cotangent = cotangent.at[:, :, -1].set(0)

    def work(op: Callable[..., Any]) -> tuple[Any, ...]:
        """Ours and plain JAX return only the values, as `grid_sample` does, unless `described`."""
        return timed_function(
            gradient, cotangent, features, quads, op if described else lambda *x: jax.tree.leaves(op(*x))[0]
        )

    calls = {}
    if peers:
        transform = partial(roi_perspective_transform, size=size, scale=scale, keep_aspect=keep_aspect)
        forms = [partial(transform, blend=blend) for blend in (blend_at_once, blend_by_tap)]
        calls["jax"] = [jax_call(*work(over_images(form)), tolerance=peer_tolerance(dtype, gradient)) for form in forms]
    if peers and has_torch() and gradient != "regions" and not triangles:
        points = jax.vmap(jax.vmap(partial(perspective_points, size=size, keep_aspect=keep_aspect)))
        calls["torch"] = [_torch_perspective(features, *map(np.asarray, jax.jit(points)(quads * scale)), cotangent)]

    ours = partial(
        jo.roi_perspective_transform, output_size=size, spatial_scale=scale, keep_aspect=keep_aspect, layout=layout
    )
    words, unread = regions_size(quads, features, "quads"), unread_bytes(ours, features, quads, layout, gradient)
    return Contest(jax_call(*work(ours), unaligned=unaligned), calls, relative_error, words, unread)


def _torch_perspective(features: Any, x: np.ndarray, y: np.ndarray, used: np.ndarray, cotangent: Any) -> Call:
    """Only `grid_sample` is timed: its grid is ready made, with the unused columns sent off the map."""
    batch, height, width, _ = features.shape
    grid = np.where(used[..., None, :, None], np.stack([x / (width - 1), y / (height - 1)], -1) * 2 - 1, -2)
    maps = channels_first(features).requires_grad_(cotangent is not None)
    grid = tensor(grid, maps.dtype).flatten(1, 2)
    transform = partial(torch.nn.functional.grid_sample, maps, grid, align_corners=True)
    if cotangent is None:
        return torch_call(transform, lambda values: channels_last(values).reshape(*x.shape, -1), 1e-3)
    values, g = transform(), channels_first(cotangent.reshape(batch, -1, *cotangent.shape[3:]))
    return torch_call(lambda: torch.autograd.grad(values, maps, g, retain_graph=True)[0], channels_last, 1e-3)


def _hostile(name: str, work: str, **options: Any) -> list[Row]:
    return hostile_with_gradient(f"perspective-{name}", work, contest, **options)


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return variant_with_gradient("perspective", f"perspective-{name}", work, contest, **options)


_POINTED = {"heights": (400, 800), "keep_aspect": False, "triangles": True}

BENCHMARK = Benchmark(
    place=110,
    rows={
        "targets": [
            target("perspective", "`roi_perspective_transform`", "8 x 64 out", job(contest), 1.3),
            target("perspective-grad", "`roi_perspective_transform`, gradient", "", job(contest, "features"), 2),
        ],
        "hostile": [
            *_hostile("spot", "every quad on one line of text", one_spot=True),
            *_hostile("tiny", "quads under half a pixel of the map high", heights=(1, 2)),
            *_hostile("huge", "quads that span the map", heights=(400, 800), keep_aspect=False),
            hostile("perspective-pointed-grad", "most points on one pixel", job(contest, "features", **_POINTED)),
        ],
        "training-variants": [
            *_variant("one", "batch 1", batch=1),
            *_variant("odd", "61 quads, 63 channels, 7 x 61 out", count=61, channels=63, size=(7, 61)),
            *_variant("unaligned", "a slice at an odd address", unaligned=True),
            *_variant("rgb", "3 channels", channels=3),
            *_variant("nchw", '`layout="NCHW"`', layout="NCHW"),
            *_variant("16", "bfloat16", dtype="bfloat16"),
            *_variant("64", "float64", dtype="float64"),
            variant("perspective-grad", "perspective-grad-quads", "the gradient for the quads", contest, "regions"),
        ],
        "others": [
            Row(
                "perspective-described",
                "`perspective` with its mask and matrix (plain JAX: the mask)",
                job(contest, described=True),
            )
        ],
        "tenfold": tenfold_with_gradient("perspective", "8 x 640 quads", contest, count=640),
    },
    checks=[Small(contest, gradient=x, count=20, channels=2) for x in (None, "features", "regions")],
)
