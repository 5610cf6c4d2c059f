"""What the point ops' benchmarks share: bilinear taps for torch and JAX alike, and the parts of a contest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.contest import Call, by_device, jax_call, relative_error, tensor, torch, torch_forms

Taps = list[tuple[Any, Any]]  # for each corner, its row in a table of pixels and its weight
Blend = Callable[[Array, Taps], Array]

_COMPARED = 20_000  # values of each result


def corners(xp: Any, x: Any, y: Any, height: Any, width: Any, first: Any) -> Taps:
    """The taps of points in pixels, on a map that starts at row `first`. `xp` is `torch` or `jax.numpy`."""

    def along(position: Any, size: Any) -> Taps:
        whole = xp.floor(position)
        pixel, fraction = whole.int() if xp is torch else whole.astype(np.int32), position - whole
        taps = [(pixel, 1 - fraction), (pixel + 1, fraction)]
        return [tuple(xp.where((i >= 0) & (i < size), each, 0) for each in (i, weight)) for i, weight in taps]

    return [(first + i * width + j, a * b) for i, a in along(y, height) for j, b in along(x, width)]


def _rows(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


# Each blend gives the sum of weight times row, over the corners and over the taps' last axis.


def by_corner(table: Array, taps: Taps) -> Array:
    return sum(_rows(table, index) * weight[..., None] for index, weight in taps).sum(-2)


def by_tap(table: Array, taps: Taps) -> Array:
    """No reduction is left, so XLA makes one pointwise pass. Its gradient would be a scatter for each tap."""
    count = taps[0][0].shape[-1]
    return sum(_rows(table, index[..., k]) * weight[..., k, None] for k in range(count) for index, weight in taps)


def stacked(table: Array, taps: Taps, held: bool = False) -> Array:
    """One gather, whose gradient is one scatter."""
    index, weight = (jnp.concatenate(column, -1) for column in zip(*taps, strict=True))
    if held:
        index, weight = lax.optimization_barrier((index, weight))
    return (_rows(table, index) * weight[..., None]).sum(-2)


def holding(blend: Blend) -> Blend:
    """Computes the taps in a pass of their own, where XLA would otherwise do so again for each channel."""
    return partial(stacked, held=True) if blend is stacked else lambda x, taps: blend(x, lax.optimization_barrier(taps))


def blends(gradient: bool) -> list[Blend]:
    """Those that can win here. On a CPU, XLA stores what it is about to reduce, which makes `stacked` far slower."""
    every = [by_corner, holding(by_corner), stacked, holding(stacked)]
    return every if gradient else by_device(gpu=every, cpu=every[:2])


def by_window(features: Array, points: Array) -> Array:
    """Samples `[H, W, C]` at `(x, y)` in pixels, with one slice of 2 x 2 a point from a padded copy."""
    position = jnp.clip(points[..., ::-1], -2, np.float32(features.shape[:2]))
    whole, rank = jnp.floor(position), points.ndim - 1
    down, across = jnp.split(position - whole, 2, -1)
    windows = lax.gather(
        jnp.pad(features, ((2, 2), (2, 2), (0, 0))),
        whole.astype(np.int32) + 2,
        lax.GatherDimensionNumbers((rank, rank + 1, rank + 2), (), (0, 1)),
        (2, 2, features.shape[2]),
        mode="promise_in_bounds",
    )
    weights = jnp.concatenate([1 - down, down], -1)[..., None] * jnp.concatenate([1 - across, across], -1)[..., None, :]
    return (windows * weights[..., None]).sum((-3, -2))


def off_whole_pixels(x: np.ndarray) -> np.ndarray:
    """The slope jumps at a whole pixel, where rounding would decide which side a peer takes."""
    whole = np.floor(x)
    return np.float32(whole + np.clip(x - whole, 0.002, 0.998))


def _spread_sample(arrays: Sequence[Any]) -> np.ndarray:
    """Values from all over each array, of JAX or of torch, since a stretch of a sparse gradient may be all zeros."""
    parts = [x.reshape(-1)[:: len(x.reshape(-1)) // _COMPARED | 1] for x in arrays]
    parts = [np.asarray(x, np.float32) if isinstance(x, Array) else x.detach().float().cpu().numpy() for x in parts]
    return np.stack([np.resize(part, _COMPARED) for part in parts])


def distance(got: np.ndarray, expected: np.ndarray) -> float:
    """The worst error of a result. One that should be all zeros is measured as it is."""
    return max(relative_error(x, y) if y.any() else float(abs(x).max()) for x, y in zip(got, expected, strict=True))


class Calls:
    """Makes the calls of one contest. With a cotangent, they give the gradients for all arguments."""

    def __init__(self, args: Sequence[Any], cotangent: Any, tolerance: float, compiled: bool = True) -> None:
        self.args, self.cotangent = jax.tree.map(jnp.asarray, (args, cotangent))
        self.tolerance, self.compiled = tolerance, compiled

    def in_jax(self, function: Callable[..., Array], unaligned: bool = False) -> Call:
        def answer(result: Any) -> np.ndarray:
            return _spread_sample(jax.tree.leaves(result))

        call = partial(jax_call, tolerance=self.tolerance, unaligned=unaligned, answer=answer)
        if self.cotangent is None:
            return call(function, *self.args)
        return call(lambda *args: jax.vjp(function, *args[:-1])[1](args[-1]), *self.args, self.cotangent)

    def in_torch(
        self,
        function: Callable[..., Any],
        *,
        there: Callable[..., Sequence[Any]] = lambda *tensors: tensors,
        back: Callable[..., Sequence[Any]] = lambda *tensors: tensors,
        eager: bool = True,
        compiled: bool = True,
    ) -> list[Call]:
        """`there` lays out the arguments and any cotangent, and `back` the results. Neither is timed."""
        arrays = [*self.args, *([] if self.cotangent is None else [self.cotangent])]
        tensors = there(*(tensor(x, getattr(torch, x.dtype.name)) for x in arrays))
        return torch_forms(
            function,
            *tensors[: len(self.args)],
            cotangent=None if self.cotangent is None else tensors[-1],
            answer=lambda results: _spread_sample(back(*results)),
            tolerance=self.tolerance,
            eager=eager or not self.compiled,
            compiled=compiled and self.compiled,
        )


def counter(xp: Any, like: Any) -> Callable[[int], Any]:
    """`arange` in int32, beside the array `like`."""
    return partial(torch.arange, dtype=torch.int32, device=like.device) if xp is torch else jnp.arange


def gathered(table: Any, taps: Taps) -> Any:
    """A blend in torch."""
    return sum(table[index] * weight[..., None] for index, weight in taps).sum(-2)


def channels_first(x: Any) -> Any:
    return x.permute(0, 3, 1, 2)


def channels_last(x: Any) -> Any:
    return x.permute(0, 2, 3, 1)
