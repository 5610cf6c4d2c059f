"""The two sums of csrc/layers/row_conv.h in `jax.numpy`.

Time is cut into blocks. Each step of a block is a separate array, so XLA makes them the results of one fusion, where
they share their loads. Terms beyond a sequence's ends are left out rather than multiplied by 0, which would turn an
infinity into NaN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.axes import in_parts, resized
from jax_ops.core.library import computed_in
from jax_ops.core.plain import Summed, map_batch, sum_over

_FEW_TAPS = 4  # up to here, the loads that blocks save do not pay for the pass that joins their steps
_UNROLLED_TAPS = 32  # beyond this, a loop takes the taps in groups, which bounds the time to compile
_GROUP = 16
_RESULT_BLOCK, _TAPS_BLOCK = 8, 16  # both divide a group


def _step(blocks: Array, step: int) -> Array:
    """That step of every block, in the type of the sums."""
    return lax.index_in_dim(blocks, step, 1, keepdims=False).astype(computed_in(blocks.dtype))


class _Windows:
    """The rows of one sequence that each group of taps reads, as arrays `[blocks, D]`."""

    def __init__(self, x: Array, length: Array | None, taps: int, block: int, backwards: bool) -> None:
        unrolled = isinstance(taps, int) and taps <= _UNROLLED_TAPS
        self.block = 1 if unrolled and taps <= _FEW_TAPS else block
        self.group = taps if unrolled else _GROUP
        self.groups = (taps + self.group - 1) // self.group
        self.length = jnp.asarray(x.shape[0], np.int32) if length is None else jnp.clip(length, 0, x.shape[0])
        self._backwards, self._unrolled = backwards, unrolled

        blocks = in_parts(x, 0, self.block)
        self.count = blocks.shape[0]
        self._reach = -(-self.group // self.block)  # in blocks
        margin = self.groups * self._reach
        self._before = margin if backwards else 0
        widths = [(self._before, margin - self._before, 0), (0, 0, 0), (0, 0, 0)]
        self._blocks = lax.pad(blocks, np.zeros((), x.dtype), widths)

    def of_group(self, number: Any) -> dict[int, tuple[Array, Array]]:
        """The rows and whether they are in the sequence, by `step + tap`, or by `step - tap` going backwards."""
        shift = (-number - 1 if self._backwards else number) * self._reach
        blocks = self._blocks
        if not self._unrolled:
            blocks = lax.dynamic_slice_in_dim(blocks, self._before + shift, self.count + self._reach)
        found = {}
        for place in range(1 - self.group, self.block) if self._backwards else range(self.block + self.group - 1):
            first, step = place // self.block + self._reach * self._backwards, place % self.block
            rows = _step(lax.slice_in_dim(blocks, first, first + self.count), step)
            times = (lax.broadcasted_iota(np.int32, rows.shape, 0) + (shift + first)) * self.block + step
            found[place] = rows, times >= 0 if self._backwards else times < self.length
        return found

    def over_groups(self, body: Callable[[Any, Any], Any], start: Any) -> Any:
        if self._unrolled:
            return body(0, start)
        return lax.fori_loop(np.int32(0), jnp.asarray(self.groups, np.int32), body, start)


def _within_reach(taps: int, x: Array) -> int:
    """Taps beyond the number of steps meet nothing."""
    return min(taps, x.shape[-2]) if isinstance(taps, int) and isinstance(x.shape[-2], int) else taps


def _result(x: Array, kernel: Array, length: Array | None, *, backwards: bool) -> Array:
    taps = _within_reach(kernel.shape[0], x)
    if taps == 0:
        return jnp.zeros_like(x)
    windows = _Windows(x, length, taps, _RESULT_BLOCK, backwards)
    groups = in_parts(resized(kernel, 0, taps), 0, windows.group)
    zeros = jnp.zeros((windows.count, x.shape[1]), kernel.dtype)

    def add_group(number: Any, sums: list[Array]) -> list[Array]:
        met, weights, sums = windows.of_group(number), groups[number], list(sums)
        for tap in range(windows.group):
            weight = jnp.broadcast_to(lax.slice_in_dim(weights, tap, tap + 1), zeros.shape)
            is_tap = number * windows.group + tap < taps  # the last group of a loop may be short
            for step, total in enumerate(sums):
                rows, exist = met[step - tap if backwards else step + tap]
                sums[step] = lax.select(exist if is_tap is True else exist & is_tap, total + rows * weight, total)
        return sums

    sums = [total.astype(x.dtype) for total in windows.over_groups(add_group, [zeros] * windows.block)]
    joined = jnp.stack(lax.optimization_barrier(sums), 1) if windows.block > 1 else sums[0]
    result = resized(joined.reshape(windows.count * windows.block, x.shape[1]), 0, x.shape[0])
    return jnp.where(lax.broadcasted_iota(np.int32, x.shape, 0) < windows.length, result, 0)


def _taps(x: Array, other: Array, length: Array | None, *, taps: int) -> Array:
    """Going forwards. Going backwards is the same with `x` and `other` exchanged."""
    wide = computed_in(x.dtype)
    if taps == 0:
        return jnp.zeros((0, x.shape[1]), wide)
    windows = _Windows(x, length, taps, _TAPS_BLOCK, backwards=False)
    blocks = in_parts(other, 0, windows.block)

    def set_group(number: Any, found: Array) -> Array:
        met, sums = windows.of_group(number), [jnp.zeros((windows.count, x.shape[1]), wide)] * windows.group
        for step in range(windows.block):
            factor = _step(blocks, step)
            for tap, total in enumerate(sums):
                rows, exist = met[step + tap]
                sums[tap] = lax.select(exist, total + rows * factor, total)
        sums = lax.optimization_barrier(sums) if windows.block > 1 else sums
        return lax.dynamic_update_slice_in_dim(found, jnp.stack([s.sum(0) for s in sums]), number * windows.group, 0)

    zeros = jnp.zeros((windows.groups * windows.group, x.shape[1]), wide)
    return resized(windows.over_groups(set_group, zeros), 0, taps)


def row_conv(
    x: Array, kernel: Array, lengths: Array | None, *, batch_rank: int, backwards: bool, **_: Any
) -> list[Array]:
    return [map_batch(partial(_result, backwards=backwards), batch_rank, x, kernel, lengths)]


def row_conv_grad(
    x: Array,
    kernel: Array | None,
    lengths: Array | None,
    other: Array,
    *,
    batch_rank: int,
    summed: Summed,
    backwards: bool,
    count: int,
) -> list[Array]:
    pair = (other, x) if backwards else (x, other)
    taps = map_batch(partial(_taps, taps=_within_reach(count, x)), batch_rank, *pair, lengths)
    results = []
    if kernel is not None:
        results = row_conv(x, kernel, lengths, batch_rank=batch_rank, backwards=backwards)
        batch = jnp.broadcast_shapes(taps.shape[:batch_rank], kernel.shape[:batch_rank])
        taps = jnp.broadcast_to(taps, (*batch, *taps.shape[batch_rank:]))
    return [*results, resized(sum_over(taps, summed[-1] if summed else ()), -2, count)]
