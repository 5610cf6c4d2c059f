"""The taps of `roi_align` in plain JAX. The arithmetic is that of csrc/sampling/roi_align/axis.h, step for step.

As there, a bin's samples are merged into one weight for each pixel, so that derivatives which cancel hide a NaN.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.rounding import divide, rounded
from jax_ops.sampling.taps import (
    MapSizes,
    Placement,
    Taps,
    Walk,
    bilinear,
    every_pair,
    has_image,
    is_usable,
    of_level,
    repeat_up_to,
    walk_table,
)

_STEP = 4  # taps of an axis that one pass over the pooled array takes
_FEW_SAMPLES = 8  # up to this sampling ratio, a table holds every sample's two taps
# Adaptive samples are over half a pixel apart. `_STEP` pixels feel those within 5 pixels, and the allowance for
# rounding adds 5 more at most, so one block holds them all.
_BLOCK = 24


def place_rois(
    terms: dict[str, Any], sizes: MapSizes, target: str, output_size: tuple[int, int], ratio: int, aligned: bool
) -> Placement:
    rois, dtype = terms["regions"], terms["regions"].dtype
    area = (rois[..., 2] - rois[..., 0]) * (rois[..., 3] - rois[..., 1])
    level, level_scale = choose_levels(area, terms["second_level_area"], len(sizes))
    boxes = rounded(rois * (terms["scale"][..., None] * level_scale)[..., None])
    height, width = (of_level(level, [size[i] for size in sizes]) for i in (1, 2))
    real = is_usable(boxes).all(-1) & has_image(terms["image_index"], sizes) & (height > 0) & (width > 0)
    x1, y1, x2, y2 = jnp.unstack(jnp.where(real[..., None], boxes, 0), axis=-1)

    def rates(axis: str) -> Array | None:
        if axis == target:  # one set of weights for each of the two edges
            return jnp.eye(2, dtype=dtype).reshape(2, *[1] * level.ndim, 2) * level_scale[..., None]
        return None if terms[axis] is None else (terms[axis] * level_scale[..., None])[None]

    rows = _Axis(y1, y2, rates("y"), real, height, output_size[0], ratio, aligned).walk(other_axis=-2)
    columns = _Axis(x1, x2, rates("x"), real, width, output_size[1], ratio, aligned).walk(other_axis=-3)
    return Placement(level, every_pair(rows, columns), weight_sets=2 if target in ("x", "y") else 1)


def choose_levels(area: Array, second_level_area: Array | None, levels: int) -> tuple[Array, Array]:
    """Each roi's level, and the scale of that against the first."""
    level, scale = jnp.zeros_like(area, jnp.int32), jnp.ones_like(area)
    for i in range(0 if second_level_area is None else levels - 1):
        assert second_level_area is not None
        higher = (area >= second_level_area[..., None] * 4.0**i) & (area > 0)
        level, scale = jnp.where(higher, i + 1, level), jnp.where(higher, 0.5 ** (i + 1), scale)
    return level, scale


