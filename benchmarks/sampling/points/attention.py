"""`deformable_attention`: its forms in plain JAX and torch, its contest and its rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, by_device, dimensions, has_torch, tensor, torch
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant
from benchmarks.sampling.points import shared
from benchmarks.sampling.points.shared import Blend, Calls, Taps

Sizes = Sequence[tuple[int, int]]


def _of_each_point(sizes: Sizes, points: int) -> np.ndarray:
    """The height, width and first pixel of each point's level."""
    heights, widths = np.int32(sizes).T
    return np.int32([heights, widths, np.cumsum(heights * widths) - heights * widths]).repeat(points // len(sizes), 1)


def _taps(xp: Any, shape: Sequence[int], locations: Any, weights: Any, levels: Any) -> Taps:
    (batch, pixels, heads, _), (height, width, first), count = shape, levels, shared.counter(xp, locations)
    x, y = locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5
    taps = shared.corners(xp, x, y, height, width, count(batch)[:, None, None, None] * pixels + first)
    return [(index * heads + count(heads)[:, None], weight * weights) for index, weight in taps]


def attention_by_gather(
    value: Array, locations: Array, weights: Array, *, sizes: Sizes, blend: Blend = shared.by_corner, wide: bool = True
) -> Array:
    """A gradient needs `wide`, since XLA's scatter in 16 bits is slow and inexact."""
    taps = _taps(jnp, value.shape, locations, weights.astype(np.float32), _of_each_point(sizes, weights.shape[-1]))
    table = value.reshape(-1, value.shape[-1]).astype(np.float32 if wide else value.dtype)
    return blend(table, taps).astype(value.dtype)


def attention_by_head(value: Array, locations: Array, weights: Array, *, sizes: Sizes, blend: Blend) -> Array:
    """On a CPU, one head's maps stay in the cache, and its temporaries are reused for the next."""

    @jax.checkpoint
    def one_head(arrays: tuple[Array, ...]) -> Array:
        return attention_by_gather(*(x[:, :, None] for x in arrays), sizes=sizes, blend=blend)[:, :, 0]

    return jnp.moveaxis(lax.map(one_head, tuple(jnp.moveaxis(x, 2, 0) for x in (value, locations, weights))), 0, 2)


def attention_by_window(value: Array, locations: Array, weights: Array, *, sizes: Sizes, wide: bool) -> Array:
    total, first = 0, 0
    levels = zip(sizes, jnp.split(locations, len(sizes), 3), jnp.split(weights, len(sizes), 3), strict=True)
    for (height, width), points, shares in levels:
        maps = value[:, first : first + height * width].reshape(len(value), height, width, *value.shape[2:])
        sample = jax.vmap(jax.vmap(shared.by_window, (2, 1), 1))
        samples = sample(maps.astype(np.float32) if wide else maps, points * np.float32([width, height]) - 0.5)
        total, first = total + (samples * shares[..., None]).sum(-2), first + height * width
    return total.astype(value.dtype)


def _torch_by_grid_sample(value: Any, locations: Any, weights: Any, sizes: Sizes) -> Any:
    """The usual fallback, but summed level by level and not stacked."""
    (batch, _, heads, channels), total = value.shape, 0
    levels = (
        value.float().split([h * w for h, w in sizes], 1),
        locations.chunk(len(sizes), 3),
        weights.chunk(len(sizes), 3),
    )
    for size, maps, points, shares in zip(sizes, *levels, strict=True):
        maps = maps.permute(0, 2, 3, 1).reshape(batch * heads, channels, *size)
        grid = (2 * points - 1).transpose(1, 2).flatten(0, 1)
        samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False)
        total = total + (samples * shares.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return total.view(batch, heads, channels, -1).permute(0, 3, 1, 2).to(value.dtype).contiguous()


def _encoder_locations(rng: np.random.Generator, sizes: Sizes, batch: int, heads: int, points: int) -> np.ndarray:
    """A query a pixel. As when Deformable DETR starts, each head looks along its own ray, here with some noise."""
    own = np.concatenate([(np.indices((h, w))[::-1].reshape(2, -1).T + 0.5) / (w, h) for h, w in sizes])
    angles = 2 * np.pi * np.arange(heads) / heads
    rays = np.stack([np.cos(angles), np.sin(angles)], -1)
    steps = (rays / abs(rays).max(-1, keepdims=True))[:, None, None] * np.arange(1, points + 1)[:, None]
    noise = rng.standard_normal((batch, len(own), heads, len(sizes), points, 2), np.float32)
    return np.float32(own)[:, None, None, None] + (np.float32(steps) + noise) / np.float32(sizes)[:, None, ::-1]


def _decoder_locations(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Points spread over each query's box."""
    each = (*shape[:2], 1, 1, 1, 2)
    sides = np.exp(rng.uniform(np.log(0.03), np.log(0.6), each))
    return rng.uniform(0.05, 0.95, each) + 0.3 * sides * rng.standard_normal((*shape, 2))


def _unread_bytes(value: Array, locations: np.ndarray, sizes: Sizes) -> int:
    ones = np.ones(locations.shape[:-1], np.float32)
    taps = _taps(jnp, value.shape, locations, ones, _of_each_point(sizes, ones.shape[-1]))
    read = len(np.unique(np.concatenate([np.asarray(index)[np.asarray(weight) != 0] for index, weight in taps])))
    return value.nbytes - read * value.shape[-1] * value.dtype.itemsize


def contest(
    peers: bool,
    gradient: bool = False,
    *,
    batch: int = 4,
    image: tuple[int, int] = workloads.IMAGE_SIZE,
    levels: int = 4,
    queries: int | None = None,
    heads: int = 8,
    channels: int = 32,
    points: int = 4,
    dtype: Any = np.float32,
    locations: str = "usual",
    from_logits: bool = False,
    unaligned: bool = False,
    compiled: bool = True,
) -> Contest:
    """Without `queries` it is an encoder's layer. `points` are those of one level."""
    rng, batch = np.random.default_rng(0), batch_of(batch)
    sizes = [(-(-image[0] // (8 << level)), -(-image[1] // (8 << level))) for level in range(levels)]
    pixels, extents = sum(h * w for h, w in sizes), np.float32(sizes)[:, None, ::-1]
    if queries is None:
        at = _encoder_locations(rng, sizes, batch, heads, points)
    else:
        at = _decoder_locations(rng, batch, queries, heads, levels, points)
    if locations != "usual":
        at = rng.random(at.shape, np.float32) if locations == "scattered" else np.full_like(at, 0.4)
    at = ((shared.off_whole_pixels(at * extents - 0.5) + 0.5) / extents).reshape(*at.shape[:3], -1, 2)
    value = workloads.noise((batch, pixels, heads, channels), dtype)
    weights = workloads.noise(at.shape[:-1], np.float32, 1)
    weights = (weights if from_logits else jax.nn.softmax(weights)).astype(dtype)
    cotangent = workloads.noise((*at.shape[:3], channels), dtype, 2) if gradient else None
    calls, forms = Calls((value, at, weights), cotangent, 1e-2 if value.dtype.itemsize == 2 else 1e-3, compiled), {}

    if peers:
        gather, unrolled = partial(attention_by_gather, wide=gradient), [shared.by_tap, shared.holding(shared.by_tap)]
        for_gpu = [partial(gather, blend=blend) for blend in shared.blends(gradient)]
        for_cpu = [partial(attention_by_head, blend=blend) for blend in (shared.by_corner, shared.stacked)] * gradient
        ways = by_device(gpu=[*for_gpu, partial(attention_by_window, wide=gradient)], cpu=for_cpu)
        ways += [partial(gather, blend=blend) for blend in unrolled] * (not gradient)
        forms["jax"] = [calls.in_jax(partial(way, sizes=sizes)) for way in ways]
    if peers and has_torch():
        of_each_point = tuple(map(tensor, _of_each_point(sizes, levels * points)))

        def by_gather(value: Any, locations: Any, weights: Any) -> Any:
            taps = _taps(torch, value.shape, locations, weights.float(), of_each_point)
            return shared.gathered(value.float().reshape(-1, channels), taps).to(value.dtype)

        forms["torch"] = calls.in_torch(lambda *args: _torch_by_grid_sample(*args, sizes))
        forms["torch"] += calls.in_torch(by_gather, eager=False)

    def ours(value: Array, locations: Array, weights: Array) -> Array:
        return jo.deformable_attention(value, sizes, locations, weights, from_logits=from_logits)

    size = f"{dimensions(*at.shape[:2])} queries, {heads} heads x {channels} {value.dtype}, {levels * points} points"
    unread = 0 if queries is None else _unread_bytes(value, at, sizes)
    return Contest(calls.in_jax(ours, unaligned), forms, shared.distance, size, unread)


_DECODER = {"batch": 16, "image": (640, 640), "levels": 3, "queries": 300}
# The name, the title, the contest's options, and the speedup and aim for the op and for its gradients.
_TARGETS = [
    ("attn-enc", "`deformable_attention`, encoder", {}, (5, 260), (1.5, 1200)),
    ("attn-enc16", "`deformable_attention`, encoder, 16 bits", {"dtype": "bfloat16"}, (4.3, 180), (1.6, 1000)),
    ("attn-dec", "`deformable_attention`, decoder", _DECODER, (1, 50), (1.4, 130)),
]


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        variant("attn-enc", f"attn-{name}", work, contest, **options),
        variant("attn-enc-grad", f"attn-{name}-grad", "its gradients", contest, True, **options),
    ]


_SMALL = {"batch": 2, "image": (24, 40), "levels": 2, "heads": 2, "channels": 4, "points": 2, "compiled": False}

BENCHMARK = Benchmark(
    rows={
        "targets": [
            row
            for name, title, options, forward, backward in _TARGETS
            for row in (
                target(name, title, "", job(contest, **options), *forward),
                target(f"{name}-grad", f"{title}, gradients", "all three", job(contest, True, **options), *backward),
            )
        ],
        "hostile": [
            hostile(f"attn-{kind}{'-grad' * gradient}", work, job(contest, gradient, locations=kind))
            for kind, work in (("crowded", "all points of a level in one cell"), ("scattered", "points anywhere"))
            for gradient in (False, True)
        ],
        "detection-variants": [
            *_variant("odd", "31 channels, unaligned", channels=31, unaligned=True),
            *_variant("one", "batch 1", batch=1),
            *_variant("half", "float16", dtype="float16"),
            *_variant("logits", "from logits", from_logits=True),
        ],
        "tenfold": [
            tenfold(name + suffix, work, contest, bool(suffix), **options | {"batch": 10 * options.get("batch", 4)})
            for name, _, options, *_ in _TARGETS
            for suffix, work in (("", "ten times the images"), ("-grad", "its gradients"))
        ],
    },
    checks=[Small(contest, gradient=False, **_SMALL), Small(contest, gradient=True, queries=5, **_SMALL)],
)
