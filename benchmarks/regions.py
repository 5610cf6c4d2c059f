"""Each op that reads regions of a feature map, set against its peers.

`gradient` is None for the op itself, "features" for its gradient for the maps, or "regions" for the coordinates.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_ops as jo
from benchmarks import peers_jax, workloads
from benchmarks.harness import (
    Call,
    Contest,
    batch_of,
    has_torch,
    jax_call,
    relative_error,
    tensor,
    torch,
    torch_call,
    torchvision,
)

_STRIDES = 4, 8, 16, 32


def _pictures(channels: int, dtype: Any, layout: str, *shape: int) -> jax.Array:
    """`shape` is without the channels."""
    shape = (*shape, channels) if layout == "NHWC" else (*shape[:-2], channels, *shape[-2:])
    return workloads.noise(shape, dtype, seed=math.prod(shape))


def _work(gradient: str | None, cotangent: Any, features: Any, regions: Any, op: Callable[..., Any]) -> tuple[Any, ...]:
    """A function and its arguments. A gradient is that of the first part of `op`'s result."""
    if gradient is None:
        return op, features, regions
    which = ("features", "regions").index(gradient)

    def pull_back(g: Any, *inputs: Any) -> Any:
        return jax.vjp(lambda *inputs: jax.tree.leaves(op(*inputs))[0], *inputs)[1](g)[which]

    return pull_back, cotangent, features, regions


def _tolerance(dtype: Any, gradient: str | None) -> float:
    """Plain JAX sums a 16-bit gradient in 16 bits, and a sample right on a pixel has two slopes."""
    return 0.15 if np.dtype(dtype).itemsize == 2 else 0.02 if gradient == "regions" else 1e-3


def _channels_first(x: Any, dtype: Any = None) -> Any:
    """A tensor in torch's own layout, with the leading axes joined."""
    return tensor(x, dtype).flatten(0, -4).permute(0, 3, 1, 2).contiguous()


def _channels_last(x: Any) -> np.ndarray:
    return x.permute(0, 2, 3, 1).float().cpu().numpy()


def _last_image(levels: Any) -> np.ndarray:
    """A whole pyramid would take longer to compare than to time."""
    return np.concatenate([np.asarray(x[-1]).ravel() for x in jax.tree.leaves(levels)])