class _Axis:
    """One axis of every roi. Its arrays broadcast to `[..., R, bins, samples or taps]`.

    `rates`, `[E, ..., R, 2]`, are those of the two edges, along which the weights are then differentiated.
    """

    def __init__(
        self,
        low: Array,
        high: Array,
        rates: Array | None,
        real: Array,
        size: Array,
        bins: int,
        ratio: int,
        aligned: bool,
    ) -> None:
        low, high, real, size = (x[..., None, None] for x in (low, high, real, size))
        start, end = (low - 0.5, high - 0.5) if aligned else (low, high)
        widened = (end - start < 1) & (not aligned)
        length = jnp.where(widened, 1, end - start)
        self._ratio, self._size = ratio, size
        self._bin = divide(length, bins)
        self._numbers = jnp.arange(bins, dtype=low.dtype)[:, None]
        self._edges = start + rounded(self._numbers * self._bin)
        self._samples = jnp.where(real, ratio or jnp.maximum(jnp.ceil(self._bin), 0).astype(jnp.int32), 0)
        self._divisor = jnp.asarray(ratio or jnp.maximum(self._samples, 1), low.dtype)
        self._rates = None
        if rates is not None:
            low_rate, high_rate = rates[..., None, :1], rates[..., None, 1:]
            self._rates = low_rate, jnp.where(widened, 0, (high_rate - low_rate) / bins)

    def walk(self, other_axis: int) -> Walk:
        """`other_axis` is where the taps get the other axis of the bins."""

        def finished(pixels: Array, weights: Array) -> Taps:
            # Without the barrier, XLA may work the taps out again for each channel.
            return Taps(*(jnp.expand_dims(x, other_axis) for x in lax.optimization_barrier((pixels, weights))))

        if 0 < self._ratio <= _FEW_SAMPLES:
            return walk_table(finished(*self._table()), _STEP)
        first, last = self._span()

        def walk(visit: Callable[[Taps, Any], Any], state: Any) -> Any:
            def step(passed: Array, state: Any) -> Any:
                pixels = first + passed + jnp.arange(_STEP, dtype=jnp.int32)
                taps = finished(jnp.clip(last, 0, pixels), self._weights_of_run(pixels))
                return visit(taps, state)

            return repeat_up_to(last - first + 1, step, state, _STEP)

        return walk

    def _positions(self, k: Array) -> Array:
        return self._edges + divide((k.astype(self._bin.dtype) + 0.5) * self._bin, self._divisor)

    def _sample(self, k: Array) -> tuple[Array, Array, Array]:
        x, share, rate = self._positions(k), 1 / self._divisor, None
        if self._rates is not None:
            rate = self._rates[0] + (self._numbers + (k.astype(x.dtype) + 0.5) * share) * self._rates[1]
        counts = (k < self._samples) & (x >= -1) & (x <= self._size.astype(x.dtype))
        pixel, near, far = bilinear(x, counts, self._size, share, rate)
        return (pixel, near[None], far[None]) if rate is None else (pixel, near, far)

    def _table(self) -> tuple[Array, Array]:
        """Every sample's two pixels. The first mention of a pixel has all of its weight."""
        count = 1 if self._ratio == 1 else self._ratio + self._ratio % 2
        sample = self._sample(jnp.arange(count, dtype=jnp.int32))
        pixels = jnp.concatenate([sample[0], sample[0] + 1], -1)
        repeated = ((pixels[..., None] == pixels[..., None, :]) & jnp.tri(2 * count, k=-1, dtype=bool)).any(-1)
        return jnp.clip(self._size - 1, 0, pixels), jnp.where(repeated, 0, _merge(pixels, *sample))

    def _span(self) -> tuple[Array, Array]:
        """The first and last pixels that each bin may read, or 0 and -1. A huge roi costs only what is on the map."""
        ends = self._positions(jnp.maximum(self._samples - 1, 0) * jnp.arange(2, dtype=jnp.int32))
        low, high = jnp.minimum(ends[..., :1], ends[..., 1:]), jnp.maximum(ends[..., :1], ends[..., 1:])
        reads = (self._samples > 0) & (high >= -1) & (low <= self._size.astype(low.dtype))
        first, last = (jnp.maximum(x, 0).astype(jnp.int32) for x in (low, high))
        first, last = jnp.minimum(first, self._size - 1), jnp.minimum(last + 1, self._size - 1)
        return jnp.where(reads, first, 0), jnp.where(reads, last, -1)

    def _weights_of_run(self, pixels: Array) -> Array:
        """The weights of consecutive pixels. It finds the samples near them in closed form, with room for rounding."""
        dtype = self._bin.dtype
        room = 2.0**-21 * (abs(self._edges) + 2 * abs(self._bin) + 8)
        bounds = (pixels[..., :1] - 1).astype(dtype) - room, (pixels[..., -1:] + 1).astype(dtype) + room
        a, b = ((x - self._edges) / self._bin * self._divisor for x in bounds)
        begin, end = (
            jnp.minimum(jnp.clip(x, 0, 2**22).astype(jnp.int32), self._samples)
            for x in (jnp.minimum(a, b), jnp.maximum(a, b) + 1)
        )

        def block(passed: Array | int) -> Array:
            return _merge(pixels, *self._sample(begin + passed + jnp.arange(_BLOCK, dtype=jnp.int32)))

        if not self._ratio:
            return block(0)
        return lax.while_loop(
            lambda loop: (begin + loop[0] < end).any(),
            lambda loop: (loop[0] + _BLOCK, loop[1] + block(loop[0])),
            (jnp.int32(_BLOCK), block(0)),
        )[1]


def _merge(pixels: Array, sampled: Array, near: Array, far: Array) -> Array:
    """The sum of the weights that some samples give to each of some pixels."""
    distance = pixels[..., None] - sampled[..., None, :]
    return jnp.where(distance == 0, near[..., None, :], jnp.where(distance == 1, far[..., None, :], 0)).sum(-1)
