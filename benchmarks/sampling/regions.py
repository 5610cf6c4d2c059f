"""What the benchmarks of the ops that read regions of a feature map share.

A contest's `gradient` is None for the op itself, "features" for its gradient for the maps, or "regions" for its
gradient for the coordinates.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.contest import (
    Contest,
    dimensions,
    tensor,
)
from benchmarks.rows import Row, hostile, job, tenfold, variant


def feature_maps(channels: int, dtype: Any, layout: str, *shape: int) -> jax.Array:
    """`shape` is without the channels."""
    shape = (*shape, channels) if layout == "NHWC" else (*shape[:-2], channels, *shape[-2:])
    return workloads.noise(shape, dtype, seed=math.prod(shape))


def timed_function(
    gradient: str | None, cotangent: Any, features: Any, regions: Any, op: Callable[..., Any]
) -> tuple[Any, ...]:
    """The function to time, then its arguments. A gradient is that of the first part of `op`'s result."""
    if gradient is None:
        return op, features, regions
    which = ("features", "regions").index(gradient)

    def pull_back(g: Any, *inputs: Any) -> Any:
        return jax.vjp(lambda *inputs: jax.tree.leaves(op(*inputs))[0], *inputs)[1](g)[which]

    return pull_back, cotangent, features, regions


def peer_tolerance(dtype: Any, gradient: str | None) -> float:
    """A sample exactly on a pixel has two one-sided derivatives for its coordinates, and a peer may take either."""
    return 0.02 if np.dtype(dtype).itemsize == 2 or gradient == "regions" else 1e-3


def regions_size(regions: np.ndarray, features: Any, noun: str = "rois") -> str:
    finest, *coarser = jax.tree.leaves(features)
    maps = f"{1 + len(coarser)} levels from" if coarser else "maps of"
    return f"{dimensions(*regions.shape[:2])} {noun}, {maps} {dimensions(*finest.shape[1:])} {finest.dtype}"


def unread_bytes(op: Callable[..., Any], features: Any, regions: np.ndarray, layout: str, gradient: str | None) -> int:
    """The bytes of the pixels that no region touches. A gradient for the features writes every pixel, so has none."""
    if gradient == "features":
        return 0
    axis = -1 if layout == "NHWC" else -3

    def untouched(features: Any) -> jax.Array:
        planes = jax.tree.map(lambda x: jnp.ones_like(jax.lax.slice_in_dim(x, 0, 1, axis=axis), jnp.float32), features)
        weights = jax.grad(lambda planes: jax.tree.leaves(op(planes, regions))[0].sum())(planes)
        return sum((level == 0).sum() for level in jax.tree.leaves(weights))

    finest = jax.tree.leaves(features)[0]
    return int(jax.jit(untouched)(features)) * finest.shape[axis] * finest.dtype.itemsize


def channels_first(x: Any, dtype: Any = None) -> Any:
    """A tensor in torch's own layout, with the leading axes joined."""
    return tensor(x, dtype).flatten(0, -4).permute(0, 3, 1, 2).contiguous()


def channels_last(x: Any) -> np.ndarray:
    return x.permute(0, 2, 3, 1).float().cpu().numpy()


def hostile_with_gradient(name: str, work: str, contest: Callable[..., Contest], **options: Any) -> list[Row]:
    return [
        hostile(name, work, job(contest, **options)),
        hostile(f"{name}-grad", "its gradient", job(contest, "features", **options)),
    ]


def variant_with_gradient(
    like: str, name: str, work: str, contest: Callable[..., Contest], **options: Any
) -> list[Row]:
    return [
        variant(like, name, work, contest, **options),
        variant(f"{like}-grad", f"{name}-grad", "its gradient", contest, "features", **options),
    ]


def tenfold_with_gradient(like: str, work: str, contest: Callable[..., Contest], **options: Any) -> list[Row]:
    return [
        tenfold(like, work, contest, **options),
        tenfold(f"{like}-grad", "its gradient", contest, "features", **options),
    ]