def roi_align(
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
    noise = partial(_pictures, channels, dtype, layout)
    features = noise(batch, workloads.HEIGHT // stride, workloads.WIDTH // stride)
    cotangent = noise(batch, count, bins, bins) if gradient else None
    work = partial(_work, gradient, cotangent, features, rois)

    def ours(features: Any, rois: Any) -> Any:
        pool = partial(jo.roi_align, output_size=bins, spatial_scale=scale, sampling_ratio=ratio, layout=layout)
        if not indexed:
            return pool(features, rois)
        pooled = pool(features, rois.reshape(-1, 4), image_index=np.arange(batch).repeat(count))
        return pooled.reshape(batch, count, *pooled.shape[1:])

    calls = {}
    if peers and ratio > 0:
        plain = jax.vmap(partial(peers_jax.roi_align, bins=bins, scale=scale, ratio=ratio))
        calls["jax"] = [jax_call(*work(plain), tolerance=_tolerance(dtype, gradient))]
    if peers and has_torch() and gradient != "regions":
        calls["torch"] = [_torch_roi_align(features, rois, cotangent, bins, scale, ratio)]
    return Contest(jax_call(*work(ours), unaligned=unaligned), calls, relative_error)


def _torch_roi_align(features: Any, rois: np.ndarray, cotangent: Any, bins: int, scale: float, ratio: int) -> Call:
    """In torch's own layout. It has no bfloat16, and in float16 even its coordinates are 16 bits."""
    dtype, tolerance = (torch.float16, 0.15) if features.dtype.itemsize == 2 else (torch.float32, 1e-3)
    x = _channels_first(features, dtype).requires_grad_(cotangent is not None)
    image = np.arange(len(rois)).repeat(rois.shape[1])[:, None]
    indexed = tensor(np.hstack([image, rois.reshape(-1, 4)]), dtype)
    pool = partial(torchvision.ops.roi_align, x, indexed, bins, scale, ratio, aligned=True)

    if cotangent is None:
        return torch_call(pool, lambda y: _channels_last(y).reshape(*rois.shape[:2], bins, bins, -1), tolerance)
    y, g = pool(), _channels_first(cotangent, dtype)
    return torch_call(lambda: torch.autograd.grad(y, x, g, retain_graph=True)[0], _channels_last, tolerance)


def multiscale(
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
    noise = partial(_pictures, channels, dtype, layout)
    features = [noise(batch, workloads.HEIGHT // stride, workloads.WIDTH // stride) for stride in _STRIDES]
    cotangent = noise(batch, count, 7, 7) if gradient else None
    work = partial(_work, gradient, cotangent, features, rois)

    calls = {}
    if peers:
        plain = jax.vmap(partial(peers_jax.multiscale_roi_align, bins=7, scales=scales, ratio=ratio))
        calls["jax"] = [jax_call(*work(plain), tolerance=_tolerance(dtype, gradient), answer=_last_image)]
    if peers and has_torch() and gradient != "regions":
        calls["torch"] = [_torch_multiscale(features, rois, cotangent, ratio)]
    ours = partial(jo.multiscale_roi_align, output_size=7, spatial_scales=scales, sampling_ratio=ratio, layout=layout)
    return Contest(jax_call(*work(ours), answer=_last_image), calls, relative_error)


def _torch_multiscale(features: list[Any], rois: np.ndarray, cotangent: Any, ratio: int) -> Call:
    """It has no `aligned`, so each roi is first moved by half a pixel of its level."""
    side = np.sqrt((rois[..., 2:] - rois[..., :2]).prod(-1, keepdims=True))
    stride = np.take(_STRIDES, np.searchsorted([112, 224, 448], side, "right"))
    boxes = list(tensor(rois - stride / 2, torch.float32))
    maps = [_channels_first(level).requires_grad_(cotangent is not None) for level in features]
    named = dict(zip(map(str, _STRIDES), maps, strict=True))
    pooler = torchvision.ops.MultiScaleRoIAlign(list(named), 7, ratio)
    pool = partial(pooler, named, boxes, [(workloads.HEIGHT, workloads.WIDTH)] * len(rois))
    if cotangent is None:
        return torch_call(pool, lambda y: _channels_last(y[-rois.shape[1] :]).ravel(), 1e-3)
    y, g = pool(), _channels_first(cotangent)
    return torch_call(
        lambda: torch.autograd.grad(y, maps, g, retain_graph=True),
        lambda levels: _last_image([_channels_last(x[-1:]) for x in levels]),
        1e-3,
    )


def perspective(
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
    noise = partial(_pictures, channels, dtype, layout)
    features = noise(batch, workloads.HEIGHT // 4, workloads.WIDTH // 4)
    cotangent = noise(batch, count, *size) if gradient else None

    def work(op: Callable[..., Any]) -> tuple[Any, ...]:
        """Like `grid_sample`, the others give only the values, unless `described`."""
        return _work(gradient, cotangent, features, quads, op if described else lambda *x: jax.tree.leaves(op(*x))[0])

    calls = {}
    if peers:
        plain = jax.vmap(partial(peers_jax.roi_perspective_transform, size=size, scale=scale, keep_aspect=keep_aspect))
        calls["jax"] = [jax_call(*work(plain), tolerance=_tolerance(dtype, gradient))]
    if peers and has_torch() and gradient != "regions":
        points = jax.vmap(jax.vmap(partial(peers_jax.perspective_points, size=size, keep_aspect=keep_aspect)))
        calls["torch"] = [_torch_perspective(features, *map(np.asarray, jax.jit(points)(quads * scale)), cotangent)]

    ours = partial(
        jo.roi_perspective_transform, output_size=size, spatial_scale=scale, keep_aspect=keep_aspect, layout=layout
    )
    return Contest(jax_call(*work(ours), unaligned=unaligned), calls, relative_error)


def _torch_perspective(features: Any, x: np.ndarray, y: np.ndarray, used: np.ndarray, cotangent: Any) -> Call:
    """Only `grid_sample` is timed: its grid is ready made, with the unused columns sent off the map."""
    batch, height, width, _ = features.shape
    grid = np.where(used[..., None, :, None], np.stack([x / (width - 1), y / (height - 1)], -1) * 2 - 1, -2)
    maps = _channels_first(features).requires_grad_(cotangent is not None)
    grid = tensor(grid, maps.dtype).flatten(1, 2)
    warp = partial(torch.nn.functional.grid_sample, maps, grid, align_corners=True)
    if cotangent is None:
        return torch_call(warp, lambda values: _channels_last(values).reshape(*x.shape, -1), 1e-3)
    values, g = warp(), _channels_first(cotangent.reshape(batch, -1, *cotangent.shape[3:]))
    return torch_call(lambda: torch.autograd.grad(values, maps, g, retain_graph=True)[0], _channels_last, 1e-3)
