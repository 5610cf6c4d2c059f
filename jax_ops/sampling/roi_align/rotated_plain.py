"""The taps of rotated rois in plain JAX. The arithmetic is that of csrc/sampling/roi_align/rotated.h.

A step takes one sample of every bin. Arrays broadcast to `[..., R, h, w]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_ops.core.rounding import divide, multiply
from jax_ops.core.sin_cos import Direction, wrap_angle
from jax_ops.sampling.roi_align.plain import choose_levels
from jax_ops.sampling.taps import MapSizes, Placement, Taps, bilinear, has_image, is_usable, of_level, repeat_up_to

_UNROLLED = 2  # up to this sampling ratio, XLA reads all of a bin's samples in one pass

Span = tuple[Array, Array]  # the first of some samples, and the one after their last


class _Line(NamedTuple):
    """The samples along a roi's width or height."""

    of_bins: Span
    total: Array  # as a float, and at least 1
    step: Array

    @classmethod
    def of(cls, length: Array, real: Array, bins: int, ratio: int, axis: int) -> "_Line":
        per_bin = jnp.where(real, ratio or jnp.maximum(jnp.ceil(divide(length, bins)), 0).astype(jnp.int32), 0)
        first = per_bin * lax.broadcasted_iota(jnp.int32, (bins, 1) if axis == 0 else (1, bins), axis)
        total = jnp.maximum(per_bin * bins, 1).astype(length.dtype)
        return cls((first, first + per_bin), total, divide(length, total))

    def steps_from_centre(self, k: Array) -> Array:
        return k.astype(self.step.dtype) - (self.total - 1) / 2

    def narrow(self, span: Span, low: Array, high: Array, factor: Array | float = 1) -> Span:
        """To the samples whose distance from the centre, times `factor`, may be from `low` to `high`."""
        pitch = self.step * factor
        pitch = jnp.where(abs(pitch) < 1e-20, 1e-20, pitch)
        a, b = (jnp.clip(x / pitch + (self.total - 1) / 2, -1, self.total) for x in (low, high))
        begin, end = jnp.ceil(jnp.minimum(a, b)).astype(jnp.int32), jnp.floor(jnp.maximum(a, b)).astype(jnp.int32) + 1
        return jnp.maximum(span[0], begin), jnp.minimum(span[1], end)


def place_rotated_rois(
    terms: dict[str, Any], sizes: MapSizes, target: str, output_size: tuple[int, int], ratio: int, aligned: bool
) -> Placement:
    rois, dtype = terms["regions"], terms["regions"].dtype
    level, level_scale = choose_levels(rois[..., 2] * rois[..., 3], terms["second_level_area"], len(sizes))
    scaled = multiply(rois[..., :4], (terms["scale"][..., None] * level_scale)[..., None])
    map_height, map_width = (of_level(level, [size[i] for size in sizes])[..., None, None] for i in (1, 2))
    real = is_usable(scaled).all(-1) & jnp.isfinite(rois[..., 4]) & has_image(terms["image_index"], sizes)
    real = real[..., None, None] & (map_height > 0) & (map_width > 0)
    x, y, width, height, angle = (
        jnp.where(real, number[..., None, None], 0) for number in (*jnp.unstack(scaled, axis=-1), rois[..., 4])
    )
    if aligned:
        x, y = x - 0.5, y - 0.5
    else:
        width, height = jnp.maximum(width, 1), jnp.maximum(height, 1)
    direction = Direction.of(wrap_angle(angle))
    down, across = _Line.of(height, real, output_size[0], ratio, 0), _Line.of(width, real, output_size[1], ratio, 1)
    # Without the barriers, XLA may work out a roi again for each sample, and a sample for each channel.
    x, y, direction, down, across = lax.optimization_barrier((x, y, direction, down, across))
    share = 1 / ((down.total / output_size[0]) * (across.total / output_size[1]))

    def sample(p: Array, q: Array, counts: Array) -> tuple[Taps, Taps]:
        columns, rows = across.steps_from_centre(q), down.steps_from_centre(p)
        u, v = multiply(columns, across.step), multiply(rows, down.step)
        px, py = x + direction.across(v, u), y + direction.along(v, u)
        counts &= (px >= -1) & (px <= map_width.astype(dtype)) & (py >= -1) & (py <= map_height.astype(dtype))
        fractions = jnp.ones_like(px), columns / across.total, rows / down.total

        def taps(axis: str, at: Array, size: Array, share: Array | float) -> Taps:
            rate = None
            if axis == target:  # one set of weights for each of the tangent's three numbers
                rate = jnp.stack(jnp.broadcast_arrays(*fractions))
            elif terms[axis] is not None:
                centre, along, up = jnp.unstack(terms[axis][..., None, None, :], axis=-1)
                rate = centre + (along * fractions[1] + up * fractions[2])
            pixel, near, far = bilinear(at, counts, size, share, rate)
            pixels, weights = jnp.stack([pixel, jnp.clip(size - 1, 0, pixel + 1)], -1), jnp.stack([near, far], -1)
            return Taps(pixels, weights if axis == target else weights[None])

        found: tuple[Taps, Taps] = lax.optimization_barrier(
            (taps("y", py, map_height, share), taps("x", px, map_width, 1))
        )
        return found

    def fold(visit: Callable[[Taps, Taps, Any], Any], state: Any) -> Any:
        if 0 < ratio <= _UNROLLED:
            for k in range(ratio**2):
                state = visit(*sample(down.of_bins[0] + k // ratio, across.of_bins[0] + k % ratio, real), state)
            return state

        # A huge roi costs only what is on the map. The slack is more than any rounding.
        half_width, half_height = map_width.astype(dtype) / 2, map_height.astype(dtype) / 2
        slack = 1 + 4e-6 * (abs(x) + abs(y) + abs(width) + abs(height) + half_width + half_height)
        dx, dy, reach_x, reach_y = half_width - x, half_height - y, half_width + slack, half_height + slack
        middle, reach = direction.across(dx, dy), reach_x * abs(direction.sin) + reach_y * abs(direction.cos)
        rows = down.narrow(down.of_bins, middle - reach, middle + reach)

        def visit_row(i: Array, state: Any) -> Any:
            p = rows[0] + i
            v = down.steps_from_centre(p) * down.step
            to_x, to_y = dx + v * direction.sin, dy - v * direction.cos
            columns = across.narrow(across.of_bins, to_x - reach_x, to_x + reach_x, direction.cos)
            begin, end = across.narrow(columns, to_y - reach_y, to_y + reach_y, direction.sin)
            count = jnp.where(p < rows[1], end - begin, 0)
            return repeat_up_to(count, lambda j, state: visit(*sample(p, begin + j, j < count), state), state)

        return repeat_up_to(rows[1] - rows[0], visit_row, state)

    return Placement(level, fold, weight_sets=3 if target in ("x", "y") else 1)
